"""`ingot.torch.compile` and `trt_compile` in 8 bits."""

import pytest
import torch
from torch import nn

import ingot
import ingot.torch
from layered_models import distance, types_of


@pytest.fixture
def net(device):
    torch.manual_seed(0)
    sizes = [(3, 32), (32, 32), (32, 3)]
    layers = [part for size in sizes for part in (nn.Conv2d(*size, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval().requires_grad_(False).to(device)


def inner_type(path):
    return list(types_of(ingot.load(path, device="reference").describe()).values())[1]


def error_of(compiled, right, x):
    return distance(compiled(x).cpu().numpy(), right.cpu().numpy())


def test_the_first_call_calibrates(net, device, tmp_path):
    x = torch.rand(1, 3, 8, 8, device=device)
    right = net(x)
    assert error_of(ingot.torch.trt_compile(net, tmp_path / "net", {"precision": "int8"}), right, x) < 0.03
    assert inner_type(tmp_path / "net.plan") == "int8"


def test_given_samples_calibrate_and_others_build_again(net, device, tmp_path):
    x, path = torch.rand(1, 3, 8, 8, device=device), tmp_path / "net.engine"

    def error_with(samples, **options):
        compiled = ingot.torch.compile(net, path, precision="int8", level=0, samples=samples, **options)
        return error_of(compiled, net(20 * x), 20 * x)

    assert error_with([{"input": x}]) > 0.3, "the samples' range clips"
    assert error_with([{"input": 20 * x}]) < 0.03 and inner_type(path) == "int8"
    assert error_with([]) < 0.03 and inner_type(path) == "bf16"
    assert error_with(None, max_error=2e-3) < 2.5e-3 and inner_type(path) == "fp16"
    with pytest.raises(ingot.Error, match="a sample has the tensor 'image'"):
        error_with([{"image": x}])
