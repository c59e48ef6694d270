"""torch.compile(backend="ingot") against PyTorch: operators, sizes, weights, side effects and what stays behind."""

import copy
import logging
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ingot


@pytest.fixture(autouse=True)
def builds(backend_engines):
    return backend_engines


def compiled(function, **keywords):
    return torch.compile(function, backend="ingot", fullgraph=True, options={"level": 0}, **keywords)


def notices(caplog):
    return [
        r.getMessage() for r in caplog.records if r.levelno == logging.WARNING and "stay in PyTorch" in r.getMessage()
    ]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True, check_stride=False)


def arithmetic(x, y, n):
    odd = torch.where(x > 1, float("nan"), x)
    return (
        *(x + y, torch.sub(x, y, alpha=0.3), 2 - x, x * n, n / 2, x / y, x**2, 2**x, x.abs() ** 0.3, (x * x).rsqrt()),
        *(n // 3, -n // 3, n % -3, torch.div(-n, 3, rounding_mode="trunc"), n & 5, ~n, (n > 2) & (x < 0), ~(x != y)),
        *(
            n == 2.0,
            n >= 2.5,
            (x > 0) * (y > 0),
            (x * 3).long(),
            x.bool(),
            (x * 4).round(),
            x.floor(),
            x.double().sin(),
        ),
        *(odd.relu(), odd.clamp(-0.5, 0.5), odd.maximum(y), odd.amax(1), odd.isnan(), x.clamp(min=y), x.erf()),
        *(F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.elu(x), F.hardswish(x)),
        *(x.masked_fill(n > 3, -torch.inf), odd.sign(), F.mish(x * 9), F.softplus(x * 40), F.prelu(x, y[0, :, 0, 0])),
    )


def movement(x, y, n):
    z = x.clone()
    z[:, 1] = 2
    z[..., 1::3] = y[..., :3]
    z[:, :, 2:4] += 1
    rows = n[0, 0, 0, :3] % 4
    return (
        *(z, x.permute(0, 2, 3, 1) + 1, x[:, -1, 1:-1:2] * 2, x.flip(1, -1), x.repeat(2, 1, 1, 1, 2), x.roll(2, -1)),
        *(
            torch.cat([x, n, x[:, :0]], 1),
            torch.stack(x.chunk(2, 1)),
            x.unbind(1)[2] + 1,
            x.tril(),
            F.pixel_shuffle(x, 2),
        ),
        *(F.pad(x, (1, -2, 0, 3), value=0.5), F.pad(x, (2, 1, 1, 0), "reflect"), F.pad(x, (2, 1, 1, 0), "replicate")),
        *(x[:, rows], x[:, rows, rows - 2], x[:, rows, :, rows], x[:, :, rows[:, None], rows], x.gather(3, n)),
        *(F.embedding(n, x.reshape(-1, 8)), x.index_select(2, rows), x.repeat_interleave(2, 1)),
        *(torch.arange(1, 5, 0.5, device=x.device) + x, torch.arange(9, 1, -1, device=x.device) + n, x.new_ones(8) + x),
        *(F.interpolate(x, scale_factor=2.0, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")),
        *(F.interpolate(x, scale_factor=1.5), F.interpolate(x.half(), scale_factor=3.0), x.roll((-1, 6), (1, 2))),
        *(F.unfold(x, 3), F.unfold(x, (2, 3), (2, 1), (1, 2), (3, 2)), F.unfold(x[0], (4, 1), stride=2)),
        *(x.slice_scatter(y[..., :4], 3, 1, None, 2), x * torch.tensor([[1.5], [0.1]]).repeat(3, 1).to(x.device)),
    )


def layers(x, y, n):
    w, b = y.reshape(-1)[:144].reshape(4, 4, 3, 3), y[0, :, 0, 0]
    return (
        *(x.sum((1, -1)), x.mean(), n.sum(1, True), (x > 2).any(-1), (x > -2).all(), x.var(1), x.cumsum(2), x.min()),
        *(*torch.var_mean(x, (2, 3), correction=0), x.softmax(1), x.log_softmax(-1), F.normalize(x), x @ y.mT),
        *(F.conv2d(x, w, b, 2, 1), F.conv2d(x, w[:, :2], None, 1, 2, 2, 2), F.conv_transpose2d(x, w, b, 2, 1, 1)),
        *(F.conv1d(x[0].mT[:, :4], w[..., 0]), F.linear(x, y[0, 0], y[1, 0, :, 0]), F.layer_norm(x, (6, 8), y[0, 0])),
        *(F.rms_norm(x, (8,), y[0, 0, 0]), F.group_norm(x, 2, b, b), F.batch_norm(x, b, b * b + 1, b, b)),
        *(F.avg_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, (3, 2))),
        *(F.instance_norm(x, weight=b), F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1)),
        F.scaled_dot_product_attention(x, y, x, n[:, :1, :, :6] > 6),  # some queries see no key
        *(F.grid_sample(x, y[..., :2], align_corners=aligns) for aligns in (False, True)),
        F.scaled_dot_product_attention(x, y, y, is_causal=True),
        F.scaled_dot_product_attention(x, y, x, n[:, :1, :, :6] > 3, scale=0.2),
        F.scaled_dot_product_attention(x, y[:, :2], x[:, :2], enable_gqa=True),
    )


def rotary(x, y, n):
    turns = torch.polar(torch.ones_like(y[0, ..., :4]), y[0, ..., :4])
    turns = torch.cat([turns[:, :2], turns[:, 2:].flatten(1).reshape(4, 4, 4)], 1)
    z = torch.view_as_complex(x.double().unflatten(-1, (4, 2))) * turns[None]
    return torch.view_as_real(z).flatten(-2).float(), z.permute(1, 0, 3, 2) * z[0, 0, 0, 0]


@pytest.mark.parametrize("function", [arithmetic, movement, layers, rotary])
def test_operators(function, device, builds, caplog):
    x, y = torch.randn(2, 4, 6, 8, device=device), torch.randn(2, 4, 6, 8, device=device)
    n = torch.randint(8, x.shape, device=device)
    assert_same(compiled(function)(x, y, n), function(x, y, n))
    assert (len(builds), notices(caplog)) == (1, [])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels last"])
def test_bilinear_resizing(device, layout, builds, caplog):
    sizes = [{"size": (11, 5)}, {"size": (6, 13)}, {"size": 1}, {"size": (6, 8)}, {"scale_factor": (1.1, 1.7)}]
    sizes += [{"scale_factor": 0.6}, {"scale_factor": 1.1}, {"scale_factor": 1.7, "recompute_scale_factor": True}]

    def function(x):
        return [F.interpolate(x, mode="bilinear", align_corners=a, **size) for size in sizes for a in (False, True)]

    x = torch.randn(2, 4, 6, 8, device=device).contiguous(memory_format=layout)
    assert_same(compiled(function)(x), function(x))
    assert (len(builds), notices(caplog)) == (1, [])


def test_bilinear_resizing_follows_sizes(device):
    def function(x):
        doubled = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        return doubled, F.interpolate(x, (x.shape[3] + 1, 7), mode="bilinear")

    fast = compiled(function, dynamic=True)
    for shape in (2, 3, 5, 4), (2, 3, 7, 9):
        x = torch.randn(shape, device=device)
        assert_same(fast(x), function(x))


def test_a_scalar_is_not_rounded_to_16_bits(device):
    x = torch.full((8,), 1000.0, device=device, dtype=torch.float16)
    assert torch.equal(compiled(lambda x: x * 1e-8)(x), x * 1e-8)


def test_sizes_and_numbers_vary(device, builds, caplog):
    def function(x, count, scale):
        x = x[:, : x.shape[1] // 2 * 2].reshape(x.shape[0], -1, 2)
        return (x.sum(-1) / x.shape[1] + torch.arange(x.shape[1], device=x.device)) * count * scale, x.shape[1]

    fast = compiled(function)
    calls = [((2, 6), 2, 0.5), ((3, 9), 3, 0.25), ((4, 11), 3, 0.7), ((4, 11), 5, 0.1), ((3, 9), 3, 0.3)]
    for shape, count, scale in calls:
        x = torch.randn(shape, device=device)
        assert_same(fast(x, count, scale), function(x, count, scale))
    assert 4 <= len(builds) <= 5 and not notices(caplog)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 8))

    def forward(self, x):
        return self[1](self[0](x))


