"""`--precision fp8` and `int8`: which layers take 8 bits, where they are quantised, and what that costs in error."""

import copy
import functools
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from bench import fp8_recipe
from torch import nn

import ingot
from tactics import architecture, has_fp8

CODES = {"fp8": "float8_e4m3fn", "int8": "int8"}
each_precision = pytest.mark.parametrize("precision", CODES)
each_device = pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])


class Transformer(nn.Module):
    """A first layer, attention, a plain MLP, attention beside an MLP as in FLUX, a gated MLP, and a last layer."""

    def __init__(self, width=64):
        super().__init__()
        sizes = {"first": (1, 1), "qkv": (1, 3), "out": (1, 1), "up": (1, 2), "down": (2, 1), "qkv2": (1, 3)}
        sizes |= {"beside": (1, 2), "joined": (3, 1), "gated": (1, 4), "ungated": (2, 1), "last": (1, 1)}
        for name, (inputs, outputs) in sizes.items():
            setattr(self, name, nn.Linear(inputs * width, outputs * width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.example = (2, 37, width)

    @staticmethod
    def attend(qkv):
        q, k, v = (part.unflatten(2, (-1, 32)).transpose(1, 2) for part in qkv.chunk(3, 2))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def forward(self, x):
        x = self.first(x)
        x = x + self.out(self.attend(self.qkv(self.norms[0](x))))
        x = x + self.down(F.gelu(self.up(self.norms[1](x))))
        normed = self.norms[2](x)
        x = x + self.joined(torch.cat([self.attend(self.qkv2(normed)), F.silu(self.beside(normed))], 2))
        value, gate = self.gated(self.norms[3](x)).chunk(2, 2)
        return self.last(x + self.ungated(value * F.gelu(gate)))


class Dense(nn.Module):
    """Two dense blocks on a residual stream, then a group norm and an upsampling."""

    def __init__(self):
        super().__init__()
        conv = functools.partial(nn.Conv2d, kernel_size=3, padding=1)
        self.first, self.normed, self.enlarged, self.last = conv(3, 32), conv(32, 32), conv(32, 32), conv(32, 3)
        self.blocks = nn.ModuleList(nn.ModuleList(conv(32 * count, 32) for count in (1, 2, 3)) for _ in range(2))
        self.norm = nn.GroupNorm(4, 32)
        self.example = (1, 3, 9, 14)

    def forward(self, x):
        x = self.first(x)
        for one, two, three in self.blocks:
            maps = [x, F.leaky_relu(one(x), 0.2)]
            maps.append(F.leaky_relu(two(torch.cat(maps, 1)), 0.2))
            x = x + three(torch.cat(maps, 1))
        x = self.normed(F.silu(self.norm(x)))
        return self.last(F.relu(self.enlarged(F.interpolate(x, scale_factor=2))))


class UNet(nn.Module):
    """Skip connections, group norms that gather them, and upsampling both ways."""

    def __init__(self):
        super().__init__()
        conv = functools.partial(nn.Conv2d, kernel_size=3, padding=1)
        self.first, self.down, self.middle = conv(3, 32), conv(32, 32, stride=2), conv(32, 32)
        self.enlarged, self.joined, self.shortcut = conv(32, 32), conv(64, 32), conv(64, 32)
        self.shuffled, self.after, self.last = conv(32, 128), conv(32, 32), conv(32, 3)
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels) for channels in (32, 64))
        self.example = (2, 3, 10, 14)

    def forward(self, x):
        skip = self.first(x)
        x = self.norms[0](self.down(skip))
        x = x + self.middle(x)
        x = torch.cat([self.enlarged(F.interpolate(x, scale_factor=2)), skip], 1)
        x = self.shortcut(x) + self.joined(F.silu(self.norms[1](x)))
        return self.last(F.relu(self.after(F.pixel_shuffle(self.shuffled(x), 2))))


