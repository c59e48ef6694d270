"""Kernels that do a run of thin steps at once: an MLP with its norm, and a 1x1 convolution with a depthwise one."""

import io
import itertools
import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ingot
import machine_code
import tactics


def gated(x, axis=-1):
    first, second = x.chunk(2, axis)
    return F.silu(first) * second


class Norm(nn.Module):
    def __init__(self, width, centred=True):
        super().__init__()
        self.centred, self.scale, self.shift = centred, *(nn.Parameter(torch.rand(width) + 0.5) for _ in range(2))

    def forward(self, x):
        if self.centred:
            return F.layer_norm(x, self.scale.shape, self.scale, self.shift)
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3) * self.scale


class Mlp(nn.Module):
    """`parts` has a letter for each: Head, Norm or RMS norm, Up or Gated up, Down, a Stored head."""

    def __init__(self, parts, width, hidden, rows=(3, 211), terms=40):
        super().__init__()
        self.parts, self.shape = parts, (*rows, terms if "H" in parts else width)
        self.head, self.norm = nn.Linear(terms, width), Norm(width, "N" in parts)
        self.up, self.down = nn.Linear(width, hidden * (2 if "G" in parts else 1)), nn.Linear(hidden, width)
        self.gain, self.residual = nn.Parameter(torch.rand(width)), nn.Parameter(torch.randn(*rows, width))
        self.others = 3 * ("S" in parts)

    def forward(self, x):
        if "H" in self.parts:
            x = self.residual + self.head(x) * self.gain
        y = self.up(self.norm(x) if {"N", "R"} & set(self.parts) else x)
        y = gated(y) if "G" in self.parts else F.gelu(y) + 0.25
        y = x + self.down(y) * self.gain if "D" in self.parts else y
        return (y, x * y.amax()) if "S" in self.parts else y


