"""Convolution and pooling, and their gradients."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from outsize.ir.graph import DType, Node, Value
from outsize.tiling import widening
from outsize.tiling.elementwise import decoded
from outsize.tiling.periodic import has_period
from outsize.tiling.reductions import accumulator_dtype, combining, neutral
from outsize.tiling.rules import (
    ARITHMETIC,
    INDEXING,
    MULTIPLY_ADD,
    Axis,
    Domain,
    Factor,
    Flow,
    Kind,
    TileContext,
    Tiling,
    parallel,
    rule,
    windowed,
)
from outsize.tiling.slices import padded, unpadded
from outsize.tiling.spans import Span, UnrelatedLoops, whole

_MOST_TAPS = 81  # of a filter that is written out, since each has to be compiled


class Window(NamedTuple):
    """How windows slide along one axis of an operand."""

    length: int
    width: int
    stride: int
    padding: tuple[int, int]
    base_dilation: int = 1
    dilation: int = 1

    @property
    def is_trivial(self) -> bool:
        return self[1:5] == (1, 1, (0, 0), 1)

    def wraps(self, x: Value, axis: int, period: int) -> bool:
        """Whether a span of results may wrap: the windows must only slide, over a periodic operand."""
        return self[2:5] == (1, (0, 0), 1) and has_period(x, axis, period)

    def covered(self, results: Span, taps: Span | None = None) -> Span:
        """The part of the padded axis that some results see through some taps of the window."""
        first = results.windows(self.stride)
        second = (whole(self.width) if taps is None else taps).windows(self.dilation)
        if first.wrap:
            return first.windows(1, second.shift, second.extra)
        if first.loop is not None and second.loop is not None:
            raise UnrelatedLoops
        moving = second if first.loop is None else first
        shift, extra = first.shift + second.shift, first.extra + second.extra - 1
        return Span(shift, extra, moving.loop, moving.scale, first.terms)

    def needed(self, results: Span, taps: Span | None = None) -> Span:
        return unpadded(self.covered(results, taps), self.padding[0], self.base_dilation, self.length)

    def gathered(
        self, tile: TileContext, x: Array, operand: int, axis: int, covered: Span, fill: ArrayLike
    ) -> Array:
        """An operand's tile with its padding and dilation written out along ``axis``."""
        if self[3:5] == ((0, 0), 1) and tile.boxes[operand][axis] == covered and covered.wrap:
            return x
        x, have = tile.masked(x, operand, [axis], fill), tile.boxes[operand][axis]
        return padded(tile.coords, x, fill, axis, have, covered, self.padding[0], self.base_dilation)


def _windows(*columns: Any) -> list[Window]:
    return [
        Window(int(n), int(width), int(stride), (int(low), int(high)), *map(int, dilations))
        for n, width, stride, (low, high), *dilations in zip(*columns, strict=True)
    ]


def is_short_filter(node: Node) -> bool:
    """Return True for a convolution with few taps that does not mix features."""
    kernel, (_, (features, inputs, *space), _) = node.inputs[1], node.params["dimension_numbers"]
    return (
        (kernel.shape[features], kernel.shape[inputs]) == (node.params["feature_group_count"], 1)
        and node.params["batch_group_count"] == 1
        and math.prod(kernel.shape[axis] for axis in space) <= _MOST_TAPS
        and jnp.issubdtype(kernel.dtype, jnp.number)
    )


def _sum_of_taps(node: Node, shape: Sequence[int], x: Array, kernel: Array, dtype: DType) -> Array:
    """Return a short filter of a padded tile as a sum of slices, far faster than XLA's convolution."""
    image_axes, kernel_axes, result_axes = node.params["dimension_numbers"]
    wide = accumulator_dtype(np.dtype(dtype))
    x, kernel, terms = x.astype(wide), kernel.astype(wide).transpose(kernel_axes), []
    for tap in itertools.product(*map(range, kernel.shape[2:])):
        part = x
        for i, at in enumerate(tap):
            first, stride = at * node.params["rhs_dilation"][i], node.params["window_strides"][i]
            end = first + (shape[result_axes[2 + i]] - 1) * stride + 1
            part = lax.slice_in_dim(part, first, end, stride, image_axes[2 + i])
        terms.append(part * lax.broadcast_in_dim(kernel[:, 0, *tap], part.shape, [image_axes[1]]))
    order = [image_axes[result_axes.index(axis)] for axis in range(x.ndim)]
    return functools.reduce(lax.add, terms).transpose(order).astype(dtype)


