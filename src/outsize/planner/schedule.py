"""Dividing the materialized nodes of a graph into passes, and putting those in order.

Small nodes are gathered into passes with no loop. Any other ready node *seeds* a pass: for each way to loop
over it, `Fusion` finds the nodes that can share those loops, and the way that saves most time wins.
"""

import functools
import heapq
import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from outsize.external.base import is_view
from outsize.ir.graph import Graph, Node, Policy
from outsize.planner.cost import LoopNest
from outsize.planner.estimates import MOST_LOOPS, Estimator, looped_domains
from outsize.planner.fusion import Fusion
from outsize.planner.problem import Problem, TooLarge
from outsize.planner.ready import ReadyQueue, ends_its_pass
from outsize.planner.tile_search import TileConfig
from outsize.tiling.rules import Domain, tiling_of
from outsize.tiling.spans import UnrelatedLoops
from outsize.tiling.sweeps import LONGEST_SWEEP, sweep_p

logger = logging.getLogger("outsize")
_EFFICIENT = 1.5  # a pass within this of its ideal time is not worth improving
_FEW = 2  # before members are parted, so many of the heaviest are tried alone
_SLOW = 2  # beyond this times its fair time, a seed may be better off with its operands laid out anew


class Candidate(NamedTuple):
    """A pass whose tiles are provisional."""

    members: list[Node]
    nest: LoopNest
    tiles: TileConfig

    def __repr__(self) -> str:
        return f"pass of {self.members} in tiles of {self.tiles.tile}"


@dataclass
class Schedule:
    """Passes, and the nodes that are steps of their own, in the order in which they run."""

    estimator: Estimator = field(repr=False)
    steps: list[Candidate | Node] = field(default_factory=list)
    slow: dict[Node, float] = field(default_factory=dict)  # seeds, and their seconds alone
    misfits: list[Node] = field(default_factory=list)  # slow seeds that fit in no pass, and so have none


def fuse(graph: Graph, problem: Problem) -> Schedule:
    """Return the schedule of a graph whose nodes have their policies."""
    materialized = {node for node in graph.nodes if node.is_materialized}
    return _Scheduler(
        Estimator(graph, problem.fixed_locations(graph), problem.machine, materialized), problem.whole
    ).run()


