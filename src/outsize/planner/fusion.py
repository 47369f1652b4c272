"""Growing a pass from its seed to all the other nodes that can share its loops."""

import heapq
import itertools
from collections.abc import Iterator

from outsize.ir.graph import Node, Policy, Value
from outsize.planner.bounds import Access
from outsize.planner.estimates import Estimator
from outsize.planner.ready import ReadyQueue, ends_its_pass
from outsize.tiling.rules import Domain, Kind, tiling_of
from outsize.tiling.spans import Box, Scale, Span, UnrelatedLoops, looped, loops_of, ratio

_DEEPEST_ADOPTION, _MOST_MATCHES = 100, 4
_MOST_RAGGED = 0.2  # the share of a loop that a member may leave unused


class Fusion:
    """The materialized nodes that join a seed, each after those that it needs, and why the others do not.

    A node joins if it reads what the pass computes or loads, and has a factor for every loop. So with
    ``x.sum(0)`` as the seed, ``x.max(0)`` joins, and ``x - x.sum(0)`` does not: it needs the finished sum.
    """

    def __init__(
        self, estimator: Estimator, queue: ReadyQueue, seed: Node, domain: Domain, room: int
    ) -> None:
        self.estimator, self.queue, self.room = estimator, queue, room
        self.domains: dict[Node, Domain] = {}
        self.refusals: dict[Node, str] = {}
        self.is_crowded = False  # whether memory kept a node out
        self.loops = loops_of(domain)
        self._extents: dict[int | None, int] = {
            span.loop: factor.size
            for span, factor in zip(domain, tiling_of(seed).factors)
            if span.loop is not None
        }
        self._axes: dict[tuple[Value, int], Span] = {}  # how the loops run along values of the pass
        self._held: set[Access] = set()
        self._exact: set[Node] = set()  # members that can be asked for their own domain only
        self._carried: set[tuple[int | None, bool]] = set()
        self._tried: set[tuple[Node, Domain]] = set()
        self._waiting: list[Node] = []
        self._seen: set[Value] = set()
        self._join(seed, domain, 0)
        while self._waiting:
            node = heapq.heappop(self._waiting)
            if node not in self.domains:
                self._consider(node)

    def _consider(self, node: Node) -> None:
        if node.policy is Policy.STEP or node.has_effects:
            self.refusals[node] = "it has effects" if node.has_effects else "it is a step of its own"
            return
        self.refusals.setdefault(node, "it has no factor that follows each of the loops")
        for domain in itertools.islice(self._matches(node), _MOST_MATCHES):
            if self._join(node, domain, 0):
                break

    def _matches(self, node: Node) -> Iterator[Domain]:
        """The domains at which ``node`` would read values as the pass has them, the likeliest first."""
        tiling = tiling_of(node)
        ranks: dict[int, dict[tuple[int, Span], tuple[bool, int]]] = {loop: {} for loop in sorted(self.loops)}
        for index, factor in enumerate(tiling.factors):
            if factor.kind is Kind.WHOLE or factor.size < 2:
                continue
            for value, axis, scale in self._probe(node, index):
                known = self._axes.get((value, axis))
                if known and known.loop is not None and known.scale * scale > 0:
                    choice, rank = (
                        (index, looped(known.loop, ratio(known.scale, scale))),
                        (value.node in self.domains, value.nbytes),
                    )
                    ranks[known.loop][choice] = max(rank, ranks[known.loop].get(choice, rank))
        for choices in itertools.product(
            *(sorted(rank, key=rank.__getitem__, reverse=True) for rank in ranks.values())
        ):
            yield tuple(dict(choices).get(index, span) for index, span in enumerate(tiling.full_domain()))

    def _probe(self, node: Node, factor: int) -> list[tuple[Value, int, Scale]]:
        """The axes of stored values that a factor of ``node`` runs along."""
        domain = list(tiling_of(node).full_domain())
        domain[factor] = looped(0)
        reads = self.estimator.reads_at(node, tuple(domain))
        return [
            (v, axis, span.scale)
            for v, box in reads
            for axis, span in enumerate(box)
            if span.loop is not None
        ]

    def _join(self, node: Node, domain: Domain, depth: int) -> bool:
        if (node, domain) in self._tried or depth > _DEEPEST_ADOPTION:
            return False
        try:
            obstacle = self._add(node, domain, depth)
        except UnrelatedLoops:
            obstacle = "one of its axes would have to follow two loops"
        if obstacle:
            self._tried.add((node, domain))
            self.refusals[node] = obstacle
        else:
            self.refusals.pop(node, None)
        return not obstacle

    def _add(self, node: Node, domain: Domain, depth: int) -> str | None:
        """Make a node a member, after the pending nodes that it needs. If it cannot be one, say why."""
        tiling = tiling_of(node)
        reverse = bool(tiling.carry and tiling.carry.reverse)
        pairs = [(span, factor) for span, factor in zip(domain, tiling.factors) if span.loop is not None]
        carried = {(span.loop, reverse) for span, factor in pairs if factor.kind is Kind.CARRIED}
        if len(pairs) != len(self.loops) or loops_of(domain) != self.loops:
            return "it has no factor that follows each of the loops"
        if not self._can_carry(carried):
            return "it carries a state along another loop, or the other way"
        for span, factor in pairs:
            unused = abs(factor.size / float(span.scale * self._extents[span.loop]) - 1)
            if unused > (_MOST_RAGGED if tiling.maskable else 0):
                return f"its length of {factor.size} does not match that of the loop"
        reads = self.estimator.reads_at(node, domain)
        results = [Access(value, tiling.result_box(value, domain)) for value in node.outputs]
        held = {read for read in reads if not read.loops and read.value.node not in self.domains} - self._held
        held |= {result for result in results if not result.loops}
        nbytes = sum(access.fixed_bytes for access in held)
        if self.domains and nbytes > self.room:
            self.is_crowded = True
            return f"it would hold {nbytes} bytes throughout the pass"
        pending = [read for read in reads if read.value.node in self.queue]
        if unfinished := [read for read in pending if read.loops != self.loops]:
            return f"it needs {unfinished[0].value.node!r}, which is complete only after these loops"
        for read in pending:
            if not self._provide(read, depth):
                return f"it needs {read.value.node!r}, which this pass cannot give it tile by tile"
        if not self._can_carry(carried):
            return "what it needs carries a state the other way"
        self.room -= nbytes
        self._held |= held
        self._carried |= carried
        if carried or any(read.value.node in self._exact for read in pending):
            self._exact.add(node)
        self.domains[node] = domain
        for access in (*reads, *results):
            self._offer(access)
        return None

    def _can_carry(self, carried: set[tuple[int | None, bool]]) -> bool:
        """Carries go along the innermost loop, all the same way."""
        return len(self._carried | carried) <= 1 and all(loop == max(self.loops) for loop, _ in carried)

    def _provide(self, access: Access, depth: int) -> bool:
        """Whether the pass can compute this box of a pending node, tile by tile."""
        node = access.value.node
        assert node
        if ends_its_pass(node) or (node.has_effects and node not in self.domains):
            return False
        tiling = tiling_of(node)
        if node not in self.domains:
            domain = list(tiling.full_domain())
            for factor, span in zip(tiling.results[access.value.index], access.box):
                if span.loop is not None and factor is not None and span.scale > 0:
                    if tiling.factors[factor].kind is Kind.WHOLE:
                        return False
                    domain[factor] = looped(span.loop, span.scale)
            if not self._join(node, tuple(domain), depth + 1):
                return False
        own = tiling.result_box(access.value, self.domains[node])
        return all(map(Span.holds, own, access.box)) if node in self._exact else _moves_alike(own, access.box)

    def _offer(self, access: Access) -> None:
        """Let the other users of a value know that the pass has it."""
        for axis, span in enumerate(access.box):
            if span.loop is not None:
                self._axes.setdefault((access.value, axis), span)
        if access.loops and access.value not in self._seen:
            self._seen.add(access.value)
            for user in self.estimator.users[access.value]:
                if user in self.queue:
                    heapq.heappush(self._waiting, user)


def _moves_alike(own: Box, asked: Box) -> bool:
    return all((a.loop, a.scale) == (b.loop, b.scale) for a, b in zip(own, asked))
