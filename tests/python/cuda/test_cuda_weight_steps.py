"""Kernels for steps on borrowed weights: small copies, lookups and adapters. Small whole numbers keep sums exact."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ingot
import machine_code
from small_models import model_bytes
from tactics import CARDS, assert_clean_under_the_sanitizer


def copies(dtype):
    """Filters that are reordered and padded, and a matrix that is gathered."""
    weights = f"{dtype}[12,3,3,3] wa, {dtype}[70,3,5,2] wb, {dtype}[9] wt, int64[16,24] wi"
    nodes = "a = Conv(x, wa)  b = Conv(x, wb)  m = Gather(wt, wi)  c = MatMul(v, m)"
    return f"({dtype}[1,3,9,9] x, {dtype}[5,16] v, {weights}) => ({dtype}[] a, {dtype}[] b, {dtype}[] c) {{ {nodes} }}"


def copied(x, v, wa, wb, wt, wi):
    return F.conv2d(x, wa), F.conv2d(x, wb), v @ wt[wi]


def lookup(heads, cut):
    """A bias for each head. If the indices are cut, their lines lie apart."""
    inputs = f"float16[{heads},5,21] x, float16[9,{heads}] wt, int64[21,{48 if cut else 40}] wi"
    nodes = "i = Slice(wi, start, end, axis)  r = Gather(wt, i)  b = Transpose<perm=[2,0,1]>(r)  s = CumSum(b, one)"
    constants = "int64[1] start = {-40}, int64[1] end = {99}, int64[1] axis = {1}, int64 one = {1}"
    return f"({inputs}) => (float16[] y) <{constants}> {{ {nodes}  y = MatMul(x, s) }}"


def looked_up(x, wt, wi):
    return (x @ wt[wi[:, -40:]].permute(2, 0, 1).cumsum(1),)


def adapters():
    """Two on one layer. The gather lets the test's bad index be a fault."""
    weights = "float16[70,136] wm, float16[21,136] wa, float16[70,21] wb, float16[3,136] wc, float16[70,3] wd"
    nodes = "r = Gather(x, wi)  " + "  ".join(f"t{name} = Transpose(w{name})" for name in "mabcd")
    nodes += "  m = MatMul(r, tm)  a = MatMul(r, ta)  b = MatMul(a, tb)  c = MatMul(r, tc)  d = MatMul(c, td)"
    return f"(float16[9,136] x, int64[2,8] wi, {weights}) => (float16[] y) {{ {nodes}  z = Add(m, b)  y = Add(z, d) }}"


def adapted(x, wi, wm, wa, wb, wc, wd):
    return (x[wi] @ (wm + wb @ wa + wd @ wc).T,)


CASES = {
    "adapters": ("cuda.low_rank_update", adapters(), adapted),
    "copies": ("cuda.copies", copies("float16"), copied),
    "converting copies": ("cuda.copies", copies("float"), copied),
    "lookup": ("cuda.lookup", lookup(16, False), looked_up),
    "lookup of six in lines": ("cuda.lookup", lookup(6, True), looked_up),
}


def build(case, **options):
    tactic, graph, _ = CASES[case]
    engine = ingot.build(model_bytes(graph), device="cuda", precision="fp16", borrow="w*", level=0, **options)
    assert tactic in [step["tactic"] for step in engine.describe()["steps"]]
    return engine


def feed_for(engine, seed):
    generator, bounds = np.random.default_rng(seed), {"int64": (-9, 9)}
    return {
        each.name: generator.integers(*bounds.get(each.dtype, (-2, 3)), each.shape).astype(each.dtype)
        for each in engine.inputs
    }


@pytest.mark.parametrize("arch", ["sm_90", *CARDS])
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_is_chosen_and_compiles_without_spills(case, arch):
    assert not any(machine_code.local_bytes(code) for code in machine_code.modules(build(case, arch=arch).to_bytes()))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_each_run_is_exact_and_a_bad_index_is_a_fault(case):
    engine = build(case)
    for seed in range(3):
        feed = feed_for(engine, seed)
        exact = {name: torch.from_numpy(x if name == "wi" else x.astype(np.float32)) for name, x in feed.items()}
        for found, expected in zip(engine.run(feed).values(), CASES[case][2](**exact), strict=True):
            np.testing.assert_array_equal(found, expected)
    feed["wi"][-1, -1] = 9
    with pytest.raises(ingot.Error, match="index"):
        engine.run(feed)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_is_clean_under_the_sanitizer(case, tool, cli, tmp_path):
    engine = build(case)
    assert_clean_under_the_sanitizer(tool, engine, feed_for(engine, 0), cli, tmp_path)


@pytest.mark.parametrize("arch", CARDS)
def test_repacking_filters_compiles_without_spills(arch):
    graph = "(float16[1,24,9,9] x, float16[40,24,3,3] w) => (float16[] y) { y = Conv(x, w) }"
    engine = ingot.build(model_bytes(graph), device="cuda", arch=arch, borrow="w", level=0)
    assert "cuda.deinterleave" in [step["tactic"] for step in engine.describe()["steps"]]
    assert not any(machine_code.local_bytes(code) for code in machine_code.modules(engine.to_bytes()))
