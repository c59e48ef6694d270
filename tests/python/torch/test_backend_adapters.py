"""Low-rank adapters under torch.compile(backend="ingot"), which a GPU's plan adds to the weights in each run."""

import copy

import pytest
import torch
from torch import nn

from ingot.torch._backend.table import require
from ingot.torch._backend.translation import Translation

PLACES = ["reference", pytest.param("cuda", marks=pytest.mark.gpu)]


class Adapted(nn.Module):
    """A linear layer as PEFT wraps it."""

    def __init__(self, depth, columns, ranks):
        super().__init__()
        self.base, self.scale = nn.Linear(depth, columns), 1.0
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.Linear(depth, rank, bias=False), nn.Linear(rank, columns, bias=False)) for rank in ranks
        )

    def forward(self, x):
        y = self.base(x)
        for adapter in self.adapters:
            y = y + adapter(x.to(adapter[0].weight.dtype)) * self.scale
        return y.to(x.dtype)


def prepare(model, place, dtype, **options):
    model.to("cuda" if place == "cuda" else "cpu", dtype)
    return torch.compile(model, backend="ingot", fullgraph=True, options={"device": place, "level": 0, **options})


def check(fast, model, x):
    """Against fp64, and beside PyTorch's own error."""
    exact = copy.deepcopy(model).double()(x.double())
    assert (fast(x) - exact).norm() <= 1.5 * (model(x) - exact).norm()


def kinds(engine):
    return [step["primitive"] for step in engine.describe()["steps"]]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("dtype", "factors", "ranks"),
    [(torch.bfloat16, torch.bfloat16, [16]), (torch.float16, torch.float32, [3, 37])],
    ids=["one", "two in fp32"],
)
def test_adapters_join_the_weights_and_follow_every_change(place, dtype, factors, ranks, backend_engines):
    model = Adapted(136, 72, ranks)
    fast = prepare(model, place, dtype)
    model.adapters.to(factors)
    x = torch.randn(2, 9, 136).to(model.base.weight)
    for model.scale in 1.0, 0.6, -2.0:
        check(fast, model, x)
        for weight in model.parameters():
            weight.data.copy_(weight.flip(0))
            check(fast, model, x)
    expected = ["low_rank_update"] * len(ranks) + ["matmul"]
    assert [kinds(engine) for engine in backend_engines] == [expected] * 2


def test_a_scale_that_pytorch_casts_on_the_host_is_still_a_weight(monkeypatch, backend_engines):
    """As it does beside a GPU."""
    translate = Translation._apply_row

    def leave_scalars(self, node, is_constant):
        require(is_constant or self.value(node).rank > 0)
        return translate(self, node, is_constant)

    monkeypatch.setattr(Translation, "_apply_row", leave_scalars)
    model = Adapted(16, 16, [4])
    fast = prepare(model, "reference", torch.bfloat16)
    for model.scale in 1.0, 0.6, 0.3:
        check(fast, model, torch.randn(16, 16).bfloat16())
    assert [kinds(engine) for engine in backend_engines] == [["low_rank_update", "matmul"]] * 2


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_that_is_too_faint_to_change_a_weight_still_counts(place, dtype, backend_engines):
    """A trained adapter looks along what its inputs hold, so its small terms add up."""
    torch.manual_seed(0)
    model, direction = Adapted(2048, 64, [1]), torch.randn(2048).sign()
    model.adapters[0][0].weight.data.copy_(direction)
    model.scale = model.base.weight.std().item() * torch.finfo(dtype).eps / 8
    fast = prepare(model, place, dtype)
    check(fast, model, (direction + torch.randn(8, 2048)).to(model.base.weight))
    assert "low_rank_update" in kinds(backend_engines[0])


class Gated(Adapted):
    def forward(self, x):
        return self.base(x) + self.adapters[0](x) * x[:1, :1]


class OfAnotherInput(Adapted):
    def forward(self, x):
        return self.base(x) + self.adapters[0](x.flip(0))


class Nonlinear(Adapted):
    def forward(self, x):
        down, up = self.adapters[0]
        return self.base(x) + up(down(x).relu())


class AfterAnActivation(Adapted):
    def forward(self, x):
        return self.base(x).relu() + self.adapters[0](x)


@pytest.mark.parametrize("kind", [Gated, OfAnotherInput, Nonlinear, AfterAnActivation])
def test_what_only_resembles_an_adapter_stays_apart(kind, backend_engines):
    model = kind(16, 16, [4])
    check(prepare(model, "reference", torch.float16), model, torch.randn(16, 16).half())
    assert kinds(backend_engines[0]).count("matmul") == 3