class PostNorm(nn.Module):
    """As in BERT, each norm's result is both a layer's input and the residual stream."""

    def __init__(self, width=64):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)
        self.up, self.down, self.again = nn.Linear(width, 128), nn.Linear(128, width), nn.Linear(width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.example = (2, 37, width)

    def forward(self, x):
        x = self.norms[0](self.first(x))
        x = self.norms[1](x + self.down(F.gelu(self.up(x))))
        return self.last(x + self.again(x))


KINDS = [(Transformer, False), (Transformer, True), (Dense, True), (UNet, True), (PostNorm, False), (PostNorm, True)]


@functools.cache
def exported(kind, *arguments):
    torch.manual_seed(0)
    model, file = kind(*arguments).eval().requires_grad_(False), io.BytesIO()
    x, sample = torch.randn(model.example), torch.randn(model.example)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, input_names=["x"], output_names=["y"], opset_version=20, dynamo=False)
    return model, file.getvalue(), x, [{"x": sample.numpy()}, {"x": 1.5 * sample.flip(-1).numpy()}]


def build(kind, precision, device, sampled=False, arguments=(), **options):
    if device == "cuda" and precision == "fp8" and not has_fp8(architecture()):
        pytest.skip("this card has no FP8")
    _, data, _, samples = exported(kind, *arguments)
    return ingot.build(data, device=device, precision=precision, level=0, samples=samples * sampled, **options)


def layer_types(engine):
    """The type of each convolution's and linear layer's input, by its module's name."""
    steps = [step for step in engine.describe()["steps"] if step["primitive"] in ("conv", "matmul")]
    names = (next(name for name in step["nodes"] if name.endswith(("/MatMul", "/Conv"))) for step in steps)
    return {name.split("/")[-2]: step["inputs"][0]["dtype"] for name, step in zip(names, steps, strict=True)}


def passes(engine):
    """The steps that do nothing but quantise."""
    steps = [step for step in engine.describe()["steps"] if step["output"]["dtype"] in CODES.values()]
    return [step for step in steps if step["primitive"] in (None, "quantize_rows")]


def distance(found, expected):
    return np.linalg.norm(found - expected.numpy()) / np.linalg.norm(expected)


@each_device
@each_precision
@pytest.mark.parametrize(("kind", "sampled"), KINDS)
def test_inner_layers_take_eight_bits_and_err_as_the_recipe_does(kind, sampled, precision, device):
    model, _, x, _ = exported(kind)
    engine = build(kind, precision, device, sampled)
    types = layer_types(engine)
    assert {types.pop("first"), types.pop("last")} <= {"bfloat16", "float16"}
    assert set(types.values()) == {CODES[precision]}
    exact, simulated = model(x), fp8_recipe.simulate(lambda: model(x))
    assert distance(engine.run({"x": x.numpy()})["y"], exact) < 1.25 * distance(simulated.numpy(), exact)


@each_precision
def test_the_cpu_multiplies_integers_and_leaves_fp8_in_floats(precision):
    model, _, x, _ = exported(Transformer)
    engine = build(Transformer, precision, "cpu")
    assert layer_types(engine)["down"] == ("int8" if precision == "int8" else "float32")
    assert distance(engine.run({"x": x.numpy()})["y"], model(x)) < 2e-2


def test_fp8_needs_a_pass_only_after_a_gate_or_a_residual_sum_and_with_samples_none():
    assert len(passes(build(Transformer, "fp8", "reference"))) == 1
    assert not passes(build(Transformer, "fp8", "reference", sampled=True))


@each_precision
@pytest.mark.parametrize("kind", [Dense, UNet])
def test_no_pass_quantises_for_a_convolution(kind, precision):
    """The one map is the nearest upsampling, which is a copy in any precision."""
    (step,) = passes(build(kind, precision, "reference", sampled=True))
    assert step["nodes"] == ["/enlarged/Conv"]


