"""`max_error` under fp8 and int8, its move from fp16 to bf16, and what a build says of 8 bits."""

import math

import numpy as np
import pytest

import ingot
from layered_models import WIDTH, branches, convolutions, distance, matrix, node, picture, rows, serialized, types_of

each_precision = pytest.mark.parametrize("precision", ["fp8", "int8"])
each_device = pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])


def error_of(engine, model, inputs):
    return distance(engine.run(inputs)["y"], ingot.build(model, device="cpu").run(inputs)["y"])


def within(model, max_error, precision, device="reference", sample=None):
    sample = sample or rows(0)
    engine = ingot.build(model, device=device, precision=precision, level=0, samples=[sample], max_error=max_error)
    measured = engine.describe()["measured"]
    assert measured["error"] <= max_error
    assert measured["error"] == pytest.approx(error_of(engine, model, sample), rel=1e-2, abs=1e-6)
    return engine, measured


@pytest.mark.parametrize(
    ("count", "loud"), [(6, [1, 4]), (40, [7, 22, 23]), pytest.param(128, [3, 50, 51, 100], marks=pytest.mark.full)]
)
def test_the_layers_that_matter_are_kept_in_few_trials(count, loud):
    model = branches([1 if i in loud else 0.01 for i in range(count)])
    engine, measured = within(model, 0.009, "fp8+fp16")
    assert sorted(measured["kept_half"]) == sorted(f"layer{i}" for i in loud) and not measured["kept"]
    assert measured["builds"] <= 5 * math.ceil(math.log2(count)) + 4
    types = types_of(ingot.load(engine.to_bytes(), device="reference").describe())
    assert [types[f"layer{i}"] for i in range(count)] == ["fp16" if i in loud else "fp8" for i in range(count)]
    assert types_of(measured) == types


@each_device
def test_int8_keeps_nothing_under_a_loose_limit_and_more_as_it_tightens(device):
    model = branches([1, 0.3, 0.1, 0.03])
    kept = [len(within(model, limit, "int8+fp16", device)[1]["kept_half"]) for limit in (0.05, 2.5e-3, 1e-3)]
    assert kept[0] == 0 < kept[1] < kept[2]


@each_precision
def test_the_other_layers_move_to_fp16_when_bf16_is_too_coarse(precision, caplog):
    engine, measured = within(branches([1, 0.01]), 2e-3, precision)
    assert measured["precision"] == engine.describe()["options"]["precision"] == f"{precision}+fp16"
    assert measured["kept_half"] == ["layer0"] and f"is {precision}+fp16 in place of {precision}" in caplog.text


def test_nodes_go_to_fp32_when_16_bits_are_not_enough():
    engine, measured = within(branches([1, 1]), 1e-5, "fp8")
    assert measured["kept_half"] == ["layer0", "layer1"] and {"layer0", "layer1"} <= set(measured["kept"])
    assert set(types_of(engine.describe()).values()) == {"fp32"}


def test_a_model_of_open_shapes_reports_its_layers_at_the_samples():
    _, measured = within(convolutions((1, 3, "height", "width")), 0.2, "int8", sample=picture(0))
    assert list(types_of(measured).values()) == ["bf16", "int8", "int8", "bf16"]


def overflowing(count):
    """So many times, a product passes 65,504 and the next scales it back."""
    rng, nodes, weights, x = np.random.default_rng(0), [], {}, "x"
    for i in range(count):
        weights |= {f"a{i}": 300 * matrix(rng), f"b{i}": 300 * matrix(rng), f"c{i}": matrix(rng) / 9e4}
        nodes += [node("MatMul", [x, f"a{i}"], f"up{i}"), node("MatMul", [f"up{i}", f"b{i}"], f"high{i}")]
        nodes.append(node("MatMul", [f"high{i}", f"c{i}"], x := "y" if i == count - 1 else f"down{i}"))
    return serialized(nodes, weights, [24, WIDTH])


@each_device
@pytest.mark.filterwarnings("ignore:output 'y' holds NaN")
@pytest.mark.parametrize(
    ("count", "limit", "precision", "kept"), [(1, 0.02, "fp16", 1), (3, 0.02, "bf16", 0), (3, 3e-3, "fp16", 3)]
)
def test_fp16_gives_way_to_bf16_only_if_that_will_do_and_saves_several_nodes(
    count, limit, precision, kept, device, caplog
):
    engine, measured = within(overflowing(count), limit, "fp16", device)
    assert (engine.describe()["options"]["precision"], len(measured["kept"])) == (precision, kept)
    assert ("fp16 overflows on the samples, so the precision is bf16" in caplog.text) == (precision == "bf16")


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (1, 3, "height", "width")])
def test_a_build_says_once_that_convolutions_lack_samples(shape, caplog):
    options = {"device": "reference", "precision": "int8"}
    engine = ingot.build(convolutions(shape), **options)
    ingot.load(engine.to_bytes(), device="reference").run(picture(0))
    ingot.build(convolutions(shape), samples=[picture(0)], **options)
    ingot.build(convolutions(shape), keep_half="*", **options)
    assert caplog.text.count("stay in 16 bits for lack of samples") == 1


@pytest.mark.parametrize(
    ("where", "wider", "type"),
    [({"device": "cpu"}, "fp32", "fp32"), ({"device": "reference", "arch": "sm_86"}, "16 bits", "bf16")],
)
def test_a_build_says_once_that_the_device_has_no_fast_path(where, wider, type, caplog):
    engine = ingot.build(branches([1]), precision="fp8", samples=[rows(0)], max_error=1e-3, **where)
    assert caplog.text.count(f"has no fast path for fp8, so the engine runs in {wider}") == 1
    assert engine.describe()["measured"]["builds"]
    assert set(types_of(ingot.build(branches([1]), precision="fp8", **where).describe()).values()) == {type}


def test_a_pattern_that_keeps_nothing_is_named():
    with pytest.warns(ingot.IngotWarning, match="keep-half 'layer9' matches the name of no node"):
        ingot.build(branches([1]), device="cpu", precision="int8", keep_half="layer9")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_error": 0.1}, "needs `samples`"),
        ({"max_error": 0, "samples": [rows(0)]}, "above 0"),
        ({"max_error": math.nan, "samples": [rows(0)]}, "above 0"),
        ({"samples": rows(0)}, "a list of dicts"),
        ({"max_error": 0.1, "samples": [rows(0)], "arch": "sm_90"}, "error cannot be measured"),
    ],
)
def test_wrong_uses_are_explained(options, words):
    with pytest.raises(ingot.Error, match=words):
        ingot.build(branches([1]), device="cpu", precision="int8", **options)
