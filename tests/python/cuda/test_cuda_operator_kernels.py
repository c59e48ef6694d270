"""The kernels of single operators compile, and leave no step on the host. No GPU is needed."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import ingot
import machine_code
from onnx_runtime_check import Fixed, node_model
from tactics import CARDS


def zeros(*shape, dtype="f"):
    return np.zeros(shape, dtype)


def layer(op_type, gates, size):
    return (
        op_type,
        [zeros(5, 1, 8), zeros(1, gates * size, 8), zeros(1, gates * size, size)],
        "f",
        {"hidden_size": size},
    )


CASES = {
    "random": ("RandomNormal", [], "f", {"shape": [10]}),
    "suppress": ("NonMaxSuppression", [zeros(1, 9, 4), zeros(1, 2, 9), Fixed([3])], "q", {}),
    "top_k": ("TopK", [zeros(50_000, dtype="e"), Fixed([3])], "eq", {}),
    "roi_align": ("RoiAlign", [zeros(1, 4, 5, 5), zeros(2, 4), zeros(2, dtype="q")], "f", {}),
    "fourier": ("DFT", [zeros(1, 400, 1)], "f", {}),
    "recurrent-lstm": layer("LSTM", 4, 256),
    "recurrent-gru": layer("GRU", 3, 100),
}


@pytest.mark.parametrize("arch", ["sm_90", *CARDS, pytest.param("sm_80", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CASES)
def test_operator_has_a_kernel(name, arch):
    op_type, inputs, outputs, attributes = CASES[name]
    engine = ingot.build(node_model(op_type, inputs, outputs, **attributes)[0], device="cuda", arch=arch)
    steps = engine.describe()["steps"]
    assert not any(machine_code.local_bytes(code) for code in machine_code.modules(engine.to_bytes()))
    assert f"cuda.{name.partition('-')[0]}" in [step["tactic"] for step in steps]
    assert not any(step["on_host"] for step in steps)


@pytest.mark.parametrize("arch", ["sm_90", *CARDS])
def test_a_cache_is_updated_on_the_gpu(arch):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 24]>
        g (float[1,2,1,8] x, float[1,2,4096,8] cache, int64[1] at) => (float[1,2,4096,8] all, float[1,1,1,1] y) {
            all = TensorScatter(cache, x, at)
            y = ReduceSum(all)
        }""")
    engine = ingot.build(model.SerializeToString(), device="cuda", arch=arch)
    assert not any(step["on_host"] for step in engine.describe()["steps"])
    assert b"generic_copy_unless_same" in engine.to_bytes()


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint64"])
def test_a_floored_division_compiles(kind, tmp_path):
    """In a process of its own, because the fault is a compilation that never ends."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        floored ({kind}[64] a) => ({kind}[64] y) <{kind} b = {{3}}> {{
            rest = Mod(a, b)
            whole = Sub(a, rest)
            y = Div(whole, b)
        }}""")
    onnx.save(model, path := tmp_path / "floored.onnx")
    script = "import ingot, sys; print(ingot.build(sys.argv[1], device='cuda', arch='sm_90').describe()['steps'])"
    assert "cuda.map" in subprocess.check_output([sys.executable, "-c", script, path], text=True, timeout=60)
