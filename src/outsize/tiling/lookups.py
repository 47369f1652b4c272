"""Lookups in a stored table, for which a kernel pauses. See `outsize.external.lookups`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from outsize.ir.graph import Node
from outsize.ir.primitives import internal_primitive
from outsize.tiling.rules import INDEXING, Axis, Factor, Flow, TileContext, Tiling, parallel, rule
from outsize.tiling.spans import whole


def _rows_at(table: ShapedArray, *indices: ShapedArray, row: Sequence[int], **others: object) -> ShapedArray:
    return ShapedArray((*indices[0].shape, *row), table.dtype)


# ``table[coordinates]``, where the table's first axes have ``lengths`` and the others the shape ``row``.
# Tiles have at least ``side`` points along each axis, and the table's cache takes ``memory`` bytes.
lookup_p = internal_primitive("lookup", _rows_at)
# The same within a kernel, by the rows' numbers.
fetch_p = internal_primitive("fetch", _rows_at)


@rule("lookup")
def lookup(node: Node) -> Tiling:
    lengths, row, points = node.params["lengths"], node.params["row"], node.inputs[1].shape
    axes: list[Axis] = list(range(len(points)))

    def emit(tile: TileContext, table: Array, *coordinates: Array) -> list[Array]:
        numbers = jnp.zeros((), tile.coords.index_dtype)
        for coordinate, length in zip(coordinates, lengths):  # outside the result they are arbitrary
            numbers = numbers * length + jnp.clip(coordinate.astype(numbers.dtype), 0, length - 1)
        rows = fetch_p.bind(table, numbers, row=row, memory=node.params["memory"])
        return [tile.coords.crop(rows, (*tile.domain[: len(points)], *map(whole, row)), tile.domain)]

    # A thin slab of a rotated volume crosses all of its source, so tiles are made thick along every axis.
    return Tiling(
        [*(Factor(n, least=min(node.params["side"], n)) for n in points), *parallel(row)],
        [[*axes, None], *[axes] * len(lengths)],
        [range(len(points) + len(row))],
        emit,
        cost=4 * INDEXING / math.prod(row) + 1,
        fixed_bytes=node.params["memory"],
        max_index=4 * math.prod(lengths),
        flow=Flow.SELECTS,
    )
