"""Attention with every kind of bias and mask: the plans, and each kernel that takes them, against PyTorch."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx.parser
import pytest
import torch

import ingot
import machine_code
from tactics import CARDS, architecture, assert_clean_under_the_sanitizer, prefer, skip_without_hardware_for

LOWEST = torch.finfo(torch.float32).min


@dataclass
class Case:
    """`graph` makes the scores z from the scaled products s; `added` is the same in PyTorch."""

    sizes: tuple  # batch, heads, key heads, queries, keys, head
    graph: str
    added: torch.Tensor
    inputs: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    causal: bool = False

    def model(self):
        batch, heads, key_heads, queries, keys, head = self.sizes
        shapes = {"q": (batch, heads, queries, head)} | dict.fromkeys("kv", (batch, key_heads, keys, head))
        kinds = {torch.bool: "bool", torch.float32: "float"}
        declared = [f"float{list(shape)} {name}" for name, shape in shapes.items()]
        declared += [f"{kinds[value.dtype]}{list(value.shape)} {name}" for name, value in self.inputs.items()]
        graph = self.graph
        if "Attention" not in graph:
            graph = (
                f"t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)  c = Constant<value_float={head**-0.5:.9f}>()"
                f"  s = Mul(p, c)  {graph}  w = Softmax(z)  y = MatMul(w, v)"
            )
        header = '<ir_version: 10, opset_import: ["": 23]>'
        model = onnx.parser.parse_model(f"{header} case ({', '.join(declared)}) => (float[] y) {{ {graph} }}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x.numpy(), n) for n, x in self.weights.items())
        return model.SerializeToString()

    def example(self, dtype):
        batch, heads, key_heads, queries, keys, head = self.sizes
        q = torch.randn(batch, heads, queries, head).to(dtype).float()
        k, v = torch.randn(2, batch, key_heads, keys, head).to(dtype).float()
        repeated = [x.repeat_interleave(heads // key_heads, 1) for x in (k, v)]
        scores = q @ repeated[0].mT * head**-0.5 + self.added  # in fp32, where the lowest float swallows a score
        if self.causal:
            scores.masked_fill_(~torch.ones(queries, keys, dtype=torch.bool).tril(), -math.inf)
        weights = scores.softmax(-1)
        expected = (weights.nan_to_num() if "Attention" in self.graph else weights) @ repeated[1]
        return {name: x.numpy() for name, x in ({"q": q, "k": k, "v": v} | self.inputs).items()}, expected.numpy()


def filled(keep, fill):
    return torch.where(keep, 0.0, fill)


def padding(batch, keys, left=False):
    """The first sequence is whole, and the last is empty."""
    keep = torch.arange(keys) < torch.linspace(keys, 0, batch).long()[:, None, None, None]
    return keep.flip(-1) if left else keep


def causal(*sizes):
    return Case(sizes, "y = Attention<is_causal=1>(q, k, v)", torch.zeros(1), causal=True)


def padded(*sizes, is_causal=False):
    keep = padding(sizes[0], sizes[4], left=is_causal)
    graph = f"y = Attention<is_causal={int(is_causal)}>(q, k, v, keep)"
    return Case(sizes, graph, filled(keep, -math.inf), {"keep": keep}, causal=is_causal)


def decoder(*sizes, fill=LOWEST, window=10**6):
    """One mask that is causal, padded on the left, and perhaps a sliding window. Its first rows hide every key."""
    behind = torch.arange(sizes[3])[:, None] + sizes[4] - sizes[3] - torch.arange(sizes[4])
    mask = filled((behind >= 0) & (behind < window) & padding(sizes[0], sizes[4], left=True), fill)
    return Case(sizes, "z = Add(s, mask)", mask, {"mask": mask})


def biased(*sizes, shifts=(0.0,)):
    """The queries take turns at the shifts, which a softmax ignores unless they swallow the scores."""
    table = torch.randn(sizes[1], *sizes[3:5]) + torch.tensor(shifts).repeat(sizes[3])[: sizes[3], None]
    return Case(sizes, "z = Add(s, table)", table, weights={"table": table})


def filled_table(*sizes, fill=LOWEST):
    """As T5 has it. The table's last column is as low as the fill, so adding the two would overflow."""
    table, keep = torch.randn(sizes[1], *sizes[3:5]), padding(sizes[0], sizes[4])
    if sizes[4] % 2:
        table[..., -1] = LOWEST
    weights = {"table": table, "fill": torch.tensor(fill)}
    graph = "b = Where(keep, table, fill)  z = Add(s, b)"
    return Case(sizes, graph, torch.where(keep, table, fill), {"keep": keep}, weights)


