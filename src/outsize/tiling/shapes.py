"""Primitives that rearrange axes or make arrays from nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from outsize.ir.graph import Node
from outsize.tiling.limits import require_index_fits
from outsize.tiling.periodic import indices
from outsize.tiling.rules import Axis, Domain, Flow, TileContext, Tiling, parallel, rule
from outsize.tiling.spans import Span, whole


def _rearranging(node: Node, axes: Sequence[Axis], **options: Any) -> Tiling:
    shape = node.outputs[0].shape
    return Tiling(parallel(shape), [axes], [range(len(shape))], **{"cost": 0, "flow": Flow.COPIES, **options})


@rule("broadcast_in_dim")
def broadcast(node: Node) -> Tiling:
    """Parallel along every axis; never stored."""
    shape, operand = node.outputs[0].shape, node.inputs[0]
    axes = [
        int(a) if n == shape[a] else None for a, n in zip(node.params["broadcast_dimensions"], operand.shape)
    ]
    return _rearranging(node, axes, emit=lambda tile, x: tile.bind(x, shape=tile.shape))


@rule("transpose")
def transpose(node: Node) -> Tiling:
    """Parallel along every axis."""
    permutation = list(node.params["permutation"])
    return _rearranging(node, [permutation.index(axis) for axis in range(len(permutation))])


@rule("squeeze")
def squeeze(node: Node) -> Tiling:
    """Parallel along every axis."""
    kept = iter(range(node.outputs[0].ndim))
    dropped = node.params["dimensions"]
    return _rearranging(
        node, [None if axis in dropped else next(kept) for axis in range(node.inputs[0].ndim)]
    )


@rule("iota")
def iota(node: Node) -> Tiling:
    """Parallel along every axis, from the tile's offset; never stored."""
    result, axis = node.outputs[0], node.params["dimension"]
    require_index_fits(node, result.shape[axis] - 1, result.dtype)

    def emit(tile: TileContext) -> list[Array]:
        return [indices(tile.coords, tile.domain[axis], tile.shape, axis).astype(result.dtype)]

    axes = [range(result.ndim)]
    return Tiling(parallel(result.shape), [], axes, emit, cost=0, flow=Flow.COPIES, wraps=lambda *_: True)


def axis_groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The least runs of axes, leaving out those of length 1, that hold the same elements."""
    old_axes, new_axes = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    groups = []
    while old_axes:
        before, after = [old_axes.pop(0)], [new_axes.pop(0)]
        while difference := math.prod(old[a] for a in before) - math.prod(new[a] for a in after):
            if difference < 0:
                before.append(old_axes.pop(0))
            else:
                after.append(new_axes.pop(0))
        groups.append((before, after))
    return groups


@rule("reshape")
def reshape(node: Node) -> Tiling:
    """Windowed along the first axis of each split or merged group; else a view of the stored operand."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    groups = axis_groups(old, new)
    inner = [(math.prod(old[a] for a in b[1:]), math.prod(new[a] for a in c[1:])) for b, c in groups]

    def leading(group: int) -> Callable[[Domain], Span]:
        (before, after), (old_inner, new_inner) = groups[group], inner[group]
        return lambda domain: (
            domain[after[0]].windows(new_inner, 0, new_inner).divided(old_inner, old[before[0]])
        )

    axes: list[Axis] = [None] * len(old)
    for group, (before, _) in enumerate(groups):
        axes[before[0]] = leading(group)

    def emit(tile: TileContext, x: Array) -> list[Array]:
        made = [whole(length) for length in new]
        have, want = [], []
        for (before, after), (old_inner, new_inner) in zip(groups, inner):
            made[after[0]] = tile.domain[after[0]]
            have.append(tile.boxes[0][before[0]].windows(old_inner, 0, old_inner))
            want.append(made[after[0]].windows(new_inner, 0, new_inner))
        coords = tile.coords
        flat = coords.crop(x.reshape(coords.shape(tuple(have))), tuple(have), tuple(want))
        return [coords.crop(flat.reshape(coords.shape(tuple(made))), tuple(made), tile.domain)]

    kept = {after[0] for before, after in groups if len(before) == len(after) == 1}
    return _rearranging(node, axes, emit=emit, wraps=lambda factor, _: factor in kept)
