"""ONNX's node cases in the default domain whose inputs and outputs are tensors of Ingot's types.

They come from the onnx package, or from the folder or zip file that INGOT_NODE_CASES names.
"""

import os
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from ingot import onnx_backend

TYPES = {*range(1, 27)} - {8, 14, 15}  # all but strings and complex numbers
RELATIVE, ABSOLUTE = 1e-3, 1e-7  # the tolerances of ONNX's own runner, which allows bfloat16 two units
RELATIVE_BFLOAT16 = 2**-6


def read_list(name):
    lines = (Path(__file__).parents[2] / "cases" / name).read_text().splitlines()
    return dict(line.split() for line in lines if line and not line.startswith("#"))


def is_in_scope(model):
    values = [*model.graph.input, *model.graph.output]
    standard = all(node.domain in ("", "ai.onnx") for node in model.graph.node)
    return standard and all(value.type.tensor_type.elem_type in TYPES for value in values)


def find_cases():
    place = Path(os.environ.get("INGOT_NODE_CASES", Path(onnx.__file__).parent / "backend/test/data/node"))
    if not place.exists():
        return {}
    folders = sorted((zipfile.Path(place) if place.is_file() else place).iterdir(), key=lambda folder: folder.name)
    models = {folder: onnx.load_from_string((folder / "model.onnx").read_bytes()) for folder in folders}
    return {
        folder.name.removeprefix("test_"): (folder, model) for folder, model in models.items() if is_in_scope(model)
    }


CASES = find_cases()
REFUSED = read_list("refused_node_cases.txt")
ON_HOST = read_list("host_node_cases.txt")
# The files of these cases hold wrong values, which test_differs_only_where_the_file_is_wrong corrects.
MISTAKEN = ["dft_inverse", "dft_inverse_opset19"]
MISTAKEN += [f"qlinearmatmul_{rank}D_int8_float{bits}" for rank in (2, 3) for bits in (16, 32)]
MISTAKEN += [
    "attention_3d_with_past_and_present_qk_matmul_softcap",
    "attention_4d_with_qk_matmul_softcap",
]
# The files of these hold one draw, so they are tested by their distributions.
RANDOM = [f"bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")]
RANDOM += [f"training_dropout{ratio}{mask}" for ratio in ("", "_default") for mask in ("", "_mask")]

needs_cases = pytest.mark.skipif(not CASES, reason="this onnx has no case files; set INGOT_NODE_CASES")


def read_tensors(folder, kind, count):
    files = (folder / "test_data_set_0" / f"{kind}_{index}.pb" for index in range(count))
    return [onnx.numpy_helper.to_array(onnx.load_tensor_from_string(file.read_bytes())) for file in files]


def assert_matches(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        relative = RELATIVE_BFLOAT16 if expected.dtype.name == "bfloat16" else RELATIVE
        np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), relative, ABSOLUTE)


@pytest.mark.parametrize("name", [name for name in CASES if name not in [*REFUSED, *MISTAKEN, *RANDOM]])
def test_passes(name, device, caplog):
    folder, model = CASES[name]
    with caplog.at_level("INFO", logger="ingot"):
        prepared = onnx_backend.prepare(model, device.upper(), level=0)
        outputs = prepared.run(read_tensors(folder, "input", len(prepared.engine.inputs)))
    for got, expected in zip(outputs, read_tensors(folder, "output", len(model.graph.output)), strict=True):
        assert_matches(got, expected)
    if device == "cuda":
        on_host = any(step["on_host"] for step in prepared.engine.describe()["steps"]) or "on the host" in caplog.text
        assert on_host == (name in ON_HOST)


NARROW = re.compile(r"quantize|qlinear|integer|float[48]|int[24]|e4m3|e5m2|e8m0", re.IGNORECASE)


@pytest.mark.parametrize("name", [name for name in CASES if NARROW.search(name) and name not in MISTAKEN])
def test_narrow_types_pass_as_a_gpu_plans_them(name, caplog):
    test_passes(name, "reference", caplog)