class _Scheduler:
    def __init__(self, estimator: Estimator, whole: bool) -> None:
        self.estimator, self.machine, self.whole = estimator, estimator.machine, whole
        self.queue, self.schedule = ReadyQueue(estimator), Schedule(estimator)

    def run(self) -> Schedule:
        while ready := sorted(self.queue.ready):
            # Small work goes first, so that it never keeps a node out of a loop over large data.
            step: Candidate | Node | None = self._without_loops(
                [node for node in ready if self._is_small(node)]
            )
            if step is None:
                seed = self._seed(ready)
                step = seed if seed.policy is Policy.STEP else self._pass(seed)
            if step is not None:
                logger.debug("scheduled %r", step)
                self.schedule.steps.append(step)
            self.queue.finish(step.members if isinstance(step, Candidate) else [seed])
        return self.schedule

    def _is_small(self, node: Node) -> bool:
        if node.primitive is sweep_p:  # its operands may be small, but its work is for all the cores
            return False
        size = max(self.estimator.estimate(node).largest, tiling_of(node).fixed_bytes)
        return node.policy is not Policy.STEP and (self.whole or size <= self.machine.small)

    def _seed(self, ready: list[Node]) -> Node:
        """Return the first node, unless a much cheaper one gives a small result that its pass may need."""
        if view := next(filter(is_view, ready), None):  # it is free, and its users may then join the pass
            return view
        for node in ready:
            is_cheap = 4 * self.estimator.estimate(node).ideal < self.estimator.estimate(ready[0]).ideal
            if is_cheap and sum(value.nbytes for value in node.outputs) <= self.machine.small:
                return node
        return ready[0]

    def _without_loops(self, waiting: list[Node]) -> Candidate | None:
        """Return a pass with no loop, over as many small nodes as are worth loading together."""
        members: dict[Node, Domain] = {}
        loaded = 0
        while waiting:
            node = heapq.heappop(waiting)
            loaded += self.estimator.estimate(node).loaded
            if members and loaded > self.machine.small and not self.whole:
                break
            members[node] = tiling_of(node).full_domain()
            if node.has_effects and not self.whole:  # XLA may reorder the effects of one kernel
                break
            for follower in self.queue.followers(node):
                if self._is_small(follower) and all(
                    n in members and not ends_its_pass(n) for n in self.queue.unmet[follower]
                ):
                    heapq.heappush(waiting, follower)
        while members:
            if candidate := self._candidate(
                members, self.machine.budget if self.whole else self.machine.working
            ):
                return candidate
            if self.whole:
                raise TooLarge(next(iter(members)), self.estimator.search(members).smallest().memory)
            members = dict(itertools.islice(members.items(), len(members) // 2))
        return None

    def _candidate(self, domains: Mapping[Node, Domain], room: int) -> Candidate | None:
        try:
            search = self.estimator.search(domains)
        except UnrelatedLoops:
            return None
        tiles = search.best(room)
        if tiles and any(node.primitive is sweep_p for node in domains):
            # A sweep fits with few loops, but Ctrl-C and checkpoints wait for the tiles in flight.
            overtime = search.model.work(tiles.tile) / LONGEST_SWEEP
            tiles = tiles._replace(seconds=tiles.seconds * min(max(overtime, 1), 2))
        return tiles and Candidate(list(domains), search.model.nest, tiles)

    def _pass(self, seed: Node) -> Candidate | None:
        candidate, alone = self._best(seed, self.machine.working)
        fits_whole = functools.partial(
            self._candidate, {seed: tiling_of(seed).full_domain()}, self.machine.working
        )
        if alone > _SLOW * self.estimator.fair_seconds(seed) and not fits_whole():
            self.schedule.slow[seed] = alone
        candidate = candidate or self._best(seed, self.machine.utmost)[0]
        if candidate is None:
            self.schedule.misfits.append(seed)
        return candidate

    def _beyond_fair(self, node: Node) -> float:
        """Return how much longer than its fair time a node would take in a pass of its own."""
        options = [
            self._candidate({node: domain}, self.machine.working)
            for n in (1, 2)
            for domain in looped_domains(node, n)
        ]
        fair = self.estimator.fair_seconds(node)
        return max(min((option.tiles.seconds for option in options if option), default=fair) - fair, 0)

    def _best(self, seed: Node, room: int) -> tuple[Candidate | None, float]:
        """Return the pass that saves most over running its members apart, and the seed's seconds alone."""
        best, most_saved, fastest = None, -math.inf, math.inf
        refused: dict[Node, str] = {}
        for count in range(1, MOST_LOOPS + 1):
            options = [
                (c, domain)
                for domain in looped_domains(seed, count)
                if (c := self._candidate({seed: domain}, room))
            ]
            is_crowded = False
            for alone, domain in sorted(options, key=lambda pair: pair[0].tiles.seconds):
                fastest = min(fastest, alone.tiles.seconds)
                if alone.tiles.seconds > 4 * fastest and not is_crowded:
                    break
                fusion = Fusion(self.estimator, self.queue, seed, domain, room * 2 // 3)
                is_crowded |= fusion.is_crowded
                size, why = len(fusion.domains), "it saves less than another choice of loops"
                while size:  # if all of them together are too large or too slow, try the first few
                    domains = dict(itertools.islice(fusion.domains.items(), size))
                    candidate = alone if size == 1 else self._candidate(domains, room)
                    apart = sum(map(self.estimator.fair_seconds, domains))
                    if candidate and apart <= candidate.tiles.seconds:
                        heaviest = heapq.nlargest(_FEW, list(domains)[1:], self.estimator.fair_seconds)
                        apart += sum(map(self._beyond_fair, heaviest))
                    if (
                        candidate
                        and apart - candidate.tiles.seconds > most_saved + 0.01 * candidate.tiles.seconds
                    ):
                        best, most_saved = candidate, apart - candidate.tiles.seconds
                        refused = fusion.refusals | dict.fromkeys(list(fusion.domains)[size:], why)
                    if candidate and candidate.tiles.seconds < apart:
                        break
                    is_crowded |= candidate is None
                    size, why = (
                        size * 2 // 3,
                        "the pass would be slower" if candidate else "the pass would not fit",
                    )
            if (
                best
                and fastest < _EFFICIENT * self.estimator.estimate(seed).ideal
                and not (is_crowded and count == 1)
            ):
                break
        for node in best.members[1:] if best else ():
            logger.debug("fusion of %r with %r taken: it shares the loops of the best pass tried", node, seed)
        for node, reason in refused.items():
            logger.debug("fusion of %r with %r refused: %s", node, seed, reason)
        return best or self._candidate({seed: tiling_of(seed).full_domain()}, room), fastest