def test_a_norm_stores_its_result_with_the_codes_and_their_scales():
    assert not passes(build(PostNorm, "fp8", "reference"))
    assert not passes(build(PostNorm, "int8", "reference", sampled=True))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize(("kind", "sampled"), [(UNet, True), (PostNorm, False)])
def test_steps_that_store_twice_compile(kind, sampled, arch):
    engine = build(kind, "int8", "cuda", sampled, arch=arch, exclude_tactics="cudnn.*,cublas.*")
    assert not any(step["on_host"] for step in engine.describe()["steps"])


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize(
    "excluded",
    ["", "cuda.hopper_*", "cuda.hopper_*,cuda.mma_*", "cuda.group_norm", "cuda.group_norm,cuda.row_res*,cuda.map_t*"],
)
def test_any_kernel_stores_a_value_with_its_codes(excluded, precision):
    model, _, x, _ = exported(UNet)
    found = build(UNet, precision, "cuda", sampled=True, exclude_tactics=excluded).run({"x": x.numpy()})["y"]
    expected = build(UNet, precision, "reference", sampled=True).run({"x": x.numpy()})["y"]
    assert distance(found, model(x)) < 1.1 * distance(expected, model(x))


class ChannelSum(nn.Module):
    """Three convolutions, of which the middle one reads the input as it is."""

    def __init__(self):
        super().__init__()
        conv = functools.partial(nn.Conv2d, 32, bias=False, padding="same")
        self.first, self.middle, self.last = conv(32, 1), conv(32, 3), conv(1, 1)
        nn.init.dirac_(self.first.weight), nn.init.dirac_(self.middle.weight), nn.init.ones_(self.last.weight)
        self.example = (1, 32, 500, 500)

    def forward(self, x):
        return self.last(self.middle(self.first(x).relu()).relu())


def test_an_int8_range_leaves_out_a_rare_peak_but_not_a_common_one():
    """Channels 0 and 1 reach 1, in one pixel and in a tenth of them. A probe at 1 shows where each is clipped."""
    sample = np.full(ChannelSum().example, 0.25, "f")
    sample[0, 0, 0, 0] = sample[0, 1, :50] = 1
    model, data, _, _ = exported(ChannelSum)
    engine = ingot.build(data, device="cpu", precision="int8", level=0, samples=[{"x": sample}])
    probe = torch.zeros(model.example)
    probe[0, 0, 9, 9] = probe[0, 1, 19, 19] = 1
    y = engine.run({"x": probe.numpy()})["y"]
    assert y[0, 0, 9, 9] == pytest.approx(0.5**0.75, abs=0.01) and y[0, 0, 19, 19] == pytest.approx(1, abs=0.01)


@each_precision
def test_convolutions_without_samples_stay_in_16_bits(precision):
    assert set(layer_types(build(Dense, precision, "reference")).values()) == {"bfloat16"}


def test_named_layers_are_kept_in_16_bits():
    types = layer_types(build(Transformer, "fp8+fp16", "reference", keep_half=["/up/*", "/joined/MatMul"]))
    assert [name for name, dtype in types.items() if dtype == "float16"] == ["first", "up", "joined", "last"]


@each_device
@each_precision
def test_a_saved_engine_keeps_its_ranges(precision, device):
    engine, x = build(Dense, precision, device, sampled=True), {"x": exported(Dense)[2].numpy()}
    loaded = ingot.load(engine.to_bytes(), device=device)
    assert layer_types(loaded) == layer_types(engine) and np.array_equal(loaded.run(x)["y"], engine.run(x)["y"])


