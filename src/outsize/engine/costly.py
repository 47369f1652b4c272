"""Warning of a plan that will take far longer than the size of its data suggests."""

import warnings
import weakref
from collections.abc import Callable

from outsize.errors import CostWarning, format_bytes
from outsize.planner.plan import Branch, ExternalStep, HostLoop, Plan, Step

_MOST_TRAFFIC = 50  # times the inputs and results
_MOST_KERNELS = 1_000_000
_seen: weakref.WeakSet[Plan] = weakref.WeakSet()


def warn_if_costly(plan: Plan) -> None:
    """Warn once for each plan, at the user's line that costs most."""
    if plan in _seen:
        return
    graph = plan.graph
    ends = sum(value.nbytes for value in (*graph.inputs, *graph.constants, *graph.outputs))
    moved = plan.bytes_read + plan.bytes_written
    # A program that makes its own data has tiny inputs, and may well store that data.
    if moved > _MOST_TRAFFIC * max(ends, plan.machine.large):
        what = (
            f"move {format_bytes(moved)}, which is {moved / max(ends, 1):,.0f} times its inputs and results"
        )
        _warn(plan, what, lambda step: step.bytes_read + step.bytes_written)
    elif plan.kernel_calls > _MOST_KERNELS:
        _warn(plan, f"run {plan.kernel_calls:,} kernels", lambda step: step.kernel_calls)
    _seen.add(plan)


def _warn(plan: Plan, what: str, cost: Callable[[Step], int]) -> None:
    step = max(plan.steps, key=cost)
    node = max(step.nodes, key=lambda node: sum(value.nbytes for value in (*node.inputs, *node.outputs)))
    cause = (
        _cause(step)
        if 4 * cost(step) > sum(map(cost, plan.steps))
        else f"is one of {len(plan.passes)} passes"
    )
    message = (
        f"This call will {what}. The costliest step, `{node.name}` at {node.source or 'an unknown line'}, "
        f"{cause}. Print explain() for the whole plan, or filter outsize.CostWarning if you expect this."
    )
    file, line, *_ = [*node.source.rpartition(" (")[0].rsplit(":", 2), "0"]
    warnings.warn_explicit(message, CostWarning, file or "<unknown>", int(line))


def _cause(step: Step) -> str:
    if isinstance(step, HostLoop):
        turn = step.body.plan
        moved = format_bytes(turn.bytes_read + turn.bytes_written)
        return f"is a {step.how}, and each turn moves {moved} with {turn.kernel_calls:,} kernels"
    if isinstance(step, Branch):
        return "has a branch that costs this much, if it is taken"
    if isinstance(step, ExternalStep):
        return f"is a {step.how} on disk, which a larger budget does in fewer rounds"
    stored = sum(value.nbytes for value in step.inputs)
    if step.bytes_read > 2 * max(stored, step.bytes_written):
        return f"reads its operands {step.bytes_read / stored:,.0f} times, and less often in a larger budget"
    if step.bytes_written:
        return f"writes {max(step.outputs, key=lambda value: value.nbytes)} in {step.how}"
    return f"runs as {step.how}"
