"""Loops that read part n of an array at step n, as scans over that array, whose tiles hold many steps."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.control_flow import loop_signature
from outsize.ir.evaluation import add_function, between, dependents, evaluate
from outsize.ir.graph import Builder, Graph, Node, Replacement, Value, flatten, inner_bytes
from outsize.ir.primitives import ELEMENTWISE
from outsize.rewrites.accesses import windows_of
from outsize.rewrites.affine_indices import regular_gather
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_INDEX_ARITHMETIC = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "iota", "reshape", "slice", "squeeze"}


def _counters(updates: dict[Value, Value], varying: set[Value]) -> dict[Value, Node]:
    """Return the integer carries that grow or shrink by a fixed amount, each with the node that does it."""
    return {
        old: node
        for old, new in updates.items()
        if (node := new.node) and node.name in ("add", "sub") and jnp.issubdtype(old.dtype, jnp.integer)
        if not old.ndim and node.inputs[0] is old and node.inputs[1] not in varying
    }


def _of_all_steps(
    node: Node, body: Graph, counters: dict[Value, Node], read: Value, *operands: Array
) -> Array:
    """Return a value of the body that depends on no carry but counters, stacked like a scan's operand."""
    given, length = dict(zip(body.inputs, operands)), node.params["length"]
    turns = jnp.arange(length)[:: -1 if node.params["reverse"] else 1]
    stacks = {row: given[row] for row in loop_signature(node.name, node.params).split(body.inputs)[3]}
    for counter, step in counters.items():
        moved = evaluate(body, given, step.inputs[1:])[0] * turns.astype(counter.dtype)
        stacks[counter] = given[counter] + moved if step.name == "add" else given[counter] - moved
    one = jax.vmap(lambda *row: evaluate(body, given | dict(zip(stacks, row[1:])), [read])[0])
    return one(turns, *stacks.values())


@rewrite("scan")
def scan_over_rows(node: Node, context: RewriteContext) -> Proposal:
    loop, length, machine = loop_signature(node.name, node.params), node.params["length"], context.machine
    if length < 2 or node.has_effects or not any(context.is_large(value.nbytes) for value in node.inputs):
        return None
    body = flatten(loop.body)
    _, _, carries, rows = loop.split(body.inputs)
    updates = {old: new for old, new in zip(carries, body.outputs) if old is not new}
    varying = dependents(body, [*updates, *rows])
    counters = _counters(updates, varying)
    unknown = dependents(body, updates.keys() - counters)
    stacked = functools.partial(_of_all_steps, node, body, counters)

    def is_regular(read: Node) -> bool:
        array, result, windows = read.inputs[0], read.outputs[0], windows_of(read)
        if not windows or array in varying or array not in body.inputs or result in unknown:
            return False
        if not all(inner.name in _INDEX_ARITHMETIC for inner in between(body, (), windows.indices)[0]):
            return False
        add_function(builder := Builder(), functools.partial(stacked, result), node.inputs, node.origin)
        known = dataclasses.replace(context, constants={**context.constants, **builder.constants})
        gathers = [inner for inner in builder.nodes if inner.name == "gather"]
        return len(gathers) == 1 and isinstance(regular_gather(gathers[0], known), Replacement)

    reads = [n for n in body.nodes if n.name in ("gather", "dynamic_slice") and n.outputs[0] in varying]
    parts = [read.outputs[0] for read in reads if is_regular(read)]
    if not parts:
        return None
    wanted = [*updates.values(), *body.outputs[loop.carried :]]
    held = [*between(body, parts, wanted)[1].intersection(body.inputs), *parts, *updates, *updates]
    if sum(value.nbytes for value in held) + inner_bytes(node) > machine.branch:
        return Declined("a step would still be too large for a kernel")

    def scan(*operands: Array) -> list[Array]:
        given = dict(zip(body.inputs, operands))

        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            results = evaluate(body, given | dict(zip([*updates, *rows, *parts], carry + xs)), wanted)
            return results[: len(updates)], results[len(updates) :]

        xs = [given[row] for row in rows] + [stacked(part, *operands) for part in parts]
        start = [given[old] for old in updates]
        end, stacks = lax.scan(step, start, xs, length, node.params["reverse"], node.params["unroll"])
        return [*map((given | dict(zip(updates, end))).__getitem__, carries), *stacks]

    # More than batching the same reads as gathers could save.
    return Replacement(scan, saving=5 * length * machine.rates.dispatch)