@rule("conv_general_dilated")
def convolution(node: Node) -> Tiling | None:
    """Parallel along batch and output features, windowed in space, reduced along input features and taps."""
    (image, kernel), result, params = node.inputs, node.outputs[0], node.params
    if not (image.size and kernel.size and result.size):
        return None
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    windows = _windows(
        [image.shape[axis] for axis in image_axes[2:]],
        [kernel.shape[axis] for axis in kernel_axes[2:]],
        *(params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")),
    )
    by_feature, by_batch = params["feature_group_count"] > 1, params["batch_group_count"] > 1
    features, taps = result.ndim, range(result.ndim + 1, result.ndim + 1 + len(windows))
    factors = [
        *parallel(result.shape),
        Factor(kernel.shape[kernel_axes[1]], Kind.WHOLE if by_feature else Kind.REDUCED),
        *(Factor(window.width, Kind.REDUCED) for window in windows),
    ]
    for axis in [result_axes[1]] * (by_feature or by_batch) + [result_axes[0]] * by_batch:
        factors[axis] = Factor(result.shape[axis], Kind.WHOLE)

    def seen(i: int) -> Callable[[Domain], Span]:
        return lambda domain: windows[i].needed(domain[result_axes[2 + i]], domain[taps[i]])

    image_map: list[Axis] = [None if by_batch else result_axes[0], None if by_feature else features]
    image_map += map(seen, range(len(windows)))
    kernel_map, is_short = [result_axes[1], features, *taps], is_short_filter(node)

    def wraps(factor: int, period: int) -> bool:
        i = result_axes.index(factor)
        return i < 2 or windows[i - 2].wraps(image, image_axes[i], period)

    def convolve(tile: TileContext, x: Array, k: Array, dtype: DType = result.dtype) -> list[Array]:
        x, k = decoded(x), tile.masked(decoded(k), 1, kernel_axes[1:], 0)
        x = tile.masked(x, 0, [image_axes[1]], 0)
        padding, dilation = list(params["padding"]), list(params["lhs_dilation"])
        for i, window in enumerate(windows):
            spans = tile.domain[result_axes[2 + i]], tile.domain[taps[i]]
            covered, axis = window.covered(*spans), image_axes[2 + i]
            uncut = spans == (whole(result.shape[result_axes[2 + i]]), whole(window.width))
            if is_short or not uncut or tile.boxes[0][axis] != whole(window.length):
                x = window.gathered(tile, x, 0, axis, covered, 0)
                padding[i], dilation[i] = (0, 0), 1
        if is_short:
            return [_sum_of_taps(node, tile.shape, x, k, dtype)]
        changes = {
            "padding": tuple(padding),
            "lhs_dilation": tuple(dilation),
            "preferred_element_type": dtype,
        }
        bind = functools.partial(tile.bind, **changes)
        return widening.on_any_platform(bind, [x, k], dtype, widening.to_common_float)

    return Tiling(
        factors,
        [
            [m[axes.index(a)] for a in range(len(m))]
            for m, axes in ((image_map, image_axes), (kernel_map, kernel_axes))
        ],
        [range(result.ndim)],
        convolve,
        combining("sum", functools.partial(convolve, dtype=accumulator_dtype(result.dtype)), result.dtype),
        cost=4 * MULTIPLY_ADD,
        workspace=0 if is_short else 4,
        flow=Flow.SUMS,
        wraps=wraps,
        overlaps=is_short,
    )


def _pooling_windows(node: Node, operand: int) -> dict[int, Window]:
    names = ["window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"]
    windows = _windows(node.inputs[operand].shape, *(node.params[n] for n in names if n in node.params))
    return {axis: window for axis, window in enumerate(windows) if not window.is_trivial}


@rule("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min", "select_and_gather_add")
def pooling(node: Node) -> Tiling | None:
    """Windowed along every axis; a window may be longer than a tile."""
    result, windows = node.outputs[0], _pooling_windows(node, 0)
    if not (result.size and node.inputs[0].size):
        return None
    count = sum(value.ndim > 0 for value in node.inputs)

    def fills(operands: Sequence[Array]) -> Sequence[ArrayLike]:
        dtype = operands[0].dtype
        if node.name == "select_and_gather_add":
            return 0, neutral("max" if node.params["select_prim"].name == "ge" else "min", dtype)
        return operands[count:] or [neutral(node.name.removeprefix("reduce_window_"), dtype)]

    def emit(tile: TileContext, *operands: Array) -> list[Array]:
        arrays = list(operands[:count])
        padding, dilation = list(node.params["padding"]), list(node.params["base_dilation"])
        for axis, window in windows.items():
            if tile.domain[axis] != whole(result.shape[axis]) or tile.boxes[0][axis] != whole(window.length):
                covered = window.covered(tile.domain[axis])
                for i, fill in enumerate(fills(operands)):
                    arrays[i] = window.gathered(tile, arrays[i], i, axis, covered, fill)
                padding[axis], dilation[axis] = (0, 0), 1
        return tile.bind(*arrays, *operands[count:], padding=tuple(padding), base_dilation=tuple(dilation))

    axes = windowed(node, {axis: window.needed for axis, window in windows.items()})
    return Tiling(
        parallel(result.shape),
        [axes if value.ndim else [] for value in node.inputs],
        [range(result.ndim)] * len(node.outputs),
        emit,
        cost=4 * ARITHMETIC * math.prod(window.width for window in windows.values()),
        flow={"reduce_window_sum": Flow.SUMS, "select_and_gather_add": Flow.JUMPS}.get(
            node.name, Flow.SELECTS
        ),
        wraps=lambda axis, period: axis not in windows or windows[axis].wraps(node.inputs[0], axis, period),
    )


@rule("select_and_scatter_add")
def pooling_gradient(node: Node) -> Tiling | None:
    """Windowed along every axis, over all the windows that touch the tile."""
    (source, operand), windows = node.inputs, _pooling_windows(node, 1)
    if not source.size:
        return None
    fill = neutral("max" if node.params["select_prim"].name == "ge" else "min", np.dtype(operand.dtype))

    def touching(axis: int, span: Span) -> Span:
        window = windows[axis]
        if span == whole(window.length):
            return whole(source.shape[axis])
        starts = span.windows(1, window.padding[0] - window.width + 1, window.width)
        return starts.divided(window.stride, source.shape[axis]).clipped(source.shape[axis])

    def seen(axis: int, span: Span) -> Span:
        return span if span == whole(operand.shape[axis]) else windows[axis].needed(touching(axis, span))

    def emit(tile: TileContext, cotangent: Array, x: Array) -> list[Array]:
        padding, cut = list(node.params["padding"]), {}
        for axis, window in windows.items():
            if tile.domain[axis] != whole(window.length):
                cut[axis] = window.covered(tile.boxes[0][axis])
                x, padding[axis] = window.gathered(tile, x, 1, axis, cut[axis], fill), (0, 0)
        (result,) = tile.bind(tile.masked(cotangent, 0, list(cut), 0), x, padding=tuple(padding))
        for axis, covered in cut.items():  # elements that no window covers get zero
            result = padded(
                tile.coords, result, 0, axis, covered, tile.domain[axis], -windows[axis].padding[0], 1
            )
        return [result]

    operands = [windowed(node, {a: functools.partial(f, a) for a in windows}) for f in (touching, seen)]
    return Tiling(
        parallel(operand.shape), operands, [range(operand.ndim)], emit, cost=2 * INDEXING, flow=Flow.JUMPS
    )