class Rows(nn.Module):
    """Rows that a norm measures, and rows that are measured on their own."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.wide = nn.LayerNorm(width), nn.Linear(width, 32)
        self.again, self.last = nn.Linear(width, 32), nn.Linear(32, 8)
        self.example = (19, width)

    def forward(self, x):
        return self.last(self.wide(self.norm(x)) + self.again(F.layer_norm(x.T, (19,)).T.tanh()))


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize("width", [80, 3072, 16384])
def test_rows_are_quantised_as_the_reference_does(width, precision):
    x = {"x": exported(Rows, width)[2].numpy() * np.float32(2.0) ** np.arange(-9, 10, dtype=np.float32)[:, None]}
    engines = [build(Rows, precision, device, arguments=(width,)) for device in ("cuda", "reference")]
    assert not any(step["on_host"] for step in engines[0].describe()["steps"])
    found, expected = (engine.run(x)["y"] for engine in engines)
    assert distance(found, torch.tensor(expected)) < 1.5e-2


@each_device
@each_precision
@pytest.mark.filterwarnings("ignore:output 'y' holds NaN")
def test_a_nan_is_not_quantised_away_by_row_scales(precision, device):
    x = exported(Rows, 80)[2].numpy().copy()
    x[3, 5] = np.nan
    assert np.isnan(build(Rows, precision, device, arguments=(80,)).run({"x": x})["y"][3]).all()


def test_the_reference_follows_the_attention_recipe():
    class Attention(nn.Module):
        example = (3, 1, 1030, 64)

        def forward(self, x):
            return F.scaled_dot_product_attention(*x.chunk(3))

    _, data, x, _ = exported(Attention)
    found = ingot.build(data, device="reference", precision="fp8+fp16", level=0).run({"x": x.half().float().numpy()})
    assert distance(found["y"], fp8_recipe.attention(*x.half().float().chunk(3))) < 1e-3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp16", "samples": [{"x": np.zeros((1, 3, 9, 14), "f")}]}, "fp8 and int8, not fp16"),
        ({"precision": "fp8", "samples": [{"x": np.full((1, 3, 9, 14), np.nan, "f")}]}, "holds NaN or infinity"),
        ({"precision": "fp8", "samples": [{"z": np.zeros(1, "f")}]}, "'z'"),
        ({"precision": "fp8", "range": "node=1,-2"}, "expected NODE=MAGNITUDE"),
        ({"precision": "fp8+fp32"}, r"\+fp16 or \+bf16"),
    ],
)
def test_wrong_uses_are_explained(options, words):
    with pytest.raises(ingot.Error, match=words):
        ingot.build(exported(Dense)[1], device="reference", **options)


@each_precision
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_pytorch_back_end_quantises_the_weights_as_they_are_in_each_call(precision, device):
    if device == "cuda" and precision == "fp8" and not has_fp8(architecture()):
        pytest.skip("this card has no FP8")
    model, x = copy.deepcopy(exported(Transformer)[0]).to(device), exported(Transformer)[2].to(device)
    torch.compiler.reset()
    fast = torch.compile(model, backend="ingot", options={"precision": precision, "level": 0})
    for _ in range(2):
        exact, simulated = model(x).cpu(), fp8_recipe.simulate(lambda: model(x)).cpu()
        error = distance(fast(x).cpu().numpy(), exact)
        assert error < 1.25 * distance(simulated.numpy(), exact) and (device == "cpu" or error > 2e-3)
        model.down.weight.data *= -8


@each_precision
def test_borrowed_weights_are_quantised_in_one_pass_each(precision):
    _, data, x, _ = exported(Transformer)
    model = onnx.load_from_string(data)
    matrices = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer if len(each.dims) == 2}
    for each in [each for each in model.graph.initializer if each.name in matrices]:
        model.graph.input.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
        model.graph.initializer.remove(each)
    engine = ingot.build(model.SerializeToString(), device="reference", precision=precision, borrow=list(matrices))
    types = list(layer_types(engine).values())
    owning = build(Transformer, precision, "reference")
    assert len(passes(engine)) - len(passes(owning)) == types.count(CODES[precision])
    assert distance(engine.run({"x": x.numpy(), **matrices})["y"], exported(Transformer)[0](x)) < 3e-2