@needs_cases
@pytest.mark.parametrize("name", RANDOM)
def test_has_the_right_distribution(name, device):
    folder, model = CASES[name]
    inputs, filed = (
        read_tensors(folder, "input", len(model.graph.input)),
        read_tensors(folder, "output", len(model.graph.output)),
    )
    prepared, count = onnx_backend.prepare(model, device.upper(), level=0, seed=0), 1000
    runs = [prepared.run(inputs) for _ in range(count)]
    assert [(each.dtype, each.shape) for each in runs[0]] == [(each.dtype, each.shape) for each in filed]
    drawn, x = np.array([run[0] for run in runs]), inputs[0]
    # ONNX's expansion of Bernoulli compares the wrong way round.
    chance, value = (
        (1 - x if "expanded" in name else x, 1) if "bernoulli" in name else (1 - inputs[1], x / (1 - inputs[1]))
    )
    np.testing.assert_allclose(drawn, (drawn != 0) * value, 1e-6)
    assert np.all(np.abs((drawn != 0).mean(0) - chance) < 4.5 * np.sqrt(chance * (1 - chance) / count))
    assert all(np.array_equal(run[1], run[0] != 0) for run in runs if len(run) > 1)


@needs_cases
@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_by_name(name, device):
    folder, model = CASES[name]
    with pytest.raises(ingot.Error, match=REFUSED[name]) as refusal:
        onnx_backend.run_model(model, read_tensors(folder, "input", len(model.graph.input)), device.upper(), level=0)
    assert refusal.value.code == ingot.ErrorCode.UNSUPPORTED


def exact_inverse_transform(x):
    """The file has fp32 rounding errors, above the tolerance, where the answer is zero."""
    y = np.fft.ifft(x[..., 0].astype(np.float64) + 1j * x[..., 1], axis=1)
    return np.stack([y.real, y.imag], -1)


def saturated_product(*inputs):
    """The file wraps around where the standard says to saturate."""
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = (each.astype(np.float64) for each in inputs)
    return np.clip(np.rint((a - a_zero) @ (b - b_zero) * a_scale * b_scale / y_scale) + y_zero, -128, 127)


def capped_before_the_mask(model, q, k, v, mask, *past):
    """The file caps the scores after it has masked them, which ONNX has since corrected."""
    how = {each.name: onnx.helper.get_attribute_value(each) for each in model.graph.node[0].attribute}
    if past:
        q, k, v = (x.reshape(*x.shape[:2], how["q_num_heads"], -1).swapaxes(1, 2) for x in (q, k, v))
        k, v = (np.concatenate(pair, 2) for pair in zip(past, (k, v), strict=True))
    weights = np.exp(how["softcap"] * np.tanh(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) / how["softcap"]) + mask)
    y = weights / weights.sum(-1, keepdims=True) @ v
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if past else y


@needs_cases
@pytest.mark.parametrize("name", MISTAKEN)
def test_differs_only_where_the_file_is_wrong(name, device):
    folder, model = CASES[name]
    inputs, (filed,) = read_tensors(folder, "input", len(model.graph.input)), read_tensors(folder, "output", 1)
    if "attention" in name:
        right = capped_before_the_mask(model, *inputs)
    else:
        right = exact_inverse_transform(inputs[0]) if "dft" in name else saturated_product(*inputs)
    with pytest.raises(AssertionError):
        assert_matches(right.astype(filed.dtype), filed)
    assert_matches(onnx_backend.run_model(model, inputs, device.upper(), level=0)[0], right.astype(filed.dtype))


@needs_cases
def test_coverage():
    assert len(CASES) == 1612
    assert REFUSED.keys() | ON_HOST.keys() <= CASES.keys()
    passing = CASES.keys() - REFUSED.keys() - set(MISTAKEN)
    assert len(passing) == 1592
    assert len(passing - ON_HOST.keys()) == 1584
