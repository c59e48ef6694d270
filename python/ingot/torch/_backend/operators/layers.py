"""Products, attention, norms, pools and sampling."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ingot.torch._backend.attention import MASKED_ATTENTION
from ingot.torch._backend.builder import Builder, Value
from ingot.torch._backend.table import require, row


def _per_axis(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


@row("mm bmm")
def _matmul(g: Builder, a: Value, b: Value) -> str:
    require(a.dtype.is_floating_point)
    return g.op("MatMul", a, b)


@row("addmm")
def _matmul_and_add(g: Builder, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> str:
    require(alpha == beta == 1)
    return g.op("Add", _matmul(g, a, b), bias)


@row("convolution")
def _convolution(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> str:
    count = weights.rank - 2
    require(x.dtype.is_floating_point and x.rank == weights.rank and 1 <= count <= 3)
    more = {"output_padding": _per_axis(output_padding, count)} if transposed else {}
    attributes: dict[str, Any] = {"strides": _per_axis(strides, count), "dilations": _per_axis(dilations, count)}
    attributes.update(pads=_per_axis(pads, count) * 2, group=groups, **more)
    return g.op("ConvTranspose" if transposed else "Conv", x, weights, bias, **attributes)


def _attend(g: Builder, qkv: Sequence[Value], mask: Value | None, dropout: float, causal: bool, scale: Any) -> str:
    q, k, v = qkv
    require(not dropout and q.rank == 4 and q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1])
    require(not causal or q.shape[2] == k.shape[2])  # else PyTorch's kernels differ on where the diagonal lies
    require(mask is None or mask.dtype in (q.dtype, torch.bool))
    attributes: dict[str, Any] = {} if scale is None else {"scale": float(scale)}
    return g.op("Attention", q, k, v, mask, is_causal=int(causal), **attributes)


@row("_scaled_dot_product_flash_attention_for_cpu")
def _cpu_attention(g: Builder, *arguments: Any) -> str:
    dropout, causal, mask, scale = arguments[3:]
    return _attend(g, arguments[:3], mask, dropout, causal, scale)


@row("_scaled_dot_product_flash_attention")
def _flash_attention(g: Builder, *arguments: Any) -> str:
    dropout, causal, _, scale = arguments[3:]
    return _attend(g, arguments[:3], None, dropout, causal, scale)


@row("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _biased_attention(g: Builder, *arguments: Any) -> str:
    mask, _, dropout, causal, *_, scale = arguments[3:]
    return _attend(g, arguments[:3], mask, dropout, causal, scale)


@row(MASKED_ATTENTION)
def _masked_attention(g: Builder, q: Value, k: Value, v: Value, mask: Value, scale: Any, *_: Any) -> str:
    shape = (*q.shape[:3], k.shape[2])
    return _attend(g, (q, k, v), Value(g.expand(mask, shape), mask.dtype, shape), 0, False, scale)


def _norm_operands(g: Builder, x: Value, shape: Sequence[int], *parameters: tuple[Value | None, int]) -> list[str]:
    """x and each parameter, or that parameter's default, in one type."""
    require(x.dtype != torch.float64)  # ONNX's epsilon is fp32
    dtype = x.dtype if all(given is None or given.dtype == x.dtype for given, _ in parameters) else torch.float32
    filled = [g.cast(given, dtype) if given else g.expand(g.cast(fill, dtype), shape) for given, fill in parameters]
    return [g.cast(x, dtype), *filled]


@row("native_layer_norm")
def _layer_norm(g: Builder, x: Value, shape: Sequence[int], scale: Any, bias: Any, epsilon: float) -> str:
    operands = _norm_operands(g, x, shape, (scale, 1), (bias, 0))
    return g.op("LayerNormalization", *operands, axis=-len(shape), epsilon=float(epsilon))


@row("_fused_rms_norm")
def _rms_norm(g: Builder, x: Value, shape: Sequence[int], scale: Any, epsilon: float | None) -> str:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    return g.op("RMSNormalization", *_norm_operands(g, x, shape, (scale, 1)), axis=-len(shape), epsilon=float(epsilon))


@row("native_group_norm")
def _group_norm(g: Builder, x: Value, scale: Any, bias: Any, *arguments: Any) -> str:
    *_, groups, epsilon = arguments
    require(x.rank > 2)
    operands = _norm_operands(g, x, x.shape[1:2], (scale, 1), (bias, 0))
    return g.op("GroupNormalization", *operands, num_groups=groups, epsilon=float(epsilon))


@row("_native_batch_norm_legit_no_training")
def _batch_norm(g: Builder, x: Value, scale: Any, bias: Any, mean: Value, variance: Value, *arguments: Any) -> str:
    operands = _norm_operands(g, x, x.shape[1:2], (scale, 1), (bias, 0), (mean, 0), (variance, 1))
    return g.op("BatchNormalization", *operands, epsilon=float(arguments[-1]))


@row("_native_batch_norm_legit.no_stats")
def _instance_norm(g: Builder, x: Value, scale: Any, bias: Any, trains: bool, momentum: float, epsilon: float) -> str:
    """Instance norm arrives as a batch norm of one image."""
    require(trains and x.rank > 2 and x.shape[0] == 1)
    return _group_norm(g, x, scale, bias, x.shape[1], epsilon)


@row("cudnn_batch_norm")
def _cudnn_batch_norm(g: Builder, x: Value, scale: Any, bias: Any, mean: Any, variance: Any, *arguments: Any) -> str:
    trains, momentum, epsilon = arguments
    if mean is None:
        return _instance_norm(g, x, scale, bias, trains, momentum, epsilon)
    require(not trains)
    return _batch_norm(g, x, scale, bias, mean, variance, epsilon)


def _window(x: Value, count: int, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]) -> dict[str, Any]:
    require(x.dtype.is_floating_point and x.rank == count + 2)
    return {
        "kernel_shape": _per_axis(kernel, count),
        "strides": _per_axis(strides or kernel, count),
        "pads": _per_axis(pads, count) * 2,
    }


def _average_pool(count: int, g: Builder, x: Value, *arguments: Any) -> str:
    kernel, strides, pads, rounds_up, counts_padding, divisor = arguments
    require(not rounds_up and divisor is None)
    return g.op("AveragePool", x, count_include_pad=int(counts_padding), **_window(x, count, kernel, strides, pads))


def _max_pool(count: int, g: Builder, x: Value, *arguments: Any) -> str:
    kernel, strides, pads, dilations, rounds_up = arguments
    require(not rounds_up)
    return g.op("MaxPool", x, dilations=_per_axis(dilations, count), **_window(x, count, kernel, strides, pads))


for _count in 2, 3:
    row(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    row(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))


@row("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(g: Builder, x: Value, shape: Sequence[int]) -> str:
    kernel, rests = zip(*map(divmod, x.shape[-len(shape) :], shape), strict=True)
    require(not any(rests))
    return g.op("AveragePool", x, **_window(x, len(shape), kernel, kernel, [0]))


@row("grid_sampler_2d")
def _grid_sample(g: Builder, x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool) -> str:
    require(mode == 0)
    padding_mode = ("zeros", "border", "reflection")[padding]
    return g.op("GridSample", x, grid, mode="linear", padding_mode=padding_mode, align_corners=int(aligns_corners))


@row("cudnn_grid_sampler")
def _cudnn_grid_sample(g: Builder, x: Value, grid: Value) -> str:
    """What a GPU makes of bilinear sampling with zeros outside and aligned corners."""
    return _grid_sample(g, x, grid, 0, 0, True)
