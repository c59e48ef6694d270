"""The architectures that come from other libraries, as workloads like the modules of `models`."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from models import further, published
from torch import Tensor, nn

from ingot.torch._tracer_mode import TracerMode

_MIX_TYPES = ("swinir", "hat")  # they make masks in fp32, and need autocast


class _Adapted(nn.Module):
    """Runs in 16 bits, and under the tracing exporter, what would not as its library has it."""

    def __init__(self, net: nn.Module, mixes_types: bool) -> None:
        super().__init__()
        self.net, self.mixes_types = net, mixes_types
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        first = inputs[0]
        around: Any = contextlib.nullcontext()
        if torch.jit.is_tracing():
            around = TracerMode(())
        elif self.mixes_types and first.dtype != torch.float32:
            around = torch.autocast(first.device.type, first.dtype, cache_enabled=False)
        with around:
            return self.net(*inputs)


def workload(name: str) -> SimpleNamespace:
    source, examples = further if name in further.MODELS else published, {}

    def build(size: str) -> nn.Module:
        net, examples[size] = source.MODELS[name](size == "full")
        return _Adapted(net, name in _MIX_TYPES)

    return SimpleNamespace(
        __file__=source.__file__,
        PRECISION=source.PRECISION[name],
        OUTPUTS=("output",),
        DYNAMIC={},
        FOLDS=False,
        build=build,
        inputs=examples.__getitem__,
        profile=lambda _: {},
    )
