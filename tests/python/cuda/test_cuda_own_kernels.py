"""Each of our tensor core kernels, in each of its modes, against PyTorch at every element of an awkward size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import ingot
import machine_code
from conftest import ROOT
from tactics import CARDS, architecture, assert_clean_under_the_sanitizer, prefer, skip_without_hardware_for


@dataclass
class Case:
    graph: str  # ONNX text
    inputs: dict  # shapes, by name
    weights: dict
    formula: Callable


def conv(channels, columns, size=(2, 37, 75), kernel=(3, 3), stride=1, dilation=1, pads=(1, 1, 1, 1)):
    attributes = f"strides=[{stride},{stride}], dilations=[{dilation},{dilation}], pads={list(pads)}"

    def formula(x, r, w, b, slope):
        y = F.conv2d(F.pad(x, (pads[1], pads[3], pads[0], pads[2])), w, b, stride, 0, dilation)
        return F.prelu(y, slope.flatten()) + r.permute(0, 3, 1, 2)

    spans = [n + pads[i] + pads[i + 2] - dilation * (kernel[i] - 1) for i, n in enumerate(size[1:])]
    return Case(
        f"c = Conv<{attributes}>(x, w, b)  a = PRelu(c, slope)  t = Transpose<perm=[0,3,1,2]>(r)  y = Add(a, t)",
        {"x": (size[0], channels, *size[1:]), "r": (size[0], *((n - 1) // stride + 1 for n in spans), columns)},
        {"w": (columns, channels, *kernel), "b": (columns,), "slope": (columns, 1, 1)},
        formula,
    )


def conv3d(channels, columns, size, kernel=(3, 3, 3), strides=(1, 1, 1), dilation=1, pads=(2, 1, 1, 0, 1, 1)):
    """The dilation is in time. The epilogue reads a value for each frame of each clip."""
    attributes = f"strides={list(strides)}, dilations=[{dilation},1,1], pads={list(pads)}"
    frames = (size[1] + pads[0] + pads[3] - dilation * (kernel[0] - 1) - 1) // strides[0] + 1

    def formula(x, r, w, b):
        padded = F.pad(x, [pads[i] for i in (2, 5, 1, 4, 0, 3)])
        return (F.conv3d(padded, w, b, strides, 0, (dilation, 1, 1)) + r).permute(0, 2, 3, 4, 1)

    return Case(
        f"c = Conv<{attributes}>(x, w, b)  a = Add(c, r)  y = Transpose<perm=[0,2,3,4,1]>(a)",
        {"x": (size[0], channels, *size[1:]), "r": (size[0], columns, frames, 1, 1)},
        {"w": (columns, channels, *kernel), "b": (columns,)},
        formula,
    )


def channels_last(case):
    graph = case.graph.replace("y = ", "z = ") + "  y = Transpose<perm=[0,2,3,1]>(z)"
    return Case(graph, case.inputs, case.weights, lambda **given: case.formula(**given).permute(0, 2, 3, 1))


def shuffle(channels, columns=12):
    return Case(
        'c = Conv<pads=[1,1,1,1]>(x, w, b)  y = DepthToSpace<blocksize=2, mode="CRD">(c)',
        {"x": (1, channels, 33, 131)},
        {"w": (columns, channels, 3, 3), "b": (columns,)},
        lambda x, w, b: F.pixel_shuffle(F.conv2d(x, w, b, padding=1), 2),
    )


def stored_one_by_one(channels, columns):
    """The sums go straight to 16 bits, one at a time."""
    return Case(
        "c = Conv<pads=[1,1,1,1]>(x, w, b)  y = MaxPool<kernel_shape=[2,2]>(c)",
        {"x": (1, channels, 37, 75)},
        {"w": (columns, channels, 3, 3), "b": (columns,)},
        lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, padding=1), 2, 1),
    )


def linear(rows, depth, columns):
    return Case(
        "m = MatMul(x, w)  a = Add(m, b)  s = Sigmoid(a)  y = Add(s, r)",
        {"x": (rows, depth), "r": (rows, columns)},
        {"w": (depth, columns), "b": (columns,)},
        lambda x, r, w, b: (x @ w + b).sigmoid() + r,
    )


def gated(rows, depth, columns):
    return Case(
        "m = MatMul(x, w)  a = Add(m, b)  s, g = Split<axis=1, num_outputs=2>(a)  e = Gelu(g)  y = Mul(s, e)",
        {"x": (rows, depth)},
        {"w": (depth, 2 * columns), "b": (2 * columns,)},
        lambda x, w, b: (x @ w + b)[:, :columns] * F.gelu((x @ w + b)[:, columns:]),
    )


def long_sum(rows, depth, columns, turn_left=False, turn_right=False):
    """Of two inputs, either of which may lie transposed."""
    turned = {"x": turn_left, "z": turn_right}
    shapes = {"x": (3, rows, depth), "z": (3, depth, columns)}
    turns = "  ".join(
        f"{n}t = Transpose<perm=[0,2,1]>({n})" if turn else f"{n}t = Identity({n})" for n, turn in turned.items()
    )
    return Case(
        f"{turns}  m = MatMul(xt, zt)  y = Add(m, r)",
        {n: (3, s[2], s[1]) if turned[n] else s for n, s in shapes.items()} | {"r": (rows, columns)},
        {},
        lambda x, z, r: (x.mT if turn_left else x) @ (z.mT if turn_right else z) + r,
    )


def attention(queries, keys, head, *, value=None, heads=(3, 3), causal=False, bias=False):
    inputs = {
        "q": (2, heads[0], queries, head),
        "k": (2, heads[1], keys, head),
        "v": (2, heads[1], keys, value or head),
    }
    return Case(
        f"y = Attention<is_causal={int(causal)}>(q, k, v{', m' * bias})",
        inputs | ({"m": (2, 1, queries, keys)} if bias else {}),
        {},
        lambda q, k, v, m=None: F.scaled_dot_product_attention(q, k, v, m, is_causal=causal, enable_gqa=True),
    )


def self_attention(length, heads, head):
    """Reads one tensor in place three times, and adds a residual."""

    def formula(x, r):
        q, k, v = (part.unflatten(2, (heads, head)).transpose(1, 2) for part in x.chunk(3, 2))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) + r

    return Case(
        "q, k, v = Split<axis=2, num_outputs=3>(x)"
        f" a = Attention<q_num_heads={heads}, kv_num_heads={heads}>(q, k, v)  y = Add(a, r)",
        {"x": (1, length, 3 * heads * head), "r": (1, length, heads * head)},
        {},
        formula,
    )


NARROW, TILED, ATTENTION = "cuda.hopper_narrow_conv", "cuda.hopper_product", "cuda.hopper_attention"
MMA_CONV, MMA_GEMM, MMA_NARROW, MMA_FEW = (f"cuda.mma_{kind}" for kind in ("conv", "gemm", "narrow_conv", "few_rows"))
CASES = [
    (f"{NARROW} slice=64 workers=2", channels_last(conv(64, 64))),
    (f"{NARROW} slice=48 workers=3", channels_last(conv(48, 48, size=(1, 301, 200)))),
    (f"{NARROW} slice=32 workers=2", channels_last(conv(192, 64))),
    (f"{NARROW} slice=56 workers=2", conv(3, 107, pads=(0, 2, 1, 0))),
    (f"{NARROW} slice=24 workers=3", conv(24, 24, size=(3, 1, 1))),
    (f"{NARROW} slice=16 workers=3", shuffle(40)),
    (f"{TILED} height=16 width=16 columns=128 cooperative=1 halo=1 lag=3", channels_last(conv(136, 160, (9, 67, 75)))),
    (f"{TILED} height=16 width=8 columns=256 cooperative=1 halo=1 cluster=2", channels_last(conv(128, 288))),
    (f"{TILED} height=8 width=16 columns=128 halo=1", conv(72, 50, (8, 70, 75), (3, 1), pads=(2, 0, 0, 0))),
    (f"{TILED} images=2 height=4 width=32 columns=160 cooperative=1", channels_last(conv(64, 320, stride=2))),
    (f"{TILED} height=8 width=8 columns=64 consumers=1", conv(24, 40, kernel=(5, 2), dilation=2)),
    (f"{TILED} width=128 columns=160 cluster=2", linear(40001, 328, 320)),
    (f"{TILED} width=128 columns=192 cooperative=1 lag=1", linear(30001, 64, 416)),
    (f"{TILED} width=64 columns=32 consumers=1", linear(201, 1020, 1316)),
    (f"{TILED} width=64 columns=96 consumers=1", linear(1, 8, 9)),
    (f"{TILED} width=128 columns=256 cooperative=1 cluster=2", gated(9001, 320, 1280)),
    (f"{TILED} width=128 columns=128", gated(777, 72, 44)),
    (f"{TILED} width=128 columns=160 resident=1", linear(30001, 320, 800)),
    (f"{TILED} width=64 columns=256 resident=1", gated(9001, 320, 1280)),
    (f"{TILED} height=8 width=16 columns=64 halo=1 resident=1", channels_last(conv(64, 96, (9, 67, 75)))),
    (f"{TILED} width=64 columns=64 consumers=1 occupancy=2", linear(20001, 200, 192)),
    (f"{TILED} images=2 height=8 width=8 columns=160 cooperative=1 splits=3", channels_last(conv(456, 320, (5, 7, 9)))),
    (f"{TILED} height=8 width=8 columns=64 consumers=1 halo=1 splits=8", conv(512, 100, (1, 7, 7))),
    (f"{TILED} width=128 columns=128 cooperative=1 splits=2", gated(201, 200, 160)),
    (f"{NARROW} slice=32 workers=3", channels_last(conv(120, 32))),
    ("cuda.hopper_wide_attention cluster=2", attention(321, 1001, 512)),
    ("cuda.hopper_wide_attention cluster=4", attention(70, 130, 256, heads=(4, 2))),
    ("cuda.hopper_wide_attention cluster=1", attention(1, 2, 384)),
    ("cuda.attention warps=5 rows=1 keys=80 stages=1 columns=32", attention(67, 67, 128, bias=True)),
    ("cuda.attention warps=1 rows=1 keys=16 stages=1", attention(16, 16, 64)),
    ("cuda.attention warps=1 rows=1 keys=16 stages=1", attention(3, 3, 512, causal=True)),
    ("cuda.attention warps=2 rows=1 keys=32 stages=1", attention(67, 67, 128, bias=True)),
    ("cuda.attention warps=4 rows=2 keys=80 stages=1", attention(333, 77, 64, heads=(4, 2))),
    ("cuda.attention warps=4 rows=1 keys=64 stages=2", attention(257, 257, 40, causal=True)),
    ("cuda.attention warps=8 rows=1 keys=64 stages=2", attention(130, 1001, 160, bias=True)),
    (f"{NARROW} slice=32 workers=2", channels_last(conv(32, 32, size=(5, 2, 8000)))),
    ("cuda.hopper_few_rows columns=96 splits=1 groups=1 shares=1", linear(130, 520, 2100)),
    ("cuda.hopper_few_rows columns=64 splits=2 groups=1 shares=0", linear(201, 2040, 700)),
    (f"{TILED} height=8 width=16 columns=64 cooperative=1 halo=1 resident=1", stored_one_by_one(48, 45)),
    (f"{ATTENTION} workers=3 keys=128", attention(450, 1001, 64, heads=(46, 2))),
    (f"{ATTENTION} workers=2 keys=128", attention(321, 257, 128)),
    (f"{ATTENTION} workers=3 keys=80", attention(200, 77, 40, value=104, heads=(100, 100))),
    (f"{ATTENTION} workers=2 keys=16", attention(1, 2, 8, heads=(1, 1))),
    (f"{ATTENTION} workers=3 keys=112", self_attention(197, 5, 72)),
    (f"{ATTENTION} workers=4 keys=64", attention(600, 130, 48, value=24, heads=(30, 30))),
    (f"{TILED} height=16 width=8 columns=96 halo=1 cluster=2", conv3d(96, 96, (3, 5, 37, 19))),
    (f"{TILED} height=8 width=8 columns=64 consumers=1 halo=1 splits=2", conv3d(128, 50, (2, 3, 7, 9), dilation=2)),
    (
        f"{TILED} images=2 height=8 width=8 columns=128 cooperative=1",
        conv3d(72, 136, (2, 9, 21, 17), strides=(2, 2, 1)),
    ),
    (f"{TILED} height=8 width=16 columns=32 halo=1 resident=1", conv3d(16, 32, (2, 6, 50, 75), (4, 2, 3), (3, 1, 1))),
    (f"{NARROW} slice=32 workers=2", conv3d(3, 32, (2, 7, 21, 40), strides=(2, 1, 1), dilation=2)),
    (f"{TILED} height=8 width=16 columns=96 halo=1", channels_last(shuffle(64, 96))),
    (f"{TILED} height=4 width=32 columns=64", conv(16, 16, (2, 37, 76), (7, 17), pads=(3, 8, 3, 8))),
    (f"{TILED} height=8 width=8 columns=32 consumers=1", conv(40, 3, kernel=(9, 9), pads=(4, 3, 4, 1))),
    (f"{MMA_CONV} blocks=4 columns=64 warps_m=8 width=32 chunk=16", channels_last(conv(64, 64, (9, 131, 75)))),
    (f"{MMA_CONV} blocks=4 columns=48 warps_m=8 chunk=16 resident=1", channels_last(conv(48, 96, (9, 131, 75)))),
    (f"{MMA_CONV} blocks=8 columns=32 warps_m=2 warps_n=2 chunk=16 occupancy=2", conv(3, 50, (30, 37, 75), (3, 1))),
    (f"{MMA_CONV} blocks=2 columns=32 warps_m=4 width=32 chunk=32", conv(120, 45, pads=(0, 2, 1, 0))),
    (f"{MMA_CONV} blocks=2 columns=16 warps_m=4 chunk=64", shuffle(72)),
    (f"{MMA_CONV} blocks=2 columns=32 warps_m=4 chunk=16", conv(24, 24, kernel=(5, 4), size=(3, 4, 2))),
    (f"{MMA_CONV} blocks=4 columns=32 warps_m=4 warps_n=2 chunk=16", conv3d(40, 96, (3, 5, 37, 19), dilation=2)),
    (f"{MMA_CONV} blocks=4 columns=48 warps_m=4 chunk=16", stored_one_by_one(48, 45)),
    (f"{MMA_GEMM} blocks=4 columns=64 warps_m=2 warps_n=4 width=128 chunk=32", linear(40001, 328, 320)),
    (f"{MMA_GEMM} blocks=4 columns=64 warps_m=2 warps_n=2 width=128 chunk=64 resident=1", gated(30001, 72, 172)),
    (f"{MMA_GEMM} blocks=1 columns=32 warps_m=2 warps_n=2 width=32 chunk=16 occupancy=2", gated(1, 8, 9)),
    (f"{MMA_GEMM} blocks=2 columns=48 warps_m=4 width=32 chunk=32", conv(24, 40, kernel=(5, 2), dilation=2)),
    (f"{MMA_GEMM} blocks=4 columns=32 warps_m=2 chunk=64", conv3d(72, 136, (2, 9, 21, 17), strides=(2, 2, 3))),
    (f"{MMA_NARROW} columns=16 warps_m=2 warps_n=4", channels_last(conv(64, 64, (9, 131, 75)))),
    (f"{MMA_NARROW} columns=16 warps_m=2 warps_n=3", channels_last(conv(48, 96, (3, 301, 200)))),
    (f"{MMA_NARROW} columns=32 warps_m=4 warps_n=2", conv(3, 107, pads=(0, 2, 1, 0))),
    (f"{MMA_NARROW} columns=16 warps_m=4 warps_n=2", conv(24, 24, size=(3, 1, 1))),
    (f"{MMA_NARROW} columns=16 warps_m=4 warps_n=1", shuffle(56)),
    (f"{MMA_FEW} blocks=2 columns=32 warps=8", linear(201, 2040, 700)),
    (f"{MMA_FEW} blocks=1 columns=16 warps=4", linear(1, 8, 9)),
    (f"{MMA_FEW} blocks=2 columns=64 warps=4", gated(67, 520, 172)),
    ("cuda.attention warps=8 rows=2 keys=16 stages=2 split=4", attention(321, 1001, 512)),
    ("cuda.attention warps=8 rows=1 keys=16 stages=1 split=4", attention(70, 300, 392, value=504, causal=True)),
    ("cuda.attention warps=8 rows=1 keys=32 stages=1 split=2", attention(70, 130, 256, heads=(4, 2), bias=True)),
    ("cuda.mma_split_k blocks=2", long_sum(45, 5000, 72)),
    ("cuda.mma_split_k blocks=4", long_sum(104, 30008, 13, turn_left=True, turn_right=True)),
]
# The cards that have too little shared memory for a case.
TOO_SMALL = {CASES[index][0]: {"sm_75"} for index in (53, 54, 57, 66, 74)}
TOO_SMALL[CASES[34][0]] = {"sm_75", "sm_86", "sm_89", "sm_120"}
each_case = pytest.mark.parametrize(("choice", "case"), CASES, ids=[choice for choice, _ in CASES])


def build(choice, case, dtype, monkeypatch, **options):
    """An engine whose one product runs as `choice` says, with its weights."""
    precision = "fp16" if dtype == torch.float16 else "bf16"
    skip_without_hardware_for(choice, precision, options.get("arch"))
    if (options.get("arch") or architecture()) in TOO_SMALL.get(choice, ()):
        pytest.skip("needs more shared memory than this card has")
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) for name, shape in case.weights.items()}
    if weights:
        weights["w"] = (weights["w"] * (len(weights["b"]) / weights["w"].numel()) ** 0.5).to(dtype).float()
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in case.inputs.items())
    header = '<ir_version: 10, opset_import: ["": 23]>'
    model = onnx.parser.parse_model(f"{header} case ({declared}) => (float[] y) {{ {case.graph} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value.numpy(), name) for name, value in weights.items())
    prefer(choice, monkeypatch)
    engine = ingot.build(model.SerializeToString(), device="cuda", precision=precision, level=0, **options)
    (product,) = (step for step in engine.describe()["steps"] if step["kind"] == "product")
    assert f"{product['tactic']} {product['config']}" == choice
    return engine, weights


@pytest.mark.parametrize("index", [5, 15, 25, 28, 41, 47])
def test_compiles_without_a_gpu(index, monkeypatch):
    engine, _ = build(*CASES[index], torch.float16, monkeypatch, arch="sm_90")
    assert not any(step["on_host"] for step in engine.describe()["steps"])


@pytest.mark.gpu
@pytest.mark.parametrize("choice", [f"{MMA_NARROW} columns=16 warps_m=2 warps_n=2", CASES[56][0]])
def test_a_run_of_convolutions_goes_forwards_and_backwards(choice, monkeypatch):
    torch.manual_seed(0)
    x, w = (torch.randn(shape).half() for shape in ((3, 32, 101, 75), (32, 32, 3, 3)))
    layer = "Conv<pads=[2,1,1,0]>"
    header = '<ir_version: 10, opset_import: ["": 23]> g (float16[3,32,101,75] x) => (float16[] y)'
    model = onnx.parser.parse_model(f"{header} {{ a = {layer}(x, w)  b = Relu(a)  y = {layer}(b, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array((w / 16).numpy(), "w"))
    prefer(choice, monkeypatch)
    engine = ingot.build(model.SerializeToString(), device="cuda", level=0)
    assert [step["tactic"] for step in engine.describe()["steps"][-2:]] == [choice.split()[0]] * 2
    expected = x.double()
    for last in (False, True):
        expected = F.conv2d(F.pad(expected.relu() if last else expected, (1, 0, 2, 1)), w.double() / 16)
    np.testing.assert_allclose(engine.run({"x": x.numpy()})["y"], expected, rtol=0, atol=2e-3 * expected.abs().max())


ONE_FOR_EACH_KERNEL = [29, 59, 67, 71, 75]


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(
    "index",
    [
        pytest.param(index, marks=() if index in ONE_FOR_EACH_KERNEL else pytest.mark.full)
        for index, (choice, _) in enumerate(CASES)
        if "hopper" not in choice
    ],
)
def test_fits_other_cards_without_spilling(index, arch, monkeypatch):
    engine, _ = build(*CASES[index], torch.float16, monkeypatch, arch=arch)
    assert {machine_code.local_bytes(code) for code in machine_code.modules(engine.to_bytes())} == {0}


@pytest.mark.gpu
@pytest.mark.parametrize("index", [56, 64, 67, 68])
def test_sums_in_fp16_differ_and_stay_close(index, monkeypatch):
    choice, case = CASES[index]
    engines = [build(choice, case, torch.float16, monkeypatch, accumulate=kind) for kind in ("fp32", "fp16")]
    inputs = {name: torch.randn(shape).half().float() for name, shape in case.inputs.items()}
    expected = case.formula(**{name: value.double() for name, value in (inputs | engines[0][1]).items()}).numpy()
    exact, rounded = (engine.run({name: x.numpy() for name, x in inputs.items()})["y"] for engine, _ in engines)
    assert not np.array_equal(exact, rounded)
    np.testing.assert_allclose(rounded, expected, rtol=0, atol=2e-3 * np.abs(expected).max())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["animejanai_compact_2x", "animejanai_span_2x"])
def test_trained_upscalers_keep_55_db_with_sums_in_fp16(name, trained_model, monkeypatch):
    if architecture() == "sm_90":
        monkeypatch.setenv("INGOT_ACT_AS", "sm_86")
    picture = np.asarray(Image.open(ROOT / "examples/demo/picture.png").convert("RGB"), np.float32) / 255
    x = np.tile(picture.transpose(2, 0, 1)[None], (2, 2))
    options = {"device": "cuda", "io_type": "fp32", "level": 0, "shapes": {"input": x.shape}}
    exact = ingot.build(trained_model(name), precision="fp32", **options).run({"input": x})["output"]
    engine = ingot.build(trained_model(name), accumulate="fp16", exclude_tactics="cudnn.*,cublas.*", **options)
    decibels = -10 * np.log10(np.mean((engine.run({"input": x})["output"] - exact) ** 2))
    print(f"{name}: {decibels:.1f} dB")
    assert decibels > 55


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)], ids=["fp16", "bf16"])
def test_matches_at_every_element_with_the_same_bits_each_run(choice, case, dtype, tolerance, monkeypatch):
    engine, weights = build(choice, case, dtype, monkeypatch)
    inputs = {name: torch.randn(shape).to(dtype).float() for name, shape in case.inputs.items()}
    expected = case.formula(**{name: value.double() for name, value in (inputs | weights).items()}).numpy()
    first, *later = (engine.run({name: value.numpy() for name, value in inputs.items()})["y"] for _ in range(3))
    np.testing.assert_allclose(first, expected, rtol=0, atol=tolerance * np.abs(expected).max() / 2)
    assert all(np.array_equal(first, again) for again in later)


# How the keys' first element, which every query weighs positively, runs along the sequence.
SCORE_COURSES = {
    "rising": lambda at: at * 8,
    "rising slowly": lambda at: at / 16,
    "falling": lambda at: -at,
    "far below zero": lambda at: at * 0 - 4096,
    "late peak": lambda at: (at == 517) * 96,
    "huge": lambda at: (at % 251 == 250) * 60000,
    "minus infinity first": lambda at: torch.where(at < 300, -torch.inf, -2048),
    "one NaN": lambda at: torch.where(at == 400, torch.nan, 0),
}


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:output 'y' holds NaN")
@pytest.mark.parametrize("course", SCORE_COURSES)
@pytest.mark.parametrize(
    ("choice", "head"),
    [
        (f"{ATTENTION} workers=3 keys=128", 64),
        ("cuda.hopper_wide_attention cluster=1", 256),
        ("cuda.attention warps=4 rows=1 keys=64 stages=2", 64),
        ("cuda.attention warps=8 rows=1 keys=16 stages=1 split=4", 512),
    ],
)
def test_a_running_softmax_follows_any_scores(choice, head, course, monkeypatch):
    case = attention(100, 700, head)
    engine, _ = build(choice, case, torch.float16, monkeypatch)
    q, k, v = (torch.randn(shape).half().float() for shape in case.inputs.values())
    q[..., 0] = torch.randint(1, 3, q.shape[:3]) * (16384 if course == "huge" else 1)
    k[..., 0] = SCORE_COURSES[course](torch.arange(700.0))
    if course == "huge":  # fp32 would round the rest of each score away
        q[..., 1:] = 0
    expected = ((q.double() @ k.double().mT / head**0.5).softmax(-1) @ v.double()).numpy()
    found = engine.run({"q": q.numpy(), "k": k.numpy(), "v": v.numpy()})["y"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * np.nan_to_num(np.abs(expected)).max())


@pytest.mark.gpu
@pytest.mark.full
@each_case
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_is_clean_under_the_sanitizer(choice, case, tool, cli, tmp_path, monkeypatch):
    engine, _ = build(choice, case, torch.float16, monkeypatch)
    inputs = {name: np.ones(shape, np.float32) for name, shape in case.inputs.items()}
    assert_clean_under_the_sanitizer(tool, engine, inputs, cli, tmp_path)