def test_changed_weights_count_at_once_and_blocks_share_an_engine(device, builds):
    model = nn.Sequential(Block(), Block(), Block()).to(device)
    eager, x = copy.deepcopy(model), torch.randn(1, 8, 8, 8, device=device)
    for block in model:
        block.compile(backend="ingot", options={"level": 0})
    changes = [
        lambda m: None,
        lambda m: m[0][0].weight.data.mul_(2),  # which leaves no trace in the tensor's version
        lambda m: m[1][1].bias.zero_(),
        lambda m: setattr(m[2][1], "weight", nn.Parameter(torch.eye(8, device=device))),
    ]
    for change in changes:
        change(model), change(eager)
        assert_same(model(x), eager(x))
    (engine,) = builds
    assert [each.name for each in engine.inputs] == ["x0", "w0", "w1", "w2", "w3"]


def test_writes_and_aliases_are_pytorchs(device, builds):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4, device=device))

        def forward(self, x):
            x[1:].mul_(2)
            self.total += x.sum(0)
            y = x.t() * self.total[:, None]
            return y, y[1:, ::2], x[0], y.as_strided((2, 2), (1, 3), 1) + 1

    model, eager, x = Counter(), Counter(), torch.randn(3, 4, device=device)
    fast, other = compiled(model), x.clone()
    for _ in range(2):
        found, expected = fast(x), eager(other)
        assert [each.stride() for each in found] == [each.stride() for each in expected]
        found[0].neg_(), expected[0].neg_()
        assert_same((found, x, model.total), (expected, other, eager.total))
    assert builds


