"""Each general CUDA tactic, in each of its modes, against the reference device at every element of an awkward size."""

import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
import torch

import ingot
import machine_code
from tactics import CARDS, prefer, skip_without_hardware_for

# One line for a case: tactic and config | precision | inputs | weights | graph. A tensor is name:shape, or
# name:shape:type; the values of an integer tensor lie in [-5, 5).
NHWC = "t = Transpose<perm=[0,3,1,2]>(x)"
BACK = "y = Transpose<perm=[0,2,3,1]>(z)"
GROUPS = "n = GroupNormalization<num_groups={}>(t, g, b)  s = Sigmoid(n)  z = Mul(n, s)"
PADDED = "Conv<pads=[1,1,1,1]>"


def integers(name, *values):
    return f"{name} = Constant<value_ints={list(values)}>()"


def group_norm(config, shape, groups, precision="fp16", blocks=3):
    weights = f"g:{shape.split('x')[-1]} b:{shape.split('x')[-1]}"
    graph = f"{NHWC} {GROUPS.format(groups)} {BACK}"
    return f"cuda.group_norm {config} blocks={blocks} | {precision} | x:{shape} | {weights} | {graph}"


def reduce(operator, shape, *axes):
    return f"cuda.row_streaming | fp32 | x:{shape} | | {integers('a', *axes)} y = {operator}(x, a)"


def parcel(precision, kind, *sizes):
    inputs = " ".join(f"x{i}:{size}:{kind}" for i, size in enumerate(sizes))
    negated = " ".join(f"n{i} = Neg(x{i})" for i in range(len(sizes)))
    parts = ", ".join(f"n{i}" for i in range(len(sizes)))
    return f"cuda.parcel | {precision} | {inputs} | | {negated} y = Concat<axis=0>({parts})"


def few_rows(config, precision, rows, depth, columns):
    tensors = f"x:{rows}x{depth} r:{rows}x{columns} | w:{depth}x{columns} b:{columns}"
    return f"cuda.hopper_few_rows {config} | {precision} | {tensors} | m = Gemm(x, w, b) e = Gelu(m) y = Add(e, r)"


def depthwise(config, precision, shape, taps, attributes):
    channels = shape.split("x")[-1]
    weights = f"w:{channels}x1x{taps} b:{channels}"
    graph = f"{NHWC} c = Conv<group={channels}, {attributes}>(t, w, b)  z = HardSwish(c) {BACK}"
    return f"cuda.depthwise {config} | {precision} | x:{shape} | {weights} | {graph}"


def attention(tactic, precision, q, k, v=None, extra="", causal=0):
    graph = f"y = Attention<is_causal={causal}>(q, k, v{', m' * bool(extra)})"
    return f"{tactic} | {precision} | q:{q} k:{k} v:{v or k} {extra} | | {graph}"


