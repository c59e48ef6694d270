"""For tests of one tactic."""

import fnmatch
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

CARDS = ["sm_75", "sm_86", "sm_89", "sm_100", "sm_120"]


def prefer(choice, monkeypatch):
    """Makes engines use `choice`, a tactic and its config. Skips the test if the whole run excludes that tactic."""
    patterns = os.environ.get("INGOT_EXCLUDE_TACTICS", "").split(",")
    if any(fnmatch.fnmatch(choice.split()[0], pattern) for pattern in patterns):
        pytest.skip("INGOT_EXCLUDE_TACTICS names the tactic under test")
    monkeypatch.setenv("INGOT_PREFER_TACTIC", choice)


def architecture():
    """Of the GPU, or of the card that it acts as."""
    return os.environ.get("INGOT_ACT_AS") or "sm_{}{}".format(*torch.cuda.get_device_capability())


def has_fp8(arch):
    return arch in ("sm_89", "sm_90", "sm_120")


def skip_without_hardware_for(choice, precision="fp16", arch=None):
    arch = arch or architecture()
    if "hopper" in choice and arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    if arch == "sm_75" and precision in ("bf16", "tf32"):
        pytest.skip(f"Turing has no {precision} products")


def assert_clean_under_the_sanitizer(tool, engine, inputs, cli, folder):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    engine.save(folder / "case.engine")
    np.savez(folder / "in.npz", **inputs)
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "3", "--report-api-errors", "no"]
    command = [*sanitizer, cli.path, "run", "case.engine", "-i", "in.npz", "-o", "out.npz"]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