def test_what_has_no_row_stays_in_pytorch_and_is_reported_once(device, builds, caplog):
    def function(x):
        y = (x * 2).t().sort(1).values + torch.rand_like(x).t()
        return y.relu() + torch.rand(3, device=x.device)

    fast, x = compiled(function), torch.randn(3, 5, device=device)
    for seed in 1, 2:
        torch.manual_seed(seed)
        found = fast(x)
        torch.manual_seed(seed)
        assert_same(found, function(x))
    (line,) = notices(caplog)
    assert "stay in PyTorch, beside 2 engines" in line and "aten.sort (1)" in line and len(builds) == 2


def test_sizes_that_depend_on_data(device):
    def function(x):
        return (x * 2)[x > 0].exp().sum() + x

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for x in torch.randn(2, 9, device=device):
            assert_same(fast(x), function(x))


def test_a_cache_that_holds_text_or_a_tensor_does_not_break_the_graph(builds):
    def function(x):
        cache = ["empty"]
        for _ in range(3):
            x = x + 1 if cache[0] == "empty" else x * (cache[0] == 1.0) + (2 if cache[0] != "empty" else 5)
            cache[0] = x
        return x

    x = torch.arange(4.0)
    assert_same(compiled(function)(x), function(x))
    assert len(builds) == 1


def test_an_attention_mask_that_hides_nothing_is_dropped(builds):
    class Attention(nn.Module):
        def forward(self, x):
            places = torch.arange(x.shape[-2])
            everything, some = (places[:, None] >= 0).expand(-1, len(places)), (places >= 1).expand(len(places), -1)
            return [F.scaled_dot_product_attention(*x, mask) for mask in (everything, some)]

    planned_for_a_gpu(Attention(), torch.randn(3, 1, 2, 80, 16))
    steps = [step for step in builds[0].describe()["steps"] if step["primitive"] == "attention"]
    assert [len(step["inputs"]) for step in steps] == [3, 4]


@pytest.mark.parametrize("autocast", [False, True])
def test_masked_attention_stays_whole_where_pytorch_would_spell_it_out(autocast, device, builds):
    def attend(x, bias):
        masks = bias.mT, (bias[0, :, :1] > 0).expand(-1, 12)  # under the second, some queries see no key
        return [F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], each, enable_gqa=True) for each in masks]

    x, bias = torch.randn(2, 4, 12, 8, device=device), torch.randn(4, 12, 12, device=device)
    exact = attend(x, bias)
    with sdpa_kernel(SDPBackend.MATH), torch.autocast(device, torch.bfloat16, enabled=autocast):
        found, expected = compiled(attend)(x, bias), attend(x, bias)
    assert [(each.dtype, each.stride()) for each in found] == [(each.dtype, each.stride()) for each in expected]
    torch.testing.assert_close(found, exact, rtol=0, atol=0.05 if autocast else 1e-4, check_dtype=False)
    kinds = [step["primitive"] for step in builds[0].describe()["steps"]]
    assert (kinds.count("attention"), kinds.count("softmax")) == (2, 0)