CASES = [
    "cuda.map | fp16 | x:3x37x64 | b:64 | a = Add(x, b)  y = Gelu(a)",
    'cuda.map | bf16 | x:5x1031 | | a = Tanh(x)  b = Gelu<approximate="tanh">(x)  e = Exp(x)  y = Sum(a, b, e)',
    "cuda.map | fp32 | x:7x1x13 r:1x5x1 | | a = Div(x, r)  f = Floor(a)  y = Max(f, x)",
    "cuda.map | fp32 | x:1 | | y = Erf(x)",
    "cuda.map | fp32 | x:9x24:int64 r:9x24:int64 | | d = Div(x, r)  m = Mod(x, r)  y = Add(d, m)",
    "cuda.map | fp32 | x:9x24:int8 r:24:int8 | | l = Less(x, r)  m = Mul(x, r)  y = Where(l, m, r)",
    "cuda.map | fp32 | x:33x6:double | | s = Sin(x)  m = Mul(s, x)  y = Cast<to=6>(m)",
    f"cuda.map | fp16 | x:2x3x37x41 | | {integers('p', 0, 0, 1, 0, 0, 5, 2, 0)} z = Pad(x, p) {BACK}",
    f"cuda.map | fp16 | x:2x9x16 | | {integers('p', 0, 1, 3, 0, 2, 5)} z = Pad(x, p)  y = Sigmoid(z)",
    "cuda.map | fp16 | x:19x16 r:19x24 | | c = Concat<axis=1>(x, r)  y = Relu(c)",
    "cuda.map scalar=0 bundles=1 | fp16 | x:2x9x1x7x1x24 | b:3x1x2x24 | y = Mul(x, b)",
    "cuda.map scalar=1 bundles=1 | bf16 | x:77x1x48 | b:2x24 | l, h = Split<axis=2, num_outputs=2>(x)  y = Sub(h, b)",
    "cuda.map | fp16 | i:3x50:int64 | w:5x72 | y = Gather(w, i)",
    "cuda.map | fp32 | x:12x5 i:12x8:int32 | | y = GatherElements<axis=1>(x, i)",
    f"cuda.map_tiled | fp16 | x:2x37x75x70 r:2x70x37x75 | | {NHWC} y = Add(t, r)",
    f"cuda.map_tiled | fp32 | x:2x61x75x3 | | {NHWC} y = Neg(t)",
    f"cuda.map_tiled | fp32 | z:2x11x61x75:int64 | | {BACK}",
    "cuda.row_resident items=5 | fp16 | x:301x320 r:301x320 | g:320 b:320 | a = Add(x, r)"
    " y = LayerNormalization(a, g, b)",
    "cuda.row_resident items=1 | bf16 | x:7x1032 | g:1032 | y = RMSNormalization(x, g)",
    "cuda.row_resident items=8 | fp32 | x:5x3x197 | | y = Softmax(x)",
    "cuda.row_resident items=3 | fp32 | x:5x4100 | | y = LogSoftmax(x)",
    "cuda.row_resident items=2 | fp32 | x:70x6:double | | y = Softmax(x)",
    "cuda.row_streaming | fp16 | x:2x70001 | | y = Softmax(x)",
    "cuda.row_streaming | fp16 | x:3x777x24 | | y = Softmax<axis=1>(x)",
    "cuda.row_streaming | fp32 | x:2x3x150x152 | g:3 b:3 | y = InstanceNormalization(x, g, b)",
    f"cuda.row_streaming | fp16 | x:2x21x23x24 | | {NHWC} z = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(t) {BACK}",
    "cuda.row_streaming | fp32 | x:2x3x21x23 | | y = AveragePool<kernel_shape=[2,3], strides=[2,1]>(x)",
    "cuda.row_streaming | fp32 | x:9x3000:int32 | | y = ArgMax<axis=1>(x)",
    "cuda.row_streaming | fp32 | x:300x12 | | y = ArgMin<axis=0, select_last_index=1>(x)",
    reduce("ReduceMean", "3x20000x8", 1),
    reduce("ReduceSum", "1001x303:int64", 0, 1),
    reduce("ReduceMin", "5x6x7:int8", 0, 2),
    reduce("ReduceProd", "50x9:double", 1),
    group_norm("slab=64 launches=2", "2x37x41x320", 32),
    group_norm("slab=16 launches=1", "3x19x23x128", 32, "bf16"),
    group_norm("slab=64 launches=1", "2x9x7x960", 32, blocks=1),
    group_norm("slab=512 launches=2", "1x101x67x96", 1, blocks=1),
    group_norm("slab=32 launches=2", "2x33x35x24", 24, "fp32"),
    group_norm("slab=64 launches=1", "2x33x35x15", 3, "fp32"),
    "cuda.lines | fp32 | x:3x5001 | | a = Constant<value_int=1>()  y = CumSum(x, a)",
    "cuda.lines | fp32 | x:9x70:int64 | | a = Constant<value_int=0>()  y = CumSum<reverse=1>(x, a)",
    f"cuda.lines | fp32 | x:3x1000:int32 | | {integers('k', 1000)} v, y = TopK(x, k)",
    f"cuda.lines | fp32 | x:90x7 | | {integers('k', 5)} v, y = TopK<axis=0, largest=0>(x, k)",
    "cuda.lines | fp32 | x:5x7 i:99x6:int64 u:99x6 | | y = ScatterElements(x, i, u)",
    'cuda.lines | fp32 | x:7x5 i:7x40:int32 u:7x40 | | y = ScatterElements<axis=1, reduction="add">(x, i, u)',
    # Steps that differ only in their buffers, and then in a literal too.
    "cuda.map | fp32 | x:5x36 r:5x36 | | a = Constant<value_int=1>()  j = Constant<value_float=2.0>()"
    " k = Constant<value_float=3.0>()  b = Tanh(x)  c = Tanh(r)  d = CumSum(b, a)  e = CumSum(c, a)  f = Mul(d, j)"
    " g = Mul(e, k)  h = CumSum(f, a)  i = CumSum(g, a)  y = Sub(h, i)",
    parcel("fp32", "float", 1, 3, 4, 5, 64, 1025, 70001, 2),
    parcel("fp16", "float", *range(1, 40)),
    parcel("fp32", "int8", 15, 16, 17, 255, 256, 257, 1, 4099),
    "cuda.product_plain | fp32 | x:2x7x9:int32 r:2x9x5:int32 | | y = MatMul(x, r)",
    "cuda.product_plain | fp16 | x:2x6x9x11 | w:4x3x3x2 | y = Conv<group=2, pads=[1,0,2,1], strides=[2,1]>(x, w)",
    "cuda.product_plain | fp32 | x:2x3x9:double r:5x3x2:double | | y = Conv<dilations=[2]>(x, r)",
    "cuda.host | fp32 | x:7x9 | | a = Softmax(x)  y = Concat<axis=1>(a, x)",
    f"cudnn.conv fused=1 dense=1 | fp16 | x:2x19x23x32 | w:48x32x3x3 b:48 | {NHWC} z = {PADDED}(t, w, b) {BACK}",
    f"cudnn.conv fused=1 dense=1 | bf16 | x:2x19x23x32 | w:32x32x3x3 b:32 | {NHWC} c = {PADDED}(t, w, b)"
    f" a = Add(c, t)  z = Relu(a) {BACK}",
    f"cudnn.conv fused=1 dense=1 | tf32 | x:1x19x23x16 | w:8x16x2x3 b:8 | {NHWC} c = Conv(t, w, b) z = Relu(c) {BACK}",
    f"cudnn.conv fused=0 dense=1 | fp32 | x:2x3x19x23 | w:5x3x3x3 b:5 | c = {PADDED}(x, w, b)  y = Tanh(c)",
    "cudnn.conv fused=0 dense=1 | fp16 | x:1x16x20x22 | w:16x16x3x3 | y = Conv<pads=[0,0,1,1], strides=[2,2]>(x, w)",
    "cudnn.conv fused=0 dense=0 | fp16 | x:1x16x20x22 | w:16x16x3x3 | y = Conv<pads=[0,0,1,1], strides=[2,2]>(x, w)",
    "cudnn.conv fused=0 dense=1 | bf16 | x:1x16x5x9x11 | w:8x16x3x3x3 b:8 | y = Conv<pads=[2,1,1,0,1,1]>(x, w, b)",
    "cudnn.conv fused=0 dense=1 | fp16 | x:2x24x77 | w:16x24x5 b:16 | y = Conv<pads=[4,0], dilations=[2]>(x, w, b)",
    "cudnn.conv fused=0 dense=1 | fp16 | x:2x24x9x11 | w:24x1x3x3 b:24 | y = Conv<group=24, pads=[1,1,1,1]>(x, w, b)",
    f"cudnn.conv fused=0 dense=0 | fp16 | x:1x19x23x48 | w:16x24x3x3 | {NHWC} l, h = Split<axis=1, num_outputs=2>(t)"
    f" c = {PADDED}(h, w)  z = Concat<axis=1>(l, c) {BACK}",
    "cublas.matmul fused=1 | fp16 | x:3x37x72 r:3x37x40 | w:72x40 b:40 | m = MatMul(x, w) a = Add(m, b) y = Add(a, r)",
    "cublas.matmul fused=1 | fp32 | x:37x71 b:39 | w:39x71 | m = Gemm<transB=1, alpha=0.5>(x, w, b)  y = Relu(m)",
    'cublas.matmul fused=1 | bf16 | x:37x72 | w:72x40 b:40 | m = Gemm(x, w, b)  y = Gelu<approximate="tanh">(m)',
    "cublas.matmul fused=0 | tf32 | x:3x37x72 r:3x72x9 | | m = MatMul(x, r)  y = Transpose<perm=[0,2,1]>(m)",
    "cublas.matmul fused=0 | fp16 | x:1x33 | w:33x1 | m = MatMul(x, w)  y = Sigmoid(m)",
    "cublas.matmul fused=0 | fp32 | x:9x5:double r:9x7:double | | y = Gemm<transA=1>(x, r)",
    "cublas.matmul fused=0 | fp16 | x:37x72 | w:72x80 | m = MatMul(x, w)  s, g = Split<axis=1, num_outputs=2>(m)"
    " e = Gelu(g)  y = Mul(s, e)",
    few_rows("columns=128 splits=2 groups=2 shares=1", "fp16", 201, 1024, 2048),
    few_rows("columns=96 splits=1 groups=1 shares=1", "fp16", 130, 520, 2100),
    few_rows("columns=16 splits=1 groups=1", "bf16", 1, 72, 7),
    few_rows("columns=48 splits=3 groups=1 shares=1", "fp16", 65, 2760, 948),
    few_rows("columns=64 splits=8 groups=1", "bf16", 3, 4104, 250),
    few_rows("columns=96 splits=1 groups=2", "fp16", 300, 136, 999),
    f"cuda.hopper_few_rows columns=16 splits=2 groups=1 | fp16 | x:3x70x264 | w:264x20 | {integers('s', 3, 67)}"
    " l, h = Split<axis=1>(x, s)  y = MatMul(h, w)",
    # More loads than a product's epilogue holds.
    f"cuda.hopper_few_rows columns=32 splits=2 groups=1 | fp16 | x:70x264 {' '.join(f'r{i}:70x40' for i in range(11))}"
    f" | w:264x40 | m = MatMul(x, w)  y = Sum(m, {', '.join(f'r{i}' for i in range(11))})",
    attention("cuda.short_attention keys=80", "fp16", "3x8x67x128", "3x8x67x128", extra="m:3x1x1x67"),
    attention("cuda.short_attention keys=128", "bf16", "1x4x121x40", "1x2x121x40", "1x2x121x24", causal=1),
    attention("cuda.short_attention keys=16", "fp16", "2x2x9x64", "2x2x2x64", extra="m:9x2:bool"),
    depthwise("rows=2 columns=8", "fp16", "2x37x41x200", "7x7", "pads=[3,3,3,3]"),
    depthwise("rows=4 columns=4", "bf16", "3x71x23x64", "3x3", "pads=[0,1,2,0], strides=[2,2]"),
    depthwise("rows=2 columns=4", "fp16", "1x35x29x70", "5x5", "pads=[6,4,6,4], dilations=[3,2]"),
    depthwise("rows=2 columns=2", "fp16", "2x19x23x3", "13x13", "pads=[6,6,6,6]"),
    depthwise("rows=2 columns=8", "fp16", "1x19x23x20", "31x31", "pads=[15,15,15,15]"),
    depthwise("rows=4 columns=4", "bf16", "2x11x23x72", "17x17", "pads=[8,8,8,8]"),
    depthwise("rows=8 columns=1", "bf16", "2x45x1x132", "31x1", "pads=[30,0,0,0], strides=[3,1]"),
    depthwise("rows=1 columns=1", "fp16", "5x1x1x8", "3x3", "pads=[1,1,1,1]"),
    "cuda.depthwise rows=1 columns=8 | fp16 | x:2x24x77 | w:24x1x7 | c = Conv<group=24, pads=[6,0]>(x, w)"
    " y = Add(c, x)",
    f"cuda.depthwise rows=2 columns=4 | fp16 | x:1x19x23x48 | w:24x1x3x3 | {NHWC}"
    " l, h = Split<axis=1, num_outputs=2>(t)  c = Conv<group=24, pads=[1,1,1,1]>(h, w)  m = Mul(c, l)"
    f" z = Concat<axis=1>(l, m) {BACK}",
    "cuda.map | fp16 | x:5x1031 | | a = Mul(x, x)  b = Mul(a, x)  s = Softplus(b)  l = Log(s)  m = Mish(b)"
    " y = Add(l, m)",
    "cuda.shallow_gemm | fp32 | x:3x70x71 r:3x70x133 | w:71x133 b:133 | m = MatMul(x, w) a = Add(m, b) y = Mul(a, r)",
    "cuda.shallow_gemm | fp32 | x:128x67 r:5x128 | | m = Gemm<transA=1, transB=1>(x, r)  y = Relu(m)",
    "cuda.shallow_gemm | fp32 | x:3x1x2 r:3x2x9 | | m = MatMul(x, r)  y = Transpose<perm=[2,1,0]>(m)",
    attention("cudnn.attention", "fp16", "2x3x130x64", "2x3x77x64"),
    attention("cudnn.attention", "bf16", "1x4x67x128", "1x2x67x128"),
    attention("cublas.attention chunk_mib=1", "fp16", "1x1x700x512", "1x1x1000x512"),
    attention("cublas.attention chunk_mib=1", "fp32", "2x3x301x24", "2x3x301x24", "2x3x301x7", causal=1),
    attention("cublas.attention chunk_mib=36", "bf16", "3x4x9x16", "3x2x13x16", extra="m:3x1x9x13"),
    attention("cublas.attention chunk_mib=36", "fp32", "2x2x9x16", "2x2x2x16", extra="m:9x2:bool"),
]
TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 3e-3, "bf16": 2.4e-2}


