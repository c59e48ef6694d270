"""Building engines: precision, ranges, the timing cache, and engines that outlive their setting."""

import logging
import re
import subprocess
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ingot
from small_models import model_bytes

RANGE = {"x": ((1, 16, 8, 8), (1, 16, 32, 32), (1, 16, 64, 64))}
CONVOLUTIONS = """(float[1, 16, H, W] x) => (float[1, 16, H, W] y) {
    first = Conv<pads = [1, 1, 1, 1]>(x, w1)  r = Relu(first)
    second = Conv<pads = [1, 1, 1, 1]>(r, w2)  y = Add(second, x)
}"""
PRODUCT = "(float[N, K] x) => (float[N, M] y) { y = MatMul(x, w) }"


def with_weights(graph, **weights):
    model = onnx.load_from_string(model_bytes(graph))
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model.SerializeToString()


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def convolutions(seed=0):
    return with_weights(
        CONVOLUTIONS, w1=random(16, 16, 3, 3, seed=seed) / 12, w2=random(16, 16, 3, 3, seed=seed + 1) / 12
    )


def assert_right(engine, tolerance, size=(9, 13), seed=0):
    from onnx.reference import ReferenceEvaluator

    x = random(1, 16, *size)
    expected = ReferenceEvaluator(convolutions(seed)).run(None, {"x": x})[0]
    actual = engine.run({"x": x.astype(engine.inputs[0].dtype)})["y"]
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def work_done(engine):
    report = engine.describe()
    return report["tactics_timed"], report["kernels_compiled"]


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ingot.IngotWarning)
        yield


def test_a_warm_build_times_nothing_and_gives_the_same_bytes(device, tmp_path):
    options = {"device": device, "shapes": RANGE, "precision": "fp16", "cache": tmp_path / "new folder" / "é.cache"}
    cold = ingot.build(convolutions(), **options)
    ingot.build(convolutions(), **{**options, "shapes": {"x": (1, 16, 8, 8)}})  # tunes the first one's minimum
    warm, other_weights = ingot.build(convolutions(), **options), ingot.build(convolutions(7), **options)
    assert work_done(cold)[0] > 0
    assert work_done(warm) == work_done(other_weights) == (0, 0)
    assert warm.to_bytes() == cold.to_bytes()
    assert_right(other_weights, 2e-3, seed=7)
    assert work_done(ingot.build(convolutions(), **options, level=4))[0] > 0


def test_a_loaded_engine_times_and_compiles_nothing_across_its_range(device):
    built = ingot.build(convolutions(), device=device, shapes=RANGE, precision="fp16", cache="none")
    engine = ingot.load(built.to_bytes(), device=device)
    assert engine.describe()["steps"] == built.describe()["steps"]
    for size in [(8, 8), (32, 32), (64, 64), (9, 13), (16, 21), (21, 16), (30, 18), (12, 44), (63, 50)]:
        assert_right(engine, 2e-3, size)
    assert work_done(engine) == (0, 0)


def test_level_zero_times_nothing(device):
    engine = ingot.build(convolutions(), device=device, shapes=RANGE, precision="fp32", level=0, cache="none")
    assert work_done(engine)[0] == 0
    assert_right(engine, 1e-5)


