"""What a kernel computes and reads, found by pulling boxes from its outputs."""

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outsize.planning.places import Place
from outsize.program.graph import Node, Value
from outsize.tiling.rules import Cell, Kind, Tiling
from outsize.tiling.spans import Box, Span, UnrelatedLoops, loops_of, whole

_SHORT_ROW = 4096  # reading part of a row this short saves nothing


class Entry(NamedTuple):
    """A node at a cell, and the boxes that it needs of its operands."""

    node: Node
    tiling: Tiling
    cell: Cell
    inputs: tuple[Value, ...]
    boxes: list[Box]

    @property
    def is_reduced(self) -> bool:
        return self.tiling.is_cut(self.cell, Kind.REDUCED)

    @property
    def is_carried(self) -> bool:
        return self.tiling.is_cut(self.cell, Kind.CARRIED)

    def box(self, value: Value) -> Box:
        return self.tiling.result_box(value, self.cell)

    def loops(self, *kinds: Kind) -> frozenset[int]:
        """The loops over factors of these kinds."""
        pairs = zip(self.cell, self.tiling.factors)
        return frozenset(
            span.loop for span, factor in pairs if span.loop is not None and factor.kind in kinds
        )


class Piece(NamedTuple):
    """A box of a value."""

    value: Value
    box: Box

    @property
    def loops(self) -> frozenset[int]:
        return loops_of(self.box)


@dataclass
class Region:
    """The entries of a kernel, in order, and the stored values that they read."""

    entries: list[Entry]
    reads: list[Piece]

    def spans(self) -> Iterator[Span]:
        for entry in self.entries:
            yield from entry.cell
            for box in entry.boxes:
                yield from box

    def granules(self, loops: int) -> list[int]:
        """For each loop, the number that its tiles must be multiples of for all spans to be integral."""
        steps = [1] * loops
        for span in self.spans():
            if span.loop is not None:
                steps[span.loop] = math.lcm(steps[span.loop], span.scale.denominator)
        return steps

    @property
    def scalars(self) -> list[Value]:
        """The values that move spans."""
        return list(dict.fromkeys(scalar for span in self.spans() for scalar, _ in span.terms))


@dataclass
class Puller:
    """Pulls through light nodes, and stops at anchors and inputs."""

    tiling: Callable[[Node], Tiling]
    anchors: set[Node]
    place: Callable[[Value], Place]
    small: int

    def pull(self, targets: Mapping[Node, Cell], members: Collection[Node] = ()) -> Region:
        """The region that computes each target at its cell. Anchors among ``members`` are pulled through."""
        cells: dict[Node, list[Cell]] = {node: [cell] for node, cell in targets.items()}
        waiting = [(-node.order, node.serial, node) for node in cells]
        heapq.heapify(waiting)
        reads: dict[Value, list[Box]] = {}
        entries = []
        while waiting:
            node = heapq.heappop(waiting)[2]
            tiling = self.tiling(node)
            for cell in self._merged(cells[node]):
                entry = Entry(node, tiling, cell, tuple(node.inputs), tiling.boxes(node, cell))
                entries.append(entry)
                for value, box in zip(entry.inputs, entry.boxes):
                    maker = value.node
                    if value.literal is not None:
                        continue
                    if maker is None or (maker in self.anchors and maker not in members):
                        reads.setdefault(value, []).append(self._worth_reading(value, box))
                    elif not self._has_given(maker, targets.get(maker), value, box):
                        if maker not in cells:
                            heapq.heappush(waiting, (-maker.order, maker.serial, maker))
                        cells.setdefault(maker, []).append(self.tiling(maker).cell_for(value, box))
        pieces = [Piece(value, box) for value, boxes in reads.items() for box in self._merged(boxes)]
        return Region(entries[::-1], pieces)

    def _has_given(self, node: Node, cell: Cell | None, value: Value, box: Box) -> bool:
        """Whether ``box`` comes from a target that, being combined across tiles, has one cell only."""
        tiling = self.tiling(node)
        if cell is None or not (tiling.is_cut(cell, Kind.REDUCED) or tiling.is_cut(cell, Kind.CARRIED)):
            return False
        own = Piece(value, tiling.result_box(value, cell))
        if own.loops != loops_of(cell) or not all(map(Span.holds, own.box, box)):
            raise UnrelatedLoops
        return True

    def _worth_reading(self, value: Value, box: Box) -> Box:
        spans, row = [span.clipped(n) for span, n in zip(box, value.shape)], value.dtype.itemsize
        for axis in reversed(self.place(value).order or range(value.ndim)):
            row *= value.shape[axis]
            if not spans[axis].is_fixed or row > min(_SHORT_ROW, self.small // 8):
                break
            spans[axis] = whole(value.shape[axis])
        return tuple(spans)

    def _merged(self, boxes: list[Box]) -> list[Box]:
        """Boxes that mostly overlap, as those of a stencil do, become their hull."""
        merged: list[Box] = []
        for box in dict.fromkeys(boxes):
            for other in [*merged]:
                if all(a.motion == b.motion for a, b in zip(box, other)):
                    hull = tuple(map(Span.hull, box, other))
                    if hull in (box, other) or self._is_tight(hull, box, other):
                        merged.remove(other)
                        box = hull
            merged.append(box)
        return merged

    def _is_tight(self, hull: Box, *parts: Box) -> bool:
        across = math.prod(span.extra for span in hull if span.loop is None)
        moving = sum(span.loop is not None for span in hull)
        length = max((self.small / 16 / max(across, 1)) ** (1 / max(moving, 1)), 2)  # of a likely tile

        def volume(box: Box) -> float:
            return math.prod(max(float(span.stretch) * length + span.extra, 1.0) for span in box)

        return volume(hull) <= sum(map(volume, parts))
