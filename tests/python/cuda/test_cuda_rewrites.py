"""Convolutions and their neighbours that the passes restate for a GPU: each plan's steps, and its numbers."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from test_cuda_block_fusions import Block, assert_matches, build, steps_of
from torch import nn


def partial(style, count=8, taps=7, groups=1, reads_old=False):
    """The first or last channels of an image go through a wide convolution, and the rest pass by."""

    def formula(x, first, wide, last):
        x = old = first(x)
        if style == "assigned":
            x = x.clone()
            x[:, :count] = wide(x[:, :count])
        elif style == "joined":
            x = torch.cat([wide(x[:, :count]), x[:, count:]], 1)
        else:
            x = torch.cat([x[:, :-count], wide(x[:, -count:])], 1)
        return last(x) * (old if reads_old else x)

    layers = {"first": nn.Conv2d(16, 32, 3, padding=1, groups=groups), "last": nn.Conv2d(32, 32, 3, padding=1)}
    return Block(formula, (2, 16, 9, 12), wide=nn.Conv2d(count, count, taps, padding=taps // 2), **layers)


def twice_partial(size=(9, 12)):
    """Two convolutions make the new channels, so the second may store them over the old."""

    def formula(x, first, inner, outer, last):
        x = first(x)
        return last(torch.cat([outer(inner(x[:, :16]).relu()), x[:, 16:]], 1))

    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("inner", "outer")}
    return Block(formula, (2, 16, *size), first=nn.Conv2d(16, 64, 1), last=nn.Conv2d(64, 8, 1), **layers)


def enlarged_then_mixed(mode, filters=8, stride=1):
    def formula(x, mix):
        return mix(F.interpolate(x, size=(11, 13), mode=mode, align_corners=True))

    return Block(formula, (2, 16, 5, 6), mix=nn.Conv2d(16, filters, 1, stride))


def doubled_with_shortcut(kind):
    def formula(x, conv, last):
        doubled = F.interpolate(x, scale_factor=(1.0, 2.0, 2.0)[5 - x.ndim :])
        shortcut = doubled if kind == "clip" else F.pixel_shuffle(x.repeat_interleave(2, 1), 2)
        return last(conv(doubled) + shortcut)

    if kind == "clip":
        conv = nn.Conv3d(128, 128, (1, 3, 3), padding=(0, 1, 1))
        return Block(formula, (1, 128, 2, 3, 4), conv=conv, last=nn.Conv3d(128, 8, 1))
    return Block(formula, (2, 128, 3, 4), conv=nn.Conv2d(128, 64, 3, padding=1), last=nn.Conv2d(64, 8, 1))


def colours_of_a_clip(filters=3, **geometry):
    return Block(lambda x, conv: conv(x), (2, 16, 7, 5, 6), conv=nn.Conv3d(16, filters, 3, **geometry))


def pointwise_projections():
    def formula(x, q, k, v):
        return F.scaled_dot_product_attention(*(each(x).flatten(2).transpose(1, 2)[:, None] for each in (q, k, v)))

    return Block(formula, (2, 16, 5, 6), **{name: nn.Conv2d(16, 32, 1) for name in "qkv"})


def grouped_mix(width, filters, stride=1):
    layers = {"first": nn.Conv2d(16, 3 * width, 3), "mix": nn.Conv2d(3 * width, 3 * filters, 1, stride, groups=3)}
    return Block(lambda x, first, mix: F.relu(mix(first(x))), (2, 16, 7, 8), **layers)


def gated_partial(passed_first=True, shared=False):
    def formula(x, first, wide, last):
        gate, passed, convolved = first(x).split([24, 8, 16], 1)
        joined = torch.cat([passed, wide(convolved)][:: 1 if passed_first else -1], 1)
        return last(F.mish(gate) * joined) + (joined if shared else 0)

    layers = {"first": nn.Conv2d(16, 48, 3), "wide": nn.Conv2d(16, 16, 7, padding=3, groups=16)}
    return Block(formula, (2, 16, 9, 12), last=nn.Conv2d(24, 24, 3, padding=1), **layers)


def linear_attention(tokens):
    def formula(x, q, k, v, last):
        q, k, v = (each(x).transpose(1, 2).unflatten(1, (3, 16)) for each in (q, k, v))
        sums = F.pad(v, (0, 0, 0, 1), value=1.0) @ F.relu(k).transpose(2, 3) @ F.relu(q)
        return last((sums[:, :, :-1] / (sums[:, :, -1:] + 1e-3)).flatten(1, 2).transpose(1, 2))

    return Block(formula, (2, tokens, 16), last=nn.Linear(48, 8), **{name: nn.Linear(16, 48) for name in "qkv"})


def channel_scores(width, tokens=4096):
    def formula(x, qkv):
        q, k, _ = qkv(x).reshape(1, tokens, 3, 2, width).permute(2, 0, 3, 1, 4)
        return q.transpose(2, 3) @ k

    return Block(formula, (1, tokens, 8), qkv=nn.Linear(8, 6 * width))


def case(make, *arguments, maps, holds=None, **keywords):
    """`maps` counts the copies between products. `holds` is the shape of some product's input."""
    words = [make.__name__, *arguments, *(f"{key}={value}" for key, value in keywords.items())]
    return pytest.param(lambda: make(*arguments, **keywords), maps, holds, id="-".join(map(str, words)))


