"""Comparing plans across budgets, so that more memory never costs more, and a refusal names enough."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from outsize import meter
from outsize.errors import UnsupportedError, format_bytes
from outsize.ir.graph import Graph
from outsize.machine import Machine
from outsize.planner.bounds import TileOp
from outsize.planner.pipeline import plan
from outsize.planner.plan import Branch, ExternalStep, Pass, Plan, Step
from outsize.planner.problem import Problem, TooLarge
from outsize.planner.refusals import refusal
from outsize.planner.remote import plan_for_requests

logger = logging.getLogger("outsize")
_SMALLEST_BUDGET = 1024
_MOST_MISSES = 6  # smaller budgets in a row that are no better
# The effort to spend on smaller budgets, which takes about a second. It is counted, so plans do not vary.
_MOST_EFFORT = 12_000
_UNNOTICED = 0.1  # seconds


def best_plan(graph: Graph, problem_for: Callable[[int], Problem], budget: int) -> Plan:
    """Return the plan for a call, or refuse it. ``problem_for`` gives that call's problem at any budget."""
    problem = problem_for(budget)
    try:
        return plan_for_requests(graph, problem, _best_within)
    except TooLarge as error:
        raise refusal(error, graph, problem, _enough(error, graph, problem_for, budget)) from None


def _best_within(graph: Graph, problem: Problem) -> Plan:
    with meter.metering() as counts:
        return _no_worse_than_smaller(graph, problem, _plan_within(graph, problem), counts)


def _plan_within(graph: Graph, problem: Problem) -> Plan:
    if problem.machine.budget < _SMALLEST_BUDGET:
        raise TooLarge(None, _SMALLEST_BUDGET)
    return plan(graph, problem)


def _moved(made: Plan) -> int:
    return made.bytes_read + made.bytes_written


def _no_worse_than_smaller(graph: Graph, problem: Problem, made: Plan, counts: Counter[str]) -> Plan:
    """Return ``made``, or the plan for a smaller budget if that moves fewer bytes.

    Each stage decides by thresholds and by estimated time, so more room can lead to a worse choice. All
    budgets look at the same ladder of smaller ones, two to each doubling, and so find the same better plans.
    """
    if _is_tight(made):
        return made
    below = made.peak_memory if made.fits else problem.machine.budget
    rung, best, misses = math.ceil(2 * math.log2(below)), made, 0
    while misses < _MOST_MISSES and counts["effort"] <= _MOST_EFFORT:
        rung, misses = rung - 1, misses + 1
        smaller = replace(problem, machine=replace(problem.machine, budget=int(2 ** (rung / 2))))
        try:
            trial = _plan_within(graph, replace(smaller, measure=None))  # compiling is what takes time
            if _is_better(trial, best) and _is_better(trial := plan(graph, smaller), best):
                logger.debug("the plan for %d bytes is taken: it moves fewer bytes", smaller.machine.budget)
                best, misses = trial, 0
        except (TooLarge, UnsupportedError):
            break
        if trial is not best and _moved(trial) == _moved(best):  # nothing has changed yet, so go on faster
            rung, misses = rung - 1 + rung % 2, 0  # to the next power of two
        elif _moved(trial) > 1.35 * _moved(best):
            break
    if best is made:
        return best
    return replace(
        best, machine=problem.machine, steps=[_with_more_threads(s, problem.machine) for s in best.steps]
    )


def _with_more_threads(step: Step, machine: Machine) -> Step:
    """Spend what a smaller budget's plan leaves over on running more of its tiles at once."""
    if not isinstance(step, Pass) or step.tiles.helpers:
        return step
    tiles = step.tiles
    fit = (machine.budget - step.resident) // max(step.memory, 1) * tiles.workers
    workers = max(tiles.workers, min(machine.cores, math.prod(step.counts), fit))
    return replace(
        step, tiles=tiles._replace(workers=workers), memory=step.memory * -(-workers // tiles.workers)
    )


def _is_better(trial: Plan, best: Plan) -> bool:
    """Return True if a plan moves fewer bytes than another, unless that is not worth the time it takes."""
    refused = [sum(len(s.refusals) for s in p.all_steps() if isinstance(s, Branch)) for p in (trial, best)]
    if refused[0] > refused[1]:  # a branch that cannot run moves nothing
        return False
    if _seconds(trial) > 2 * _seconds(best) + _UNNOTICED:  # as when tiles of a few rows skip the gaps
        return False
    return _moved(trial) < _moved(best) * (1 if _seconds(trial) <= _seconds(best) else 0.99)


def _seconds(made: Plan) -> float:
    """Return the estimated time, with one turn of a while loop, and every branch."""
    seconds = 0.0
    for step in made.steps:
        if isinstance(step, Pass):
            seconds += step.tiles.seconds
        elif isinstance(step, ExternalStep):
            seconds += made.machine.seconds(read=step.bytes_read, written=step.bytes_written)
        elif step.subplans:  # the host spends a few calls on each turn
            turn = sum(map(_seconds, step.subplans)) + 4 * made.machine.rates.dispatch
            seconds += step.nodes[0].params.get("length", 1) * turn
    return seconds


def _is_tight(made: Plan) -> bool:
    """Return True if a plan uses no scratch space, and each pass reads only what it needs, once."""
    for step in made.all_steps():
        if isinstance(step, Pass) and step.bytes_read:
            once = sum(value.nbytes for value in step.inputs)
            if step.bytes_read > once or any(_skips_elements(op, step) for op in step.nest.body.ops):
                return False
    return not made.scratch_bytes


def _skips_elements(op: TileOp, step: Pass) -> bool:
    """Return True if an operation picks only some elements of a box that is much of what a pass loads."""
    if op.node.name not in ("slice", "dynamic_slice", "gather"):
        return False
    loaded, used = (
        math.prod(span.size(step.tiles.tile) for span in box)
        for box in (op.boxes[0], op.box(op.node.outputs[0]))
    )
    return loaded > used and 16 * op.inputs[0].nbytes > step.bytes_read


def _enough(error: TooLarge, graph: Graph, problem_for: Callable[[int], Problem], budget: int) -> str:
    """Look for a budget that would do. Every choice depends on it, so only planning can vouch for one."""
    for _ in range(16):
        budget = _rounded_up(max(error.needed * 1.06, budget * 1.3))
        try:
            _plan_within(graph, problem_for(budget))
            return f"A budget of {format_bytes(budget)} would do."
        except TooLarge as again:
            error = again
        except UnsupportedError:  # a fused region that still cannot run
            continue
    return f"A budget of {format_bytes(budget)} would not do either."


def _rounded_up(nbytes: float) -> int:
    """Return a size that prints exactly: at most two digits, and a binary unit."""
    unit = 1024 ** int(math.log(nbytes, 1024))
    step = unit * (10 if nbytes >= 100 * unit else 1)
    return min(math.ceil(nbytes / step) * step, 1024 * unit)
