"""Keeps attention with a mask whole.

PyTorch spells it out in fp32 where its own kernels refuse the mask, as they do one that is a broadcast along the keys.
That happens before the table of decompositions is read, so the call is replaced in Dynamo's graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

MASKED_ATTENTION = "ingot::masked_attention"

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEADS_OUTSIDE, _HEADS_INSIDE = (0, 1, 2, 3), (0, 2, 1, 3)


def _empty_result(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, grouped: bool, order: Sequence[int]
) -> Tensor:
    shape = (*q.shape[:3], v.shape[3])
    return q.new_empty([shape[axis] for axis in order]).permute(*order)


@torch.library.custom_op(MASKED_ATTENTION, mutates_args=())
def _masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, grouped: bool, order: Sequence[int]
) -> Tensor:
    """Runs only where the call stays in PyTorch. `order` is that of the result's axes in memory."""
    result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)
    return _empty_result(q, k, v, mask, scale, grouped, order).copy_(result)


_masked_attention.register_fake(_empty_result)


def _attend(tensors: Sequence[Tensor], dtype: torch.dtype, *arguments: Any) -> Any:
    """`dtype` is the result's, to which autocast may have brought the operands."""
    return _masked_attention(*(x if x.dtype == torch.bool else x.to(dtype) for x in tensors), *arguments)


def _order_in_memory(x: Tensor) -> Sequence[int] | None:
    for order in _HEADS_OUTSIDE, _HEADS_INSIDE:
        shape, strides = ([each[axis] for axis in order] for each in (x.shape, x.stride()))
        if all(statically_known_true(strides[i] == strides[i + 1] * shape[i + 1]) for i in range(3)):
            return order if statically_known_true(strides[3] == 1) else None
    return None


def _replace(node: fx.Node) -> bool:
    given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
    tensors, scale = [given.get(name) for name in _PARAMETERS[:4]], given.get("scale")
    nodes = [each for each in (*tensors, node) if isinstance(each, fx.Node) and "example_value" in each.meta]
    if len(nodes) < 5 or given.get("dropout_p") or given.get("is_causal") or isinstance(scale, fx.Node):
        return False
    q, k, v, mask, result = (each.meta["example_value"] for each in nodes)
    if any(x.ndim != 4 or x.is_nested for x in (q, k, v)) or mask.dtype not in (torch.bool, q.dtype, result.dtype):
        return False
    order = _order_in_memory(result)
    if not order or not all(statically_known_true(result.shape[axis] == q.shape[axis]) for axis in range(3)):
        return False
    node.target, node.kwargs = _attend, {}
    node.args = (tensors, result.dtype, scale, given.get("enable_gqa", False), order)
    return True


def keep_masked_attention_whole(module: fx.GraphModule) -> None:
    calls = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    if sum(map(_replace, calls)):
        module.recompile()
