"""The CPU back end as a user meets it: levels, threads, forks, and its benchmark."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import ingot
from conftest import ROOT
from small_models import model_bytes

MODEL = ROOT / "examples/demo/upscaler.onnx"
SHAPE = (1, 3, 61, 83)
FEED = {"input": np.random.default_rng(0).random(SHAPE, np.float32)}


def build(**options):
    return ingot.build(MODEL, device="cpu", precision="fp32", shapes={"input": SHAPE}, cache="none", **options)


def error(engine):
    (right,) = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"]).run(None, FEED)
    return np.linalg.norm(engine.run(FEED)["output"] - right) / np.linalg.norm(right)


def tactics(engine):
    return {step["tactic"] for step in engine.describe()["steps"]}


def test_an_engine_moves_between_levels(monkeypatch):
    saved = build(threads=3).to_bytes()
    for level in ("portable", "avx2", "avx512"):
        monkeypatch.setenv("INGOT_CPU_LEVEL", level)
        engine = ingot.load(saved, device="cpu")
        assert error(engine) < 1e-5
        assert level != "portable" or "portable" in engine.describe()["device"]


def test_a_wrong_level_is_refused(monkeypatch):
    monkeypatch.setenv("INGOT_CPU_LEVEL", "sse")
    with pytest.raises(ingot.Error, match="INGOT_CPU_LEVEL is 'sse'; set it to portable"):
        build()


def test_winograd_can_be_left_out():
    assert "cpu.winograd" in tactics(build(level=0))
    engine = build(level=0, exclude_tactics="cpu.winograd")
    assert tactics(engine) <= {"cpu.gemm", "cpu.map", "cpu.copy"} and error(engine) < 1e-5


def test_callers_share_the_pool_and_get_the_same_bits():
    engine = build(level=0, threads=3)
    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(lambda _: engine.run(FEED)["output"], range(12))
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_its_parents_engine():
    engine = build(level=0, threads=2)
    right = engine.run(FEED)["output"]
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.array_equal(engine.run(FEED)["output"], right) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_benchmark_times_a_file(tmp_path):
    flags = ["--side", "32", "--turns", "1", "--work", tmp_path, "--json", tmp_path / "figures.json"]
    command = [sys.executable, "-m", "bench.cpu", MODEL, *flags]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    (figures,) = json.loads((tmp_path / "figures.json").read_text()).values()
    assert 0 < figures["ingot"]["error"] < 1e-5 and figures["onnxruntime"]["ms"] > 0
    assert f"| `upscaler` | {figures['ingot']['ms']:.1f} |" in table


def test_the_benchmark_can_leave_out_the_larger_size(tmp_path):
    flags = ["--scaling", "--no-large", "--side", "32", "--turns", "1", "--work", tmp_path]
    table = subprocess.check_output([sys.executable, "-m", "bench.cpu", MODEL, *flags], cwd=ROOT, text=True)
    assert "One thread" in table and "per pixel" not in table
    assert len({line.count("|") for line in table.splitlines()}) == 1


def test_the_benchmark_times_scaling(tmp_path):
    flags = ["--scaling", "--side", "32", "--turns", "1", "--work", tmp_path, "--json", tmp_path / "figures.json"]
    command = [sys.executable, "-m", "bench.cpu", MODEL, *flags]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    (figures,) = json.loads((tmp_path / "figures.json").read_text()).values()
    assert list(figures) == ["ingot", "one thread", "large"] and all(0 < x["error"] < 1e-5 for x in figures.values())
    assert "101x101, ms" in table and f"| {figures['one thread']['ms'] / figures['ingot']['ms']:.2f} |" in table


def at_offset(shape, floats):
    """An array of NaN that starts this many floats into a cache line."""
    room = np.full(np.prod(shape) + 32, np.nan, np.float32)
    return room[-room.ctypes.data % 64 // 4 + floats :][: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize("floats", [0, 4, 12])
def test_a_streamed_transpose_may_start_inside_a_cache_line(floats):
    x = np.random.default_rng(0).standard_normal((1040, 1031), np.float32)
    model = model_bytes("(float[1040,1031] x) => (float[1031,1040] y) { y = Transpose(x) }")
    y = at_offset(x.T.shape, floats)
    ingot.build(model, device="cpu", level=0).run({"x": x}, outputs={"y": y})
    np.testing.assert_array_equal(y, x.T)


@pytest.mark.parametrize("rows", [50, 8200])
def test_a_scatter_writes_its_output_itself(rows):
    rng = np.random.default_rng(0)
    x, u = rng.standard_normal((rows, 131), np.float32), rng.standard_normal((40, 131), np.float32)
    i = np.arange(40)[:, None] % 30 - 5  # some count from the end, and the last of equal ones wins
    graph = f"(float[{rows},131] x, int64[40,1] i, float[40,131] u) => (float[] y) {{ y = ScatterND(x, i, u) }}"
    engine = ingot.build(model_bytes(graph), device="cpu", level=0)
    expected = x.copy()
    expected[i[:, 0]] = u
    np.testing.assert_array_equal(engine.run({"x": x, "i": i, "u": u})["y"], expected)
    assert [step["primitive"] for step in engine.describe()["steps"]] == ["scatter"]


def test_a_gather_of_rows_reports_an_index_out_of_range():
    engine = ingot.build(
        model_bytes("(float[5,99] x, int64[4] i) => (float[] y) { y = Gather(x, i) }"), device="cpu", level=0
    )
    assert tactics(engine) == {"cpu.copy"}
    with pytest.raises(ingot.Error, match="out of range"):
        engine.run({"x": np.ones((5, 99), np.float32), "i": np.array([0, -5, 1, 5])})
