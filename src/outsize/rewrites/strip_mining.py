"""Loops of stencil steps on a large carry, in strips of several steps that fuse into one pass.

A hundred steps of ``u = u + 0.1 * laplacian(u)`` become 4 turns of 25. A short loop is a single strip.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from outsize import meter
from outsize.ir.control_flow import LoopSignature, loop_signature
from outsize.ir.graph import Node, Replacement, Value, flatten
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.rewrites.strips import SCOPE, StepCosts, best_strip, is_like, step_of, stored_bytes
from outsize.tiling.reach import dependents

_MOST_UNCOUNTED_STEPS = 8  # of a while loop, which may end early in a strip
_LIKELY_STEPS = 1000
_MOST_JOINED = 8  # more parts would be stored, to be joined as a view
_EFFORT = 10  # of planning an equation, by which the trials of other budgets are limited

StepNumber = Array | int


def row_of(x: Array, index: StepNumber) -> Array:
    return x[index] if isinstance(index, int) else lax.dynamic_index_in_dim(x, index, 0, keepdims=False)


def _if(condition: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [lax.select(condition, a, b) for a, b in zip(new, old)]


def strip(
    node: Node,
    steps: int,
    first: StepNumber,
    constants: list[Array],
    carry: list[Array],
    rows: Callable[[int], list[Array]],
) -> tuple[list[Array], list[list[Array]]]:
    """Run the steps of a scan from the index ``first``. Return the carry, and what each of them stacks.

    ``rows(i)`` gives the rows at ``first + i``. The last strip idles through the steps that it lacks, so that
    one kernel serves all.
    """
    loop, stacked = loop_signature("scan", node.params), {}
    meter.count(effort=_EFFORT * steps * len(loop.body.eqns))
    for i in range(steps)[:: -1 if node.params["reverse"] else 1]:
        results = jaxpr_as_fun(loop.body)(*constants, *carry, *rows(i))
        new, stacked[i] = results[: loop.carried], results[loop.carried :]
        may_idle = i > (node.params["length"] - 1) % steps
        carry = _if(jnp.less(first + i, node.params["length"]), new, carry) if may_idle else new
    return carry, [stacked[i] for i in range(steps)]


def _stack(rows: Sequence[Array]) -> Array:
    parts = [lax.expand_dims(row, [0]) for row in rows]
    while len(parts) > 1:
        parts = [lax.concatenate(parts[i : i + _MOST_JOINED], 0) for i in range(0, len(parts), _MOST_JOINED)]
    return parts[0]


def in_strips(
    node: Node,
    steps: int,
    start: list[Array],
    run: Callable[[list[Array], StepNumber], tuple[list[Array], list[list[Array]]]],
    keep: bool = False,
) -> tuple[list[Array], list[Array], list[Array]]:
    """Scan over the strips that ``run(carry, first)`` takes.

    Return the carry, the stacked results, and with ``keep`` the carry from which each strip started.
    """
    length = node.params["length"]

    def turn(carry: list[Array], first: StepNumber) -> tuple[list[Array], tuple[list[Array], list[Array]]]:
        end, rows = run(carry, first)
        return end, (list(map(_stack, zip(*rows))), carry if keep else [])

    if steps == length:
        end, (stacks, _) = turn(start, 0)
        return end, stacks, []
    with jax.named_scope(SCOPE):
        firsts = steps * jnp.arange(-(-length // steps))
        end, outputs = lax.scan(turn, start, firsts, reverse=node.params["reverse"])
    stacks, kept = outputs
    return end, [x.reshape(len(x) * steps, *x.shape[2:])[:length] for x in stacks], kept


def scan_times(node: Node, step: StepCosts) -> dict[int, float]:
    """Return the time of a scan for each length of strip. With 1 it stays as it is."""
    loop, length = loop_signature(node.name, node.params), node.params["length"]
    times = step.times(length)
    for steps in range(2, min(len(times) + 1, length)):  # the stacks of strips are copied into one
        times[steps] += step.machine.seconds(read=length * step.stacked, written=length * step.stacked)
    if length in times:
        read = stored_bytes(node.inputs[: loop.constants + loop.carried])
        times[length] = replace(step, read=read).seconds(length)
    return times


@rewrite("scan")
def scan_in_strips(node: Node, context: RewriteContext) -> Proposal:
    """Local steps on a large carry fuse, as many in each pass as their rim allows."""
    loop, length = loop_signature(node.name, node.params), node.params["length"]
    step = step_of(node, context) if length else None
    if not isinstance(step, StepCosts):
        return step
    times = scan_times(node, step)
    steps = best_strip(times)
    if steps == 1 < length:
        return Declined("a rim would cost more than it saves")

    def scan(*operands: Array) -> list[Array]:
        _, constants, start, scanned = loop.split(operands)

        def run(carry: list[Array], first: StepNumber) -> tuple[list[Array], list[list[Array]]]:
            return strip(
                node, steps, first, constants, carry, lambda i: [row_of(x, first + i) for x in scanned]
            )

        end, stacks, _ = in_strips(node, steps, start, run)
        return end + stacks

    # Counted as for a loop with the tiles outside it, which therefore wins wherever it is possible.
    spared = (length - -(-length // steps)) * step.written
    return Replacement(scan, saving=context.machine.seconds(read=spared, written=spared))


def _is_counted(loop: LoopSignature, grid: Value) -> bool:
    """Return True unless the test of a while loop depends on its large carry, at once or after some steps."""
    assert loop.condition
    body, condition = flatten(loop.body), flatten(loop.condition)
    old = body.inputs[loop.constants :]
    late = {i for i, value in enumerate(old) if is_like(value, grid)}
    for _ in old:
        varying = dependents(body, [old[i] for i in late])
        late |= {i for i, value in enumerate(body.outputs) if value in varying}
    tested = [condition.inputs[loop.condition_constants + i] for i in late]
    return condition.outputs[0] not in dependents(condition, tested)


def _while_in_strips(loop: LoopSignature, steps: int, is_counted: bool, *operands: Array) -> list[Array]:
    tested, constants, start, _ = loop.split(operands)
    assert loop.condition
    condition, body = jaxpr_as_fun(loop.condition), jaxpr_as_fun(loop.body)
    meter.count(effort=_EFFORT * steps * len(loop.body.eqns))

    def test(carry: list[Array]) -> Array:
        return condition(*tested, *carry)[0]

    def counted(carry: list[Array]) -> list[Array]:
        carry = body(*constants, *carry)
        for _ in range(steps - 1):
            carry = _if(test(carry), body(*constants, *carry), carry)
        return carry

    # A test that needs a whole pass is known too late to stop a strip. So each strip runs on, and keeps its
    # start, from which the last one is run again for the right number of steps.
    def ahead(state: tuple[Array, list[Array], list[Array]]) -> tuple[Array, list[Array], list[Array]]:
        carry, going, passed = state[2], jnp.array(True), jnp.int32(1)
        for _ in range(steps):
            carry = body(*constants, *carry)
            going &= test(carry)
            passed += going
        return passed, state[2], carry

    with jax.named_scope(SCOPE):
        if is_counted:
            return lax.while_loop(test, counted, start)
        first = jnp.where(test(start), jnp.int32(steps + 1), 0)
        count, carry, _ = lax.while_loop(lambda state: state[0] > steps, ahead, (first, start, start))
    for i in range(steps):
        carry = _if(i < count, body(*constants, *carry), carry)
    return carry


@rewrite("while")
def while_in_strips(node: Node, context: RewriteContext) -> Proposal:
    loop = loop_signature(node.name, node.params)
    assert loop.condition
    step = None if loop.condition.out_avals[0].shape else step_of(node, context)
    if not isinstance(step, StepCosts):
        return step
    # Steps are also taken after the test has failed, and a loop among them might then never end.
    if any(inner.name == "while" for part in (loop.body, loop.condition) for inner in flatten(part).nodes):
        return Declined("it holds another while loop")
    steps = best_strip(step.times(_LIKELY_STEPS, _MOST_UNCOUNTED_STEPS))
    if steps == 1:
        return Declined("a rim would cost more than it saves")
    return functools.partial(_while_in_strips, loop, steps, _is_counted(loop, step.grid))
