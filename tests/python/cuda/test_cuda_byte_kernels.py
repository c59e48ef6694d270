"""Each kernel for 8-bit operands, against PyTorch on the same codes, at every element of an awkward size."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from bench import fp8_recipe

import ingot
import machine_code
from tactics import CARDS, architecture, assert_clean_under_the_sanitizer, has_fp8, prefer, skip_without_hardware_for

TYPES = {"fp8": ml_dtypes.float8_e4m3fn, "int8": np.int8, "uint8": np.uint8}
ZERO_POINTS = {"fp8": 0, "int8": 0, "uint8": 119}


@dataclass
class Case:
    x: tuple
    w: tuple
    attributes: dict = field(default_factory=dict)
    finish: str = "y = Relu(p)"
    formula: object = F.relu

    @property
    def convolves(self):
        return len(self.w) > 2

    def product(self, x, w):
        if not self.convolves:
            return x @ w
        pads = self.attributes.get("pads", [0])
        return (F.conv2d if x.ndim == 4 else F.conv3d)(x, w, None, self.attributes.get("strides", 1), pads[0])


def conv(channels, filters, size=(2, 37, 75), stride=1, **rest):
    rank = len(size) - 1
    attributes = {"pads": [1] * 2 * rank, "strides": [stride] * rank}
    if rank == 2 and filters % 8 == 0:
        rest = {"finish": "r = Relu(p)  y = Transpose<perm=[0,2,3,1]>(r)", "formula": lambda p: p.relu().movedim(1, 3)}
    return Case((size[0], channels, *size[1:]), (filters, channels, *[3] * rank), attributes, **rest)


def linear(rows, depth, columns, **rest):
    return Case((rows, depth), (depth, columns), **rest)


GATED = {
    "finish": "a, b = Split<axis=1, num_outputs=2>(p)  g = Sigmoid(b)  y = Mul(a, g)",
    "formula": lambda p: p.chunk(2, 1)[0] * p.chunk(2, 1)[1].sigmoid(),
}
# An epilogue with wide integers, which no product's kernel takes.
UNFUSED = {
    "finish": "z = Sub(p, p)  i = Cast<to=6>(z)  f = Cast<to=1>(i)  y = Add(p, f)",
    "formula": lambda p: p,
}
NARROW, TILED = "cuda.hopper_narrow_conv", "cuda.hopper_product"
CASES = {
    f"{NARROW} slice=64 workers=2": conv(64, 64),
    f"{NARROW} slice=32 workers=3": conv(176, 32),
    f"{NARROW} slice=48 workers=2": conv(3, 45),
    f"{TILED} height=16 width=16 columns=96 cooperative=1 halo=1 lag=3": conv(96, 96, (1, 3, 35, 41)),
    f"{TILED} height=8 width=16 columns=128 cluster=2": conv(320, 320, stride=2),
    f"{TILED} width=128 columns=256 cooperative=1 lag=1": linear(3001, 3088, 520),
    f"{TILED} width=128 columns=128": linear(1001, 328, 384, **GATED),
    "cuda.mma_conv blocks=4 columns=32 warps_m=2 warps_n=2 chunk=16": conv(96, 72),
    "cuda.mma_gemm blocks=4 columns=64 warps_m=2 warps_n=2 width=128 chunk=32": linear(1001, 528, 200),
    "cuda.mma_gemm blocks=2 columns=32 warps_m=4 chunk=32": conv(48, 40, (1, 3, 15, 21), 2, **UNFUSED),
    "cuda.mma_narrow_conv columns=16 warps_m=2 warps_n=4": conv(64, 64, (3, 131, 75)),
    "cublas.matmul fused=0": linear(333, 528, 208),
    "cuda.product_plain plain": conv(16, 5, (1, 9, 7)),
}
each_case = pytest.mark.parametrize(("choice", "kind"), [(choice, kind) for choice in CASES for kind in TYPES])


def codes(shape, kind, generator):
    values = generator.standard_normal(shape) * 40 + ZERO_POINTS[kind]
    return (values if kind == "fp8" else values.round().clip(np.iinfo(kind).min, np.iinfo(kind).max)).astype(
        TYPES[kind]
    )


def build(choice, kind, monkeypatch, **options):
    """An engine whose one product runs as `choice` says, its input, and the right result."""
    case, generator, arch = CASES[choice], np.random.default_rng(0), options.get("arch") or architecture()
    skip_without_hardware_for(choice, arch=arch)
    if (kind == "fp8" and not has_fp8(arch)) or (kind == "uint8" and "cublas" in choice):
        pytest.skip("no such product there")
    x, w = codes(case.x, kind, generator), codes(case.w, kind.lstrip("u"), generator)
    axis = 0 if case.convolves else 1
    scales = np.float32(generator.uniform(0.5, 1, case.w[axis]) / 40 * (case.w[axis] / w.size) ** 0.5)
    constants = {"w": w, "ws": scales, "xs": np.float32(1 / 32), "xz": np.array(ZERO_POINTS[kind], x.dtype)}
    attributes = ", ".join(f"{name}={value}" for name, value in case.attributes.items())
    declared = f"{'float8e4m3fn' if kind == 'fp8' else kind}{list(case.x)}"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]> case ({declared} x) => (float[] y) {{
        left = DequantizeLinear(x, xs, xz)  right = DequantizeLinear<axis={axis}>(w, ws)
        p = {f"Conv<{attributes}>" if case.convolves else "MatMul"}(left, right)  {case.finish} }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    prefer(choice, monkeypatch)
    engine = ingot.build(model.SerializeToString(), device="cuda", level=0, **options)
    (product,) = (step for step in engine.describe()["steps"] if step["kind"] == "product")
    assert f"{product['tactic']} {product['config']}" == choice
    assert product["inputs"][0]["dtype"] == x.dtype.name

    def right():
        weights = np.moveaxis(np.moveaxis(w.astype(np.float64), axis, -1) * scales, -1, axis)
        centred = (x.astype(np.float64) - ZERO_POINTS[kind]) / 32
        return case.formula(case.product(torch.tensor(centred), torch.tensor(weights))).numpy()

    return engine, x, right


@pytest.mark.gpu
@each_case
def test_matches_at_every_element_with_the_same_bits_each_run(choice, kind, monkeypatch):
    engine, x, right = build(choice, kind, monkeypatch)
    expected, (first, *later) = right(), (engine.run({"x": x})["y"] for _ in range(3))
    # Hopper's FP8 accumulators have 14 bits. Integers are exact.
    np.testing.assert_allclose(first, expected, rtol=0, atol=(5e-3 if kind == "fp8" else 2e-5) * np.abs(expected).max())
    assert all(np.array_equal(first, again) for again in later)


def compiled_cases():
    for index, choice in enumerate(CASES):
        for arch in ["sm_90"] if "hopper" in choice else CARDS if "mma" in choice else []:
            for kind in TYPES:
                quick = kind == ("fp8" if has_fp8(arch) else "int8") and index % 5 == 0
                yield pytest.param(choice, kind, arch, marks=() if quick else pytest.mark.full)


def assert_sound_code(engine):
    modules = list(machine_code.modules(engine.to_bytes()))
    assert {machine_code.local_bytes(code) for code in modules} == {0}
    for code in modules if machine_code.find_disassembler() else ():
        assert b"sm90_" not in code or not machine_code.early_uses(machine_code.disassemble(code))


@pytest.mark.parametrize(("choice", "kind", "arch"), list(compiled_cases()))
def test_compiles_without_spills_or_early_uses(choice, kind, arch, monkeypatch):
    assert_sound_code(build(choice, kind, monkeypatch, arch=arch)[0])


def build_attention(shapes, monkeypatch, **options):
    skip_without_hardware_for("hopper", arch=options.get("arch"))
    declared = ", ".join(f"float16{list(shape)} {name}" for name, shape in zip("qkv", shapes, strict=True))
    text = f'<ir_version: 10, opset_import: ["": 23]> g ({declared}) => (float16[] y) {{ y = Attention(q, k, v) }}'
    prefer("cuda.hopper_attention8 packed", monkeypatch)
    model = onnx.parser.parse_model(text).SerializeToString()
    engine = ingot.build(model, device="cuda", precision="fp8", level=0, **options)
    assert "cuda.hopper_attention8" in [step["tactic"] for step in engine.describe()["steps"]]
    return engine


ATTENTIONS = [
    [(2, 4, 1100, 128), (2, 2, 1283, 128), (2, 2, 1283, 128)],
    [(3, 7, 1031, 64), (3, 7, 1024, 64), (3, 7, 1024, 64)],
    [(1, 2, 1024, 72), (1, 2, 1025, 72), (1, 2, 1025, 40)],
    [(3, 16, 1100, 104), (3, 2, 1024, 104), (3, 2, 1024, 104)],  # several tiles of queries for each block
    [(5, 13, 1031, 64), (5, 1, 1024, 64), (5, 1, 1024, 64)],
]


def distance(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("shapes", ATTENTIONS[:2])
def test_attention_compiles_without_spills_or_early_uses(shapes, monkeypatch):
    assert_sound_code(build_attention(shapes, monkeypatch, arch="sm_90"))


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", ATTENTIONS)
def test_attention_follows_its_recipe(shapes, monkeypatch):
    torch.manual_seed(0)
    engine, given = build_attention(shapes, monkeypatch), [torch.randn(shape).half().cuda() for shape in shapes]
    first, again = (engine.run(dict(zip("qkv", given, strict=True)))["y"] for _ in range(2))
    assert distance(first, fp8_recipe.attention(*(x.float() for x in given))) < 4e-3
    assert torch.equal(first, again)


def spoil(course, q, k, v):
    if course == "offsets":
        k += 20 * torch.randn_like(k[:, :, :1]).sign()
    elif course == "sharp scores":
        q *= 3
    elif course == "a few large keys":
        k[:, :, 5000::9000] *= 6
    elif course == "one key for all":  # it takes half of each query's weight, and leaves the rest a 30,000th each
        q[..., 0], k[..., 0] = 4, 0
        k[:, :, 777] = 0
        k[:, :, 777, 0] = 11 * q.shape[3] ** 0.5 / 4
        v += 1
    elif course == "rising":
        q[..., 0] = 4
        k[..., 0] = torch.linspace(0, 6, k.shape[2])


@pytest.mark.gpu
@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("course", ["even", "offsets", "sharp scores", "a few large keys", "one key for all", "rising"])
def test_attention_over_a_video_stays_near_fp32(course, head, monkeypatch):
    torch.manual_seed(0)
    shapes = [(1, 2, 1024, head), *[(1, 2, 32760, head)] * 2]
    given = [torch.randn(shape, device="cuda") for shape in shapes]
    spoil(course, *given)
    given = [x.half() for x in given]
    found = build_attention(shapes, monkeypatch).run(dict(zip("qkv", given, strict=True)))["y"]
    error = distance(found, F.scaled_dot_product_attention(*(x.float() for x in given)))
    print(f"{course}, heads of {head}: {error:.2e}")
    assert error < 5e-2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:output 'y' holds NaN")
@pytest.mark.parametrize("operand", range(3))
def test_attention_keeps_a_nan(operand, monkeypatch):
    given = [torch.randn(shape).half().cuda() for shape in ATTENTIONS[2]]
    given[operand][0, 1, 501, 3] = torch.nan
    found = build_attention(ATTENTIONS[2], monkeypatch).run(dict(zip("qkv", given, strict=True)))["y"]
    assert found[0, 1, 501, 3].isnan() and found[0, 0].isfinite().all()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("choice", [*(choice for choice in CASES if "cublas" not in choice), "attention"])
def test_is_clean_under_the_sanitizer(choice, tool, cli, tmp_path, monkeypatch):
    if choice == "attention":
        engine = build_attention(ATTENTIONS[2], monkeypatch)
        inputs = {name: np.ones(shape, np.float16) for name, shape in zip("qkv", ATTENTIONS[2], strict=True)}
    else:
        engine, x, _ = build(choice, "int8", monkeypatch)
        inputs = {"x": x}
    assert_clean_under_the_sanitizer(tool, engine, inputs, cli, tmp_path)
