"""A norm inside the product of few rows that reads it."""

import pytest
import torch
import torch.nn.functional as F
from test_cuda_block_fusions import Block, assert_matches, build, steps_of
from torch import nn

import machine_code
from tactics import assert_clean_under_the_sanitizer, prefer, skip_without_hardware_for

TACTIC = "cuda.hopper_normed_rows"


def normed(rows, depth, columns, centred=True, shared=True):
    """Each row has a mean of its own, as large as its spread. The norm may be a residual too."""

    def formula(x, first, norm, up, down):
        x = F.softplus(2 * first(x)) * x[:, :1]
        if centred:
            y = norm(x) if shared else F.layer_norm(x, (depth,))
        else:
            y = (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
        z = down(F.gelu(up(y)))
        return z + y if shared else z

    layers = {"first": nn.Linear(64, depth), "up": nn.Linear(depth, columns), "down": nn.Linear(columns, depth)}
    return Block(formula, (rows, 64), norm=nn.LayerNorm(depth), **layers)


def case(config, *sizes, **options):
    return pytest.param(f"{TACTIC} {config}", lambda: normed(*sizes, **options), id=f"{config} {sizes} {options}")


CASES = [
    case("columns=32 splits=2 groups=1 shares=1", 64, 512, 1024),
    case("columns=96 splits=1 groups=2 shares=0", 201, 1024, 3072),
    case("columns=128 splits=2 groups=2 shares=0", 126, 1000, 1976),
    case("columns=32 splits=2 groups=1 shares=1", 65, 520, 1000),
    case("columns=16 splits=1 groups=1 shares=0", 1, 72, 40, shared=False),
    case("columns=48 splits=3 groups=1 shares=0", 70, 2760, 720, centred=False),
]


def build_case(choice, make, monkeypatch, **options):
    prefer(choice, monkeypatch)
    engine, block, x = build(make, device="cuda", **options)
    assert [step["tactic"] for step in steps_of(engine)].count(TACTIC) == 1
    return engine, block, x


@pytest.mark.parametrize(
    ("choice", "make"), [CASES[0], *(pytest.param(*c.values, id=c.id, marks=pytest.mark.full) for c in CASES[1:])]
)
def test_compiles_without_spills_or_early_reads(choice, make, monkeypatch):
    engine, _, _ = build_case(choice, make, monkeypatch, arch="sm_90")
    modules = [code for code in machine_code.modules(engine.to_bytes()) if b"sm90_" in code]
    assert {machine_code.local_bytes(code) for code in modules} == {0}
    if machine_code.find_disassembler():
        assert not [use for code in modules for use in machine_code.early_uses(machine_code.disassemble(code))]


def test_the_plan_keeps_the_answer():
    assert_matches(*build(lambda: normed(5, 80, 96), device="reference", arch="sm_90"))


@pytest.mark.gpu
@pytest.mark.parametrize(("choice", "make"), CASES)
def test_matches_at_every_element(choice, make, monkeypatch):
    skip_without_hardware_for(choice)
    assert_matches(*build_case(choice, make, monkeypatch))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(("choice", "make"), CASES[::2])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_is_clean_under_the_sanitizer(choice, make, tool, cli, tmp_path, monkeypatch):
    skip_without_hardware_for(choice)
    engine, _, x = build_case(choice, make, monkeypatch)
    assert_clean_under_the_sanitizer(tool, engine, {"x": x.numpy()}, cli, tmp_path)
