"""A norm and the rotary embedding after it, in one kernel."""

import pytest
import torch
import torch.nn.functional as F
from test_cuda_block_fusions import Block, assert_matches, build, steps_of
from torch import nn

import machine_code
from tactics import CARDS, assert_clean_under_the_sanitizer, prefer

TACTIC = "cuda.row_map"


def rms_norm(x):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def swap_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def swap_neighbours(x):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([-odd, even], -1).flatten(-2)


def swap_some(x):
    """Only the first half of each head turns."""
    turned, kept = x.chunk(2, -1)
    return torch.cat([swap_halves(turned), kept], -1)


def rotary(swap, tokens, heads, width, across_heads=False, norm=rms_norm):
    angles = torch.linspace(0, 300, tokens * width).reshape(tokens, 1, width)
    cos, sin = angles.cos().half(), angles.sin().half()

    def formula(x, gain):
        x = x[..., 8:]
        x = norm(x.flatten(2)).reshape(x.shape) if across_heads else norm(x)
        x = x * gain.weight
        return x * cos + swap(x) * sin

    return Block(formula, (2, tokens, heads, width + 8), gain=nn.LayerNorm(width))


def case(items, swap, *sizes, **options):
    return pytest.param(
        f"{TACTIC} items={items}", lambda: rotary(swap, *sizes, **options), id=f"{items} {swap.__name__} {sizes}"
    )


FUSED = [
    case(2, swap_halves, 37, 3, 128),
    case(2, swap_neighbours, 37, 3, 128),
    case(3, swap_neighbours, 9, 12, 128, across_heads=True),
    case(1, swap_halves, 9, 5, 72, across_heads=True),
    case(1, swap_neighbours, 33, 5, 6),
    case(3, swap_some, 19, 1, 80, norm=lambda x: F.layer_norm(x, (80,))),
    case(1, swap_halves, 5, 2, 24, norm=lambda x: x.softmax(-1)),
]
LEAVE_THE_ROW = {
    "the next head": lambda x: x.roll(1, 2),
    "the next element": lambda x: x.flatten(2).roll(1, 2).reshape(x.shape),
    "the first token": lambda x: x[:, :1],
    "a gather": lambda x: x[..., [i * i % 32 for i in range(32)]],
}


def build_case(choice, make, monkeypatch, **options):
    prefer(choice, monkeypatch)
    engine, block, x = build(make, device="cuda", **options)
    assert steps_of(engine)[-1]["tactic"] == TACTIC
    return engine, block, x


@pytest.mark.parametrize(
    ("choice", "make", "arch"),
    [(*each.values, arch) for each, arch in zip(FUSED, ["sm_90", "sm_90", *CARDS], strict=True)],
)
def test_compiles_without_spills(choice, make, arch, monkeypatch):
    engine, _, _ = build_case(choice, make, monkeypatch, arch=arch)
    assert {machine_code.local_bytes(code) for code in machine_code.modules(engine.to_bytes())} == {0}


@pytest.mark.parametrize("swap", LEAVE_THE_ROW.values(), ids=LEAVE_THE_ROW)
def test_a_map_that_may_leave_the_row_stays_apart(swap):
    engine, _, _ = build(lambda: rotary(swap, 7, 3, 32), device="cuda", arch="sm_90")
    assert TACTIC not in [step["tactic"] for step in steps_of(engine)]


@pytest.mark.gpu
@pytest.mark.parametrize(("choice", "make"), FUSED)
def test_matches_at_every_element(choice, make, monkeypatch):
    assert_matches(*build_case(choice, make, monkeypatch))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(("choice", "make"), FUSED[1:4])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_is_clean_under_the_sanitizer(choice, make, tool, cli, tmp_path, monkeypatch):
    engine, _, x = build_case(choice, make, monkeypatch)
    assert_clean_under_the_sanitizer(tool, engine, {"x": x.numpy()}, cli, tmp_path)
