"""Growing a pass from one anchor to all the others that can share its loops."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

from outsize.planning.agenda import Agenda
from outsize.planning.pulling import Piece
from outsize.program.graph import Node, Value
from outsize.tiling.rules import Cell, Kind
from outsize.tiling.spans import Box, Scale, Span, UnrelatedLoops, looped, loops_of, ratio

_DEEPEST_ADOPTION, _MOST_MATCHES = 100, 4
_MOST_RAGGED = 0.2  # the share of a loop that a member may leave unused


class Fusion:
    """The anchors that join a seed, each after those that it needs.

    An anchor joins if it reads what the pass computes or loads, and has a factor for every loop.
    What it needs of other pending anchors makes those join first.
    """

    def __init__(self, agenda: Agenda, seed: Node, cell: Cell, room: int) -> None:
        self.agenda, self.room = agenda, room
        self.cells: dict[Node, Cell] = {}
        self.is_crowded = False  # whether memory kept an anchor out
        self.loops = loops_of(cell)
        factors = agenda.tiling(seed).factors
        self._extents: dict[int | None, int] = {
            span.loop: factor.size for span, factor in zip(cell, factors) if span.loop is not None
        }
        self._axes: dict[tuple[Value, int], Span] = {}  # how the loops run along values of the pass
        self._held: set[Piece] = set()
        self._exact: set[Node] = set()  # members that can be asked for their own cell only
        self._carried: set[tuple[int | None, bool]] = set()
        self._refused: set[tuple[Node, Cell]] = set()
        self._waiting: list[Node] = []
        self._seen: set[Value] = set()
        self._join(seed, cell, 0)
        while self._waiting:
            node = heapq.heappop(self._waiting)
            if node not in self.cells:
                any(
                    self._join(node, matched, 0)
                    for matched in itertools.islice(self._matches(node), _MOST_MATCHES)
                )

    def _matches(self, node: Node) -> Iterator[Cell]:
        """The cells at which ``node`` would read values as the pass has them, the likeliest first."""
        if node in self.agenda.procedures or node.has_effects:
            return
        tiling = self.agenda.tiling(node)
        ranks: dict[int, dict[tuple[int, Span], Any]] = {loop: {} for loop in sorted(self.loops)}
        for index, factor in enumerate(tiling.factors):
            if factor.kind is Kind.WHOLE or factor.size < 2:
                continue
            for value, axis, scale in self._probe(node, index):
                known = self._axes.get((value, axis))
                if known and known.loop is not None and known.scale * scale > 0:
                    choice, rank = (
                        (index, looped(known.loop, ratio(known.scale, scale))),
                        (value.node in self.cells, value.nbytes),
                    )
                    ranks[known.loop][choice] = max(rank, ranks[known.loop].get(choice, rank))
        for choices in itertools.product(
            *(sorted(rank, key=rank.__getitem__, reverse=True) for rank in ranks.values())
        ):
            yield tuple(dict(choices).get(index, span) for index, span in enumerate(tiling.whole_cell()))

    def _probe(self, node: Node, factor: int) -> list[tuple[Value, int, Scale]]:
        """The axes of stored values that a factor of ``node`` runs along."""
        cell = list(self.agenda.tiling(node).whole_cell())
        cell[factor] = looped(0)
        reads = self.agenda.reads_at(node, tuple(cell))
        return [
            (v, axis, span.scale)
            for v, box in reads
            for axis, span in enumerate(box)
            if span.loop is not None
        ]

    def _join(self, node: Node, cell: Cell, depth: int) -> bool:
        if (node, cell) in self._refused or depth > _DEEPEST_ADOPTION:
            return False
        try:
            joined = self._try_to_join(node, cell, depth)
        except UnrelatedLoops:
            joined = False
        if not joined:
            self._refused.add((node, cell))
        return joined

    def _try_to_join(self, node: Node, cell: Cell, depth: int) -> bool:
        agenda, tiling = self.agenda, self.agenda.tiling(node)
        reverse = bool(tiling.carry and tiling.carry.reverse)
        pairs = [(span, factor) for span, factor in zip(cell, tiling.factors) if span.loop is not None]
        carried = {(span.loop, reverse) for span, factor in pairs if factor.kind is Kind.CARRIED}
        if len(pairs) != len(self.loops) or loops_of(cell) != self.loops or not self._can_carry(carried):
            return False
        for span, factor in pairs:
            unused = abs(factor.size / float(span.scale * self._extents[span.loop]) - 1)
            if unused > (_MOST_RAGGED if tiling.maskable else 0):
                return False
        reads = agenda.reads_at(node, cell)
        held = {
            piece for piece in reads if not piece.loops and piece.value.node not in self.cells
        } - self._held
        held |= {piece for v in node.outputs if not (piece := Piece(v, tiling.result_box(v, cell))).loops}
        nbytes = sum(math.prod(span.extra for span in box) * value.dtype.itemsize for value, box in held)
        if self.cells and nbytes > self.room:
            self.is_crowded = True
            return False
        pending = [piece for piece in reads if piece.value.node in agenda.waits]
        if any(piece.loops != self.loops for piece in pending):
            return False
        if not all(self._provide(piece, depth) for piece in pending) or not self._can_carry(carried):
            return False
        self.room -= nbytes
        self._held |= held
        self._carried |= carried
        if carried or any(piece.value.node in self._exact for piece in pending):
            self._exact.add(node)
        self.cells[node] = cell
        for piece in (*reads, *(Piece(value, tiling.result_box(value, cell)) for value in node.outputs)):
            self._offer(piece)
        return True

    def _can_carry(self, carried: set[tuple[int | None, bool]]) -> bool:
        """Carries go along the innermost loop, all the same way."""
        return len(self._carried | carried) <= 1 and all(loop == max(self.loops) for loop, _ in carried)

    def _provide(self, piece: Piece, depth: int) -> bool:
        """Whether the pass can compute this box of a pending anchor, tile by tile."""
        node = piece.value.node
        assert node
        if self.agenda.is_barrier(node) or (node.has_effects and node not in self.cells):
            return False
        tiling = self.agenda.tiling(node)
        if node not in self.cells:
            cell = list(tiling.whole_cell())
            for factor, span in zip(tiling.results[piece.value.index], piece.box):
                if span.loop is not None and factor is not None and span.scale > 0:
                    if tiling.factors[factor].kind is Kind.WHOLE:
                        return False
                    cell[factor] = looped(span.loop, span.scale)
            if not self._join(node, tuple(cell), depth + 1):
                return False
        own = tiling.result_box(piece.value, self.cells[node])
        return all(map(Span.holds, own, piece.box)) if node in self._exact else _moves_alike(own, piece.box)

    def _offer(self, piece: Piece) -> None:
        """Let the other users of a value know that the pass has it."""
        for axis, span in enumerate(piece.box):
            if span.loop is not None:
                self._axes.setdefault((piece.value, axis), span)
        if piece.loops and piece.value not in self._seen:
            self._seen.add(piece.value)
            for user in self.agenda.users[piece.value]:
                heapq.heappush(self._waiting, user)


def _moves_alike(own: Box, asked: Box) -> bool:
    return all((a.loop, a.scale) == (b.loop, b.scale) for a, b in zip(own, asked))