def make_tensors(declarations, float_type, random):
    tensors = {}
    for declaration in declarations.split():
        name, shape, kind = (*declaration.split(":"), "float")[:3]
        dims = [int(size) for size in shape.split("x")]
        if kind in ("float", "double"):
            tensors[name] = (random.standard_normal(dims) + 0.25).astype(float_type if kind == "float" else np.float64)
        else:
            tensors[name] = random.integers(0 if kind == "bool" else -5, 2 if kind == "bool" else 5, dims).astype(kind)
    return tensors


def to_torch(array):
    is_bfloat16 = array.dtype == ml_dtypes.bfloat16
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


class Case:
    def __init__(self, line):
        self.choice, self.precision, inputs, weights, graph = (field.strip() for field in line.split("|"))
        random = np.random.default_rng(0)
        float_type = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}.get(self.precision, np.float32)
        self.inputs = make_tensors(inputs, float_type, random)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> case () => () {{ {graph} }}')
        for name, value in self.inputs.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, value.shape))
        for name, value in make_tensors(weights, float_type, random).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        kinds = [value.type.tensor_type.elem_type for value in inferred if value.name == "y"]
        model.graph.output.append(onnx.helper.make_tensor_value_info("y", kinds[0] if kinds else kind, None))
        self.model = model.SerializeToString()

    def build(self, **options):
        return ingot.build(self.model, precision=self.precision, level=0, **options)

    def build_as_chosen(self, monkeypatch, **options):
        skip_without_hardware_for(self.choice, self.precision, options.get("arch"))
        prefer(self.choice, monkeypatch)
        engine = self.build(device="cuda", **options)
        steps = engine.describe()["steps"]
        assert any(f"{step['tactic']} {step['config']}".startswith(self.choice) for step in steps), steps
        assert self.choice == "cuda.host" or not any(step["on_host"] for step in steps)
        return engine

    def run(self, engine):
        y = engine.run({name: to_torch(value) for name, value in self.inputs.items()})["y"]
        return (y.double() if y.is_floating_point() else y).numpy()


