"""Bilinear resizing as one pass down and one across, as Ingot lowers ONNX's Resize.

PyTorch's own decomposition picks four corners for each pixel, which costs half as much again. It cannot be replaced in
the table of decompositions, so the call is replaced in Dynamo's graph.
"""

from typing import Any

import torch
from torch import fx
from torch._prims_common import suggest_memory_format
from torch.nn import functional as F


def _resize_axis(x: torch.Tensor, axis: int, size: int, scale: float | None, aligns_corners: bool) -> torch.Tensor:
    last, places = x.shape[axis] - 1, torch.arange(size, dtype=torch.float32, device=x.device)
    if aligns_corners:
        places = places * (last / (size - 1) if size > 1 else 0)
    else:
        places = ((places + 0.5) * (1 / scale if scale else x.shape[axis] / size) - 0.5).clamp(min=0)
    before = places.int().clamp(max=last)
    near, far = (x.index_select(axis, each).float() for each in (before, (before + 1).clamp(max=last)))
    share = (places - before).clamp(max=1).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return (near + (far - near) * share).to(x.dtype)


def _resize(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """Takes F.interpolate's arguments. That call gives the result's shape, type and layout, and is then dead code."""
    like: torch.Tensor = F.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    if mode != "bilinear" or antialias or not input.is_floating_point() or input.dtype == torch.float64:
        return like
    scale = None if recompute_scale_factor else scale_factor
    # PyTorch copies an axis that keeps its size, whatever its scale; a GPU does so only if both do.
    x, follows_scale = input, input.is_cuda and input.shape != like.shape
    for axis, each in enumerate(scale if isinstance(scale, list | tuple) else (scale, scale), 2):
        if x.shape[axis] != like.shape[axis] or (follows_scale and each not in (None, 1)):
            x = _resize_axis(x, axis, like.shape[axis], each, bool(align_corners))
    return x.to(like.dtype, copy=True, memory_format=suggest_memory_format(like))


def resize_in_two_passes(module: fx.GraphModule) -> None:
    calls = module.graph.find_nodes(op="call_function", target=F.interpolate)
    for node in calls:
        node.target = _resize
    if calls:
        module.recompile()
