"""Scans whose steps read large arrays, run many steps at a time: minibatches, draws and updates of rows."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from outsize.ir.control_flow import loop_signature
from outsize.ir.evaluation import dependents, evaluate
from outsize.ir.graph import Node, Replacement, Value, inner_bytes
from outsize.machine import MIB
from outsize.rewrites.loop_stages import STREAMING, StagedBody, in_stages, row_bytes
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_LOOKUPS = "gather", "dynamic_slice"
_LONG_SUM = 256
_LARGEST_TABLE = 2 * MIB  # XLA may copy a carry at each step
_CALLS_PER_STEP, _CALLS_PER_BATCH = 4, 12  # what the host spends, in calls of kernels
_PER_PIECE = 2000  # the additions that fetching one takes as long as


@rewrite("scan")
def batch_steps(node: Node, context: RewriteContext) -> Proposal:
    loop, length, machine = loop_signature(node.name, node.params), node.params["length"], context.machine
    sizes = [aval.size * aval.dtype.itemsize for aval in loop.body.in_avals]
    held = sum(sizes) + 2 * sum(value.nbytes for value in node.outputs[: loop.carried]) + inner_bytes(node)
    if length < 2 or node.has_effects or held <= machine.iteration or not any(map(context.is_large, sizes)):
        return None
    stages = in_stages(node, context)
    if isinstance(stages, Declined):
        return stages
    data = [
        (inner, value)
        for inner in stages.nodes(stages.batched)
        for value in inner.inputs
        if value not in stages.varying and context.is_large(value.nbytes)
    ]
    lookups = [inner for inner, value in data if inner.name in _LOOKUPS and value is inner.inputs[0]]
    shared = sum(value.nbytes for value in {value for inner, value in data if inner not in lookups})
    if not (data or stages.tables):
        return None
    most = min(length, _most_steps(stages, lookups, shared, context))
    if most < 2:
        return Declined("two of its steps take too much room together")
    # A remainder needs kernels of its own.
    count = next((n for n in range(most, 3 * most // 4, -1) if length % n == 0), most)
    batches = -(-length // count)
    saving = machine.seconds(read=shared * (length - batches))
    saving -= machine.seconds(operations=_PER_PIECE * length * sum(map(_pieces, lookups)))
    saving += machine.rates.dispatch * (_CALLS_PER_STEP * length - _CALLS_PER_BATCH * batches)
    return Replacement(
        functools.partial(_in_batches, node, stages, _hoisted(stages, context), count), None, saving
    )


def _most_steps(stages: StagedBody, lookups: list[Node], shared: int, context: RewriteContext) -> int:
    """Return how many steps keep what they hand on in memory, and store no more than they share."""
    room = context.machine.small
    # Each batch of lookups sweeps through its file, so there should be few.
    fetched = min(context.machine.working * 3 // 16, 4 * room) if lookups else room
    handed = {*stages.early_results, *stages.late_inputs, *(node.outputs[0] for node in lookups)}
    rows = sum(row_bytes(windows) for table in stages.tables for windows in stages.touched(table).values())
    return min(
        fetched // max(sum(value.nbytes for value in handed) + 32 * sum(map(_pieces, lookups)), 1),
        max(shared, fetched) // max(_stored_bytes(stages), 1),
        min(room // 3, _LARGEST_TABLE) // max(rows, 1),
    )


def _pieces(lookup: Node) -> int:
    """Return how many pieces a gather would fetch one by one, in place of a slice that cuts through rows."""
    (array, *_), sizes = lookup.inputs, lookup.params["slice_sizes"]
    last = max((axis for axis, n in enumerate(sizes) if n < array.shape[axis]), default=0)
    return math.prod(sizes[: last + 1]) if last and lookup.name == "dynamic_slice" else 0


def _stored_bytes(stages: StagedBody) -> int:
    """Return the size, for one step, of the largest array that the batched stage may have to store."""
    nodes, sizes, totals = stages.nodes(stages.batched), [0], []
    for node in nodes:
        operands = [value for value in node.inputs if value in stages.varying]
        if node.name not in STREAMING:
            sizes += [inner_bytes(node), *(value.nbytes for value in (*operands, *node.outputs))]
        elif _summed(node) > _LONG_SUM:
            sizes += [value.nbytes for value in node.outputs if value not in stages.results]
            totals += node.outputs * (max(value.size for value in operands) > node.outputs[0].size)
    # What is used again after a total of it, as in a variance, may be stored until then.
    after = dependents(stages.body, totals)
    sizes += [value.nbytes for node in nodes for value in node.outputs if value in after]
    return max(sizes)


def _summed(node: Node) -> int:
    """Return about how many elements go into each one of a node's result."""
    if node.name == "dot_general":
        return math.prod(node.inputs[0].shape[axis] for axis in node.params["dimension_numbers"][0][0])
    return max((value.size for value in node.inputs), default=0) // max(node.outputs[0].size, 1)


def _hoisted(stages: StagedBody, context: RewriteContext) -> list[Value]:
    """Return what is the same at every step, but for large arrays that a pass can compute on its way."""
    return [
        value
        for node in stages.nodes(stages.varying)
        for value in node.inputs
        if value.node and value not in stages.varying
        if node.name not in STREAMING or not context.is_large(value.nbytes)
    ]


def _in_batches(
    node: Node, stages: StagedBody, hoisted: list[Value], count: int, *operands: Array
) -> list[Array]:
    given, length = dict(zip(stages.body.inputs, operands)), node.params["length"]
    fixed = {value: x for value, x in given.items() if value not in stages.varying}
    fixed |= zip(hoisted, evaluate(stages.body, fixed, hoisted))

    def batch(size: int, old: list[Array], start: ArrayLike) -> tuple[list[Array], list[Array]]:
        rows = {value: lax.dynamic_slice_in_dim(given[value], start, size) for value in stages.rows}
        new, results = stages.run(fixed, dict(zip(stages.updates, old)), rows, size)
        return [new[value] for value in stages.updates], results

    carry = [given[value] for value in stages.updates]
    parts: dict[int, list[Array]] = {}
    batches, rest = divmod(length, count)
    spans = [(0, count, batches), (length - rest, rest, 1)][: 1 + bool(rest)]
    for first, size, turns in spans[:: -1 if stages.reverse else 1]:
        # Only a loop, if just of one turn, updates a table in place where earlier batches left it.
        if turns == 1 and not (parts and stages.tables):
            carry, parts[first] = batch(size, carry, first)
        else:
            starts = first + size * jnp.arange(turns)
            carry, made = lax.scan(functools.partial(batch, size), carry, starts, reverse=stages.reverse)
            parts[first] = [x.reshape(turns * size, *x.shape[2:]) for x in made]
    stacks = [jnp.concatenate(pieces) for pieces in zip(*(parts[first] for first in sorted(parts)))]
    carries = loop_signature(node.name, node.params).split(stages.body.inputs)[2]
    return [*map((given | dict(zip(stages.updates, carry))).__getitem__, carries), *stacks]