def name_of(line):
    return f"{CASES.index(line)}-" + re.sub(r"\W+", "_", " ".join(line.split("|")[:2]).strip())


@pytest.mark.parametrize("line", CASES, ids=name_of)
def test_compiles_for_hopper(line, monkeypatch):
    Case(line).build_as_chosen(monkeypatch, arch="sm_90")


# What the first case of each kernel holds.
KERNELS = ["cuda.map ", "map_tiled", "row_resident", "row_streaming", "group_norm", "CumSum<", "TopK", "Scatter"]
KERNELS += ["parcel", "product_plain", "short_attention", "depthwise", "shallow_gemm"]
ONE_FOR_EACH_KERNEL = [next(line for line in CASES if words in line) for words in KERNELS]


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, marks=() if line in ONE_FOR_EACH_KERNEL else pytest.mark.full)
        for line in CASES
        if "hopper" not in line
    ],
    ids=name_of,
)
def test_fits_other_cards_without_spilling(line, arch, monkeypatch):
    engine = Case(line).build_as_chosen(monkeypatch, arch=arch)
    for code in machine_code.modules(engine.to_bytes()):
        # CUDA's fp64 sine reduces huge angles in an array of five words, which is on the stack but is no spill.
        assert machine_code.local_bytes(code) == (40 if b"trig_reduction_slowpathd" in code else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("line", CASES, ids=name_of)
def test_matches_the_reference_with_the_same_bits_each_run(line, monkeypatch):
    case = Case(line)
    reference = case.build(device="reference")
    engine = case.build_as_chosen(monkeypatch)
    expected = case.run(reference)
    first, *later = (case.run(engine) for _ in range(3))
    tolerance = TOLERANCES[case.precision] * np.abs(expected).max() / 2 if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(first, expected, rtol=0, atol=tolerance)
    assert all(np.array_equal(first, again) for again in later)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("line", [line for line in CASES if line.startswith("cuda.")], ids=name_of)
def test_is_clean_under_the_sanitizer(line, tool, cli, tmp_path, monkeypatch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    case = Case(line.replace("bf16", "fp16"))  # An .npz file cannot hold bfloat16.
    case.build_as_chosen(monkeypatch).save(tmp_path / "case.engine")
    np.savez(tmp_path / "in.npz", **case.inputs)
    run = [cli.path, "run", "case.engine", "-i", "in.npz", "-o", "out.npz"]
    subprocess.run(["compute-sanitizer", "--tool", tool, "--error-exitcode", "3", *run], cwd=tmp_path, check=True)
