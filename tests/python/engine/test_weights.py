"""Weights that change after a build: refitting, and borrowing."""

import numpy as np
import onnx.parser
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F

import ingot
from small_models import model_bytes

DEVICES = ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPES = {"w": (96, 200), "b": (200,), "gain": (), "v": (200, 8)}


def weights(seed):
    generator = np.random.default_rng(seed)
    return {name: np.asarray(generator.normal(0, 0.1, shape), np.float32) for name, shape in SHAPES.items()}


def network(values):
    nodes = "m = MatMul(x, w)  a = Add(m, b)  r = Relu(a)  s = Mul(v, gain)  y = MatMul(r, s)"
    model = onnx.load_from_string(model_bytes(f"(float[4, 96] x) => (float[4, 8] y) {{ {nodes} }}"))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in values.items())
    return model.SerializeToString()


X = np.random.default_rng(9).normal(0, 1, (4, 96)).astype(np.float32)


def assert_computes(engine, values, tolerance=1e-5):
    expected = np.maximum(X @ values["w"] + values["b"], 0) @ (values["v"] * values["gain"])
    assert np.linalg.norm(engine.run({"x": X})["y"] - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_a_refit_gives_a_second_engine_and_tunes_nothing(device, precision, tolerance):
    first = weights(0) | {"b": np.zeros(200, np.float32), "gain": np.float32(1).reshape(())}  # as could be folded away
    engine = ingot.build(network(first), device=device, precision=precision, refittable=True, level=1)
    changed = {name: weights(1)[name] for name in ("b", "gain", "w")}
    other = engine.refit(changed | {"w": torch.from_numpy(changed["w"]).T.contiguous().T})
    assert_computes(engine, first, tolerance)
    del engine
    assert_computes(other, first | changed, tolerance)
    assert other.describe()["tactics_timed"] == 0
    again = ingot.load(other.to_bytes(), device=device).refit({"v": weights(2)["v"]})
    assert_computes(again, first | changed | {"v": weights(2)["v"]}, tolerance)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"u": np.zeros(3, np.float32)}, "no weight 'u'"),
        ({"w": np.zeros((200, 96), np.float32)}, "'w' is float32 200x96, but the engine takes float32 96x200"),
        ({"b": np.zeros(200)}, "'b' is float64"),
        ({"b": "text"}, "'b'"),
        ([1], "takes a dict"),
    ],
)
def test_wrong_weights_are_refused_and_change_nothing(given, message):
    engine = ingot.build(network(weights(0)), device="cpu", refittable=True, level=0)
    with pytest.raises(ingot.Error, match=message):
        engine.refit({"v": weights(1)["v"], **given} if isinstance(given, dict) else given)
    assert_computes(engine, weights(0))


def test_only_a_refittable_engine_is_refitted():
    with pytest.raises(ingot.Error, match="not refittable"):
        ingot.build(network(weights(0)), device="cpu", level=0).refit(weights(1))


def test_a_refit_may_not_change_an_outputs_shape():
    model = model_bytes("(float[6] x) => (float[A, B] y) <int64[2] to = {2, 3}> { y = Reshape(x, to) }")
    with pytest.raises(ingot.Error, match="shape of output 'y'"):
        ingot.build(model, device="cpu", refittable=True).refit({"to": np.array([3, 2])})