class Cropped(Mlp):
    """Its first operand's rows are not evenly spaced."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.shape = (self.shape[0], self.shape[1] + 8, self.shape[2])

    def forward(self, x):
        return super().forward(x[:, 3:-5])


class Windows(nn.Module):
    """A Swin block round something other than attention. Its width is filled out, and its rows change places."""

    def __init__(self, width, shift, size=(2, 12, 20), wide_stream=False):
        super().__init__()
        self.shift, self.shape, self.others = shift, (*size, 8), 2 if wide_stream else 3
        self.first, self.last, self.norms = (
            nn.Linear(8, width),
            nn.Linear(width, 8),
            nn.ModuleList(Norm(width) for _ in range(2)),
        )
        self.final = Norm(width) if wide_stream else nn.Identity()  # what only norms read stays in fp32
        self.inner, self.outer = nn.Linear(width, 96), nn.Linear(96, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        x = self.first(x)
        images, height, width, _ = x.shape
        y = torch.roll(self.norms[0](x), (-self.shift, -self.shift), (1, 2)) if self.shift else self.norms[0](x)
        y = y.reshape(images, height // 4, 4, width // 4, 4, -1).transpose(2, 3).flatten(0, 2).flatten(1, 2)
        y = self.outer(self.inner(y).softmax(1) * 8)
        x = x + y.reshape(images, height // 4, width // 4, 4, 4, -1).transpose(2, 3).reshape(x.shape)
        return self.last(self.final(x + self.down(F.gelu(self.up(self.norms[1](x))))))


class WindowAttention(nn.Module):
    """Heads of 30 or 32, with a bias. A mask hides keys in every third window."""

    def __init__(self, width, heads, head, tokens, windows, norm=True, mask=None):
        super().__init__()
        self.shape, self.heads, self.others = (windows, tokens, width), heads, 1
        self.norm, self.qkv = Norm(width) if norm else nn.Identity(), nn.Linear(width, 3 * heads * head)
        self.last, self.bias = nn.Linear(heads * head, 256), nn.Parameter(2 * torch.randn(heads, tokens, tokens))
        hidden = (torch.rand(windows, 1, tokens, tokens) < 0.4) & (torch.arange(windows) % 3 == 1)[:, None, None, None]
        self.mask = mask and nn.Parameter(torch.where(hidden, mask, 0.0))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(2, 3) * 0.4 + self.bias
        scores = scores if self.mask is None else scores + self.mask
        return self.last((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Separable(nn.Module):
    """`parts` has a letter for each: Norm or RMS norm, 1x1 Convolution, Depthwise or Gated depthwise one, Pool."""

    def __init__(self, parts, width, results, size=(2, 23, 67)):
        super().__init__()
        middle = results * (2 if "G" in parts else 1)
        self.parts, self.shape, self.norm = parts, (*size, width), Norm(width, "N" in parts)
        self.others = int("P" in parts)
        self.pointwise, self.depthwise = nn.Conv2d(width, middle, 1), nn.Conv2d(middle, middle, 3, 1, 1, groups=middle)

    def forward(self, x):
        y = self.pointwise((self.norm(x) if {"N", "R"} & set(self.parts) else x).permute(0, 3, 1, 2))
        y = gated(self.depthwise(y), 1) if "G" in self.parts else F.relu6(self.depthwise(y.sigmoid())) + 0.5
        return (y * y.mean((2, 3), keepdim=True) if "P" in self.parts else y).permute(0, 2, 3, 1)


class Convolutions(nn.Module):
    """3x3 layers through these widths. The `ending` reads the input or the first result, or shuffles pixels."""

    def __init__(self, widths, ending, size):
        super().__init__()
        self.ending, self.shape, self.others = ending, (*size, widths[0]), 2 * (ending == "again")
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise(widths))

    def forward(self, x):
        y = x = x.permute(0, 3, 1, 2)
        results = [y := F.silu(3 * layer(y)) + 0.25 for layer in self.layers]
        if self.ending == "shuffle":
            return F.pixel_shuffle(y, 2)
        return (x * y.sigmoid() if self.ending == "residual" else results[0] * y.amax()).permute(0, 2, 3, 1)


def case(make, *arguments, **options):
    return pytest.param(lambda: make(*arguments, **options), id=f"{make.__name__} {arguments} {options}")


MLPS = [
    case(Mlp, "HNGD", 32, 32),
    case(Mlp, "HNUDS", 72, 136, terms=24),
    case(Mlp, "HRG", 64, 64),
    case(Mlp, "HNUS", 40, 200, rows=(1, 5)),
    case(Mlp, "NUD", 96, 192),
    case(Mlp, "RU", 136, 72, rows=(1, 1500)),
    case(Mlp, "GD", 24, 104),
    case(Windows, 60, 0),
    case(Windows, 60, 1),
    case(Windows, 64, 1, wide_stream=True),
    case(Cropped, "HNUD", 32, 40),
]
WIDE_MLPS = [
    case(Mlp, "HNGD", 128, 128, terms=128),
    case(Mlp, "NU", 192, 576, rows=(2, 1001)),
    case(Mlp, "UD", 192, 776),
    case(Windows, 180, 2, size=(3, 16, 28)),
]
SEPARABLES = [
    case(Separable, "NCGP", 32, 32),
    case(Separable, "NCGP", 128, 128, size=(1, 9, 31)),
    case(Separable, "RCG", 48, 136, size=(3, 2, 5)),
    case(Separable, "CDP", 24, 144, size=(1, 50, 30)),
    case(Separable, "NCD", 16, 8, size=(2, 7, 61)),
    case(Separable, "CG", 64, 40, size=(5, 4, 91)),
]
WINDOWS = [
    case(WindowAttention, 192, 6, 30, 64, 29, mask=-100.0),
    case(WindowAttention, 96, 3, 32, 49, 7, mask=-float("inf")),
    case(WindowAttention, 40, 1, 32, 9, 5, norm=False),
    case(WindowAttention, 256, 7, 32, 63, 2),
]
CHAINS = [
    case(Convolutions, (48, 48, 48, 48), "residual", (1, 21, 125)),
    case(Convolutions, (16, 32, 16), "residual", (3, 1, 62)),
    case(Convolutions, (32, 16, 64, 12), "shuffle", (2, 9, 61)),
    case(Convolutions, (64, 64, 40), "again", (1, 30, 70)),
]
WINDOW_BLOCK, CHAIN = "cuda.hopper_window_block", "cuda.hopper_conv_chain"
MMA_MLP, HOPPER_MLP, SEPARABLE = "cuda.mma_mlp", "cuda.hopper_mlp", "cuda.mma_pointwise_depthwise"
CHOICES = [
    (f"{MMA_MLP} tiles=1 warps=12", MLPS),
    (f"{MMA_MLP} tiles=2 warps=8 prefetch=1", MLPS),
    (f"{HOPPER_MLP} consumers=2 cluster=2", MLPS + WIDE_MLPS),
    (f"{HOPPER_MLP} consumers=2 cluster=1 turns=1", WIDE_MLPS),
    (f"{HOPPER_MLP} consumers=3 cluster=2 turns=1", [MLPS[1], WIDE_MLPS[1]]),
    (f"{SEPARABLE} warps=4 blocks=1", SEPARABLES),
    (f"{SEPARABLE} warps=12 blocks=1", SEPARABLES),
    (f"{WINDOW_BLOCK} consumers=3 cluster=2 turns=1", WINDOWS[:3]),
    (f"{WINDOW_BLOCK} consumers=2 cluster=1", WINDOWS),
    (f"{CHAIN} blocks=1", CHAINS),
    (f"{CHAIN} blocks=2", CHAINS[1:2]),
]
EVERY_CASE = [
    pytest.param(choice, *each.values, id=f"{choice} {each.id}") for choice, cases in CHOICES for each in cases
]
# The cases that Turing, with its 64 KB of shared memory, does not fuse whole.
PAST_TURING = r"mma_mlp .*(72, 136|96, 192)\)|warps=12 blocks=1 .*(128, 128|24, 144|16, 8)\)"
ONE_OF_EACH = [
    pytest.param(f"{MMA_MLP} tiles=1 warps=8 prefetch=1", *MLPS[8].values, id=MMA_MLP),
    pytest.param(f"{HOPPER_MLP} consumers=2 cluster=2 turns=1", *WIDE_MLPS[3].values, id=HOPPER_MLP),
    pytest.param(f"{SEPARABLE} warps=4 blocks=2", *SEPARABLES[0].values, id=SEPARABLE),
    pytest.param(f"{WINDOW_BLOCK} consumers=3 cluster=2", *WINDOWS[0].values, id=WINDOW_BLOCK),
    pytest.param(f"{CHAIN} blocks=1", *CHAINS[0].values, id=CHAIN),
]


def build(make, precision="fp16", **options):
    torch.manual_seed(0)
    block, file = make().eval(), io.BytesIO()
    x = torch.randn(block.shape).half()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(block.half(), (x,), file, dynamo=False, opset_version=20, input_names=["x"])
    options = {"level": 0, "exclude_tactics": "cublas.*,cudnn.*", **options}
    return ingot.build(file.getvalue(), device="cuda", precision=precision, **options), block, x


def assert_fused(engine, block, choice):
    """The tactic has all the block's steps, but for `block.others`."""
    names = [step["tactic"] for step in engine.describe()["steps"]]
    assert len(names) - names.count(choice.split()[0]) == block.others, names
    assert choice.split()[0] in names


