"""The geometry of a pass: what each tile reads and writes. It holds no graph, so it can be pickled."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outsize.ir.graph import DType, Value
from outsize.planner.cost import LoopIndices
from outsize.planner.plan import Pass
from outsize.tiling.spans import Box

Point = tuple[int, ...]  # a number for each loop, or for each axis


class Position(NamedTuple):
    """One step of a loop nest."""

    indices: Point
    offsets: Point
    sizes: Point


class TileAccess(NamedTuple):
    """A moving box of one of a pass's operands or results. Its spans name scalars by number."""

    array: int
    dtype: DType
    box: Box

    def locate(self, at: Position, scalars: Any) -> tuple[Point, Point]:
        starts = tuple(span.start(at.offsets, at.sizes, scalars) for span in self.box)
        return starts, tuple(span.size(at.sizes) for span in self.box)


@dataclass(frozen=True)
class TileGrid:
    """The tiles of a pass, numbered with the last loop running fastest."""

    extents: Point
    tile: Point
    counts: Point
    backwards: bool
    has_effects: bool
    is_uniform: bool  # the last tiles run past the end, so that one kernel serves all
    queues_ahead: bool  # each thread may have a second tile waiting
    shares_panels: bool  # a run of the innermost loop must end before the next one starts
    scalars: list[int]  # the operands that move boxes
    reads: list[TileAccess]
    stores: list[TileAccess]
    groups: dict[
        LoopIndices, list[int]
    ]  # the accumulators over each set of loops, which are combined together
    accumulators: list[
        list[tuple[int, TileAccess]]
    ]  # for each accumulator, the parts of its state that are results

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def position(self, number: int) -> Position:
        indices = []
        for count in reversed(self.counts):
            number, index = divmod(number, count)
            indices.append(index)
        return self.position_at(indices[::-1])

    def position_at(self, indices: Sequence[int]) -> Position:
        offsets = [index * size for index, size in zip(indices, self.tile)]
        if self.backwards:
            offsets[-1] = (self.counts[-1] - 1) * self.tile[-1] - offsets[-1]
        sizes = [min(size, end - at) for size, end, at in zip(self.tile, self.extents, offsets)]
        return Position(tuple(indices), tuple(offsets), self.tile if self.is_uniform else tuple(sizes))


_grids: weakref.WeakKeyDictionary[Pass, TileGrid] = weakref.WeakKeyDictionary()


def grid_of(step: Pass) -> TileGrid:
    """Return the grid of a pass whose tiles are final."""
    if step not in _grids:
        _grids[step] = _describe(step)
    return _grids[step]


def _describe(step: Pass) -> TileGrid:
    nest = step.nest
    inputs, outputs = ({value: i for i, value in enumerate(side)} for side in (step.inputs, step.outputs))
    scalars: dict[Value, Any] = {value: i for i, value in enumerate(nest.body.scalars)}

    def numbered(numbers: dict[Value, int], value: Value, box: Box) -> TileAccess:
        spans = (span._replace(terms=tuple((scalars[v], factor) for v, factor in span.terms)) for span in box)
        return TileAccess(numbers[value], value.dtype, tuple(spans))

    return TileGrid(
        extents=nest.extents,
        tile=step.tiles.tile,
        counts=tuple(step.counts),
        backwards=nest.runs_backwards,
        has_effects=step.has_effects,
        is_uniform=nest.is_stencil,
        queues_ahead=step.tiles.queues_ahead,
        shares_panels=step.tiles.shares_panels,
        scalars=[inputs[value] for value in scalars],
        reads=[numbered(inputs, *access) for access in nest.body.reads],
        stores=[numbered(outputs, *access) for access in nest.stores],
        groups=nest.groups,
        accumulators=[
            [(v.index, numbered(outputs, v, op.box(v))) for v in values] for op, values in nest.accumulators
        ],
    )
