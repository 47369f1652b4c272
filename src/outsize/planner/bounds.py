"""Bounds inference: the box of each value that a kernel needs, worked out backwards from its results.

For a tile ``[o, o + t)`` of ``x[2:] - x[:-2]``, the two slices ask for ``[o + 2, o + t + 2)`` and ``[o, o +
t)`` of ``x``. Those mostly overlap, so they are read as one box.
"""

import heapq
import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outsize import meter
from outsize.ir.graph import Node, Value
from outsize.planner.locations import Location
from outsize.tiling.edges import THIN, Guard, moving_box
from outsize.tiling.periodic import is_local, pieces, unwrappable_axes
from outsize.tiling.rules import Domain, Kind, Tiling, tiling_of
from outsize.tiling.spans import Box, Span, UnrelatedLoops, loops_of, whole

_SHORT_ROW = 4096  # reading part of a row this short saves nothing
_MOST_GUARDS = 4


class TileOp(NamedTuple):
    """A node at a domain, and the boxes that it needs of its operands."""

    node: Node
    tiling: Tiling
    domain: Domain
    inputs: tuple[Value, ...]
    boxes: list[Box]
    sources: list[Box]  # where it finds each: in the same box, or a thin one in a box that moves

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
    # The boxes that are joined from pieces, each with the axes along which it wraps.
    joins: dict[Value, list[tuple[Box, list[int]]]] = field(default_factory=dict)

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


class _Request(NamedTuple):
    """An op's need of one operand."""

    op: TileOp
    operand: int
    guards: Sequence[Guard]

    @property
    def box(self) -> Box:
        return self.op.sources[self.operand]


def _guards(op: TileOp, operand: int, inherited: Sequence[Guard]) -> Sequence[Guard]:
    places = op.tiling.places.get(operand)
    if not places:
        return inherited
    return [
        *(Guard(op.domain[f], place) for f, place in places.items() if not op.domain[f].is_fixed),
        *inherited,
    ]


def _shared_guards(requests: Sequence[_Request]) -> list[Guard]:
    """Return the guards under which all the requests are made."""
    shared = list(requests[0].guards) if requests else []
    for request in requests[1:]:
        shared = [
            Guard(a.span.hull(b.span), a.place)
            for a in shared
            for b in request.guards
            if a.place == b.place and a.span.moves_with(b.span)
        ][:_MOST_GUARDS]
    return shared


@dataclass(frozen=True)
class BoundsInference:
    """Works back through the nodes that are recomputed, and stops at stored values."""

    materialized: Container[Node]
    locate: Callable[[Value], Location]
    small: int

    def infer(self, targets: Mapping[Node, Domain], members: Collection[Node] = ()) -> KernelBody:
        """Return the body that computes each target over its domain, and ``members`` where it needs them.

        With no members it is not yet known which reads a pass will compute, so those that wrap are not cut.
        """
        waiting = [(-node.id, node) for node in targets]
        heapq.heapify(waiting)
        met, body = set(targets), KernelBody([], [])
        requests: dict[Value, list[_Request]] = {}
        while waiting:
            node = heapq.heappop(waiting)[1]
            tiling, domains, asked = tiling_of(node), [targets[node]] if node in targets else [], []
            for value in node.outputs:
                asked += (own := self._settled(value, requests.pop(value, [])))
                boxes = [r.box for r in own if not self._has_given(node, targets.get(node), value, r.box)]
                domains += [tiling.domain_for(value, box) for box in self._cut(value, boxes, body, False)]
            # Some nodes must not be given the wrong elements: a loop might never end.
            guards = _shared_guards(asked) if node not in targets and is_local(node) else []
            for domain in self._merged(domains):
                boxes = tiling.boxes(node, domain)
                body.ops.append(op := TileOp(node, tiling, domain, tuple(node.inputs), boxes, list(boxes)))
                for i, value in enumerate(op.inputs):
                    if value.literal is not None:
                        continue
                    requests.setdefault(value, []).append(_Request(op, i, _guards(op, i, guards)))
                    maker = value.node
                    is_read = maker in self.materialized and maker not in members
                    if maker and not is_read and maker not in met:
                        met.add(maker)
                        heapq.heappush(waiting, (-maker.id, maker))
        for value, asked in requests.items():
            boxes = [request.box for request in self._settled(value, asked)]
            boxes = self._cut(value, boxes, body, True) if members else boxes
            body.reads += [
                Access(value, b) for b in self._merged([self._worth_reading(value, b) for b in boxes])
            ]
        meter.count(effort=len(body.ops) // 2)
        body.ops.reverse()
        return body

    def _settled(self, value: Value, requests: list[_Request]) -> list[_Request]:
        """Let the guarded requests for a value use the moving boxes that others ask for, where they can."""
        if not any(request.guards for request in requests):
            return requests
        others = self._merged([request.box for request in requests if not request.guards])
        for op, operand, guards in requests:
            for other in others if guards else ():
                box = moving_box(op.boxes[operand], guards, other, value.shape)
                if box and self._is_near(box, other):
                    op.sources[operand] = box
                    break
        return requests

    def _is_near(self, box: Box, other: Box) -> bool:
        return all(a.moves_with(b) and a.hull(b).extra <= b.extra + 4 * THIN for a, b in zip(box, other))

    def _cut(self, value: Value, boxes: list[Box], body: KernelBody, is_read: bool) -> list[Box]:
        """Cut into pieces the boxes that wrap, unless the node that computes the value can give them."""
        if not any(span.wrap for box in boxes for span in box):
            return boxes
        cut = []
        for box in self._merged(boxes):
            axes = [a for a, span in enumerate(box) if span.wrap] if is_read else unwrappable_axes(value, box)
            if axes:
                body.joins.setdefault(value, []).append((box, axes))
            cut += pieces(value, box, axes)
        return cut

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
            if not spans[axis].is_fixed or spans[axis].wrap or row > min(_SHORT_ROW, self.small // 8):
                break
            spans[axis] = whole(value.shape[axis])
        return tuple(spans)

    def _merged(self, boxes: list[Box]) -> list[Box]:
        """Boxes that mostly overlap, as those of a stencil do, become their hull."""
        merged: list[Box] = []
        for box in dict.fromkeys(boxes):
            for other in [*merged]:
                if all(map(Span.moves_with, box, other)):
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