def test_masked_attention_that_ingot_cannot_take_runs_in_pytorch(caplog):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x.transpose(1, 2), x[:1].transpose(1, 2), x[1:].transpose(1, 2), mask)

    x, mask = torch.randn(2, 6, 3, 8), torch.randn(6, 6)
    torch.testing.assert_close(compiled(attend)(x, mask), attend(x, mask), check_stride=True)
    assert "masked_attention (1)" in notices(caplog)[0]


def test_gradients_run_in_pytorch(builds):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with torch.enable_grad(), pytest.warns(ingot.IngotWarning, match="needs gradients"):
        compiled(model)(x).sum().backward()
    assert_same(model.weight.grad, x.sum(0).expand(2, 3))
    assert not builds


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype, builds):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.SiLU(), nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 64))
    x = torch.randn(2, 64, 18, 66, device=device)
    exact = model.to(device)(x)
    with torch.autocast(device, dtype):
        found, eager = compiled(model)(x), model(x)
    assert found.dtype == dtype and len(builds) == 1
    assert (found - exact).norm() <= 1.5 * (eager - exact).norm()


def planned_for_a_gpu(module, x):
    return torch.compile(module.half(), backend="ingot", options={"device": "reference", "level": 0})(x.half())


def test_upsampling_joins_the_convolution_after_it(builds):
    layers = nn.Sequential(nn.Upsample(scale_factor=2.0), nn.Conv2d(128, 8, 3, padding=1))
    planned_for_a_gpu(layers, torch.randn(1, 128, 3, 3))
    convolutions = [step for step in builds[0].describe()["steps"] if step["primitive"] == "conv"]
    assert [step["inputs"][1]["shape"] for step in convolutions] == [[8, 128, 2, 2]] * 4
    assert [step["output"]["shape"] for step in builds[0].describe()["steps"]].count([8, 128, 3, 3]) == 1


def test_the_bias_before_a_pixel_shuffle_is_reordered_once(builds):
    layers = nn.Sequential(nn.Conv2d(8, 64, 3), nn.PixelShuffle(2), nn.Conv2d(16, 8, 3))
    x = torch.randn(1, 8, 5, 5)
    expected = layers(x)
    torch.testing.assert_close(planned_for_a_gpu(layers, x).float(), expected, rtol=0, atol=3e-3)
    assert [1, 64, 1, 1] in [step["output"]["shape"] for step in builds[0].describe()["steps"]]


def test_unfolded_windows_are_read_in_place(builds):
    planned_for_a_gpu(nn.Unfold(6, padding=1, stride=4), torch.randn(1, 8, 16, 16))
    assert len(builds[0].describe()["steps"]) == 1


def test_a_table_that_is_joined_from_weights_is_made_once_for_all_heads(builds):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.columns = nn.Buffer(torch.randn(5, 1, 3)), nn.Buffer(torch.randn(1, 7, 5))

        def forward(self, x):
            return x * torch.cat([self.rows.expand(5, 7, 3), self.columns.expand(5, 7, 5)], 2)

    planned_for_a_gpu(Scaled(), torch.randn(4, 5, 7, 8))
    assert [math.prod(step["output"]["shape"]) for step in builds[0].describe()["steps"]] == [280, 1120]


def test_a_value_that_is_only_read_in_16_bits_is_stored_so(builds):
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(F.layer_norm(x.float(), (16,)).roll(3, 0).half())

    planned_for_a_gpu(Shifted(16, 16), torch.randn(10, 16))
    assert {step["output"]["dtype"] for step in builds[0].describe()["steps"]} == {"float16"}