def windows(*sizes, images=1, computed=False, fill=-100.0):
    """Every fifth window is cut into regions that do not see each other."""
    batch, heads, _, queries, keys, _ = sizes
    count = batch // images
    regions = [torch.randint(3, (count, 1, n)) * (torch.arange(count) % 5 == 4)[:, None, None] for n in (queries, keys)]
    mask, table = filled(regions[0][..., None] == regions[1][:, :, None], fill), torch.randn(heads, queries, keys)
    weights = {
        "table": table,
        "apart": torch.tensor([images, count, heads, queries, keys]),
        "together": torch.tensor([batch, heads, queries, keys]),
    }
    graph = "a = Add(s, table)  r = Reshape(a, apart)  m = Add(r, mask)  z = Reshape(m, together)"
    given = {"mask": mask}
    added = table + mask.repeat(images, 1, 1, 1)
    return Case(sizes, graph, added, given if computed else {}, weights if computed else weights | given)


def case(choice, make, *sizes, **options):
    return pytest.param(choice, lambda: make(*sizes, **options), id=f"{choice} {make.__name__} {sizes} {options}")


HOPPER, WINDOW, MMA = "cuda.hopper_attention", "cuda.window_attention", "cuda.attention"
CASES = [
    case(f"{HOPPER} workers=2 keys=128", causal, 1, 4, 2, 700, 700, 128),
    case(f"{HOPPER} workers=2 keys=128", causal, 3, 67, 67, 520, 520, 32),
    case(f"{HOPPER} workers=3 keys=80", causal, 2, 3, 1, 450, 333, 104),
    case(f"{HOPPER} workers=4 keys=64", causal, 2, 2, 2, 300, 601, 40),
    case(f"{HOPPER} workers=2 keys=128", padded, 4, 6, 2, 321, 1001, 128),
    case(f"{HOPPER} workers=3 keys=64", padded, 5, 40, 40, 600, 600, 64, is_causal=True),
    case(f"{HOPPER} workers=2 keys=128", decoder, 3, 4, 4, 700, 830, 128),
    case(f"{HOPPER} workers=3 keys=64", decoder, 3, 2, 2, 900, 900, 72, window=200, fill=-math.inf),
    case(f"{HOPPER} workers=3 keys=80", biased, 2, 5, 5, 197, 197, 64),
    case(f"{HOPPER} workers=2 keys=128", filled_table, 3, 4, 4, 300, 512, 128),
    case(f"{HOPPER} workers=3 keys=64", filled_table, 3, 4, 4, 200, 301, 64),
    case(f"{HOPPER} workers=4 keys=64", windows, 10, 3, 3, 256, 256, 32),
    case(f"{WINDOW} warps=4 rows=1 keys=64 teams=2", windows, 300, 6, 6, 64, 64, 32, images=2),
    case(f"{WINDOW} warps=4 rows=1 keys=64 teams=1", windows, 205, 3, 3, 49, 49, 32, computed=True),
    case(f"{WINDOW} warps=2 rows=2 keys=32 teams=2", windows, 60, 2, 2, 100, 90, 24),
    case(f"{WINDOW} warps=3 rows=1 keys=48 teams=1", biased, 71, 4, 4, 144, 144, 40),
    case(f"{WINDOW} warps=1 rows=1 keys=16 teams=9", filled_table, 500, 5, 5, 16, 15, 16, fill=-3.0),
    case(f"{WINDOW} warps=2 rows=1 keys=32 teams=2", windows, 400, 2, 2, 20, 70, 16, fill=LOWEST),
    case(f"{WINDOW} warps=2 rows=2 keys=48 teams=1", biased, 150, 2, 2, 50, 81, 32, shifts=(0, -900, 900, -math.inf)),
    case(f"{WINDOW} warps=2 rows=1 keys=64 teams=1", biased, 150, 2, 2, 50, 81, 32, shifts=(0, LOWEST)),
    case(f"{MMA} warps=4 rows=1 keys=64 stages=2", windows, 10, 3, 3, 144, 144, 32),
    case(f"{MMA} warps=4 rows=1 keys=64 stages=2", padded, 4, 6, 2, 321, 601, 64, is_causal=True),
    case(f"{MMA} warps=8 rows=1 keys=64 stages=1", decoder, 3, 2, 2, 700, 830, 64, window=200),
    case(f"{MMA} warps=5 rows=1 keys=48 stages=2", decoder, 3, 2, 2, 400, 400, 40, fill=-math.inf),
    case(f"{MMA} warps=2 rows=1 keys=64 stages=2", filled_table, 3, 4, 4, 70, 301, 64),
    case("cuda.short_attention keys=64", windows, 5, 3, 3, 49, 49, 32),
    case("cuda.short_attention keys=32", filled_table, 3, 2, 2, 20, 31, 64),
    case("cublas.attention chunk_mib=36", windows, 10, 3, 3, 49, 49, 32),
    case("cublas.attention chunk_mib=36", filled_table, 3, 2, 2, 70, 301, 64),
    case("cublas.attention chunk_mib=36", decoder, 3, 2, 2, 70, 300, 64),
]
each_case = pytest.mark.parametrize(("choice", "make"), CASES)
ignores_nan = pytest.mark.filterwarnings("ignore:output 'y' holds NaN")


