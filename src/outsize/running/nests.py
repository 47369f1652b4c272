"""The geometry of a pass: what each tile reads and writes. It holds no graph, so it can be pickled."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outsize.planning.plan import Pass
from outsize.program.graph import Value
from outsize.running.emitting import runs_backwards
from outsize.running.kernels import Loops, groups_of
from outsize.running.loading import Index
from outsize.tiling.spans import Box


class Position(NamedTuple):
    """One step of a loop nest."""

    indices: Index
    offsets: Index
    sizes: Index


class Port(NamedTuple):
    """A moving box of one of a pass's operands or results. Its spans name scalars by number."""

    array: int
    dtype: Any
    box: Box

    def locate(self, at: Position, scalars: Any) -> tuple[Index, Index]:
        starts = tuple(span.start(at.offsets, at.sizes, scalars) for span in self.box)
        return starts, tuple(span.size(at.sizes) for span in self.box)


@dataclass(frozen=True)
class Nest:
    extents: Index
    tile: Index
    counts: Index
    backwards: bool
    has_effects: bool
    queues_ahead: bool  # each thread may have a second tile waiting
    shares_panels: bool  # a run of the innermost loop must end before the next one starts
    scalars: list[int]  # the operands that move boxes
    reads: list[Port]
    stores: list[Port]
    groups: dict[Loops, list[int]]  # the totals over each set of loops, which are combined together
    totals: list[list[tuple[int, Port]]]  # for each total, the parts of its state that are results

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
        return Position(tuple(indices), tuple(offsets), tuple(sizes))


_nests: weakref.WeakKeyDictionary[Pass, Nest] = weakref.WeakKeyDictionary()


def nest_of(step: Pass) -> Nest:
    """The nest of a pass whose tiles are final."""
    if step not in _nests:
        _nests[step] = _describe(step)
    return _nests[step]


def _describe(step: Pass) -> Nest:
    body = step.body
    inputs, outputs = ({value: i for i, value in enumerate(side)} for side in (step.inputs, step.outputs))
    scalars: dict[Value, Any] = {value: i for i, value in enumerate(body.region.scalars)}

    def port(numbers: dict[Value, int], value: Value, box: Box) -> Port:
        spans = (span._replace(terms=tuple((scalars[v], factor) for v, factor in span.terms)) for span in box)
        return Port(numbers[value], value.dtype, tuple(spans))

    return Nest(
        extents=body.extents,
        tile=step.tiles.tile,
        counts=tuple(step.counts),
        backwards=runs_backwards(body),
        has_effects=step.has_effects,
        queues_ahead=step.tiles.queues_ahead,
        shares_panels=step.tiles.shares_panels,
        scalars=[inputs[value] for value in scalars],
        reads=[port(inputs, *piece) for piece in body.region.reads],
        stores=[port(outputs, *piece) for piece in body.stores],
        groups=groups_of(body),
        totals=[[(v.index, port(outputs, v, entry.box(v))) for v in values] for entry, values in body.totals],
    )
