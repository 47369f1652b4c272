"""The anchors of a graph that are still to be scheduled, and what each of them waits for."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from outsize.planning.anchors import find_anchors, find_barriers
from outsize.planning.costs import COPY, DECODE, DISPATCH, READ, WRITE, Body, Total
from outsize.planning.places import ON_DISK, Place, Resources, Space
from outsize.planning.pulling import Piece, Puller, Region
from outsize.program.graph import Graph, Node, Value, derived, flatten_function
from outsize.tiling.rules import Cell, Kind, Tiling, tiling_of
from outsize.tiling.spans import UnrelatedLoops, loops_of
from outsize.tiling.stored import ROUTINES, VIEWS, reshaped_p, store_p


class Outline(NamedTuple):
    """An anchor seen whole."""

    reads: list[Value]
    largest: int  # the bytes of the largest array that it touches
    loaded: int  # the bytes that it reads and gives
    ideal: float  # its seconds if it ran alone, reading everything once
    light: list[Node]
    pulled: dict[Cell, list[Piece]]  # a memo


class Agenda:
    """Takes over a graph, adding the copies that its steps need."""

    def __init__(
        self,
        graph: Graph,
        places: dict[Value, Place],
        resources: Resources,
        is_driven: Callable[[Node], bool],
        recomputed: set[Node],
        whole: bool,
    ) -> None:
        self.places, self.resources, self.outputs = (
            places,
            resources,
            {value for value in places if value.node},
        )
        self._tilings: dict[Node, Tiling] = {}
        self._copies: dict[Value, Value] = {}
        # These take stored arrays rather than tiles, and are steps by themselves.
        self.procedures = {n for n in graph.nodes if n.primitive in VIEWS | ROUTINES or is_driven(n)}
        copies = {node for node in graph.nodes if node.primitive is store_p}
        givers = {value.node for value in self.outputs if value.node}
        self._barriers = set() if whole else find_barriers(graph, self.tiling, resources.small) - recomputed
        forced = self.procedures | self._barriers | copies | givers
        self.anchors = find_anchors(graph, self.tiling, forced, recomputed)
        self.puller = Puller(self.tiling, self.anchors, self.place, resources.small)
        self.outlines: dict[Node, Outline] = {}
        self.users: dict[Value, set[Node]] = defaultdict(set)
        self.waits: dict[Node, set[Node]] = {}  # for each pending anchor, the pending ones that it needs
        self.ready: set[Node] = set()
        self._followers: dict[Node, set[Node]] = defaultdict(set)
        effects = [node for node in graph.nodes if node.has_effects]
        self._previous_effect = dict(zip(effects[1:], effects))
        for node in sorted(self.anchors):
            if node in self.procedures:
                self._store_operands(node)
            self._enter(node)

    def tiling(self, node: Node) -> Tiling:
        if node not in self._tilings:
            self._tilings[node] = tiling_of(node)
        return self._tilings[node]

    def place(self, value: Value) -> Place:
        if value in self.places:
            return self.places[value]
        if value.node and value.node.primitive in VIEWS:
            return view_place([self.place(operand) for operand in value.node.inputs])
        return self.resources.likely_place(value.nbytes)

    def _enter(self, node: Node) -> None:
        if node in self.outlines:
            for value in self.outlines[node].reads:
                self.users[value].discard(node)
        outline = self.outlines[node] = self._outline(node)
        for value in outline.reads:
            self.users[value].add(node)
        makers = [self._previous_effect.get(node), *(value.node for value in outline.reads)]
        self.waits[node] = {maker for maker in makers if maker in self.waits}
        for maker in self.waits[node]:
            self._followers[maker].add(node)
        (self.ready.discard if self.waits[node] else self.ready.add)(node)

    def _outline(self, node: Node) -> Outline:
        region = self.puller.pull({node: self.tiling(node).whole_cell()})

        def nbytes(piece: Piece) -> int:
            return math.prod(span.extra for span in piece.box) * piece.value.dtype.itemsize

        def seconds(value: Value, size: int, rate: float) -> float:
            place = self.place(value)
            return size * (COPY if place.space is Space.MEMORY else DECODE if place.chunks else rate)

        sizes = [nbytes(Piece(v, entry.box(v))) for entry in region.entries for v in entry.node.outputs]
        read = [nbytes(piece) for piece in region.reads]
        ideal = DISPATCH + sum(seconds(piece.value, size, READ) for piece, size in zip(region.reads, read))
        ideal += sum(seconds(value, value.nbytes, WRITE) for value in node.outputs) + COPY / 20 * sum(sizes)
        ideal += sum(entry.tiling.work_at(entry.cell) for entry in region.entries)
        loaded = sum(read) + sum(value.nbytes for value in node.outputs)
        reads = list(dict.fromkeys(piece.value for piece in region.reads))
        return Outline(
            reads, max(sizes + read, default=0), loaded, ideal, [e.node for e in region.entries[:-1]], {}
        )

    def reads_at(self, node: Node, cell: Cell) -> list[Piece]:
        """What an anchor reads of inputs and of other anchors at a cell."""
        known = self.outlines[node].pulled
        if cell not in known:
            known[cell] = self.puller.pull({node: cell}).reads
        return known[cell]

    def finish(self, nodes: Collection[Node]) -> None:
        """Mark anchors as scheduled."""
        for node in nodes:
            del self.waits[node]
            self.ready.discard(node)
            for value in self.outlines[node].reads:
                self.users[value].discard(node)
        for node in nodes:
            for follower in self.followers(node):
                self.waits[follower].discard(node)
                if not self.waits[follower]:
                    self.ready.add(follower)

    def followers(self, node: Node) -> list[Node]:
        return [follower for follower in self._followers[node] if follower in self.waits]

    def is_barrier(self, node: Node) -> bool:
        """Whether a node's users must wait for a later step."""
        return node.primitive is store_p or node in self.procedures or node in self._barriers

    def body(self, cells: Mapping[Node, Cell]) -> Body:
        """The loop nest that computes these anchors at these cells, and gives what others need of them."""
        kept = {
            node: [v for v in node.outputs if v in self.outputs or not self.users[v].issubset(cells)]
            for node in cells
        }
        targets = {node: cell for node, cell in cells.items() if kept[node] or self.is_rigid(node, cell)}
        region = self.puller.pull(targets, cells)
        entries = {entry.node: entry for entry in region.entries}
        stores, totals = [], []
        for node, cell in targets.items():
            pieces = [Piece(value, self.tiling(node).result_box(value, cell)) for value in kept[node]]
            loops = loops_of(cell)
            stores += [piece for piece in pieces if piece.loops == loops]
            if combined := [piece.value for piece in pieces if piece.loops != loops]:
                totals.append(Total(entries[node], combined))
        return Body(self._extents(cells, region), region, stores, totals)

    def is_rigid(self, node: Node, cell: Cell) -> bool:
        """Whether a node must be computed at just this cell."""
        tiling = self.tiling(node)
        return node.has_effects or tiling.is_cut(cell, Kind.CARRIED) or tiling.is_cut(cell, Kind.REDUCED)

    def _extents(self, cells: Mapping[Node, Cell], region: Region) -> tuple[int, ...]:
        looped = [
            (span, factor, self.tiling(node).maskable)
            for node, cell in cells.items()
            for span, factor in zip(cell, self.tiling(node).factors)
            if span.loop is not None
        ]
        steps = region.granules(len({span.loop for span, _, _ in looped}))
        extents = [
            step
            * max(-(-factor.size // (span.scale * step)) for span, factor, _ in looped if span.loop == loop)
            for loop, step in enumerate(steps)
        ]
        if any(
            not maskable and extents[span.loop or 0] * span.scale != f.size for span, f, maskable in looped
        ):
            raise UnrelatedLoops
        return tuple(extents)

    def _stored(self, value: Value, user: Node) -> Value:
        copy = self._copies.get(value)
        if copy is None or (copy.node and copy.node.order >= user.order):
            earlier = value.node.order if value.node else user.order - 1
            copy = self._copies[value] = derived(store_p, value, user, (earlier + user.order) / 2)
            assert copy.node
            self.anchors.add(copy.node)
            self._enter(copy.node)
        return copy

    def _store_operands(self, node: Node) -> None:
        for i, value in enumerate(node.inputs):
            is_light = value.node is not None and value.node not in self.anchors
            if is_light or (node.primitive is reshaped_p and not self.place(value).is_plain):
                node.inputs[i] = self._stored(value, node)

    @contextlib.contextmanager
    def supposing(self, node: Node, stored: Collection[Value]) -> Iterator[None]:
        """Within the block, the results of ``node`` are wanted, and some values are in plain files."""
        actual = self.puller, self.places, self.outputs
        anchors = self.anchors | {value.node for value in stored if value.node}
        self.puller = dataclasses.replace(self.puller, anchors=anchors)
        self.places = {**self.places, **dict.fromkeys(stored, ON_DISK)}
        self.outputs = self.outputs.union(node.outputs)
        try:
            yield
        finally:
            self.puller, self.places, self.outputs = actual

    def stage(self, node: Node, operands: Iterable[Value]) -> None:
        """Have an anchor read these operands from plain copies."""
        copies = {value: self._stored(value, node) for value in operands}
        node.inputs = [copies.get(value, value) for value in node.inputs]
        del self._tilings[node]
        self._enter(node)

    def make_view(self, node: Node) -> None:
        """Turn a light node into a view of its stored operands."""
        view = self._tilings.pop(node).view
        assert view
        (made,) = flatten_function(view, node.inputs).nodes
        node.primitive, node.params, node.eqn = made.primitive, made.params, None
        self.anchors.add(node)
        self.procedures.add(node)
        self._store_operands(node)
        self._enter(node)
        for user in [user for user in self.waits if node in self.outlines[user].light]:
            self._enter(user)


def view_place(parts: list[Place]) -> Place:
    """The place of a view: that of the part that is dearest to read."""
    return max(parts, key=lambda place: (place.space is not Space.MEMORY, place.workspace))