CASES = [
    *(case(partial, style, taps=3, maps=0) for style in ("assigned", "joined", "last")),
    case(partial, "assigned", maps=1),
    case(partial, "joined", taps=3, groups=2, maps=1),
    case(partial, "joined", taps=3, reads_old=True, maps=1),
    case(partial, "last", taps=3, reads_old=True, maps=1),
    case(partial, "last", maps=1),
    case(twice_partial, maps=0),
    case(partial, "joined", count=24, taps=3, maps=1),
    case(enlarged_then_mixed, "bilinear", maps=0, holds=[1, 60, 16]),
    case(enlarged_then_mixed, "bicubic", maps=0, holds=[1, 60, 16]),
    case(enlarged_then_mixed, "bilinear", filters=32, maps=0, holds=[1, 286, 16]),
    case(enlarged_then_mixed, "bilinear", stride=2, maps=0, holds=[2, 16, 11, 13]),
    case(doubled_with_shortcut, "clip", maps=0, holds=[2, 128, 3, 4]),
    case(doubled_with_shortcut, "image", maps=0, holds=[2, 128, 3, 4]),
    case(colours_of_a_clip, padding=1, maps=0, holds=[14, 16, 5, 6]),
    case(colours_of_a_clip, 5, stride=2, dilation=(2, 1, 1), padding=(2, 0, 1), maps=0, holds=[14, 16, 5, 6]),
    case(colours_of_a_clip, 6, maps=0, holds=[2, 16, 7, 5, 6]),
    case(pointwise_projections, maps=0, holds=[1, 16, 96]),
    case(grouped_mix, 32, 16, maps=0, holds=[3, 60, 32]),
    case(grouped_mix, 32, 16, stride=2, maps=0, holds=[2, 96, 5, 6]),
    case(grouped_mix, 20, 16, maps=0, holds=[2, 60, 5, 6]),
    *(case(gated_partial, passed_first, maps=1) for passed_first in (True, False)),
    case(gated_partial, shared=True, maps=2),
    case(linear_attention, 40, maps=4, holds=[6, 40, 24]),
    case(linear_attention, 21, maps=4, holds=[6, 24, 24]),
    case(channel_scores, 15, maps=0, holds=[2, 16, 4096]),
    case(channel_scores, 10, maps=2, holds=[2, 16, 4096]),
    case(channel_scores, 10, tokens=64, maps=0, holds=[2, 10, 64]),
]


@pytest.mark.parametrize(("make", "maps", "holds"), CASES)
def test_steps_and_numbers(make, maps, holds):
    engine, block, x = build(make, device="reference", arch="sm_90")
    steps = steps_of(engine)
    products = [index for index, step in enumerate(steps) if step["kind"] == "product"]
    assert Counter(step["kind"] for step in steps[products[0] : products[-1]])["map"] == maps
    assert not holds or holds in [each["shape"] for index in products for each in steps[index]["inputs"]]
    assert_matches(engine, block, x)


def test_new_channels_lie_over_the_old_and_share_no_kernel_with_their_reader():
    engine, _, _ = build(lambda: twice_partial((512, 512)), device="cuda", arch="sm_90")
    assert engine.describe()["arena_bytes"] // (2 * 512 * 512 * 2) == 64 + 16
    assert "cuda.hopper_conv_chain" not in [step["tactic"] for step in steps_of(engine)]


@pytest.mark.parametrize(("shared", "channels"), [(False, 8), (True, 24)])
def test_a_convolution_gates_its_own_channels(shared, channels):
    engine, _, _ = build(lambda: gated_partial(shared=shared), device="reference", arch="sm_90")
    assert [step for step in steps_of(engine) if step["kind"] == "map"][-1]["output"]["shape"][1] == channels


@pytest.mark.gpu
@pytest.mark.parametrize("make", [pytest.param(each.values[0], id=each.id) for each in CASES])
def test_matches_on_a_gpu(make):
    assert_matches(*build(make, device="cuda"))


@pytest.mark.parametrize("device", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mish_is_accurate_far_from_zero(device):
    x = torch.cat([torch.linspace(-12, 12, 61), torch.tensor([-6e4, 100, 6e4])]).half()
    engine, _, _ = build(lambda: Block(F.mish, x.shape), device=device)
    torch.testing.assert_close(torch.as_tensor(engine.run({"x": x.numpy()})["y"]), F.mish(x.double()).half())
