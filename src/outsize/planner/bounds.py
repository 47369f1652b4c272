"""Bounds inference: the box of each value that a kernel needs, worked out backwards from its results.

For a tile ``[o, o + t)`` of ``x[2:] - x[:-2]``, the two slices ask for ``[o + 2, o + t + 2)`` and ``[o, o +
t)`` of ``x``. Those mostly overlap, so they are read as one box.
"""

import heapq
import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outsize import meter
from outsize.ir.graph import Node, Value
from outsize.planner.locations import Location
from outsize.tiling.rules import Domain, Kind, Tiling, tiling_of
from outsize.tiling.spans import Box, Span, UnrelatedLoops, loops_of, whole

_SHORT_ROW = 4096  # reading part of a row this short saves nothing


class TileOp(NamedTuple):
    """A node at a domain, and the boxes that it needs of its operands."""

    node: Node
    tiling: Tiling
    domain: Domain
    inputs: tuple[Value, ...]
    boxes: list[Box]

    @property
    def is_reduced(self) -> bool:
        return self.tiling.is_cut(self.domain, Kind.REDUCED)

    @property
    def is_carried(self) -> bool:
        return self.tiling.is_cut(self.domain, Kind.CARRIED)

    def box(self, value: Value) -> Box:
        return self.tiling.result_box(value, self.domain)

    def loops(self, *kinds: Kind) -> frozenset[int]:
        """The loops over factors of these kinds."""
        pairs = zip(self.domain, self.tiling.factors)
        return frozenset(
            span.loop for span, factor in pairs if span.loop is not None and factor.kind in kinds
        )


class Access(NamedTuple):
    """A box of a value."""

    value: Value
    box: Box

    @property
    def loops(self) -> frozenset[int]:
        return loops_of(self.box)

    @property
    def fixed_bytes(self) -> int:
        """Its size, if no loop moves it."""
        return math.prod(span.extra for span in self.box) * self.value.dtype.itemsize


@dataclass
class KernelBody:
    """The ops of a kernel, in order, and the stored values that they read."""

    ops: list[TileOp]
    reads: list[Access]

    def spans(self) -> Iterator[Span]:
        for op in self.ops:
            yield from op.domain
            for box in op.boxes:
                yield from box

    def alignments(self, loops: int) -> list[int]:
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


@dataclass(frozen=True)
class BoundsInference:
    """Works back through the nodes that are recomputed, and stops at stored values."""

    materialized: Container[Node]
    locate: Callable[[Value], Location]
    small: int

    def infer(self, targets: Mapping[Node, Domain], members: Collection[Node] = ()) -> KernelBody:
        """Return the body that computes each target over its domain, and ``members`` where it needs them."""
        domains: dict[Node, list[Domain]] = {node: [domain] for node, domain in targets.items()}
        waiting = [(-node.id, node) for node in domains]
        heapq.heapify(waiting)
        reads: dict[Value, list[Box]] = {}
        ops = []
        while waiting:
            node = heapq.heappop(waiting)[1]
            tiling = tiling_of(node)
            for domain in self._merged(domains[node]):
                op = TileOp(node, tiling, domain, tuple(node.inputs), tiling.boxes(node, domain))
                ops.append(op)
                for value, box in zip(op.inputs, op.boxes):
                    maker = value.node
                    if value.literal is not None:
                        continue
                    if maker is None or (maker in self.materialized and maker not in members):
                        reads.setdefault(value, []).append(self._worth_reading(value, box))
                    elif not self._has_given(maker, targets.get(maker), value, box):
                        if maker not in domains:
                            heapq.heappush(waiting, (-maker.id, maker))
                        domains.setdefault(maker, []).append(tiling_of(maker).domain_for(value, box))
        accesses = [Access(value, box) for value, boxes in reads.items() for box in self._merged(boxes)]
        meter.count(effort=len(ops) // 2)
        return KernelBody(ops[::-1], accesses)

    def _has_given(self, node: Node, domain: Domain | None, value: Value, box: Box) -> bool:
        """Whether ``box`` comes from a target that, being combined across tiles, has one domain only."""
        tiling = tiling_of(node)
        if domain is None or not (tiling.is_cut(domain, Kind.REDUCED) or tiling.is_cut(domain, Kind.CARRIED)):
            return False
        own = Access(value, tiling.result_box(value, domain))
        if own.loops != loops_of(domain) or not all(map(Span.holds, own.box, box)):
            raise UnrelatedLoops
        return True

    def _worth_reading(self, value: Value, box: Box) -> Box:
        spans, row = [span.clipped(n) for span, n in zip(box, value.shape)], value.dtype.itemsize
        for axis in reversed(self.locate(value).order or range(value.ndim)):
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
            return math.prod(max(float(span.stride) * length + span.extra, 1.0) for span in box)

        return volume(hull) <= sum(map(volume, parts))
