"""What Ingot adds to PyTorch's tracer: forms for operators that it cannot export, and a watch on Python's reads."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_TRUTHS = {"__bool__", "is_nonzero"}
_READS = {"__array__", "__complex__", "__float__", "__index__", "__int__", "item", "numpy", "tensor", "tolist"}
_COMPARISONS: dict[str, Callable[..., torch.Tensor]] = {
    "__contains__": lambda a, b: (a == b).any(),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else a.new_zeros((), dtype=torch.bool),
}
# These read no values at all, and these only their first argument's.
_SIZES = {"__get__", "empty_like", "new_empty", "new_ones", "new_zeros", "numel", "ones_like", "size", "zeros_like"}
_CONVERSIONS = {"expand_as", "to", "type_as", "view_as"}


def _rms_norm(
    input: torch.Tensor, normalized_shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    squares = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = x * torch.rsqrt(squares + (torch.finfo(x.dtype).eps if eps is None else eps))
    return (x if weight is None else x * weight).to(input.dtype)


def _attention(query: torch.Tensor, *args: Any, scale: float | None = None, **kwargs: Any) -> torch.Tensor:
    """In 16 bits the exporter rounds the scale, which doubles the error, and a causal mask makes its result fp32."""
    attend: Callable[..., torch.Tensor] = functional.scaled_dot_product_attention
    if query.dtype.itemsize > 2:
        return attend(query, *args, scale=scale, **kwargs)
    scaled = (query.float() * (query.size(-1) ** -0.5 if scale is None else scale)).to(query.dtype)
    result = attend(scaled, *args, scale=1.0, **kwargs)
    return result.to(result.dtype)


def _repeats_pixels(kwargs: dict[str, Any]) -> bool:
    """Then "nearest-exact" and "nearest" agree."""
    factors = tree_leaves(kwargs.get("scale_factor"))
    return kwargs.get("mode") == "nearest-exact" and all(isinstance(f, int | float) and f % 1 == 0 for f in factors)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


class TracerMode(TorchFunctionMode):
    """`guards` gets each tensor that depends on the inputs' values and is read by Python, which a trace bakes in."""

    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.guards: list[torch.Tensor] = []
        self._data = {_storage(x) for x in inputs}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in (functional.rms_norm, torch.rms_norm):
            func = _rms_norm
        elif func is functional.scaled_dot_product_attention:
            func = _attention
        elif func is functional.interpolate and _repeats_pixels(kwargs):
            kwargs = kwargs | {"mode": "nearest"}
        read = _tensors(() if name in _SIZES else args[:1] if name in _CONVERSIONS else (args, kwargs))
        read = [x for x in read if _storage(x) in self._data]
        if read and name in _COMPARISONS:
            self.guards.append(_COMPARISONS[name](*args, **kwargs))
        elif name in _TRUTHS or name in _READS:
            self.guards += [x.bool() if name in _TRUTHS else x for x in read]
        result = func(*args, **kwargs)
        if read:
            written = _tensors(args[0] if name == "__setitem__" else result)
            self._data.update(_storage(x) for x in written)
        return result