def test_a_workspace_limit_picks_leaner_tactics(device):
    options = {"device": device, "shapes": RANGE, "precision": "fp32", "level": 0}
    usual = max(step["workspace_bytes"] for step in ingot.build(convolutions(), **options).describe()["steps"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = ingot.build(convolutions(), **options, workspace=0)
    lean = max(step["workspace_bytes"] for step in engine.describe()["steps"])
    assert lean <= usual
    assert [f"it takes {lean} bytes" in str(warning.message) for warning in caught] == [True] * (lean > 0)
    assert_right(engine, 1e-5)


def test_excluded_tactics_are_not_used(device, monkeypatch):
    def products(engine):
        return {step["tactic"] for step in engine.describe()["steps"] if step["kind"] == "product"}

    usual = products(ingot.build(convolutions(), device=device, shapes=RANGE, level=0))
    monkeypatch.setenv("INGOT_EXCLUDE_TACTICS", ",".join(usual))
    engine = ingot.build(convolutions(), device=device, shapes=RANGE, level=0)
    assert not usual & products(engine)
    assert_right(engine, 2e-3)
    with pytest.raises(ingot.Error, match="no tactic can run it"):
        ingot.build(convolutions(), device=device, shapes=RANGE, exclude_tactics="*")


def test_a_damaged_cache_is_replaced_and_a_foreign_file_is_left(tmp_path):
    cache = tmp_path / "timing.cache"
    options = {"device": "cpu", "shapes": RANGE, "cache": cache}
    ingot.build(convolutions(), **options)
    cache.write_bytes(cache.read_bytes()[:-3])
    with pytest.warns(ingot.IngotWarning, match="damaged"):
        assert work_done(ingot.build(convolutions(), **options))[0] > 0
    assert work_done(ingot.build(convolutions(), **options)) == (0, 0)
    cache.write_bytes(b"someone else's")
    with pytest.warns(ingot.IngotWarning, match="not an Ingot timing cache"):
        assert_right(ingot.build(convolutions(), **options), 1e-5)
    assert cache.read_bytes() == b"someone else's"
    with pytest.warns(ingot.IngotWarning, match="not saved"):
        ingot.build(convolutions(), **{**options, "cache": cache / "under a file"})


def test_the_default_cache_is_in_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    ingot.build(convolutions(), device="cpu", shapes=RANGE)
    assert (tmp_path / ".cache/ingot/timing.cache").exists()


def test_concurrent_builds_merge_their_timings(cli, tmp_path):
    model, cache, sides = tmp_path / "m.onnx", tmp_path / "shared.cache", range(8, 14)
    model.write_bytes(convolutions())
    command = [cli.path, "build", model, "--device", "cpu", "--cache", cache]
    builds = [subprocess.Popen([*command, "--shape", f"1x16x{n}x{n}", "-o", tmp_path / f"{n}.engine"]) for n in sides]
    assert [build.wait() for build in builds] == [0] * len(sides)
    for n in sides:
        assert work_done(ingot.build(model, device="cpu", shapes={"x": (1, 16, n, n)}, cache=cache)) == (0, 0)


def test_a_cancelled_build_keeps_its_timings(tmp_path):
    options = {"device": "cpu", "shapes": RANGE, "cache": tmp_path / "timing.cache"}
    with pytest.raises(ingot.Error, match="cancelled"):
        ingot.build(convolutions(), **options, progress=lambda phase, done, _: phase != "tuning" or done < 2)
    rest = work_done(ingot.build(convolutions(), **options))[0]
    assert 0 < rest < work_done(ingot.build(convolutions(), **{**options, "cache": "none"}))[0]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("count", [1025, 1_200_025])
def test_narrowing_rounds_every_kind_of_value_to_nearest_even(precision, count):
    bits = np.random.default_rng(0).integers(0x32000000, 0x477FF000, count, np.uint32)
    bits[::3] &= 0xFFFFF000  # ties in fp16
    bits[::7] &= 0xFFFF8000  # ties in bf16
    bits[::2] |= 0x80000000
    w, eye = bits.view(np.float32).reshape(25, -1), np.eye(25, dtype=np.float32)
    w[0, :4] = np.inf, -np.inf, np.nan, 0
    engine = ingot.build(with_weights(PRODUCT, w=w), device="cpu", precision=precision, shape="25x25", level=0)
    narrow = np.float16 if precision == "fp16" else onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    with pytest.warns(ingot.IngotWarning, match="holds NaN or infinity"):
        y = engine.run({"x": eye})["y"]
    expected = w.astype(narrow).astype(w.dtype)
    expected[1:, :3] = np.nan  # zero times the first row's infinities and NaN
    np.testing.assert_array_equal(y, expected)
    assert len(engine.to_bytes()) < 2 * count + 2000


def test_a_weight_that_does_not_fit_is_named_with_a_remedy_that_works(device):
    w = np.eye(24, dtype=np.float32) * 70000
    model, options = with_weights(PRODUCT, w=w), {"device": device, "precision": "fp16", "shapes": {"x": (24, 24)}}
    with pytest.warns(ingot.IngotWarning, match="do not fit in float16") as caught:
        ingot.build(model, **options, level=0)
    assert re.match(r"weight 'w' .* --keep-fp32 'y'", str(caught[0].message))
    engine = ingot.build(model, **options, keep_fp32="y")
    np.testing.assert_allclose(engine.run({"x": np.eye(24, dtype=np.float32)})["y"], w, rtol=1e-3)
    with pytest.warns(ingot.IngotWarning, match="'z.' matches the name of no node"):
        ingot.build(model, **options, keep_fp32=["y", "z*"])


@pytest.mark.parametrize("side", [24, 600])
def test_a_computed_constant_that_does_not_fit_is_named(device, side):
    graph = "(float[N, K] x) => (float[N, M] y) { squared = Mul(w, w)  y = MatMul(x, squared) }"
    options = {"device": device if device == "cuda" else "reference", "precision": "fp16", "level": 0}
    eye = np.eye(side, dtype=np.float32)
    ingot.build(with_weights(graph, w=250 * eye), **options, shapes={"x": (8, side)})
    with pytest.warns(ingot.IngotWarning, match="a constant of the matmul .* of 'y' .* do not fit in float16"):
        ingot.build(with_weights(graph, w=260 * eye), **options, shapes={"x": (8, side)})


def test_io_type_changes_all_float_tensors_or_the_named_ones(device):
    engine = ingot.build(convolutions(), device=device, shapes=RANGE, precision="fp16", io_type="fp16")
    engine = ingot.load(engine.to_bytes(), device=device)
    assert engine.inputs + engine.outputs == [("x", "float16", (1, 16, -1, -1)), ("y", "float16", (1, 16, -1, -1))]
    assert_right(engine, 2e-3)
    engine = ingot.build(convolutions(), device=device, io_type=["fp16", "x=fp32"])
    assert (engine.inputs[0].dtype, engine.outputs[0].dtype) == ("float32", "float16")
    with pytest.raises(ingot.Error, match="io-type: there is no tensor 'z'"):
        ingot.build(convolutions(), device=device, io_type="z=fp16")


def test_an_engine_is_tuned_again_with_its_own_options(device):
    old = ingot.build(convolutions(), device="reference", shapes=RANGE, precision="fp16", level=0).to_bytes()
    direct = ingot.build(convolutions(), device=device, shapes=RANGE, precision="fp16", level=2)
    assert ingot.build(old, device=device, level=2).to_bytes() == direct.to_bytes()
    with pytest.warns(ingot.IngotWarning, match="already rounded to float16"):
        engine = ingot.build(old, device=device, precision="fp32", shape="1x16x9x13")
    assert engine.inputs[0].shape == (1, 16, 9, 13)
    assert_right(engine, 1e-3)


@pytest.mark.parametrize("direction", ["to", "from"])
def test_an_engine_crosses_devices_with_one_notice(device, direction, caplog):
    other = "cpu" if device == "cuda" else "reference"
    builder, runner = (other, device) if direction == "to" else (device, other)
    stored = ingot.build(convolutions(), device=builder, shapes=RANGE, precision="fp16").to_bytes()
    with caplog.at_level(logging.WARNING, "ingot"):
        assert_right(ingot.load(stored, device=builder), 2e-3)
        assert not caplog.messages
        assert_right(ingot.load(stored, device=runner), 2e-3)
    assert ["tunes it again" in message for message in caplog.messages] == [True]


def test_stored_kernels_can_be_ignored():
    if not any(check["found"] for check in ingot.doctor()["checks"] if "nvrtc" in check["name"].lower()):
        pytest.skip("needs NVRTC")
    model = model_bytes("(float[64] x) => (float[64] y) { y = Tanh(x) }")
    built = ingot.build(model, arch="sm_90", cache="none")
    stored = built.to_bytes()
    assert work_done(ingot.load(stored, arch="sm_90")) == (0, 0)
    distrusting = ingot.load(stored, arch="sm_90", trust_kernels=False)
    assert work_done(distrusting) == work_done(built) != (0, 0)
    with pytest.raises(ingot.Error, match="cannot run"):
        distrusting.run({"x": np.zeros(64, np.float32)})


def test_an_engine_needs_neither_its_model_nor_its_file_afterwards(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(convolutions())
    built = ingot.build(path, device="cpu")
    built.save(path)
    loaded = ingot.load(path, device="cpu")
    path.write_bytes(b"")
    assert_right(built, 1e-5)
    assert_right(loaded, 1e-5)


PAIR = "(float[N, 3] a, float[N, 3] b, float[K] c) => (float[N, 3] y, float[K] z) { y = Add(a, b)  z = Neg(c) }"


def test_ranges_reach_other_inputs_by_axis_name_and_by_glob():
    named = ingot.build(model_bytes(PAIR), device="cpu", shape=["1x3:2x3:4x3", "c=5"])
    assert named.ranges[0]["b"] == ((1, 3), (2, 3), (4, 3))
    assert [output.shape for output in named.outputs] == [(-1, 3), (5,)]
    globbed = ingot.build(model_bytes(PAIR), device="cpu", shape=["*=2x3", "c=5"])
    assert [tensor.shape for tensor in globbed.inputs] == [(2, 3), (2, 3), (5,)]


def test_shapes_must_lie_in_one_range_together():
    engine = ingot.build(model_bytes(PAIR), device="cpu", shape=["a=1x3", "c=1", "a=2x3", "c=2"])

    def run(rows, length):
        return engine.run({"a": random(rows, 3), "b": random(rows, 3), "c": random(length)})

    assert run(2, 2)["z"].shape == (2,)
    with pytest.raises(ingot.Error, match="no one range"):
        run(2, 1)
    with pytest.raises(ingot.Error, match="outside each of the engine's ranges: 1x3 to 1x3, 2x3 to 2x3"):
        run(3, 1)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("d=1", "there is no input 'd'; the inputs are 'a', 'b', 'c'"),
        ("a=1x4", r"declares the shape \?x3, which does not admit 1x4"),
        (["a=1x3", "a=2x3", "a=3x3", "c=1", "c=2"], "input 'c' has 2 shape ranges; give it one, or all 3"),
    ],
)
def test_wrong_ranges_are_named(shape, message):
    with pytest.raises(ingot.Error, match=message):
        ingot.build(model_bytes(PAIR), device="cpu", shape=shape)


@pytest.mark.parametrize(
    ("target", "shape", "advice"),
    [
        ([0, 8, 8], "1x32:2x64:4x64", "minimum .*'split'.*; axis 1 of 'x' works only at 64, which the export baked in"),
        ([0, -1, 8], "1x32:2x64:4x100", "maximum .*'split'.*; axis 1 of 'x' works at 64 and in steps of 8 from there$"),
    ],
)
def test_a_baked_in_size_is_named_with_the_sizes_that_work(target, shape, advice):
    graph = "(float[B, T] x) => (float[B, G, 8] y) { split = Reshape(x, target)  y = Neg(split) }"
    with pytest.raises(ingot.Error, match=advice) as refusal:
        ingot.build(with_weights(graph, target=np.array(target)), device="cpu", shape=shape)
    assert "axis 0" not in str(refusal.value)


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.full)])
def test_weights_are_shared_and_masks_are_freed_over_many_shapes(device, count):
    graph = """(float[N, 64] x) => (float[N, 64] y) {
        rows = Shape<end = 1>(x)  square = Concat<axis = 0>(rows, rows)
        ones = ConstantOfShape<value = float[1] {1}>(square)  mask = Trilu<upper = 0>(ones)
        projected = MatMul(x, w)  y = MatMul(mask, projected)
    }"""
    w = random(64, 64)
    shapes = {"x": ((2, 64), (64, 64), (count + 1, 64))}
    engine = ingot.build(with_weights(graph, w=w), device=device, precision="fp32", shapes=shapes, level=0)
    at_rest = engine.describe()["constant_bytes"]
    for rows in range(count + 1, 1, -1):
        x = random(rows, 64)
        np.testing.assert_allclose(engine.run({"x": x})["y"], np.cumsum(x @ w, 0), atol=2e-2)
    # The 64 plans that remain are those of the smallest shapes, with a mask each, perhaps packed a second time.
    assert engine.describe()["constant_bytes"] <= at_rest + 2 * sum(4 * (n + 32) ** 2 for n in range(2, 66))
    assert engine.memory_bytes < 4 << 20


def test_the_arena_is_no_larger_than_what_is_alive_at_once():
    """Placed largest first, the two narrow values would both lie above the wide ones."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[65536,8] x, float[8,24] p, float[24,16] q, float[16,16] r, float[16,24] s, float[24,8] t)
        => (float[65536,8] y) {
            a = MatMul(x, p)  b = MatMul(a, q)  c = MatMul(b, r)  d = MatMul(c, s)  y = MatMul(d, t)
        }""")
    engine = ingot.build(model.SerializeToString(), device="reference")
    assert engine.describe()["arena_bytes"] == 65536 * (24 + 16) * 4
