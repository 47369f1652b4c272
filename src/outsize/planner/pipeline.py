"""The stages of planning. Each takes a value that can be printed, and returns a new one."""

import logging
from dataclasses import replace

from outsize import external  # noqa: F401  Its files register their rewrites.
from outsize.ir.graph import Graph, peak_bytes
from outsize.planner import regions
from outsize.planner.allocate import allocate
from outsize.planner.demand import compute_parts
from outsize.planner.fitting import fit_steps, make_steps
from outsize.planner.halvings import store_halvings
from outsize.planner.locations import Medium
from outsize.planner.materialize import choose_materialized, separate_results, store_operands
from outsize.planner.plan import Plan
from outsize.planner.problem import Problem, TooLarge, Underestimated
from outsize.planner.products import recompute_scores, sweep_products
from outsize.planner.relayout import insert_relayouts
from outsize.planner.rounding import pin_rounding
from outsize.planner.schedule import fuse
from outsize.rewrites.registry import RewriteContext, apply_rewrites

logger = logging.getLogger("outsize")
_MOST_SAFETY = 9


def plan(graph: Graph, problem: Problem) -> Plan:
    """Return a plan for a graph: one kernel if that fits, and otherwise passes over tiles."""
    logger.debug("graph as traced:\n%r", graph)
    if _may_fit_whole(graph, problem):
        try:
            return _plan(graph, replace(problem, whole=True))
        except TooLarge as error:
            logger.debug("one kernel refused: it needs %d bytes", error.needed)
    return _plan(graph, problem)


def _plan(source: Graph, problem: Problem) -> Plan:
    context = _rewrite_context(source, problem)
    graph = apply_rewrites(sweep_products(source, context), context)
    graph = separate_results(graph, problem)
    graph = choose_materialized(graph, problem)
    if not problem.whole:
        graph = compute_parts(store_halvings(graph), problem)
    while True:  # a revision only adds stored values or takes them out of a fused region, so this ends
        graph = store_operands(graph, problem)
        logger.debug("graph to be scheduled:\n%r", graph)
        try:
            schedule = fuse(graph, problem)
            if revised := insert_relayouts(schedule) or pin_rounding(schedule):
                graph = revised
                continue
            made = fit_steps(allocate(make_steps(schedule, problem, plan)), problem)
        except TooLarge as error:
            if (
                isinstance(error, Underestimated)
                and not problem.whole
                and problem.machine.safety < _MOST_SAFETY
            ):
                logger.debug("planning again with more room to spare: %r outgrew its estimate", error.node)
                return _plan(
                    source,
                    replace(problem, machine=replace(problem.machine, safety=3 * problem.machine.safety)),
                )
            raise (error if problem.whole else regions.blamed(graph, error)) from None
        if not (revised := regions.recompute_spills(made) or recompute_scores(made)):
            return regions.labelled(made)
        graph = revised


def _may_fit_whole(graph: Graph, problem: Problem) -> bool:
    used = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
    loaded = sum(value.nbytes for value in (*graph.inputs, *graph.constants) if value in used)
    return loaded <= problem.machine.budget and loaded + peak_bytes(graph) <= problem.machine.budget


def _rewrite_context(graph: Graph, problem: Problem) -> RewriteContext:
    files = frozenset(
        v for v, location in zip(graph.inputs, problem.inputs) if location.medium is not Medium.MEMORY
    )
    arguments = frozenset(() if problem.is_inner else graph.inputs)
    placed = list(zip(graph.inputs, problem.inputs))
    chunks = {value: location.chunks for value, location in placed if location.chunks}
    orders = {value: location.order for value, location in placed if location.order}
    return RewriteContext(
        problem.machine, files, arguments, graph.constants, problem.whole, chunks=chunks, orders=orders
    )
