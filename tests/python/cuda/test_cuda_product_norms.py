"""Norms that a product's kernel takes in: moments and row norms in its epilogue, and a group norm's map in its load."""

import functools
import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ingot
import machine_code
from tactics import CARDS, assert_clean_under_the_sanitizer, prefer, skip_without_hardware_for


class Apply(nn.Module):
    def __init__(self, formula, *layers):
        super().__init__()
        self.formula, self.layers = formula, nn.ModuleList(layers)

    def forward(self, x):
        return self.formula(x, *self.layers)


def images(channels=128, groups=32, shape=(1, 181, 183)):
    branch = nn.Sequential()
    for _ in range(2):
        branch.extend([nn.GroupNorm(groups, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)])
    layers = [nn.Conv2d(8, channels, 3, padding=1), Apply(lambda x, branch: x + branch(x), branch)]
    return nn.Sequential(*layers), (shape[0], 8, *shape[1:])


def shortcut(channels=128):
    """In 8 bits, the first layer stores its result for the norm, and its codes for the shortcut."""

    def block(x, first, norm, conv, short, last):
        x = first(x)
        return last((conv(F.silu(norm(x))) + short(x)).relu())

    conv = functools.partial(nn.Conv2d, kernel_size=3, padding=1)
    inner = conv(channels, channels), conv(channels, channels)
    return Apply(block, conv(8, channels), nn.GroupNorm(32, channels), *inner, conv(channels, 8)), (1, 8, 181, 183)


def batch():
    return images(320, shape=(3, 67, 66))


def instances():
    return images(72, 72, (2, 171, 173))


def wide_groups():
    return images(256, 2, (2, 93, 91))


def clips():
    layers = [nn.Conv3d(8, 96, (1, 3, 3), padding=(0, 1, 1)), nn.GroupNorm(6, 96), nn.SiLU()]
    layers += [nn.Conv3d(96, 96, 3, padding=1), nn.GroupNorm(3, 96), nn.Conv3d(96, 8, 1)]
    return nn.Sequential(*layers), (2, 8, 3, 86, 85)


def frames():
    def by_frame(x, norm):
        return norm(x.transpose(1, 2).flatten(0, 1)).unsqueeze(0).transpose(1, 2)

    layers = [nn.Conv3d(8, 128, (3, 1, 1)), Apply(by_frame, nn.GroupNorm(1, 128)), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv3d(128, 96, (1, 3, 3), padding=(0, 1, 1))), (1, 8, 7, 64, 104)


def pointwise():
    return nn.Sequential(nn.Conv2d(64, 128, 1), nn.GroupNorm(16, 128), nn.Conv2d(128, 8, 1)), (5, 64, 80, 96)


def offset(spread=1.0):
    """Values of 200 with a spread of about one, or of none, which fp16 must round."""
    model, shape = pointwise()
    model[1].eps = 1e-6
    model[0].weight.data *= spread
    nn.init.constant_(model[0].bias, 200.03)
    return model, shape


def flat():
    return offset(0.0)


def tokens(width=180):
    def block(x, enter, first, norm, second):
        x = enter(x)
        x = x + first(x.tanh())
        return second(norm(x)) if width % 8 == 0 else second(x + first(norm(x)))

    layers = nn.Linear(64, width), nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 8)
    return Apply(block, *layers), (1, 9001, 64)


def narrow_tokens():
    return tokens(48)


def channel_rms(channels=96):
    def block(x, first, gain, second):
        return second(F.silu(F.normalize(first(x), dim=1) * gain.weight[:, None, None, None] * channels**0.5))

    first, second = nn.Conv3d(32, channels, 3, padding=1), nn.Conv3d(channels, 8, 1)
    return Apply(block, first, nn.GroupNorm(1, channels), second), (1, 32, 3, 45, 67)


def narrow_rms():
    return channel_rms(64)


def gated(channels=48, outputs=48):
    def block(x, enter, conv, mix):
        x = enter(x)
        y = conv(x)
        return (x + y) * mix(y).tanh() if outputs == channels else mix(y).relu()

    layers = (
        nn.Conv2d(8, channels, 3, padding=1),
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.Conv2d(channels, outputs, 1),
    )
    return Apply(block, *layers), (2, 8, 67, 93)


def narrowed():
    return gated(64, 40)


