"""What materialized nodes would cost, alone or together in one loop nest."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from outsize.ir.graph import Graph, Node, Value
from outsize.machine import Machine
from outsize.planner.bounds import Access, BoundsInference, KernelBody
from outsize.planner.cost import Accumulator, CostModel, LoopNest
from outsize.planner.locations import ON_DISK, Location, Medium
from outsize.planner.problem import expected_location
from outsize.planner.tile_search import TileSearch
from outsize.tiling.rules import Domain, Kind, tiling_of
from outsize.tiling.spans import UnrelatedLoops, looped, loops_of

MOST_LOOPS, _MOST_FACTORS = 4, 5


class Estimate(NamedTuple):
    """A materialized node seen whole, together with the nodes that it recomputes."""

    reads: list[Value]
    largest: int  # the bytes of the largest array that it touches
    loaded: int  # the bytes that it reads and gives
    ideal: float  # its seconds if it ran alone, reading everything once
    recomputed: list[Node]


class Estimator:
    """Answers questions about one graph, and changes nothing."""

    def __init__(
        self, graph: Graph, fixed: dict[Value, Location], machine: Machine, materialized: set[Node]
    ) -> None:
        self.graph, self.fixed, self.machine, self.materialized = graph, fixed, machine, materialized
        self._bounds = BoundsInference(materialized, self.locate, machine.small)
        self._estimates: dict[Node, Estimate] = {}
        self._reads: dict[tuple[Node, Domain], list[Access]] = {}

    def assuming(self, node: Node, on_disk: Collection[Value]) -> "Estimator":
        """Return an estimator for which some values are plain files, and ``node``'s results are wanted."""
        fixed = (
            self.fixed
            | {value: self.locate(value) for value in node.outputs}
            | dict.fromkeys(on_disk, ON_DISK)
        )
        return Estimator(
            self.graph, fixed, self.machine, self.materialized | {v.node for v in on_disk if v.node}
        )

    def locate(self, value: Value) -> Location:
        return expected_location(value, self.fixed, self.machine)

    @functools.cached_property
    def users(self) -> dict[Value, set[Node]]:
        """The materialized nodes that read each stored value."""
        users = defaultdict(set)
        for node in self.materialized:
            for value in self.estimate(node).reads:
                users[value].add(node)
        return users

    def estimate(self, node: Node) -> Estimate:
        if node not in self._estimates:
            self._estimates[node] = self._estimate(node)
        return self._estimates[node]

    def _estimate(self, node: Node) -> Estimate:
        body, rates = self._bounds.infer({node: tiling_of(node).full_domain()}), self.machine.rates

        def seconds(value: Value, size: int, rate: float) -> float:
            location = self.locate(value)
            return size * (
                rates.copy if location.medium is Medium.MEMORY else rates.decode if location.chunks else rate
            )

        sizes = [Access(v, op.box(v)).fixed_bytes for op in body.ops for v in op.node.outputs]
        read = [access.fixed_bytes for access in body.reads]
        ideal = rates.dispatch + sum(
            seconds(access.value, size, rates.read) for access, size in zip(body.reads, read)
        )
        ideal += sum(
            seconds(value, value.nbytes, rates.write) for value in node.outputs
        ) + rates.copy / 20 * sum(sizes)
        ideal += rates.operation * sum(op.tiling.work_at(op.domain) for op in body.ops)
        loaded = sum(read) + sum(value.nbytes for value in node.outputs)
        reads = list(dict.fromkeys(access.value for access in body.reads))
        return Estimate(reads, max(sizes + read, default=0), loaded, ideal, [op.node for op in body.ops[:-1]])

    def fair_seconds(self, node: Node) -> float:
        """Return the time to expect of a node by itself: its ideal, and the tiles that the budget forces."""
        estimate = self.estimate(node)
        return estimate.ideal + 4 * self.machine.rates.dispatch * estimate.loaded / self.machine.working

    def reads_at(self, node: Node, domain: Domain) -> list[Access]:
        """Return the boxes of stored values that a node needs for a domain."""
        if (node, domain) not in self._reads:
            self._reads[node, domain] = self._bounds.infer({node: domain}).reads
        return self._reads[node, domain]

    def search(self, domains: Mapping[Node, Domain]) -> TileSearch:
        """Return the search for the tiles of a pass that computes these nodes over these domains."""
        return TileSearch(CostModel(self._nest(domains), self.locate, self.machine))

    def searches(self, node: Node) -> Iterator[TileSearch]:
        """Yield a search for each way to loop over a node by itself."""
        for count in range(MOST_LOOPS + 1):
            for domain in looped_domains(node, count):
                with contextlib.suppress(UnrelatedLoops):
                    yield self.search({node: domain})

    def _nest(self, domains: Mapping[Node, Domain]) -> LoopNest:
        kept = {
            node: [v for v in node.outputs if v in self.fixed or not self.users[v].issubset(domains)]
            for node in domains
        }
        targets = {node: domain for node, domain in domains.items() if kept[node] or _is_exact(node, domain)}
        body = self._bounds.infer(targets, domains)
        ops = {op.node: op for op in body.ops}
        stores, accumulators = [], []
        for node, domain in targets.items():
            results = [Access(value, tiling_of(node).result_box(value, domain)) for value in kept[node]]
            stores += [access for access in results if access.loops == loops_of(domain)]
            if combined := [access.value for access in results if access.loops != loops_of(domain)]:
                accumulators.append(Accumulator(ops[node], combined))
        return LoopNest(_extents(domains, body), body, stores, accumulators)


def looped_domains(node: Node, count: int) -> Iterator[Domain]:
    """Yield the ways to put ``count`` loops on a node's factors, with the combined ones innermost."""
    tiling = tiling_of(node)
    factors = tiling.factors
    cuttable = [i for i, f in enumerate(factors) if f.kind is not Kind.WHOLE and f.size > f.least]
    longest = sorted(cuttable, key=lambda i: -factors[i].size)[:_MOST_FACTORS]
    longest.sort(key=lambda i: (factors[i].kind is not Kind.PARALLEL, i))
    orders = list(itertools.combinations(longest, count))
    if count == 2 and len(node.inputs) > 1:  # the order decides which operand is read again
        orders += [(j, i) for i, j in orders if factors[j].kind is Kind.PARALLEL]
    for chosen in orders:
        yield tuple(
            looped(chosen.index(i)) if i in chosen else span for i, span in enumerate(tiling.full_domain())
        )


def _is_exact(node: Node, domain: Domain) -> bool:
    """Return True if a node must be computed over just this domain, whatever its users need."""
    tiling = tiling_of(node)
    return node.has_effects or tiling.is_cut(domain, Kind.CARRIED) or tiling.is_cut(domain, Kind.REDUCED)


def _extents(domains: Mapping[Node, Domain], body: KernelBody) -> tuple[int, ...]:
    """Return how far each loop must run to cover the longest factor that follows it."""
    moving = [
        (span, factor, tiling_of(node).maskable)
        for node, domain in domains.items()
        for span, factor in zip(domain, tiling_of(node).factors)
        if span.loop is not None
    ]
    steps = body.alignments(len({span.loop for span, _, _ in moving}))
    extents = [
        step * max(-(-factor.size // (span.scale * step)) for span, factor, _ in moving if span.loop == loop)
        for loop, step in enumerate(steps)
    ]
    if any(not maskable and extents[span.loop or 0] * span.scale != f.size for span, f, maskable in moving):
        raise UnrelatedLoops
    return tuple(extents)