WRITERS = {
    "npz": lambda path, values: np.savez(path, **values),
    "safetensors": lambda path, values: safetensors.numpy.save_file(values, path, metadata={"format": "pt"}),
    "onnx": lambda path, values: path.write_bytes(network(values)),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_command_refits_in_place_or_leaves_the_file(suffix, cli, tmp_path):
    model, engine, given = tmp_path / "m.onnx", tmp_path / "m.engine", tmp_path / f"new weights.{suffix}"
    model.write_bytes(network(weights(0)))
    cli("build", model, "-o", engine, "--refittable", "--device", "cpu", "--level", "0")
    refit = ["refit", engine, "--weights", given, "-o", engine, "--device", "cpu"]
    WRITERS[suffix](given, weights(1) | {"b": np.zeros(1, np.float32)})
    assert "weight 'b'" in cli(*refit, status=1).stderr
    WRITERS[suffix](given, weights(1))
    whole = given.read_bytes()
    given.write_bytes(whole[: len(whole) // 2])
    assert given.name in cli(*refit, status=1).stderr
    assert_computes(ingot.load(engine, device="cpu"), weights(0))
    given.write_bytes(whole)
    cli(*refit)
    assert_computes(ingot.load(engine, device="cpu"), weights(1))


# ---- Borrowed weights ----

CONV = "c = Conv<pads=[1,1,1,1]{}>(x, w, b)  y = Relu(c)"
LINEAR = "t = Transpose(w)  m = MatMul(x, t)  a = Add(b, m)  y = Relu(a)"
PRODUCTS = {
    "cuda.hopper_product": (LINEAR, (2048, 512), (1024, 512), F.linear),
    "cuda.hopper_few_rows": (LINEAR, (40, 512), (256, 512), F.linear),
    "cuda.hopper_narrow_conv": (CONV.format(""), (1, 64, 96, 96), (64, 64, 3, 3), lambda *a: F.conv2d(*a, 1, 1)),
    "cuda.depthwise": (CONV.format(", group=64"), (1, 64, 40, 40), (64, 1, 3, 3), lambda *a: F.conv2d(*a, 1, 1, 1, 64)),
}


def borrowing(tactic, dtype, **options):
    nodes, x, w, _ = PRODUCTS[tactic]
    graph = f"({dtype}{list(x)} x, {dtype}{list(w)} w, {dtype}[{w[0]}] b) => ({dtype}[] y) {{ {nodes} }}"
    return ingot.build(model_bytes(graph), precision="fp16", borrow=["w", "b"], level=0, **options)


def product_of(engine):
    (product,) = (step for step in engine.describe()["steps"] if step["kind"] == "product")
    return product


@pytest.mark.parametrize("tactic", PRODUCTS)
def test_our_kernels_take_borrowed_weights_and_only_filters_are_copied(tactic):
    engine = borrowing(tactic, "float16", device="cuda", arch="sm_90")
    assert product_of(engine)["tactic"] == tactic
    copies = [step for step in engine.describe()["steps"] if step["output"]["shape"] == list(PRODUCTS[tactic][2])]
    assert len(copies) == (tactic == "cuda.hopper_narrow_conv") and engine.describe()["constant_bytes"] == 0


@pytest.mark.parametrize(
    ("tactic", "side", "groups"), [("winograd", 21, 1), ("winograd", 70, 1), ("depthwise", 21, 20)]
)
def test_the_cpus_kernels_pack_borrowed_filters_in_each_run(tactic, side, groups):
    x, w, b = torch.randn(1, 40, side, side), torch.empty(60, 40 // groups, 3, 3), torch.randn(60)
    inputs = f"float{list(x.shape)} x, float{list(w.shape)} w, float[60] b"
    model = model_bytes(f"({inputs}) => (float[] y) {{ {CONV.format(f', group={groups}')} }}")
    engine = ingot.build(model, device="cpu", borrow=["w", "b"], level=0)
    assert product_of(engine)["tactic"] == f"cpu.{tactic}"
    assert list(w.shape) not in [step["output"]["shape"] for step in engine.describe()["steps"]]
    for _ in range(2):
        expected = F.conv2d(x, w.normal_(), b, 1, 1, 1, groups).relu()
        assert (engine.run({"x": x, "w": w, "b": b})["y"] - expected).abs().max() <= 1e-4 * expected.max()


@pytest.mark.parametrize("dtype", ["float16", "float"], ids=["in place", "converted"])
@pytest.mark.parametrize("tactic", PRODUCTS)
def test_each_run_reads_the_borrowed_weights_as_they_are(tactic, dtype, device):
    """The runs are not waited for, so a kernel that fetched its weights too early would find the last run's."""
    _, x, w, formula = PRODUCTS[tactic]
    engine, kind = borrowing(tactic, dtype, device=device), getattr(torch, dtype)
    x, b, w = (torch.randn(shape, device=device).half().to(kind) for shape in (x, w[:1], w))
    expected = [formula(x.float(), sign * w.float(), b.float()).relu() for sign in (-1, 1)]
    found = []
    for run in range(40 if device == "cuda" else 2):
        w = w.neg_() if run % 8 else -w
        found.append(engine.run({"x": x, "w": w, "b": b})["y"])
    for run, y in enumerate(found):
        assert (y - expected[run % 2]).abs().max() <= 2e-3 * expected[run % 2].max()


@pytest.mark.gpu
@pytest.mark.parametrize("captures", [False, True], ids=["plain", "captured"])
@pytest.mark.parametrize("tactic", PRODUCTS)
def test_a_run_waits_for_the_engine_that_is_writing_its_weights(tactic, captures):
    """That engine's kernel lets the next one start early, and takes long enough for it to."""
    _, x, w, formula = PRODUCTS[tactic]
    writer = ingot.build(
        model_bytes(
            f"(float16{[200, *w]} v) => (float16[] w) <int64[1] a = {{0}}> {{ w = ReduceMax<keepdims=0>(v, a) }}"
        ),
        level=0,
    )
    engine = borrowing(tactic, "float16", device="cuda")
    x, b, w = (torch.randn(shape, device="cuda").half() for shape in (x, w[:1], w))
    sources, held = [(sign * w).expand(200, *w.shape).contiguous() for sign in (-1, 1)], torch.empty_like(w)

    def run():
        return [engine.run({"x": x, "b": b, **writer.run({"v": v}, outputs={"w": held})})["y"] for v in sources * 5]

    found = run()
    if captures:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = run()
        graph.replay()
    for y, v in zip(found, sources * 5, strict=True):
        expected = formula(x.float(), v[0].float(), b.float()).relu()
        assert (y - expected).abs().max() <= 2e-3 * expected.max()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "precision"), [("float16", "fp16"), ("bfloat16", "bf16"), ("float", "fp16")])
@pytest.mark.parametrize("shape", [(40, 24, 3, 3), (16, 1000, 2, 2), (24, 8, 4, 4), (136, 72, 1, 3)], ids=str)
def test_filters_are_repacked_exactly(shape, dtype, precision):
    """Small whole numbers make every sum exact."""
    size = [1, shape[1], 9, 9]
    graph = f"({dtype}{size} x, {dtype}{list(shape)} w) => ({dtype}[] y) {{ y = Conv<dilations=[2,2]>(x, w) }}"
    engine = ingot.build(model_bytes(graph), device="cuda", precision=precision, borrow="w", level=0)
    assert "cuda.deinterleave" in [step["tactic"] for step in engine.describe()["steps"]]
    x, w = (torch.randint(-1, 2, each).float() for each in (size, shape))
    y = engine.run({"x": x.to("cuda", getattr(torch, dtype)), "w": w.to("cuda", getattr(torch, dtype))})["y"]
    assert torch.equal(y.cpu(), F.conv2d(x, w, dilation=2).to(y.dtype))


def test_steps_on_weights_go_ahead_of_the_products_before_them():
    nodes = "a = Conv<pads=[1,1,1,1]>(x, w1)  b = Conv<pads=[1,1,1,1]>(a, w2)  y = Conv(b, w3)"
    inputs = ", ".join(f"float16[24,24,3,3] w{n}" for n in (1, 2, 3))
    model = model_bytes(f"(float16[1,24,6,6] x, {inputs}) => (float16[] y) {{ {nodes} }}")
    engine = ingot.build(model, device="reference", borrow="w*", level=0)
    assert [step["output"]["shape"] for step in engine.describe()["steps"][:3]] == [[24, 24, 3, 3]] * 3
    x, *filters = (torch.randn(each.shape).half() / 8 for each in engine.inputs)
    y = engine.run({"x": x, "w1": filters[0], "w2": filters[1], "w3": filters[2]})["y"]
    expected = F.conv2d(
        F.conv2d(F.conv2d(x.float(), filters[0].float(), padding=1), filters[1].float(), padding=1), filters[2].float()
    )
    assert (y - expected).norm() <= 2e-3 * expected.norm()


def padded_mlps(rows, count):
    """Layers of 180 channels are widened, so each run pads all their weights."""
    shapes = {"g": "180", "s": "180", "u": "180,360", "b": "360", "d": "360,180", "c": "180"}
    block = """n# = LayerNormalization(x#, wg#, ws#)  p# = MatMul(n#, wu#)  a# = Add(p#, wb#)  h# = Relu(a#)
        q# = MatMul(h#, wd#)  r# = Add(q#, wc#)  x@ = Add(x#, r#)"""
    nodes = " ".join(block.replace("#", str(n)).replace("@", str(n + 1)) for n in range(count))
    inputs = ", ".join(f"float16[{dims}] w{name}{n}" for n in range(count) for name, dims in shapes.items())
    ends = f"x0 = MatMul(x, wi)  {nodes}  y = MatMul(x{count}, wo)"
    return model_bytes(
        f"(float16[{rows},64] x, float16[64,180] wi, {inputs}, float16[180,64] wo) => (float16[] y) {{ {ends} }}"
    )


@pytest.mark.parametrize(("place", "rows"), [("reference", 5), pytest.param("cuda", 60000, marks=pytest.mark.gpu)])
def test_padded_weights_are_ready_in_time(place, rows):
    engine = ingot.build(padded_mlps(rows, 5), device=place, borrow="w*", level=0)
    for _ in range(3):
        feed = {each.name: torch.randn(each.shape).half() / (1 if each.name == "x" else 8) for each in engine.inputs}
        w = {name: x.float() for name, x in feed.items()}
        x = w["x"] @ w["wi"]
        for n in range(5):
            hidden = F.layer_norm(x, (180,), w[f"wg{n}"], w[f"ws{n}"]) @ w[f"wu{n}"] + w[f"wb{n}"]
            x = x + hidden.relu() @ w[f"wd{n}"] + w[f"wc{n}"]
        assert (engine.run(feed)["y"] - x @ w["wo"]).norm() <= 2e-3 * (x @ w["wo"]).norm()


def test_steps_on_weights_cut_no_run_apart():
    engine = ingot.build(padded_mlps(60000, 5), device="cuda", arch="sm_90", borrow="w*")
    assert [step["tactic"] for step in engine.describe()["steps"]].count("cuda.hopper_mlp") == 5


def test_borrowing_is_stored_and_names_inputs():
    engine = borrowing("cuda.depthwise", "float", device="cpu")
    assert ingot.load(engine.to_bytes(), device="cpu").describe()["options"]["borrow"] == ["w", "b"]
    with pytest.raises(ingot.Error, match="borrow 'w' matches no input"):
        ingot.build(network(weights(0)), device="cpu", borrow="w")


def adapted(rows, scale):
    """A layer with a LoRA. `scale` is the type of its input, or None for a scale of 1."""
    inputs = f"float16[{rows},4096] x, float16[4096,4096] w, float16[16,4096] wa, float16[4096,16] wb"
    nodes = " ".join(f"t{name} = Transpose({name})" for name in ("w", "wa", "wb"))
    nodes += " p = MatMul(x, tw)  a = MatMul(x, twa)  b = MatMul(a, twb)"
    scaled = "f = Cast<to=1>(b)  s = Cast<to=1>(ws)  m = Mul(f, s)  h = Cast<to=10>(m)" if scale else "h = Identity(b)"
    inputs += f", {scale} ws" if scale else ""
    return model_bytes(f"({inputs}) => (float16[] y) {{ {nodes}  {scaled}  y = Add(p, h) }}")


def test_the_first_change_of_an_adapters_scale_compiles_no_kernel(tmp_path):
    def compiles(model):
        phases = set()
        options = {"borrow": "w*", "cache": tmp_path / "cache", "progress": lambda phase, *_: phases.add(phase)}
        ingot.build(model, device="cuda", arch="sm_90", **options)
        return "compiling kernels" in phases

    assert [compiles(adapted(4096, scale)) for scale in (None, "double")] == [True, False]


def test_an_adapter_stays_apart_from_a_matrix_that_is_much_larger_than_its_rows():
    engine = ingot.build(adapted(4, None), device="reference", borrow="w*", level=0)
    assert [step["primitive"] for step in engine.describe()["steps"]].count("matmul") == 3


@pytest.mark.parametrize("place", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_padded_keys_are_skipped_only_while_a_borrowed_table_of_biases_is_modest(place):
    inputs = "float16[2,2,128,16] x, float16[2,1,1,128] padding, float16[4,2] wt, int64[128,128] wi"
    nodes = """r = Gather(wt, wi)  b = Transpose<perm=[2,0,1]>(r)  k = Transpose<perm=[0,1,3,2]>(x)  p = MatMul(x, k)
        s = Add(p, b)  m = Add(s, padding)  a = Softmax(m)  y = MatMul(a, x)"""
    engine = ingot.build(model_bytes(f"({inputs}) => (float16[] y) {{ {nodes} }}"), device=place, borrow="w*", level=0)
    assert [1, 1, 1, 1] in [step["output"]["shape"] for step in engine.describe()["steps"]]  # the table's bound
    x, is_padding = torch.randn(2, 2, 128, 16).half() / 2, torch.arange(128) >= 64
    feed = {"x": x, "padding": (-12288 * is_padding).half().repeat(2, 1, 1, 1), "wi": 3 * is_padding.repeat(128, 1)}
    for bias in 1, 12288:
        table = torch.tensor([[0, 0, 0, bias]] * 2).T.contiguous().half()
        added = table[feed["wi"]].permute(2, 0, 1).float() + feed["padding"]
        expected = F.scaled_dot_product_attention(*[x.float()] * 3, added, scale=1)
        assert (engine.run(feed | {"wt": table})["y"] - expected).norm() <= 5e-3 * expected.norm()
