"""The FP8 recipe of docs/eight-bits.md, simulated in PyTorch. Whatever it leaves alone runs in the model's own type."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

TILE = 128
_PRODUCTS = (F.linear, F.conv2d, F.conv3d)
_NORMS = (F.layer_norm, F.group_norm, F.rms_norm, F.normalize)
_SUMS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)


def _rounded(x: Tensor, largest: Tensor, integers: bool = False) -> Tensor:
    scale = largest.clamp(min=2**-60) / (127 if integers else 448)
    steps = x * (1 / scale)
    return scale * (steps.round() if integers else steps.to(torch.float8_e4m3fn).to(x.dtype))


def _by_line(x: Tensor, dims: tuple[int, ...], integers: bool = False) -> Tensor:
    return _rounded(x, x.abs().amax(dims, keepdim=True), integers)


def _attend_head(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    keys = len(k)
    k = k - k[torch.arange(64, device=k.device) * keys // 64].mean(0)
    k, v = (F.pad(x, (0, 0, 0, -keys % TILE)) for x in (k, v))
    k = _by_line(k.view(-1, TILE // 8, 4, 2, k.shape[-1]), (1, 3, 4), integers=True).flatten(0, 3)
    v = _by_line(v.view(-1, TILE, v.shape[-1]), (1, 2)).flatten(0, 1)
    results = []
    for some in _by_line(q, (-1,), integers=True).split(4096):
        scores = some @ k.T * scale
        scores[:, keys:] = -torch.inf
        tiles = scores.view(len(some), -1, TILE)
        tops = tiles.amax(-1, keepdim=True)
        codes = (126 + 8 / math.log(2) * (tiles - tops)).round().clamp(min=0).byte()
        weights = (codes.view(torch.float8_e4m3fn).float() * (tops - tops.amax(1, keepdim=True)).exp()).flatten(1)
        results.append(weights @ v / weights.sum(1, keepdim=True))
    return torch.cat(results)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Of [batch, heads, positions, width] each."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    heads = zip(*(x.flatten(0, 1) for x in (q, k, v)), strict=True)
    return torch.stack([_attend_head(*head, scale or q.shape[-1] ** -0.5) for head in heads]).unflatten(0, q.shape[:2])


def _is_large(function: Callable[..., Any], x: Tensor, weight: Tensor) -> bool:
    filters, channels = weight.shape[:2]
    if channels % 16 or filters < 32:
        return False
    if function is F.linear or weight[0, 0].numel() == 1:
        return channels >= 64 and x.numel() // channels > 16
    return channels >= 32 and x.shape[1] == channels


class _Survey(TorchFunctionMode):
    """Finds the products, by their place in the order of calls, that are neither first nor last layers."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.following: set[int] = set()
        self.preceding: set[int] = set()
        self.latest: Any = WeakIdKeyDictionary()  # for each tensor that follows a layer or a norm: the last layers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        sources = [self.latest[x] for x in tensors if x in self.latest]
        latest = set().union(*sources)
        if function in (*_PRODUCTS, F.scaled_dot_product_attention) or (function in _SUMS and len(sources) == 2):
            self.preceding |= latest
            latest = set()
        if function in _PRODUCTS:
            self.following |= {self.count} if sources else set()
            latest, self.count = {self.count}, self.count + 1
        if sources or latest or function in _NORMS:
            self.latest.update((x, latest) for x in tree_leaves(result) if isinstance(x, Tensor))
        return result


class _Rounding(TorchFunctionMode):
    def __init__(self, inner: set[int]) -> None:
        super().__init__()
        self.inner, self.count = inner, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            q, k, v = given["query"], given["key"], given["value"]
            plain = given.get("attn_mask") is None and not given.get("is_causal")
            if plain and min(q.shape[2], k.shape[2]) >= 1024 and 64 <= q.shape[3] <= 128:
                return attention(q.float(), k.float(), v.float(), given.get("scale")).to(q.dtype)
        if function in _PRODUCTS:
            x, weight, *rest = args
            self.count += 1
            if self.count - 1 in self.inner and _is_large(function, x, weight):
                left = _by_line(x.float(), (-1,) if function is F.linear else tuple(range(x.ndim)))
                right = _by_line(weight.float(), tuple(range(1, weight.ndim)))
                rest = [each.float() if isinstance(each, Tensor) else each for each in rest]
                return function(left, right, *rest, **kwargs).to(x.dtype)
        return function(*args, **kwargs)


def simulate(call: Callable[[], Any]) -> Any:
    """What `call` gives with the recipe's rounding."""
    with _Survey() as survey:
        call()
    with _Rounding(survey.following & survey.preceding):
        return call()