def build(choice, make, monkeypatch, precision="fp16", **options):
    skip_without_hardware_for(choice, precision, options.get("arch"))
    if (options.get("arch") or architecture()) == "sm_75" and "warps=4 rows=1 keys=64 teams=2" in choice:
        pytest.skip("needs more shared memory than this card has")
    torch.manual_seed(0)
    made = make()
    prefer(choice, monkeypatch)
    engine = ingot.build(made.model(), device="cuda", precision=precision, level=0, **options)
    (product,) = (step for step in engine.describe()["steps"] if step["kind"] == "product")
    assert f"{product['tactic']} {product['config']}" == choice
    return engine, made


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.nanmax(np.abs(expected)))


@ignores_nan
@pytest.mark.parametrize(
    "make",
    [
        lambda: padded(3, 2, 1, 70, 300, 8),
        lambda: padded(3, 2, 1, 260, 260, 8, is_causal=True),
        lambda: decoder(3, 2, 2, 200, 270, 8),
        lambda: decoder(3, 2, 2, 270, 270, 8, window=70, fill=-math.inf),
        lambda: decoder(3, 2, 2, 130, 260, 8, fill=-2.0),
        lambda: filled_table(3, 2, 2, 20, 200, 8),
        lambda: filled_table(3, 2, 2, 20, 201, 8),
        lambda: filled_table(3, 2, 2, 20, 30, 8, fill=-3.0),
        lambda: windows(10, 3, 3, 70, 70, 8, images=2),
        lambda: windows(5, 3, 3, 16, 16, 8, computed=True),
    ],
)
def test_a_plan_stores_nothing_as_large_as_the_scores_and_keeps_the_answer(make):
    torch.manual_seed(0)
    made = make()
    engine = ingot.build(made.model(), device="reference", arch="sm_90", precision="fp16")
    batch, heads, _, queries, keys, _ = made.sizes
    stored = [step["output"] for step in engine.describe()["steps"]]
    assert max(math.prod(each["shape"]) for each in stored) < batch * heads * queries * keys
    inputs, expected = made.example(torch.float16)
    assert_close(engine.run(inputs)["y"], expected, 1e-3)


@pytest.mark.parametrize(
    ("choice", "make", "arch"),
    [
        pytest.param(*each.values, arch, id=f"{each.id} {arch}", marks=() if quick else pytest.mark.full)
        for index, each in enumerate(CASES)
        for arch in (["sm_90"] if "hopper" in each.id else ["sm_90", *CARDS])
        for quick in [index in (0, 6, 9, 12, 21)]
        if "cublas" not in each.id
    ],
)
def test_compiles_without_spills_or_early_reads(choice, make, arch, monkeypatch):
    engine, _ = build(choice, make, monkeypatch, arch=arch)
    modules = list(machine_code.modules(engine.to_bytes()))
    assert {machine_code.local_bytes(code) for code in modules} == {0}
    if machine_code.find_disassembler():
        listings = [machine_code.disassemble(code) for code in modules if b"sm90_" in code]
        assert not [use for listing in listings for use in machine_code.early_uses(listing)]


@pytest.mark.gpu
@ignores_nan
@each_case
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-3), ("bf16", 1e-2)])
def test_matches_at_every_element_with_the_same_bits_each_run(choice, make, precision, tolerance, monkeypatch):
    engine, made = build(choice, make, monkeypatch, precision)
    inputs, expected = made.example(torch.float16 if precision == "fp16" else torch.bfloat16)
    first, *later = (engine.run(inputs)["y"] for _ in range(3))
    assert_close(first, expected, tolerance)
    assert all(np.array_equal(first, again, equal_nan=True) for again in later)


@pytest.mark.gpu
@pytest.mark.full
@each_case
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_is_clean_under_the_sanitizer(choice, make, tool, cli, tmp_path, monkeypatch):
    engine, made = build(choice, make, monkeypatch)
    inputs = made.example(torch.float16)[0]
    assert_clean_under_the_sanitizer(tool, engine, inputs, cli, tmp_path)