class ShiftedWindows(nn.Module):
    """Half of a Swin block, with autocast's types: the stream and the norm are in fp32."""

    def __init__(self):
        super().__init__()
        self.qkv, self.last = nn.Linear(8, 768), nn.Linear(256, 8)

    def forward(self, x):
        half = x.shape[1] // 2
        windows = F.layer_norm(x, (8,)).roll((-1, -1), (1, 2)).reshape(half, 2, half, 2, 8).transpose(1, 2)
        qkv = self.qkv(windows.reshape(-1, 4, 8).to(self.qkv.weight.dtype))
        y = F.scaled_dot_product_attention(*qkv.reshape(-1, 4, 3, 4, 64).permute(2, 0, 3, 1, 4))
        y = self.last(y.transpose(1, 2).flatten(2)).reshape(half, half, 2, 2, 8).transpose(1, 2)
        return x + y.reshape(x.shape).roll((1, 1), (1, 2))


@pytest.mark.parametrize(
    ("place", "side", "maps"), [("reference", 6, 1), pytest.param("cuda", 184, 2, marks=pytest.mark.gpu)]
)
def test_rolls_move_past_casts(place, side, maps, builds):
    """A large image's last roll leaves only its two borders to be copied."""
    home = "cuda" if place == "cuda" else "cpu"
    model, x = ShiftedWindows().to(home), torch.randn(1, side, side, 8, device=home)
    exact = model(x)
    found = torch.compile(model.half(), backend="ingot", options={"device": place, "level": 0})(x)
    assert (found - exact).norm() <= 1.5 * (model(x) - exact).norm()
    assert [step["kind"] for step in builds[0].describe()["steps"]].count("map") == maps


def test_written_out_attention_in_16_bits_is_one_step(builds):
    class Attention(nn.Module):
        def forward(self, x):
            return ((x[0] * 0.3) @ x[1].mT).softmax(-1) @ x[2]

    planned_for_a_gpu(Attention(), torch.randn(3, 2, 2, 8, 16))
    assert [step["primitive"] for step in builds[0].describe()["steps"]] == ["attention"]


def test_an_option_that_the_call_decides_is_refused():
    with pytest.raises(Exception, match="decide 'io_type'"):
        torch.compile(torch.sin, backend="ingot", options={"io_type": "fp16"})(torch.ones(2))


@pytest.mark.gpu
def test_a_captured_call_follows_its_input_and_weights():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)).cuda().half()
    fast, x = compiled(model), torch.randn(256, 1024, device="cuda").half()
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.normal_(), model[0].weight.neg_()
    graph.replay()
    torch.testing.assert_close(y, model(x), rtol=1e-2, atol=2e-3)


class Decoder(nn.Module):
    """Has each kind of step that runs beside others: repacked and rewritten filters, and projections of one value."""

    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(
            nn.Conv2d(64, 128, 3, padding=1), nn.Upsample(scale_factor=2.0), nn.Conv2d(128, 128, 3, padding=1)
        )
        self.projections = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))

    def forward(self, x):
        tokens = self.up(x).flatten(2).mT[:, None]
        return F.scaled_dot_product_attention(*(each(tokens) for each in self.projections)) + tokens[..., :1, :]


@pytest.mark.gpu
def test_a_captured_call_keeps_its_place_among_other_work_and_follows_every_weight():
    model = Decoder().cuda().half()
    fast, x = compiled(model), torch.randn(4, 64, 32, 32, device="cuda").half()
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        first = fast(x * 2) + 1
        model.up[0].weight.neg_()
        second = fast(x.flip(0)) + 1
    for weight in model.parameters():
        x.normal_(), weight.data.mul_(-1.1)
        expected = model(x * 2) + 1
        graph.replay()
        torch.testing.assert_close((first, second), (expected, model(x.flip(0)) + 1), rtol=1e-2, atol=1e-2)


RANK = """
import sys, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
x, up, down = torch.randn(4, 8), torch.randn(8, 16), torch.randn(16, 8)
def shard(x, up, down):
    y = (x @ up).relu() @ down
    dist.all_reduce(y)
    return y.tanh()
found = torch.compile(shard, backend="ingot", fullgraph=True)(x, up.chunk(2, 1)[rank], down.chunk(2)[rank])
torch.testing.assert_close(found, ((x @ up).relu() @ down).tanh(), rtol=1e-4, atol=1e-5)
dist.destroy_process_group()
"""


@pytest.mark.full
def test_collectives_run_between_engines_with_no_import(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = [[sys.executable, "-c", RANK, str(rank), str(tmp_path / "store")] for rank in range(2)]
    for process in [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]:
        errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors
        assert "beside 2 engines: _c10d_functional.all_reduce (1)" in errors
