"""Dividing the anchors of a graph into passes, and ordering them."""

import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from outsize.planning.agenda import Agenda
from outsize.planning.costs import DISPATCH, Body, Model
from outsize.planning.fusion import Fusion
from outsize.planning.tiles import Search, Tiles
from outsize.program.graph import Node, Value, derived
from outsize.tiling.rules import Cell, Kind
from outsize.tiling.spans import UnrelatedLoops, looped
from outsize.tiling.stored import store_p

_MOST_LOOPS, _MOST_FACTORS, _MOST_VIEWS = 4, 5, 4
_EFFICIENT = 1.5  # a pass within this of its ideal time is not worth improving


class TooLarge(Exception):
    """A node does not fit, however it is cut."""

    def __init__(self, node: Node | None, needed: int) -> None:
        self.node, self.needed = node, needed


class Underestimated(TooLarge):
    """A pass that seemed to fit does not, by XLA's account of its kernel."""


class Draft(NamedTuple):
    """A pass whose tiles are provisional."""

    members: list[Node]
    body: Body
    tiles: Tiles


class Scheduler:
    """Yields passes, and the nodes that are steps by themselves, in the order in which they run."""

    def __init__(self, agenda: Agenda, *, whole: bool) -> None:
        self.agenda, self.resources, self.whole = agenda, agenda.resources, whole

    def __iter__(self) -> Iterator[Draft | Node]:
        agenda = self.agenda
        while agenda.ready:
            ready = sorted(agenda.ready)
            # Small work goes first, so that it never keeps an anchor out of a loop over large data.
            step: Draft | Node | None = self._segment([node for node in ready if self._is_small(node)])
            if step is None:
                seed = self._seed(ready)
                step = seed if seed in agenda.procedures else self._pass(seed)
            if step is not None:  # else the graph was changed
                agenda.finish(step.members if isinstance(step, Draft) else [step])
                yield step

    def _is_small(self, node: Node) -> bool:
        if node in self.agenda.procedures:
            return False
        size = max(self.agenda.outlines[node].largest, self.agenda.tiling(node).held)
        return self.whole or size <= self.resources.small

    def _seed(self, ready: list[Node]) -> Node:
        """The first anchor, unless a much cheaper one gives a small result that its pass may need."""
        outlines, small = self.agenda.outlines, self.resources.small
        for node in ready:
            is_cheap = 4 * outlines[node].ideal < outlines[ready[0]].ideal
            if is_cheap and sum(value.nbytes for value in node.outputs) <= small:
                return node
        return ready[0]

    def _segment(self, ready: list[Node]) -> Draft | None:
        """A pass with no loop, over as many small anchors as are worth loading together."""
        agenda, members = self.agenda, dict[Node, Cell]()
        waiting, loaded = sorted(ready), 0
        while waiting:
            node = heapq.heappop(waiting)
            loaded += agenda.outlines[node].loaded
            if members and loaded > self.resources.small and not self.whole:
                break
            members[node] = agenda.tiling(node).whole_cell()
            if node.has_effects and not self.whole:  # XLA may reorder the effects of one kernel
                break
            for follower in agenda.followers(node):
                waits = agenda.waits[follower]
                if self._is_small(follower) and all(n in members and not agenda.is_barrier(n) for n in waits):
                    heapq.heappush(waiting, follower)
        while members:
            if draft := self._draft(members, self.resources.budget if self.whole else self.resources.working):
                return draft
            members = dict(itertools.islice(members.items(), len(members) // 2))
        return None

    def _search(self, cells: Mapping[Node, Cell]) -> Search:
        model = Model(self.agenda.body(cells), self.agenda.place, self.resources.budget)
        return Search(model, self.resources)

    def _draft(self, cells: Mapping[Node, Cell], room: int) -> Draft | None:
        try:
            search = self._search(cells)
        except UnrelatedLoops:
            return None
        tiles = search.best(room)
        return tiles and Draft(list(cells), search.model.body, tiles)

    def _cells(self, node: Node, count: int) -> Iterator[Cell]:
        """The ways to put ``count`` loops on a node's factors, the combined ones innermost."""
        tiling = self.agenda.tiling(node)
        factors = tiling.factors
        cuttable = [i for i, f in enumerate(factors) if f.kind is not Kind.WHOLE and f.size > f.least]
        longest = sorted(cuttable, key=lambda i: -factors[i].size)[:_MOST_FACTORS]
        longest.sort(key=lambda i: (factors[i].kind is not Kind.PARALLEL, i))
        orders = list(itertools.combinations(longest, count))
        if count == 2 and len(node.inputs) > 1:  # the order decides which operand is read again
            orders += [(j, i) for i, j in orders if factors[j].kind is Kind.PARALLEL]
        for chosen in orders:
            yield tuple(
                looped(chosen.index(i)) if i in chosen else span for i, span in enumerate(tiling.whole_cell())
            )

    def _pass(self, seed: Node) -> Draft | None:
        """The best pass from ``seed``; or None, after changing the graph to allow a better one."""
        draft, alone = self._best(seed, self.resources.working)
        if alone > 2 * self._fair(seed) and self._repair(seed, alone):
            return None
        draft = draft or self._best(seed, self.resources.budget * 19 // 20)[0]
        if draft is None:
            raise TooLarge(seed, self._least_memory(seed))
        return draft

    def _fair(self, node: Node) -> float:
        """The seconds to expect of an anchor by itself: its ideal, and the tiles that the budget forces."""
        outline = self.agenda.outlines[node]
        return outline.ideal + 4 * DISPATCH * outline.loaded / self.resources.working

    def _best(self, seed: Node, room: int) -> tuple[Draft | None, float]:
        """The pass that saves most over running its members one by one, and the seconds of the seed alone."""
        outlines = self.agenda.outlines
        best, most_saved, fastest = None, -math.inf, math.inf
        for count in range(1, _MOST_LOOPS + 1):
            drafts = [
                (d, cell) for cell in self._cells(seed, count) if (d := self._draft({seed: cell}, room))
            ]
            is_crowded = False
            for alone, cell in sorted(drafts, key=lambda pair: pair[0].tiles.seconds):
                fastest = min(fastest, alone.tiles.seconds)
                if alone.tiles.seconds > 4 * fastest and not is_crowded:
                    break
                fusion = Fusion(self.agenda, seed, cell, room * 2 // 3)
                is_crowded |= fusion.is_crowded
                size = len(fusion.cells)
                while size:
                    cells = dict(itertools.islice(fusion.cells.items(), size))
                    draft = alone if size == 1 else self._draft(cells, room)
                    apart = sum(map(self._fair, cells))
                    if draft and apart - draft.tiles.seconds > most_saved + 0.01 * draft.tiles.seconds:
                        best, most_saved = draft, apart - draft.tiles.seconds
                    if draft and draft.tiles.seconds < apart:
                        break
                    is_crowded |= draft is None
                    size = size * 2 // 3
            if best and fastest < _EFFICIENT * outlines[seed].ideal and not (is_crowded and count == 1):
                break
        return best or self._draft({seed: self.agenda.tiling(seed).whole_cell()}, room), fastest

    def _searches(self, node: Node) -> Iterator[Search]:
        for count in range(_MOST_LOOPS + 1):
            for cell in self._cells(node, count):
                with contextlib.suppress(UnrelatedLoops):
                    yield self._search({node: cell})

    def _least_memory(self, node: Node) -> int:
        return min(search.smallest().memory for search in self._searches(node))

    def _repair(self, seed: Node, seconds: float) -> bool:
        """Store what stands between a slow or oversized anchor and its data, if that would pay."""
        agenda, small = self.agenda, self.resources.small
        if self._draft({seed: agenda.tiling(seed).whole_cell()}, self.resources.working):
            return False

        def awkward(node: Node) -> list[Value]:
            large = [value for value in dict.fromkeys(node.inputs) if value.nbytes > small]
            return [
                v for v in large if not agenda.place(v).is_plain or (v.node and v.node not in agenda.anchors)
            ]

        # Each repair: what the seed would read stored, what would be copied for that, and the change.
        viewable = [node for node in reversed(agenda.outlines[seed].light) if agenda.tiling(node).view]
        repairs: list[tuple[list[Value], list[Value], Callable[[], None]]] = [
            (node.outputs, awkward(node), functools.partial(agenda.make_view, node))
            for node in sorted(viewable, key=lambda n: n.outputs[0].nbytes <= small)[:_MOST_VIEWS]
        ]
        if seed.primitive is not store_p and (operands := awkward(seed)):
            repairs.append((operands, operands, functools.partial(agenda.stage, seed, operands)))
        if not repairs:
            return False
        costs = [
            self._fastest(seed, stored)
            + sum(self._fastest(derived(store_p, v, seed, seed.order).node) for v in copied)
            for stored, copied, _ in repairs
        ]
        if min(costs) >= seconds and seconds < math.inf:
            return False
        repairs[costs.index(min(costs))][2]()
        return True

    def _fastest(self, node: Any, stored: Sequence[Value] = ()) -> float:
        """The seconds of a node by itself, if it could read some values from plain files."""
        with self.agenda.supposing(node, stored):
            found = [search.best(self.resources.working) for search in self._searches(node)]
        return min((tiles.seconds for tiles in found if tiles), default=math.inf)
