"""Blocks of image models whose copies and passes a GPU's plan does without: each plan's steps, and its numbers."""

import io
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ingot
import machine_code


class Block(nn.Module):
    def __init__(self, formula, shape, **layers):
        super().__init__()
        self.formula, self.shape, self.layers = formula, shape, nn.ModuleDict(layers)
        for parameter in self.parameters():
            if parameter.ndim == 1:
                nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        return self.formula(x, **self.layers)


def partition(x, side):
    images, height, width, channels = x.shape
    windows = x.reshape(images, height // side, side, width // side, side, channels).transpose(2, 3)
    return windows.reshape(-1, side * side, channels)


def shifted_windows(norm_axes=(24,), shifts=(-2, -3), axes=(1, 2)):
    def formula(x, first, norm, last):
        return last(partition(torch.roll(norm(first(x)), shifts, axes), 4))

    return Block(formula, (2, 8, 12, 8), first=nn.Linear(8, 24), norm=nn.LayerNorm(norm_axes), last=nn.Linear(24, 16))


def shifted_attention(size, shifts):
    """Half of a Swin block, whose heads are far wider than its stream."""

    def formula(x, norm, qkv, last):
        rolled = torch.roll(norm(x), [-shift for shift in shifts], (1, 2))
        q, k, v = qkv(partition(rolled, 2)).reshape(-1, 4, 3, 4, 64).permute(2, 0, 3, 1, 4)
        y = last(((q @ k.transpose(2, 3) / 8).softmax(-1) @ v).transpose(1, 2).flatten(2))
        y = y.reshape(size[0], size[1] // 2, size[2] // 2, 2, 2, 8).transpose(2, 3).reshape(x.shape)
        return x + torch.roll(y, shifts, (1, 2))

    return Block(formula, (*size, 8), norm=nn.LayerNorm(8), qkv=nn.Linear(8, 768), last=nn.Linear(256, 8))


def overlapping_windows():
    """Keys and values come from a wider window, through `unfold`, and heads have an awkward width."""

    def formula(x, qkv, last):
        q, kv = qkv(x).split([12, 24], -1)
        kv = F.unfold(kv.permute(0, 3, 1, 2), 6, padding=1, stride=4)
        k, v = kv.reshape(2, 2, 2, 6, 36, 6).permute(1, 0, 5, 2, 4, 3).flatten(1, 2)
        q = partition(q, 4).unflatten(2, (2, 6)).transpose(1, 2)
        return last(((q @ k.transpose(2, 3)).softmax(-1) @ v).transpose(1, 2).flatten(2))

    return Block(formula, (2, 8, 12, 16), qkv=nn.Linear(16, 36), last=nn.Linear(12, 8))


def gate(channels, taps, groups, size=(2, 13, 21), stride=1):
    def formula(x, conv):
        first, second = conv(x.permute(0, 3, 1, 2)).chunk(2, 1)
        return (F.gelu(first) * second).permute(0, 2, 3, 1)

    conv = nn.Conv2d(channels, channels, taps, stride, taps // 2, groups=groups)
    return Block(formula, (*size, channels), conv=conv)


def excitation(images, size=(13, 21)):
    def formula(x, first, excite, last):
        y = first(x.permute(0, 3, 1, 2)).relu()
        return last(y * excite(y.mean((2, 3), keepdim=True)).sigmoid()).permute(0, 2, 3, 1)

    layers = {"first": nn.Conv2d(8, 40, 1), "excite": nn.Conv2d(40, 40, 1), "last": nn.Conv2d(40, 24, 1)}
    return Block(formula, (images, *size, 8), **layers)


def bordered(mode, size, pads, channels=8):
    def formula(x, norm, conv):
        axes = range(1, 1 + len(size))
        y = conv(F.pad(F.silu(norm(x.permute(0, len(size) + 1, *axes))), pads, mode))
        return y.permute(0, *(axis + 1 for axis in axes), 1)

    conv = (nn.Conv2d if len(size) == 2 else nn.Conv3d)(channels, 8, 3, stride=2)
    return Block(formula, (2, *size, channels), norm=nn.GroupNorm(4, channels), conv=conv)


def channel_attention(heads, width, size, gain=1):
    """With a large gain, the unscaled scores pass what fp16 holds."""

    def formula(x, qkv, temperature):
        q, k, v = (qkv(x.permute(0, 3, 1, 2)) * gain).reshape(2, 3, heads, width, -1).unbind(1)
        scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(2, 3) * temperature.weight[:, None, None]
        return (scores.softmax(-1) @ v).permute(0, 3, 1, 2)

    return Block(formula, (2, *size, 8), qkv=nn.Conv2d(8, 3 * heads * width, 1), temperature=nn.LayerNorm(heads))


def rotary(assigns, width=24):
    """Neighbouring channels turn by angles that differ with the position, spelled in either of the usual ways."""

    def formula(x, angles):
        cos, sin = angles.weight.cos()[:, None], angles.weight.sin()[:, None]
        even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
        if not assigns:
            return x * cos + torch.stack([-odd, even], -1).flatten(-2) * sin
        y = torch.arange(x.numel()).reshape(x.shape).to(x.dtype)
        y[..., 0::2] = even * cos[..., 0::2] - odd * sin[..., 1::2]
        y[..., 1::2] = even * sin[..., 1::2] + odd * cos[..., : width // 2]
        return y

    return Block(formula, (2, 37, 3, width), angles=nn.Embedding(37, width))


def awkward_width(ending):
    """A stream of 60 channels, with an MLP of 120, an excitation and a roll. Only some endings let it be widened."""

    def formula(x, first, norm, up, down, excite, conv, last):
        y = first(x) + 0.5
        y = y + down(F.gelu(up(norm(y)))) / 3
        y = 2 - torch.roll(y, 1, 2) * excite(x.mean((1, 2), keepdim=True)).sigmoid() + norm(y)
        y = y + conv(y.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        if ending == "regrouped":
            y = y.reshape(2, 5, 60, 7).transpose(2, 3)
        return y if ending == "output" else last(y.exp().log1p() if ending == "exponential" else y)

    sizes = {"first": (8, 60), "up": (60, 120), "down": (120, 60), "excite": (8, 60), "last": (60, 16)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    return Block(formula, (2, 5, 7, 8), norm=nn.LayerNorm(60), conv=nn.Conv2d(60, 60, 3, padding=1), **layers)


def case(make, *arguments, maps, **options):
    return pytest.param(lambda: make(*arguments, **options), maps, id=f"{make.__name__} {arguments} {options}")


# With the number of elementwise steps that the plan has.
SMALL = [
    case(shifted_windows, maps=0),
    case(shifted_windows, norm_axes=(12, 24), maps=2),
    case(shifted_windows, axes=(1, 3), maps=2),
    case(shifted_attention, (2, 6, 10), (1, 1), maps=1),
    case(overlapping_windows, maps=4),
    case(gate, 48, 1, 1, maps=0),
    case(gate, 144, 3, 144, maps=0),
    case(gate, 12, 5, 12, stride=2, maps=0),
    case(gate, 80, 13, 80, size=(1, 9, 7), maps=0),
    case(gate, 16, 3, 1, maps=1),
    case(rotary, False, maps=1),
    case(rotary, True, maps=1),
    case(rotary, True, width=20, maps=1),
    case(excitation, 1, maps=1),
    case(excitation, 2, maps=1),
    case(bordered, "replicate", (3, 7, 9), (1, 1, 1, 1, 2, 0), channels=16, maps=1),
    case(bordered, "reflect", (4, 7, 9), (2, 1, 0, 3, 1, 1), channels=16, maps=1),
]
LARGE = [
    case(shifted_attention, (1, 186, 182), (1, -3), maps=2),
    case(bordered, "replicate", (3, 130, 131), (1, 1, 1, 1, 2, 0), channels=64, maps=5),
    case(bordered, "reflect", (260, 257), (3, 2, 1, 3), channels=64, maps=4),
]


def build(make, **options):
    torch.manual_seed(0)
    block, file = make().half().eval(), io.BytesIO()
    x = torch.randn(block.shape).half()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(block, (x,), file, dynamo=False, opset_version=20, input_names=["x"], output_names=["y"])
    return ingot.build(file.getvalue(), level=0, **options), block, x


def assert_matches(engine, block, x):
    expected = block.float()(x.float()).detach().numpy()
    np.testing.assert_allclose(engine.run({"x": x.numpy()})["y"], expected, rtol=0, atol=2e-3 * np.abs(expected).max())


def steps_of(engine):
    return engine.describe()["steps"]


@pytest.mark.parametrize(("make", "maps"), SMALL + [pytest.param(*c.values, marks=pytest.mark.full) for c in LARGE])
def test_the_plan_has_few_copies_and_the_same_answer(make, maps):
    engine, block, x = build(make, device="reference", arch="sm_90")
    assert Counter(step["kind"] for step in steps_of(engine))["map"] == maps
    assert_matches(engine, block, x)


@pytest.mark.parametrize(("make", "maps"), LARGE)
def test_only_the_borders_of_a_large_value_are_copied(make, maps):
    engine, _, _ = build(make, device="cuda", arch="sm_86", exclude_tactics="cuda.mma_mlp")
    copied = [np.prod(step["output"]["shape"]) for step in steps_of(engine) if step["kind"] == "map"]
    assert (
        len(copied) == maps and sum(copied) < max(np.prod(step["output"]["shape"]) for step in steps_of(engine)) * 0.75
    )
    assert steps_of(engine)[0]["tactic"] in ("cuda.group_norm", "cuda.row_resident")


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_an_excitation_scales_the_weights_of_our_own_kernel(arch):
    *_, scaling, product = steps_of(
        build(lambda: excitation(1), device="cuda", arch=arch, exclude_tactics="cublas.*")[0]
    )
    assert np.prod(scaling["output"]["shape"]) == 40 * 24
    assert product["tactic"].startswith(("cuda.hopper_", "cuda.mma_"))


CHANNEL_ATTENTION = [
    case(channel_attention, 2, 24, (56, 47), gain=30, maps=0),
    case(channel_attention, 1, 72, (64, 99), maps=0),
]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize(("make", "maps"), CHANNEL_ATTENTION)
def test_attention_across_channels_stores_no_normalised_rows(make, maps, arch):
    engine, block, x = build(make, device="cuda", arch=arch)
    assert not [step for step in steps_of(engine) if step.get("primitive") == "norm"]
    assert "cuda.mma_split_k" in [step["tactic"] for step in steps_of(engine)]
    assert_matches(build(make, device="reference", arch=arch)[0], block, x)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize("taps", [3, 13])
def test_a_gated_depthwise_convolution_is_one_kernel_without_spills(taps, arch):
    engine, _, _ = build(lambda: gate(144, taps, 144, size=(2, 130, 210)), device="cuda", arch=arch)
    assert [step["tactic"] for step in steps_of(engine)] == ["cuda.depthwise"]
    assert {machine_code.local_bytes(code) for code in machine_code.modules(engine.to_bytes())} == {0}


@pytest.mark.parametrize("assigns", [False, True])
def test_a_rotary_embedding_moves_whole_vectors(assigns):
    engine, _, _ = build(lambda: rotary(assigns, 128), device="cuda", arch="sm_90")
    (step,) = steps_of(engine)
    assert step["config"] == "pairs=1"
    if machine_code.find_disassembler():
        listings = [machine_code.disassemble(code) for code in machine_code.modules(engine.to_bytes())]
        assert any("STG.E.128" in each and "LDG.E.128" in each and "LDG.E.U16" not in each for each in listings)


@pytest.mark.parametrize("ending", ["product", "output", "regrouped", "exponential"])
def test_a_stream_is_widened_if_only_products_and_norms_read_it(ending):
    engine, block, x = build(lambda: awkward_width(ending), device="reference", arch="sm_90")
    widths = [step["inputs"][1]["shape"][-1] for step in steps_of(engine) if step.get("primitive") == "matmul"]
    assert 128 in widths and (60 in widths) == (ending != "product")
    assert_matches(engine, block, x)


@pytest.mark.gpu
@pytest.mark.parametrize("excluded", ["cudnn.*,cublas.*", "cuda.hopper_*", "cuda.depthwise,cuda.mma_*,cuda.hopper_*"])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(each.values[0], id=each.id)
        for each in [
            *SMALL,
            *LARGE,
            *CHANNEL_ATTENTION,
            case(awkward_width, "product", maps=0),
            case(excitation, 1, (300, 211), maps=1),
        ]
    ],
)
def test_matches_on_a_gpu(make, excluded):
    assert_matches(*build(make, device="cuda", exclude_tactics=excluded))
