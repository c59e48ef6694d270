"""Views, copies, indexing and new tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ingot.torch._backend.builder import Builder, Value
from ingot.torch._backend.table import require, row

_RESIZED_MAX = 1 << 16


@row("alias detach clone lift_fresh_copy view_as_real view_as_complex", takes_complex=True)
def _same(g: Builder, x: Value, *_: Any) -> str:
    return x.name


@row("_to_copy prims::convert_element_type", takes_complex=True)
def _convert(g: Builder, x: Value, *_: Any) -> str:
    require(x.dtype.is_complex == g.out.dtype.is_complex)
    return x.name


@row("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims", takes_complex=True)
def _reshape(g: Builder, x: Value, *_: Any) -> str:
    return g.reshape(x, g.out.as_real().shape)


@row("expand", takes_complex=True)
def _expand(g: Builder, x: Value, *_: Any) -> str:
    return g.expand(x, g.out.as_real().shape)


@row("copy")
def _copy(g: Builder, into: Value, x: Value, *_: Any) -> str:
    return g.expand(x, g.out.shape)


@row("permute", takes_complex=True)
def _permute(g: Builder, x: Value, order: Sequence[int]) -> str:
    return g.transpose(x, [axis % x.rank for axis in order] + [x.rank] * x.dtype.is_complex)


@row("slice.Tensor", takes_complex=True)
def _slice(g: Builder, x: Value, axis: int, start: int | None, end: int | None, step: int) -> str:
    return g.slice(x, axis % x.rank, *slice(start, end, step).indices(x.shape[axis]))


@row("select.int", takes_complex=True)
def _select(g: Builder, x: Value, axis: int, index: int) -> str:
    index %= x.shape[axis]
    return g.reshape(g.slice(x, axis % x.rank, index, index + 1), g.out.as_real().shape)


@row("cat", takes_complex=True)
def _concatenate(g: Builder, parts: Sequence[Value], axis: int) -> str:
    require(all(part.dtype.is_complex == g.out.dtype.is_complex for part in parts))
    kept = [g.cast(part.as_real(), g.out.as_real().dtype) for part in parts if 0 not in part.shape]
    return g.op("Concat", *kept, axis=axis % g.out.rank)


@row("flip")
def _flip(g: Builder, x: Value, axes: Sequence[int]) -> str:
    result = x.name
    for axis in axes if x.rank else ():
        result = g.slice(result, axis, -1, -x.shape[axis] - 1, -1)
    return result


@row("roll")
def _roll(g: Builder, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> str:
    require(axes and x.rank)
    result = x.name
    for shift, axis in zip(shifts, axes, strict=True):
        if cut := -shift % x.shape[axis]:
            parts = g.slice(result, axis, cut, x.shape[axis]), g.slice(result, axis, 0, cut)
            result = g.op("Concat", *parts, axis=axis)
    return result


@row("repeat")
def _repeat(g: Builder, x: Value, counts: Sequence[int]) -> str:
    require(counts)
    return g.op("Tile", g.reshape(x, (1,) * (len(counts) - x.rank) + x.shape), g.ints(counts))


@row("slice_scatter")
def _slice_scatter(g: Builder, x: Value, part: Value, axis: int, start: int | None, end: int | None, step: int) -> str:
    axis %= x.rank
    size = x.shape[axis]
    start, end, step = slice(start, end, step).indices(size)
    inserted = g.cast(part, x.dtype)
    if step == 1:
        before = [g.slice(x, axis, 0, start)] if start else []
        after = [g.slice(x, axis, end, size)] if end < size else []
        return g.op("Concat", *before, inserted, *after, axis=axis)
    outer, count, inner = x.shape[:axis], part.shape[axis], x.shape[axis + 1 :]
    if count * step == size:  # one of `step` interleaved sequences
        whole, one = (*outer, count, step, *inner), (*outer, count, 1, *inner)
        pair = Value(g.reshape(x, whole), x.dtype, whole), Value(g.reshape(inserted, one), x.dtype, one)
        return g.reshape(_slice_scatter(g, *pair, axis + 1, start, start + 1, 1), x.shape)
    # Each element is repeated `step` times, which puts one copy at its place.
    spread = g.expand(g.reshape(inserted, (*outer, count, 1, *inner)), (*outer, count, step, *inner))
    spread = g.reshape(spread, (*outer, count * step, *inner))
    spread = g.op("Pad", spread, g.ints([start, size - start - count * step]), None, g.ints([axis]))
    written = g.cast([at in range(start, end, step) for at in range(size)], torch.bool)
    return g.op("Where", g.reshape(written, (size,) + (1,) * len(inner)), spread, x)


@row("select_scatter")
def _select_scatter(g: Builder, x: Value, part: Value, axis: int, index: int) -> str:
    axis, index = axis % x.rank, index % x.shape[axis]
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return _slice_scatter(g, x, Value(g.reshape(part, shape), part.dtype, shape), axis, index, index + 1, 1)


def _pad(mode: str, g: Builder, x: Value, widths: Sequence[int], fill: Any = None) -> str:
    require(mode == "constant" or min(widths) >= 0)
    widths = [*widths, *[0] * (2 * x.rank - len(widths))]
    filler = None if fill is None else g.cast(fill, x.dtype)
    return g.op("Pad", x, g.ints(widths[-2::-2] + widths[::-2]), filler, mode=mode)


row("constant_pad_nd")(functools.partial(_pad, "constant"))
row("reflection_pad1d reflection_pad2d reflection_pad3d")(functools.partial(_pad, "reflect"))
row("replication_pad1d replication_pad2d replication_pad3d")(functools.partial(_pad, "edge"))


@row("im2col")
def _unfold(g: Builder, x: Value, *arguments: Sequence[int]) -> str:
    """A gather along each axis, with evenly spaced indices, which Ingot makes a view."""
    require(x.rank > 2 and all(len(each) == 2 for each in arguments))
    kernel, dilations, pads, strides = arguments
    result, first = _pad("constant", g, x, [pads[1], pads[1], pads[0], pads[0]]), x.rank - 2
    for axis in 1, 0:
        reach = dilations[axis] * (kernel[axis] - 1)
        starts = range(0, x.shape[first + axis] + 2 * pads[axis] - reach, strides[axis])
        places = [[start + tap * dilations[axis] for start in starts] for tap in range(kernel[axis])]
        result = g.op("Gather", result, g.cast(places, torch.int64), axis=first + axis)
    return g.reshape(g.transpose(result, [*range(first), first, first + 2, first + 1, first + 3]), g.out.shape)


@row("embedding")
def _embedding(g: Builder, table: Value, indices: Value, *_: Any) -> str:
    return g.op("Gather", table, indices, axis=0)


@row("index_select")
def _index_select(g: Builder, x: Value, axis: int, indices: Value) -> str:
    require(x.rank)
    return g.op("Gather", x, g.reshape(indices, [-1]), axis=axis)


@row("gather")
def _gather(g: Builder, x: Value, axis: int, indices: Value, *_: Any) -> str:
    require(x.rank and x.rank == indices.rank)
    return g.op("GatherElements", x, indices, axis=axis)


@row("index.Tensor _unsafe_index.Tensor")
def _index(g: Builder, x: Value, given: Sequence[Value | None]) -> str:
    indices = {axis: index for axis, index in enumerate(given) if index is not None}
    require(indices and all(index.dtype in (torch.int32, torch.int64) for index in indices.values()))
    axes, first = list(indices), min(indices)
    adjacent = axes == list(range(first, first + len(axes)))
    if len(axes) == 1 and indices[first].rank != 1:
        return g.op("Gather", x, indices[first], axis=first)
    shape = tuple(torch.broadcast_shapes(*(index.shape for index in indices.values())))  # type: ignore[no-untyped-call]
    if adjacent and len(shape) == len(axes) and all(_is_along(indices[a], a - first, shape) for a in axes):
        for axis, index in indices.items():  # a grid, as resizing makes, is taken one axis at a time
            x = _take(g, x, index, axis)
        return x.name
    columns = [g.reshape(g.expand(g.cast(index, torch.int64), shape), (*shape, 1)) for index in indices.values()]
    leading = g.transpose(x, axes + [axis for axis in range(x.rank) if axis not in indices])
    picked = g.op("GatherND", leading, g.op("Concat", *columns, axis=-1))
    before, count = first if adjacent else 0, len(shape)
    return g.transpose(picked, [*range(count, count + before), *range(count), *range(count + before, g.out.rank)])


def _take(g: Builder, x: Value, index: Value, axis: int) -> Value:
    """Nearest-neighbour upsampling arrives as indices that repeat each element, and becomes a view."""
    outer, size, inner, count = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :], math.prod(index.shape)
    shape, (times, rest) = (*outer, count, *inner), divmod(count, size)
    if rest or count > _RESIZED_MAX or g.known(index) != [at // times for at in range(count)]:
        return Value(g.op("Gather", x, g.reshape(index, [-1]), axis=axis), x.dtype, shape)
    repeated = g.expand(g.reshape(x, (*outer, size, 1, *inner)), (*outer, size, times, *inner))
    return Value(g.reshape(repeated, shape), x.dtype, shape)


def _is_along(index: Value, axis: int, shape: tuple[int, ...]) -> bool:
    sizes = (1,) * (len(shape) - index.rank) + index.shape
    return sizes[axis] == math.prod(sizes) == shape[axis]


@row("full full_like fill.Scalar")
def _full(g: Builder, like: Any, value: Any, *_: Any) -> str:
    return g.expand(g.cast(value, g.out.dtype), g.out.shape)


@row("scalar_tensor")
def _scalar(g: Builder, value: Any, *_: Any) -> str:
    return g.cast(value, g.out.dtype)


@row("empty.memory_format empty_strided empty_permuted")
def _empty(g: Builder, *_: Any) -> str:
    return _full(g, None, 0)


@row("arange.start_step")
def _range(g: Builder, start: Any, end: Any, step: Any, *_: Any) -> str:
    whole = isinstance(start, int) and isinstance(step, int)
    require(whole or g.out.dtype.is_floating_point)
    dtype = torch.int64 if whole else torch.float64
    positions = g.op("Range", *(g.cast(number, torch.int64) for number in (0, g.out.shape[0], 1)))
    return g.op("Add", g.op("Mul", g.cast(positions, dtype), g.cast(step, dtype)), g.cast(start, dtype))


@row("prims::iota")
def _iota(g: Builder, length: int, start: int, step: int, *_: Any) -> str:
    return _range(g, start, None, step)
