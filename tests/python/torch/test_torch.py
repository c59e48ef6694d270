"""ingot.torch.compile and trt_compile."""

import collections
import copy
import dataclasses
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import ingot.torch

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

Pair = collections.namedtuple("Pair", "low high")
OFFSET = 1.0


def shifted(x):
    return x + OFFSET


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.GELU())
        self.head = nn.Linear(6, 3)
        self.gain = 2.0
        self.eval()

    def forward(self, x, mask=None):
        y = shifted(self.head(self.body(x))) * self.gain
        return y if mask is None else y * mask

    def detokenize(self, codes):
        return self.head(codes).tanh()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture
def net(device):
    return Net().to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 4, device=device)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "net.engine"


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each engine that is built."""
    made, build = [], ingot.build

    def counted(model, **options):
        made.append(model)
        return build(model, **{"level": 0, **options})

    monkeypatch.setattr(ingot, "build", counted)
    return made


def fast(module, path, **options):
    return ingot.torch.compile(module, path, **{"precision": "fp32", "level": 0, **options})


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_builds_once_and_returns_fresh_tensors(net, x, path, builds):
    compiled = fast(net, path)
    assert not path.exists()
    first, second = compiled(x), compiled(x + 1)
    assert_close((first, second), (net(x), net(x + 1)))
    assert_close(fast(Net().to(x.device), path)(x), net(x))
    assert len(builds) == 1 and list(path.parent.iterdir()) == [path]


def test_a_later_process_only_loads(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, ingot.torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return {key: super(Net, self).forward(x) for key in 'ab' if key in {'a', 'c'}}\n"
        "torch.manual_seed(0)\n"
        "net, x = Net(3, 2), torch.ones(3)\n"
        "torch.testing.assert_close(ingot.torch.compile(net, 'net.engine')(x), net(x))\n"
    )
    written = []
    for _ in range(2):
        subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
        written.append((tmp_path / "net.engine").stat().st_mtime_ns)
    assert written[0] == written[1]


CHANGES = {
    "weight": lambda net, patch: net.head.bias.data.add_(1),
    "attribute": lambda net, patch: setattr(net, "gain", 3.0),
    "layer": lambda net, patch: net.body.__setitem__(2, nn.GELU("tanh")),
    "hook": lambda net, patch: net.head.register_forward_hook(lambda module, inputs, y: -y),
    "global": lambda net, patch: patch.setitem(globals(), "OFFSET", 5.0),
    "helper": lambda net, patch: patch.setitem(globals(), "shifted", lambda x: x - OFFSET),
    "method": lambda net, patch: patch.setattr(Net, "forward", lambda self, x, mask=None: self.body(x)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_rebuilds_when_the_module_changes(change, net, x, path, builds, monkeypatch):
    fast(net, path)(x)
    CHANGES[change](net, monkeypatch)
    assert_close(fast(net, path)(x), net(x))
    assert len(builds) == 2 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"shapes": {"x": ((1, 4), None, (9, 4))}}, {"clean": True}])
def test_rebuilds_when_an_option_changes(options, net, x, path, builds):
    fast(net, path)(x)
    compiled = fast(net, path, **options)
    compiled(x), compiled(x)
    assert len(builds) == 2


def test_a_global_that_only_shares_an_attributes_name_does_not_count(net, x, path, builds, monkeypatch):
    for value in (1, 2):
        monkeypatch.setitem(globals(), "gain", value)
        fast(net, path)(x)
    assert len(builds) == 1


def test_compiles_a_compiled_module_again(net, x, path, builds):
    assert_close(fast(fast(net, path), path, shapes={"x": ((1, 4), None, (4, 4))})(x=x), net(x))
    assert len(builds) == 1


def test_results_may_share_names_with_arguments(x, path):
    assert_close(fast(Function(lambda output: -output), path)(x), -x)
    assert_close(fast(Function(lambda x: {"x": -x}), path)(x), {"x": -x})


def test_rebuilds_a_damaged_engine(net, x, path):
    fast(net, path)(x)
    path.write_bytes(path.read_bytes()[:200])
    assert_close(fast(net, path)(x), net(x))


@pytest.mark.parametrize("assign", [False, True])
def test_follows_weights_loaded_between_calls(assign, net, x, path, builds):
    compiled = fast(net, path)
    compiled(x)
    compiled.load_state_dict({key: value.clone() for key, value in net.state_dict().items()}, assign=assign)
    compiled(x)
    assert len(builds) == 1
    compiled.load_state_dict({key: -value for key, value in net.state_dict().items()}, assign=assign)
    assert_close(compiled(x), net(x))


def test_each_kind_of_call_has_its_own_engine(net, x, path, builds):
    mask = torch.rand(2, 3, device=x.device)
    calls = [((x,), {}), ((x, None), {}), ((x, mask), {}), ((), {"mask": mask, "x": x}), ((x, 2), {}), ((x[:1],), {})]
    for order in (calls, calls[::-1]):
        compiled = fast(net, path)
        for args, kwargs in order:
            assert_close(compiled(*args, **kwargs), net(*args, **kwargs))
    assert len(builds) == 4


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((2, 4), (2, 2, 2)),
        (((1, 4), None, (9, 4)), (1, 9, 9)),
        ({"opt": (2, 4), "max": (9, 4)}, (2, 2, 9)),
    ],
)
def test_opt_defaults_to_max_and_min_to_opt(bounds, expected, net, x, path):
    fast(net, path, shapes={"x": bounds})(x)
    assert ingot.load(path).ranges == [{"x": tuple((size, 4) for size in expected)}]


@pytest.mark.parametrize("dynamo", [False, True])
def test_one_engine_serves_a_range(dynamo, net, x, path, builds):
    compiled = fast(net, path, shapes={"x": ((1, 4), (3, 4), (5, 4)), "mask": (2, 3)}, dynamo=dynamo)
    with pytest.raises(ingot.Error, match=r"'x'.*outside"):
        compiled(x.repeat(3, 1))
    for batch in (x, x[:1], x.repeat(2, 1)):
        assert_close(compiled(batch), net(batch))
    with pytest.raises(ingot.Error, match=r"'x'.*outside"):
        compiled(x.repeat(3, 1))
    assert len(builds) == 1


def test_casts_and_copies_arguments_and_ignores_unread_ones(x, path):
    linear = nn.Linear(4, 3).to(x.device)

    def forward(parts, unread, *, scale, **rest):
        return linear(parts[0]) * scale + parts[1].sum() + rest["bias"]

    module = Function(forward)
    module.linear = linear
    compiled = fast(module, path, shapes={"unread": ((1, 4), None, (8, 4))})
    columns, bias = x.T.contiguous().T, torch.ones(3, device=x.device)
    for dtype in (torch.float64, torch.float32):
        got = compiled([columns.to(dtype), columns], x, scale=0.5, bias=bias)
        assert_close(got, forward([x, x], x, scale=0.5, bias=bias))


def test_returns_the_modules_own_structure(x, path):
    @dataclasses.dataclass
    class Result:
        pair: Pair
        extra: dict

    def forward(x):
        y = x * 2
        return Result(Pair(y, y), {"same": x, "list": [x.argmax(1), None, "text"], 3: (x > 0,)})

    for _ in range(2):
        got = fast(Function(forward), path)(x)
        assert type(got) is Result and type(got.pair) is Pair and got.extra["list"].pop() == "text"
        expected = forward(x)
        expected.extra["list"].pop()
        assert_close(vars(got), vars(expected))
        assert got.pair.low.data_ptr() != got.pair.high.data_ptr() and got.extra["same"].data_ptr() != x.data_ptr()


def test_passes_attributes_through(net, x, path):
    compiled = fast(net, path)
    assert isinstance(compiled, nn.Module) and compiled.gain == 2 and compiled.head is net.head
    assert compiled.state_dict().keys() == net.state_dict().keys()
    compiled.gain = 4.0
    expected = net(x)
    compiled.train()
    assert net.gain == 4 and net.training
    assert_close(compiled(x), expected)
    assert net.body[1].training
    assert_close(copy.deepcopy(compiled)(x), expected)
    with pytest.raises(AttributeError, match="absent"):
        _ = compiled.absent


def test_replaces_a_submodule_and_a_method(net, x, tmp_path, builds):
    codes = torch.randn(5, 6, device=x.device)
    expected = net(x), net.detokenize(codes)
    assert fast(net, tmp_path / "body.engine", submodule="body") is net
    assert fast(net, tmp_path / "detokenize.engine", method="detokenize") is net
    with torch.inference_mode():
        assert_close((net(x), net.detokenize(codes)), expected)
    assert_close(fast(net, tmp_path / "whole.engine")(x), expected[0])
    assert len(builds) == 3


def test_pads_short_inputs_and_refuses_long_ones(net, x, path, builds):
    compiled = fast(net, path, pad={"x:0,mask:0,output:0": 3})
    for batch in (x, x[:1], x.repeat(2, 1)[:3]):
        assert_close(compiled(batch), net(batch))
    with pytest.raises(ingot.Error, match="capacity"):
        compiled(x.repeat(2, 1))
    assert len(builds) == 1


def test_transformer_layers_export(device, path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device).eval()
    tokens = torch.randn(2, 5, 8, device=device)
    assert_close(fast(layer, path)(tokens), layer(tokens))


def test_falls_back_only_when_asked(x, path):
    module = Function(lambda x: x + 0 * torch.linalg.inv(torch.eye(2, device=x.device) + x.sum() ** 2).sum())
    with pytest.raises(ingot.Error, match="inv"):
        fast(module, path)(x)
    with pytest.warns(ingot.IngotWarning, match="in PyTorch(?s:.*)inv"):
        assert_close(fast(module, path, fallback=True)(x), x)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"y": (2, 4)}}, "no tensor 'y'"),
        ({"shapes": {"x": ((3, 4), (2, 4), (1, 4))}}, "rising order"),
        ({"pad": {"x": 4}}, "NAME:AXIS"),
        ({"submodule": "neck"}, "no submodule 'neck'"),
        ({"method": "encode"}, "no method 'encode'"),
        ({"precision": "fp4"}, "fp4"),
    ],
)
def test_wrong_options_are_named(options, message, path):
    with pytest.raises(ingot.Error, match=message):
        fast(Net(), path, **options)(torch.ones(2, 4))


def test_an_argument_that_no_engine_can_hold_is_named(path):
    with pytest.raises(ingot.Error, match="'mask' is a range"):
        fast(Net(), path)(torch.ones(2, 4), range(3))


@pytest.mark.gpu
def test_frees_gpu_weights(path):
    net, x = Net().cuda(), torch.randn(2, 4, device="cuda")
    expected, compiled = net(x), fast(net, path, free_weights=True)
    assert_close((compiled(x), compiled(x), compiled(x[:1])), (expected, expected, expected[:1]))
    assert not any(weight.is_cuda for weight in net.parameters())


@pytest.mark.gpu
def test_runs_on_the_current_stream_and_inside_a_capture(path):
    net, x = Net().cuda(), torch.randn(2, 4, device="cuda")
    compiled, graph, stream = fast(net, path), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    compiled(x), compiled(x + 1), compiled(x.double())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        y = compiled(x + 1)
        assert not stream.query()
    stream.synchronize()
    assert_close(y, net(x + 1))
    with torch.cuda.graph(graph):
        y = compiled(x.double())
    x.mul_(3)
    graph.replay()
    assert_close(y, net(x))


def test_trt_compile(net, x, tmp_path, builds):
    expected, base = net(x), tmp_path / "net"
    args = {"precision": "fp32", "dynamic_batchsize": [1, 2, 4], "input_names": ["rows"], "output_names": ["scores"]}
    assert ingot.torch.trt_compile(net, base, args) is net
    assert_close((net(x), net(x[:1])), ({"scores": expected}, {"scores": expected[:1]}))
    assert ingot.load(f"{base}.plan").ranges == [{"rows": ((1, 4), (2, 4), (4, 4))}]
    ingot.torch.trt_compile(Net().to(x.device), base, args)(x)
    assert len(builds) == 1
    ingot.torch.trt_compile(net, base, args | {"timestamp": time.time() + 1})(x)
    assert len(builds) == 2


def test_trt_compile_of_a_submodule_with_two_profiles(net, x, tmp_path):
    batches = [x, x.repeat(4, 1)]
    expected = list(map(net, batches))
    profiles = [{"input": [[1, 4], [2, 4], [2, 4]]}, {"input": [[8, 4]] * 3}]
    ingot.torch.trt_compile(net, tmp_path / "net", {"input_profiles": profiles, "use_cuda_graph": True}, "body")
    torch.testing.assert_close(list(map(net, batches)), expected, rtol=5e-3, atol=5e-3)
    engine = ingot.load(tmp_path / "net.body.plan")
    assert len(engine.ranges) == 2 and engine.describe()["options"]["precision"] == "fp16"
    with pytest.raises(ingot.Error, match="output_lists"):
        ingot.torch.trt_compile(net, tmp_path / "net", {"output_lists": [[0]]})
