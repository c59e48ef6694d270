"""An engine file holds the weights of its 8-bit layers as codes. A refittable one, in 16 bits, is the yardstick."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import ingot
from conftest import ROOT
from layered_models import (
    ROWS,
    WIDTH,
    branches,
    convolutions,
    distance,
    matrix,
    node,
    picture,
    rows,
    serialized,
    types_of,
)
from tactics import architecture, has_fp8

each_precision = pytest.mark.parametrize("precision", ["fp8", "int8"])


def saved_bytes(model, inputs, precision, device="reference", within=1e-6, **options):
    """How much smaller the weights are than in 16 bits, once it is checked that the answers are the same."""
    if device == "cuda" and precision == "fp8" and not has_fp8(architecture()):
        pytest.skip("this card has no FP8")
    options |= {"device": device, "precision": precision, "level": 0}
    coded, wide = ingot.build(model, **options), ingot.build(model, refittable=True, **options)
    loaded = ingot.load(coded.to_bytes(), device=device)
    found = loaded.run(inputs)["y"]
    assert np.array_equal(found, coded.run(inputs)["y"]) and not loaded.describe()["kernels_compiled"]
    assert distance(found, wide.run(inputs)["y"]) < within
    return wide.describe()["weight_bytes"] - loaded.describe()["weight_bytes"]


def saving(rows, columns, vectors):
    return rows * columns - 4 * vectors


def around(nodes, weights, width=WIDTH):
    """Puts nodes from "in" to "out" between a first and a last layer."""
    rng = np.random.default_rng(1)
    first = [node("MatMul", ["x", "w_first"], "first"), node("Tanh", ["first"], "in")]
    weights = {"w_first": matrix(rng), "w_last": matrix(rng, width)} | weights
    return serialized([*first, *nodes, node("MatMul", ["out", "w_last"], "y")], weights, [ROWS, WIDTH])


@each_precision
def test_linear_layers_are_stored_as_codes(precision, any_device):
    stored = 0 if (any_device, precision) == ("cpu", "fp8") else 3
    assert saved_bytes(branches([1] * 3), rows(0), precision, any_device) == stored * saving(WIDTH, WIDTH, WIDTH)


@each_precision
@pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_convolutions_are_stored_as_codes_and_in_int8_with_a_factor_for_each_channel(precision, device):
    saved = saved_bytes(convolutions(), picture(0), precision, device, samples=[picture(1)])
    assert saved == 2 * saving(32, 32 * 9, 32 if precision == "fp8" else 64)


@pytest.mark.parametrize(
    ("dtype", "precision", "vectors", "within"),
    [
        (TensorProto.FLOAT16, "fp8", 32, 1e-6),
        (TensorProto.BFLOAT16, "fp8", 32, 1e-6),
        # The same codes, under scales that have been rounded to fp16. That moves a few of the next layer's inputs.
        (TensorProto.FLOAT16, "int8", 64, 5e-3),
        (TensorProto.BFLOAT16, "int8", None, 1e-6),
    ],
)
def test_weights_that_the_model_has_in_16_bits(dtype, precision, vectors, within):
    model, options = convolutions(dtype=dtype), {"io_type": "fp32", "samples": [picture(1)], "within": within}
    assert saved_bytes(model, picture(0), precision, **options) == (2 * saving(32, 32 * 9, vectors) if vectors else 0)


@each_precision
def test_transposed_and_merged_weights_with_more_columns_than_one_piece(precision):
    rng = np.random.default_rng(2)
    nodes = [node("Gemm", ["in", "a"], "left", transB=1), node("MatMul", ["in", "b"], "right")]
    nodes.append(node("Concat", ["left", "right"], "out", axis=1))
    model = around(nodes, {"a": matrix(rng, WIDTH, 304).T, "b": matrix(rng, WIDTH, 528)}, 832)
    assert saved_bytes(model, rows(0), precision) == saving(WIDTH, 832, 832)


@each_precision
@pytest.mark.parametrize(
    "second",
    [
        [node("Gemm", ["again", "w"], "out", transB=1)],
        [node("MatMul", ["x", "w"], "early"), node("Tanh", ["early"], "gate"), node("Mul", ["again", "gate"], "out")],
        [node("ReduceSum", ["w"], "total"), node("Mul", ["again", "total"], "out")],
    ],
    ids=["along the other axis", "by a 16-bit layer", "by no layer"],
)
def test_weights_that_are_also_read_otherwise_keep_their_bits(precision, second):
    nodes = [node("MatMul", ["in", "w"], "inner"), node("Tanh", ["inner"], "again"), *second]
    model = around(nodes, {"w": matrix(np.random.default_rng(2))})
    assert types_of(ingot.build(model, device="reference", precision=precision).describe())["inner"] == precision
    assert saved_bytes(model, rows(0), precision) == 0


def test_the_weights_of_an_upsampled_convolution_keep_16_bits_as_its_taps_are_summed():
    rng = np.random.default_rng(0)
    sizes = {"w0": (128, 3, 1, 1), "w1": (32, 128, 3, 3), "w2": (3, 32, 1, 1)}
    weights = {name: rng.standard_normal(size) / 8 for name, size in sizes.items()} | {
        "twice": np.array([1, 1, 2, 2.0])
    }
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    nodes = [node("Conv", ["x", "w0"], "first"), node("Resize", ["first", "", "twice"], "large", **nearest)]
    nodes += [node("Conv", ["large", "w1"], "inner", pads=[1] * 4), node("Conv", ["inner", "w2"], "y")]
    model, options = serialized(nodes, weights, [1, 3, 8, 8]), {"samples": [picture(1)]}
    assert types_of(ingot.build(model, device="reference", precision="fp8", **options).describe())["inner"] == "fp8"
    assert saved_bytes(model, picture(0), "fp8", **options) == 0


@each_precision
def test_a_shape_with_too_few_rows_for_8_bits_reads_the_codes_as_floats(precision):
    model = branches([1] * 3, "rows")
    shapes = {"x": ((1, WIDTH), (ROWS, WIDTH), (ROWS, WIDTH))}
    engine = ingot.build(model, device="reference", precision=precision, shapes=shapes)
    right = ingot.build(model, device="cpu").run(rows(0, 2))["y"]
    assert 1e-3 < distance(engine.run(rows(0, 2))["y"], right) < 5e-2


@each_precision
@pytest.mark.filterwarnings("ignore:output 'y' holds NaN")
def test_a_weight_that_overflows_is_not_coded_as_a_number(precision):
    weights = matrix(np.random.default_rng(2))
    weights[3, 5] = 1e6
    model = around([node("MatMul", ["in", "w"], "out")], {"w": weights})
    with pytest.warns(ingot.IngotWarning, match="weight 'w' has values that do not fit in float16"):
        engine = ingot.build(model, device="reference", precision=f"{precision}+fp16")
    assert np.isnan(engine.run(rows(0))["y"]).all()


@each_precision
def test_building_again_keeps_the_codes_and_warns_if_they_are_widened(precision):
    options = {"device": "reference", "level": 0}
    first = ingot.build(convolutions(), precision=precision, samples=[picture(1)], **options)
    assert ingot.build(first.to_bytes(), **options).to_bytes() == first.to_bytes()
    with pytest.warns(ingot.IngotWarning, match="already rounded"):
        wider = ingot.build(first.to_bytes(), precision="bf16", **options)
    assert distance(wider.run(picture(0))["y"], first.run(picture(0))["y"]) < 0.1


def test_a_load_for_a_gpu_compiles_no_kernel():
    rng = np.random.default_rng(2)
    model = around([node("MatMul", ["in", "w"], "out")], {"w": matrix(rng, WIDTH, 2048)}, 2048)
    built = ingot.build(model, arch="sm_90", precision="fp8", level=0, cache="none")
    assert built.describe()["kernels_compiled"] and built.describe()["weight_bytes"] < 3.3 * WIDTH * 2048
    assert not ingot.load(built.to_bytes(), arch="sm_90").describe()["kernels_compiled"]


@each_precision
def test_the_kept_files_still_open(precision):
    engine = ingot.load(ROOT / "tests" / "data" / "engine" / f"{precision}.engine", device="reference")
    assert list(types_of(engine.describe()).values()) == ["bf16", precision, precision, "bf16"]
    right = ingot.build(convolutions(), device="cpu").run(picture(0))["y"]
    assert distance(engine.run(picture(0))["y"], right) < (0.1 if precision == "fp8" else 0.05)


def test_a_model_cannot_claim_to_hold_codes(tmp_path):
    model = onnx.load_from_string(branches([1]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    for key, value in {"stored": str(TensorProto.INT8), "scale_axis": "1"}.items():
        model.graph.initializer[1].external_data.add(key=key, value=value)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    found, right = (ingot.build(each, device="cpu").run(rows(0))["y"] for each in (tmp_path / "m.onnx", branches([1])))
    assert np.array_equal(found, right)
