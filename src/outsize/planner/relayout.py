"""Storing what stands between a slow or oversized pass and its data.

A reshape that regroups axes, or a file whose chunks lie across the loops, can make every tile read far more
than it uses. The cure is to turn the reshape into a view of its stored operand, or to copy to a plain file.
"""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from outsize.external.base import equal_view
from outsize.ir.graph import Builder, Graph, Node, Policy, Value, rebuild, same_type, with_policies
from outsize.ir.primitives import store_p
from outsize.planner.estimates import Estimator
from outsize.planner.materialize import stored_copy
from outsize.planner.problem import TooLarge
from outsize.planner.schedule import Schedule
from outsize.tiling.rules import Kind, tiling_of

logger = logging.getLogger("outsize")
_MOST_VIEWS = 4


class _Relayout(NamedTuple):
    stored: Sequence[Value]  # what the seed would then read from plain files
    copied: Sequence[Value]  # what would be copied for that
    viewed: Node | None  # the node that becomes a view; with none, the copies themselves are read
    reader: Node | None = None  # of those copies, if it is not the seed


def insert_relayouts(schedule: Schedule) -> Graph | None:
    """Return a graph in which the slow seeds of a schedule are faster, or None if no change pays."""
    estimator = schedule.estimator
    viewed: set[Node] = set()
    copied: dict[Node, Sequence[Value]] = {}
    for seed in sorted({*schedule.slow, *schedule.misfits}, key=lambda node: node not in schedule.slow):
        if not viewed.isdisjoint(estimator.estimate(seed).recomputed):
            continue  # that view may be all that it needs
        best = _cheapest(seed, schedule.slow[seed], estimator) if seed in schedule.slow else None
        if best and best.viewed:
            viewed.add(best.viewed)
        elif best:
            copied[best.reader or seed] = best.copied
        elif seed in schedule.misfits and not (viewed or copied):
            return _with_sums_stored(seed, estimator)

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        if node in viewed and (view := equal_view(node)):
            return builder.copy(
                node, operands, primitive=view.primitive, params={"op": view}, eqn=None, policy=Policy.STEP
            )
        wanted = copied.get(node, ())
        return builder.copy(
            node,
            [
                stored_copy(builder, new, node) if old in wanted else new
                for old, new in zip(node.inputs, operands)
            ],
        )

    return rebuild(estimator.graph, visit) if viewed or copied else None


def _with_sums_stored(seed: Node, estimator: Estimator) -> Graph:
    """Store the short sums that a seed recomputes, or refuse it if there are none.

    In a chain of matrix products, even the smallest tile of the last needs all of an operand of the first.
    """
    sums = [
        node
        for node in estimator.estimate(seed).recomputed
        if node.policy is Policy.AUTO
        and any(factor.kind is Kind.REDUCED and factor.size > 1 for factor in tiling_of(node).factors)
    ]
    if not sums:
        raise _too_large(seed, estimator)
    logger.debug("stored %r: no tile of %r fits while it recomputes them", sums, seed)
    return with_policies(estimator.graph, dict.fromkeys(sums, Policy.STORE))


def _cheapest(seed: Node, seconds: float, estimator: Estimator) -> _Relayout | None:
    small = estimator.machine.small

    def awkward(node: Node) -> list[Value]:
        large = [value for value in dict.fromkeys(node.inputs) if value.nbytes > small]
        return [
            v for v in large if not estimator.locate(v).is_plain or (v.node and not v.node.is_materialized)
        ]

    viewable = [node for node in reversed(estimator.estimate(seed).recomputed) if equal_view(node)]
    viewable.sort(key=lambda node: node.outputs[0].nbytes <= small)
    options = [_Relayout(node.outputs, awkward(node), node) for node in viewable[:_MOST_VIEWS]]
    if seed.primitive is not store_p and (operands := awkward(seed)):
        options.append(_Relayout(operands, operands, None))
    # A transposition is done faster on the way out of a plain file than on the way into one.
    turned = (
        node for node in estimator.estimate(seed).recomputed if node.name == "transpose" and awkward(node)
    )
    options += (_Relayout(awkward(node), awkward(node), None, node) for node in itertools.islice(turned, 1))
    if not options:
        return None

    def copying(value: Value) -> float:
        copy = same_type(store_p, value, None)
        copy.id = seed.id
        return _fastest(copy, (), estimator)

    costs = [
        _fastest(seed, option.stored, estimator) + sum(map(copying, option.copied)) for option in options
    ]
    pays = min(costs) < seconds or seconds == math.inf
    verdict = "taken" if pays else "refused"
    logger.debug("relayout for %r %s: %.3g s with it, and %.3g s without", seed, verdict, min(costs), seconds)
    return options[costs.index(min(costs))] if pays else None


def _fastest(node: Node, stored: Sequence[Value], estimator: Estimator) -> float:
    """Return the seconds of a node by itself, if it could read some values from plain files."""
    found = [
        search.best(estimator.machine.working) for search in estimator.assuming(node, stored).searches(node)
    ]
    return min((tiles.seconds for tiles in found if tiles), default=math.inf)


def _too_large(node: Node, estimator: Estimator) -> TooLarge:
    needed = min(search.smallest().memory for search in estimator.searches(node))
    files = [(value, estimator.locate(value)) for value in (*estimator.estimate(node).reads, *node.outputs)]
    chunked = [(value, location) for value, location in files if location.chunks]
    largest = max(chunked, key=lambda pair: pair[1].workspace, default=None)
    if (
        largest
        and 3 * (largest[1].workspace + math.prod(largest[1].chunks or ()) * largest[0].dtype.itemsize)
        > needed
    ):
        return TooLarge(node, needed, largest)
    return TooLarge(node, needed)
