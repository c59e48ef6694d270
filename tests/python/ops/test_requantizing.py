"""The epilogues and pools of quantised files, which the CPU takes in one pass, against the reference."""

import numpy as np
import onnx.parser
import pytest

import ingot

FIRST = "q = QuantizeLinear(p, step, zero)"
BACK = f"{FIRST}  d = DequantizeLinear(q, step, zero)"
LAST = "y = QuantizeLinear(s, wide_step, zero)"
EPILOGUES = {
    "codes": f"{FIRST}  y = Identity(q)",
    "relu": "r = Relu(p)  y = QuantizeLinear(r, step, zero)",
    "floats": f"{BACK}  y = Identity(d)",
    "residual of codes": f"{BACK}  s = Add(d, left)  {LAST}",
    "residual of floats, and relu": f"{BACK}  t = Add(other, d)  s = Relu(t)  {LAST}",
    "near miss: added to itself": f"{BACK}  s = Add(d, d)  {LAST}",
    "near miss: subtracted": f"{BACK}  s = Sub(d, left)  {LAST}",
    "near miss: a residual for each pixel": f"{BACK}  m = ReduceMax<axes=[1]>(other)  s = Add(d, m)  {LAST}",
    "pool": f"{FIRST}  y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(q)",
}


@pytest.mark.parametrize("level", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize("codes", [np.uint8, np.int8])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_gives_the_codes_of_the_reference(epilogue, codes, level, monkeypatch):
    """Scales are powers of two, so that no order of rounding changes a code. Tensors are channels-last, as
    they are inside a model."""
    monkeypatch.setenv("INGOT_CPU_LEVEL", level)
    name, shape, generator = np.dtype(codes).name, (2, 9, 13, 43), np.random.default_rng(0)
    result = "float" if epilogue == "floats" else name
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g ({name}{list(shape)} x, float{list(shape)} o) => ({result}[] z) {{
            image = Transpose<perm=[0,3,1,2]>(x)  other = Transpose<perm=[0,3,1,2]>(o)
            left = DequantizeLinear(image, step, zero)  right = DequantizeLinear<axis=0>(w, scales)
            p = Conv<pads=[1,1,1,1]>(left, right, bias)  {EPILOGUES[epilogue]}
            z = Transpose<perm=[0,2,3,1]>(y) }}"""
    )
    constants = {
        "w": generator.integers(-128, 128, (43, 43, 3, 3), np.int8),
        "scales": np.float32(2.0 ** generator.integers(-12, -9, 43)),
        "bias": np.float32(generator.integers(-20, 20, 43) / 8),
        "step": np.float32(1 / 16),
        "wide_step": np.float32(1 / 8),
        "zero": codes(np.iinfo(codes).min + 100),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, key) for key, value in constants.items())
    x = generator.integers(np.iinfo(codes).min, np.iinfo(codes).max + 1, shape, codes)
    inputs = {"x": x, "o": np.float32(generator.integers(-4, 5, shape) / 4)}
    cpu, reference = (ingot.build(model.SerializeToString(), device=each, level=0) for each in ("cpu", "reference"))
    assert "cpu.int8_gemm" in [step["tactic"] for step in cpu.describe()["steps"]]
    expected = reference.run(inputs)["z"]
    assert len(np.unique(expected)) > 50
    np.testing.assert_array_equal(cpu.run(inputs)["z"], expected)
