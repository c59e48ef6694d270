"""For tests of one tactic."""

import fnmatch
import os

import pytest
import torch


def prefer(choice, monkeypatch):
    """Makes engines use `choice`, a tactic and its config. Skips the test if the whole run excludes that tactic."""
    patterns = os.environ.get("INGOT_EXCLUDE_TACTICS", "").split(",")
    if any(fnmatch.fnmatch(choice.split()[0], pattern) for pattern in patterns):
        pytest.skip("INGOT_EXCLUDE_TACTICS names the tactic under test")
    monkeypatch.setenv("INGOT_PREFER_TACTIC", choice)


def skip_without_hardware_for(choice):
    if "hopper" in choice and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
