"""Finds the arguments of a graph that its engines borrow as weights."""

import torch
from torch import fx

IS_WEIGHT = "ingot_is_weight"  # in a node's `meta`

aten = torch.ops.aten
_CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def _is_product(node: fx.Node) -> bool:
    return _is_product(node.all_input_nodes[0]) if node.target in _CASTS + _RESHAPES else node.target is aten.mm.default


def _scales_products(node: fx.Node) -> bool:
    return all(
        _scales_products(user)
        if user.target in _CASTS
        else user.target is aten.mul.Tensor and any(map(_is_product, user.all_input_nodes))
        for user in node.users
    )


def _is_adapter_scale(argument: fx.Node) -> bool:
    """Once a LoRA's scale has changed, Dynamo passes that number as a tensor."""
    value = argument.meta.get("val")
    return isinstance(value, torch.Tensor) and not value.ndim and _scales_products(argument)


def mark_weights(graph: fx.Graph) -> None:
    """They are the parameters, the buffers and the scales of adapters."""
    found = torch._guards.TracingContext.get().fw_metadata
    static = set(found.static_input_indices if found else ())
    for position, argument in enumerate(graph.find_nodes(op="placeholder")):
        argument.meta[IS_WEIGHT] = position in static or _is_adapter_scale(argument)
    # Beside a GPU, PyTorch casts a scale on the host, and the engine is given the result.
    for node in graph.nodes:
        if node.target in _CASTS and node.all_input_nodes[0].meta.get(IS_WEIGHT) and not node.meta["val"].ndim:
            node.meta[IS_WEIGHT] = True