HOPPER, MMA = "cuda.hopper_product_norm", "cuda.mma_product_norm"
HALO = f"{HOPPER} halo=1"
# The block, its tactic, and how many steps of a norm are then left on their own.
CASES = [
    (images, f"{HALO} height=16 width=16 columns=128 cooperative=1 cluster=2 lag=3", 0),
    (images, f"{HALO} height=8 width=16 columns=64", 0),
    (batch, f"{HALO} height=8 width=16 columns=160 cooperative=1 cluster=2 lag=3", 0),
    (instances, f"{HALO} height=8 width=16 columns=96", 0),
    (wide_groups, f"{HALO} height=8 width=16 columns=192 cooperative=1 lag=3", 0),
    (clips, f"{HALO} height=16 width=8 columns=96 cluster=2", 0),
    (frames, f"{HOPPER} width=128 columns=128", 0),
    (frames, f"{HALO} height=8 width=16 columns=96", 1),
    (pointwise, f"{HOPPER} width=64 columns=64 consumers=1 occupancy=2", 0),
    (offset, f"{HOPPER} width=128 columns=128", 0),
    (flat, f"{HOPPER} width=128 columns=128 cooperative=1", 0),
    (tokens, f"{HOPPER} width=128 columns=192 cooperative=1 resident=1", 0),
    (narrow_tokens, f"{HOPPER} width=128 columns=64", 0),
    (channel_rms, f"{HALO} height=16 width=16 columns=96 cooperative=1 lag=3", 0),
    (images, f"{MMA} blocks=4 columns=48 warps_m=4 chunk=16", 0),
    (batch, f"{MMA} blocks=4 columns=32 warps_m=4 warps_n=2 width=32 chunk=16", 0),
    (instances, f"{MMA} blocks=2 columns=48 warps_m=4 chunk=16", 0),
    (clips, f"{MMA} blocks=2 columns=32 warps_m=4 warps_n=2 chunk=16", 0),
    (flat, f"{MMA} blocks=4 columns=64 warps_m=4 width=256 chunk=32", 0),
    (narrow_tokens, f"{MMA} blocks=2 columns=48 warps_m=4 width=128 chunk=32", 0),
    (narrow_rms, f"{MMA} blocks=2 columns=64 warps_m=4 chunk=16", 0),
    (gated, f"{MMA} blocks=2 columns=48 warps_m=4 chunk=16 resident=1", 0),
    (narrowed, f"{MMA} blocks=2 columns=64 warps_m=4 chunk=16", 0),
]


def each(cases, quick=()):
    marks = [() if i in quick else pytest.mark.full for i in range(len(cases))]
    ids = [f"{i}-{make.__name__}-{choice.split()[0]}" for i, (make, choice, _) in enumerate(cases)]
    return [pytest.param(*case, id=name, marks=mark) for case, name, mark in zip(cases, ids, marks, strict=True)]


@functools.cache
def exported(make):
    torch.manual_seed(0)
    model, shape = make()
    for layer in model.modules():
        if isinstance(layer, nn.GroupNorm | nn.LayerNorm):
            nn.init.uniform_(layer.weight, 0.5, 1.5), nn.init.normal_(layer.bias)
    # Images and rows differ in level, so that one's statistics do not pass for another's.
    x, file = (
        torch.randn(shape) * (torch.rand(*shape[:-1], 1) + torch.rand(shape[0], *[1] * (len(shape) - 1))),
        io.BytesIO(),
    )
    x = x * torch.linspace(0.5, 2, shape[2]).reshape(-1, *[1] * (len(shape) - 3))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            model.eval(), (x,), file, dynamo=False, opset_version=20, input_names=["x"], output_names=["y"]
        )
    return file.getvalue(), model, x


def build(make, precision="fp16", level=0, **options):
    return ingot.build(exported(make)[0], precision=precision, level=level, **options)


def build_as_chosen(make, choice, left, monkeypatch, precision="fp16", **options):
    skip_without_hardware_for(choice, precision, options.get("arch"))
    prefer(choice, monkeypatch)
    engine = build(make, precision, device="cuda", **options)
    steps = engine.describe()["steps"]
    assert choice in [f"{step['tactic']} {step['config']}" for step in steps]
    assert sum(step["primitive"] in ("norm", "moments") for step in steps) == left, steps
    assert not any(step["on_host"] for step in steps)
    return engine


def errors(engine, make, device="cpu"):
    """The largest and the typical one, as shares of a typical value."""
    _, model, x = exported(make)
    with torch.no_grad():
        expected = model.to(device).double()(x.to(device).double()).cpu().numpy()
    gaps = (engine.run({"x": x.numpy()})["y"] - expected) / expected.std()
    return np.array([np.abs(gaps).max(), np.sqrt(np.square(gaps).mean())])


