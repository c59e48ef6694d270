"""The benchmark command reports what it measures, and survives a workload that fails."""

import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from conftest import BUILD, ROOT
from small_models import model_bytes


def bench(*arguments):
    work = ["--size", "tiny", "--jobs", "2", "--work", os.environ.get("INGOT_EXPORTS", BUILD / "exports")]
    command = [sys.executable, "-m", "bench", *work, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_figures(device, tmp_path):
    flags = ["--shape", "1x3x17x23", "--no-compile", "--profile", "--startup", "3", "--log", tmp_path]
    process = bench("compact", "--device", device, *flags, "--json", tmp_path / "figures.json")
    assert process.returncode == 0, process.stdout + process.stderr
    ours, peer = json.loads((tmp_path / "figures.json").read_text())["upscaler_compact"].values()
    assert 0 < ours["errors"]["output"] <= ours["error_bounds"]["output"]
    assert ours["ms"] > 0 and peer["eager_ms" if device == "cuda" else "ms"] > 0
    assert ours["memory_bytes"] > 0 and ours["output_bytes"] == 3 * 34 * 46 * 4
    assert ours["onnx_mib"] > 0 and ours["build_mib"] >= 0
    assert ours["tactics_timed"] == ours["kernels_compiled"] == 0
    assert f"{ours['ms']:.3f}" in process.stdout and "1x3x34x46" in process.stdout and "p95" in process.stdout
    assert (tmp_path / "upscaler_compact.log").exists()


@pytest.mark.gpu
def test_an_upscalers_file_is_timed_beside_pytorch(tmp_path):
    weights = ", ".join(str(i % 7 / 7) for i in range(36))
    graph = f"""(float[1, 3, H, W] input) => (float[1, 3, A, B] output) <float[12, 3, 1, 1] w = {{{weights}}}> {{
        wide = Conv<strides=[1, 1], pads=[0, 0, 0, 0], dilations=[1, 1], group=1>(input, w)
        output = DepthToSpace<blocksize=2, mode="CRD">(wide)
    }}"""
    (tmp_path / "double.onnx").write_bytes(model_bytes(graph))
    process = bench(tmp_path / "double.onnx", "--shape", "1x3x17x23", "--no-compile", "--json")
    assert process.returncode == 0, process.stdout + process.stderr
    ours, peer = json.loads(process.stdout)["double"].values()
    assert 0 < ours["errors"]["output"] <= ours["error_bounds"]["output"]
    assert ours["ms"] > 0 and peer["eager_ms"] > 0 and ours["output_bytes"] == 3 * 34 * 46 * 4


def test_one_failure_does_not_stop_the_others():
    process = bench("compact", "decoder", "--device", "cpu", "--no-peer", "--shape", "1x3x200x200", "--json")
    results = json.loads(process.stdout)
    assert process.returncode == 1
    assert "input 'input'" in results["upscaler_compact"]["ingot"]["failure"]
    assert results["motion_decoder"]["ingot"]["ms"] > 0


def test_the_commands_engine_is_timed_inside_pytorch(exported):
    work = exported("upscaler_compact").model.parent.parent
    flags = ["upscaler_compact", "--size", "tiny", "--device", "cpu", "--work", work]
    command = [sys.executable, "-m", "bench.in_pytorch", *flags]
    process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    *times, ratio = re.search(r"command (\S+) ms, inside PyTorch (\S+) ms, ratio (\S+)", process.stdout).groups()
    assert all(float(ms) > 0 for ms in times)
    assert ratio == "1.050" or process.returncode == (float(ratio) > 1.05)  # The printed ratio is rounded.


@pytest.mark.full
def test_a_published_architecture_is_timed_beside_the_default_ones(tmp_path):
    pytest.importorskip("spandrel")
    process = bench("compact", "plksr", "--device", "cpu", "--runs", "1", "--json", tmp_path / "figures.json")
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / "figures.json").read_text())
    assert list(results) == ["upscaler_compact", "real_plksr"]
    first, second = (each["onnxruntime"]["ms"] / each["ingot"]["ms"] for each in results.values())
    assert f"geometric mean {(first * second) ** 0.5:.2f}x" in process.stdout


def test_the_chart_has_a_bar_for_each_workload_that_both_finished(tmp_path):
    results = {
        "slower": {"ingot": {"ms": 2}, "torch": {"eager_ms": 2, "compiled_ms": 3}},
        "<b>&": {"ingot": {"ms": 1}, "torch": {"eager_ms": 9, "compiled_ms": 4}},
        "uncompiled": {"ingot": {"ms": 1}, "torch": {"eager_ms": 9, "failure": "passed the time limit"}},
    }
    (tmp_path / "run.json").write_text(json.dumps(results))
    command = [sys.executable, "-m", "bench.chart", tmp_path / "run.json", "-o", tmp_path / "run.svg"]
    subprocess.run(command, cwd=ROOT, check=True)
    chart = ElementTree.parse(tmp_path / "run.svg")
    first, second = (float(bar.get("width")) for bar in chart.findall("{*}rect"))
    assert first == pytest.approx(4 * second)
    assert {"<b>&", "4.00", "Geometric mean of 2: 2.00"} <= {each.text for each in chart.findall("{*}text")}


@pytest.mark.full
def test_each_masked_attention_is_one_attention_step_with_the_right_answer():
    from bench import masked_attention
    from bench.reference import relative_error

    for case in masked_attention.CASES:
        case = case._replace(batch=2, heads=case.heads // 8, key_heads=case.key_heads // 8)
        inputs = masked_attention.make_inputs(case, 16, "cpu")
        engine = masked_attention.build(case, inputs, device="reference", arch="sm_90", level=0)
        (step,) = (each for each in engine.describe()["steps"] if each["kind"] == "product")
        assert step["primitive"] == "attention" and step["inputs"][1]["shape"][1] == case.key_heads
        assert relative_error(*engine.run(inputs).values(), masked_attention.Attention(case)(**inputs)) < 2e-3


def test_time_limit():
    process = bench("compact", "--device", "cpu", "--no-peer", "--time-limit", "0.1")
    assert process.returncode == 1 and "passed the time limit" in process.stdout
