"""One engine for a run of nodes, called with PyTorch's tensors."""

import hashlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ingot._engine import Engine, build
from ingot.torch._backend.builder import HALVES, Builder, Node, UnsupportedError, Value, serialize
from ingot.torch._backend.partition import repeats_for
from ingot.torch._backend.translation import Translation, example
from ingot.torch._backend.weights import IS_WEIGHT

_PRODUCTS = ("Attention", "Conv", "ConvTranspose", "MatMul")

# By a graph's structure and options. The blocks of a transformer share one, each with its own weights.
_engines: weakref.WeakValueDictionary[tuple[bytes, str], Engine] = weakref.WeakValueDictionary()


class Port(NamedTuple):
    """How a tensor crosses into or out of an engine: dense, with its axes in the order that they have in memory."""

    value: Value
    order: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]

    @property
    def is_plain(self) -> bool:
        return list(self.order) == sorted(self.order) and not self.value.dtype.is_complex

    @property
    def dense(self) -> Value:
        name, dtype, shape = self.value
        return Value(f"{name}/dense", dtype, tuple(shape[axis] for axis in self.order)).as_real()

    def with_parts(self, order: Sequence[int]) -> list[int]:
        return [*order, *[len(order)] * self.value.dtype.is_complex]

    def enter(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.permute(self.order)
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    def leave(self, tensor: torch.Tensor) -> torch.Tensor:
        """With the strides that PyTorch would have given, on which later views rely."""
        tensor = (torch.view_as_complex(tensor) if self.value.dtype.is_complex else tensor).permute(self.inverse)
        if tensor.stride() == self.strides:
            return tensor
        if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), self.strides, strict=True)):
            return tensor.as_strided(tensor.shape, self.strides)
        return tensor.new_empty_strided(tensor.shape, self.strides).copy_(tensor)


def _port(node: fx.Node, translation: Translation) -> Port:
    value, strides = translation.value(node), translation.strides(node)
    moving = [axis for axis in range(value.rank) if value.shape[axis] > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return Port(value, tuple(next(by_stride) if axis in moving else axis for axis in range(value.rank)), strides)


def _needs_true_fp32(run: Sequence[fx.Node], translation: Translation) -> bool:
    """Ingot allows TF32 by default, and PyTorch's matmuls do not. Beside 16-bit layers the difference is lost."""
    if translation.device.type != "cuda" or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return False
    products = [node for node in run if any(each.op_type in _PRODUCTS for each in translation.nodes[node])]
    return bool(products) and not any(translation.value(node).dtype in HALVES for node in products)


def _collect(run: Sequence[fx.Node], translation: Translation, ports: dict[fx.Node, Port]) -> list[Node]:
    """The run's ONNX nodes, each after those of the views, constants and inputs that it reads. Adds the inputs."""
    nodes: list[Node] = []
    made = set(run)
    for member in run:
        for node in [*repeats_for(member, translation, made), member]:
            made.add(node)
            read = {name for each in translation.nodes[node] for name in each.inputs}
            for source in node.all_input_nodes:
                if source not in made and source not in ports and source.name in read:
                    port = ports[source] = _port(source, translation)
                    g = Builder(port.value, "input")
                    g.transpose(port.dense, port.with_parts(port.inverse), output=source.name)
                    nodes += g.nodes
            nodes += translation.nodes[node]
    return nodes


class Segment:
    """Raises UnsupportedError if the run reads no tensor on its device, and Error if it cannot be built."""

    def __init__(
        self, run: Sequence[fx.Node], results: Sequence[fx.Node], translation: Translation, options: Mapping[str, Any]
    ) -> None:
        ports: dict[fx.Node, Port] = {}
        nodes = _collect(run, translation, ports)
        if not any(example(node).device == translation.device for node in ports):
            raise UnsupportedError
        self._outputs = [_port(node, translation) for node in results]
        for port in self._outputs:
            g = Builder(port.dense, "output")
            g.transpose(port.value, port.with_parts(port.order), output=port.dense.name)
            nodes += g.nodes
        weights = [node for node in ports if node.meta.get(IS_WEIGHT)]
        inputs = [node for node in ports if not node.meta.get(IS_WEIGHT)]
        values = [[ports[node].dense for node in each] for each in (inputs, weights)]
        model = serialize(nodes, values[0], values[1], [port.dense for port in self._outputs])
        precision = "fp32" if _needs_true_fp32(run, translation) else None
        borrowed = "w*" if weights else None
        options = {"device": str(translation.device), "precision": precision, "borrow": borrowed, **options}
        key = hashlib.sha256(model).digest(), repr(sorted(options.items()))
        self.engine = _engines[key] = _engines.get(key) or build(model, **options)
        self.arguments = inputs + weights
        self._names = [tensor.name for tensor in self.engine.inputs]
        named = zip(self._names, map(ports.__getitem__, self.arguments), strict=True)
        self._rearranged = [(name, port) for name, port in named if not port.is_plain]

    def run(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs = dict(zip(self._names, tensors, strict=True))
        for name, port in self._rearranged:
            inputs[name] = port.enter(inputs[name])
        results = self.engine.run(inputs).values()
        return [
            tensor if port.is_plain and tensor.stride() == port.strides else port.leave(tensor)
            for port, tensor in zip(self._outputs, results, strict=True)
        ]