@pytest.mark.parametrize("make", [pointwise, pytest.param(flat, marks=pytest.mark.full)])
def test_a_large_group_norm_is_planned_as_its_moments_and_a_map(make):
    engine = build(make, device="reference")
    assert [step["primitive"] for step in engine.describe()["steps"]][-4:] == ["matmul", "moments", None, "matmul"]
    assert (errors(engine, make) < [1e-2, 1e-3]).all()


def test_a_small_group_norm_stays_one_step():
    engine = build(lambda: (pointwise()[0], (2, 64, 20, 30)), device="reference")
    assert [step["primitive"] for step in engine.describe()["steps"]][-3:] == ["matmul", "norm", "matmul"]


@pytest.mark.parametrize(("make", "choice", "left"), each([c for c in CASES if HOPPER in c[1]], quick=(5, 11)))
def test_hopper_kernels_multiply_without_spills_and_wait_for_their_sums(make, choice, left, monkeypatch):
    engine = build_as_chosen(make, choice, left, monkeypatch, arch="sm_90")
    if not machine_code.find_disassembler():
        pytest.skip("needs Triton's nvdisasm")
    listings = [
        machine_code.disassemble(code) for code in machine_code.modules(engine.to_bytes()) if b"sm90_gemm" in code
    ]
    assert listings and not [use for listing in listings for use in machine_code.early_uses(listing)]
    assert not any("LDL" in listing[listing.index("HGMMA") : listing.rindex("HGMMA")] for listing in listings)


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(("make", "choice", "left"), each([c for c in CASES if MMA in c[1]], quick=(3, 5)))
def test_fits_other_cards_without_spilling(make, choice, left, arch, monkeypatch):
    engine = build_as_chosen(make, choice, left, monkeypatch, arch=arch)
    assert not any(machine_code.local_bytes(code) for code in machine_code.modules(engine.to_bytes()))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.full)])
@pytest.mark.parametrize(("make", "choice", "left"), each(CASES, quick=range(len(CASES))))
def test_is_as_close_as_the_unfused_steps_with_the_same_bits_each_run(make, choice, left, precision, monkeypatch):
    unfused = build(make, precision, device="cuda", exclude_tactics="*_product_norm")
    engine = build_as_chosen(make, choice, left, monkeypatch, precision)
    own, others = errors(engine, make, "cuda"), errors(unfused, make, "cuda")
    assert (own <= others * [1.5, 1.05] + 1e-6).all(), (own, others)
    assert make is offset or others[1] < (2e-3 if precision == "fp16" else 1.6e-2)
    x = {"x": exported(make)[2].numpy()}
    assert np.array_equal(engine.run(x)["y"], engine.run(x)["y"])


@pytest.mark.gpu
@pytest.mark.parametrize("make", [images, tokens])
def test_the_tuner_finds_no_fault_in_a_run(make):
    """Its warning is an error in every test."""
    assert errors(build(make, level=1, device="cuda"), make, "cuda")[1] < 2e-3


WITH_CODES = f"{HALO} height=8 width=16 columns=64"


def build_in_eight_bits(precision, **options):
    return build(shortcut, precision, device="cuda", samples=[{"x": exported(shortcut)[2].numpy()}], **options)


def test_a_product_that_stores_codes_takes_in_moments_too(monkeypatch):
    prefer(WITH_CODES, monkeypatch)
    steps = build_in_eight_bits("int8", arch="sm_90").describe()["steps"]
    assert next(step for step in steps if step["primitive"] == "conv")["tactic"] == HOPPER
    assert not any(step["primitive"] == "moments" for step in steps)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_a_run_that_stores_codes_passes_the_tuner_and_is_as_close_as_its_parts(precision, monkeypatch):
    skip_without_hardware_for(HOPPER)
    others = errors(build_in_eight_bits(precision, exclude_tactics="*_product_norm"), shortcut, "cuda")
    tuned = build_in_eight_bits(precision, level=1)
    prefer(WITH_CODES, monkeypatch)
    for engine in tuned, build_in_eight_bits(precision):
        own = errors(engine, shortcut, "cuda")
        assert (own <= others * [1.5, 1.05]).all(), (own, others)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(("make", "choice", "left"), each([CASES[i] for i in (3, 5, 11, 16, 17, 19, 21)]))
def test_is_clean_under_the_sanitizer(make, choice, left, tool, cli, tmp_path, monkeypatch):
    engine = build_as_chosen(make, choice, left, monkeypatch)
    assert_clean_under_the_sanitizer(tool, engine, {"x": exported(make)[2].numpy()}, cli, tmp_path)