def assert_matches(engine, block, x, tolerance=2e-3):
    expected = block.float()(x.float())
    results = engine.run({"x": x.numpy()}).values()
    for result, each in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_allclose(result, each.detach(), rtol=0, atol=tolerance * each.abs().max().item())


@pytest.mark.gpu
@pytest.mark.parametrize(("choice", "make"), EVERY_CASE)
def test_matches_pytorch(choice, make, monkeypatch, request):
    tactics.skip_without_hardware_for(choice)
    tactics.prefer(choice, monkeypatch)
    engine, block, x = build(make)
    if tactics.architecture() != "sm_75" or not re.search(PAST_TURING, request.node.callspec.id):
        assert_fused(engine, block, choice)
    assert_matches(engine, block, x)


@pytest.mark.gpu
@pytest.mark.parametrize(("choice", "make"), ONE_OF_EACH)
def test_matches_pytorch_in_bf16(choice, make, monkeypatch):
    tactics.skip_without_hardware_for(choice, "bf16")
    tactics.prefer(choice, monkeypatch)
    engine, block, x = build(make, "bf16")
    assert choice.split()[0] in [step["tactic"] for step in engine.describe()["steps"]]
    assert_matches(engine, block, x, tolerance=16e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        case(Mlp, "HNGD", 32, 32, rows=(1, 300_007)),
        case(Windows, 180, 2, size=(1, 268, 300)),
        case(WindowAttention, 192, 6, 30, 64, 1003, mask=-100.0),
        case(Convolutions, (32, 32, 32, 32), "residual", (1, 301, 403)),
        case(Separable, "NCGP", 32, 32, size=(1, 515, 601)),
    ],
)
def test_a_large_block_is_right_whatever_the_tuner_takes(make):
    engine, block, x = build(make, level=2)
    assert_matches(engine, block, x)
    first, second = (next(iter(engine.run({"x": x.numpy()}).values())) for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.gpu
def test_an_overflow_in_a_fused_output_is_reported(monkeypatch):
    tactics.prefer(f"{MMA_MLP} tiles=1 warps=8", monkeypatch)
    engine, block, x = build(lambda: Mlp("GD", 24, 104))
    assert_fused(engine, block, MMA_MLP)
    x[-1, -1] = 60000
    with pytest.warns(ingot.IngotWarning, match="NaN"):
        engine.run({"x": x.numpy()})


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(("choice", "make"), ONE_OF_EACH)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_is_clean_under_the_sanitizer(choice, make, tool, cli, tmp_path, monkeypatch):
    tactics.skip_without_hardware_for(choice)
    tactics.prefer(choice, monkeypatch)
    engine, block, x = build(make)
    assert_fused(engine, block, choice)
    tactics.assert_clean_under_the_sanitizer(tool, engine, {"x": x.numpy()}, cli, tmp_path)


@pytest.mark.parametrize("arch", ["sm_90", *tactics.CARDS])
@pytest.mark.parametrize(("choice", "make"), ONE_OF_EACH)
def test_compiles_without_spills(choice, make, arch, monkeypatch):
    tactics.skip_without_hardware_for(choice, arch=arch)
    tactics.prefer(choice, monkeypatch)
    engine, block, _ = build(make, arch=arch)
    assert_fused(engine, block, choice)
    for code in machine_code.modules(engine.to_bytes()):
        assert machine_code.local_bytes(code) == 0
        if re.search(b"sm90_(mlp|window_block|conv_chain)\0", code) and machine_code.find_disassembler():
            assert not machine_code.early_uses(machine_code.disassemble(code))


class Shared(Mlp):
    """The value between two steps is needed again, so it must be stored."""

    def forward(self, x):
        normed = self.norm(x)
        hidden = self.up(normed).relu()
        return self.down(hidden) + normed, hidden.amax(1)


def test_steps_whose_results_others_read_are_not_fused(monkeypatch):
    tactics.prefer(f"{MMA_MLP} tiles=1 warps=8", monkeypatch)
    engine, _, _ = build(lambda: Shared("NUD", 32, 64), arch="sm_86")
    assert MMA_MLP not in [step["tactic"] for step in engine.describe()["steps"]]
