"""While loops and branches whose course is known before the program runs, as libraries write them."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from outsize.ir.control_flow import LoopSignature, loop_signature
from outsize.ir.evaluation import between, evaluate, is_blank
from outsize.ir.folding import known_value
from outsize.ir.graph import Builder, Graph, Node, Replacement, Value, flatten
from outsize.rewrites.accesses import windows_of
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_MOST_UNROLLED, _MOST_COUNTED = 8, 2**22


@rewrite("cond")
def known_branch(node: Node, context: RewriteContext) -> Proposal:
    index = known_value(node.inputs[0], context.constants)
    if index is None or context.fits or node.params.get("branches_platforms"):
        return None
    return Replacement(jaxpr_as_fun(node.params["branches"][int(index)]), node.inputs[1:])


@rewrite("while")
def known_turns(node: Node, context: RewriteContext) -> Proposal:
    loop = loop_signature(node.name, node.params)
    if node.has_effects or not any(context.is_large(value.nbytes) for value in node.inputs):
        return None
    blank = sum(v.nbytes for v in loop.split(node.inputs)[2] if context.is_large(v.nbytes) and is_blank(v))
    accesses = filter(None, map(windows_of, flatten(loop.body).nodes))
    by_parts = any(context.is_large(windows.node.inputs[0].nbytes) for windows in accesses)
    if not ((blank or by_parts) and (control := _control(loop))):
        return None
    known = [known_value(node.inputs[i], context.constants) for i in control.operands]
    numbers = tuple(int(x) for x in known if x is not None)
    if len(numbers) < len(known) or not (course := _course(control, numbers)):
        return Declined("the number of its turns is not known beforehand")
    turns, states = course
    # A buffer that a few turns fill, as the stages of a Runge-Kutta step do, need not be stored at all.
    # A longer loop becomes a scan, whose steps may be batched.
    if not (blank if turns <= _MOST_UNROLLED else by_parts):
        return None

    def run(*operands: Array) -> list[Array]:
        _, constants, carry, _ = loop.split(operands)
        body = functools.partial(jaxpr_as_fun(loop.body), *constants)
        if turns > _MOST_UNROLLED:
            return lax.scan(lambda old, _: (body(*old), None), carry, length=turns)[0]
        for turn in range(turns):  # with literal counters, the places of updates are known too
            carry = body(*(states[i][turn] if i in states else x for i, x in enumerate(carry)))
        return carry

    return Replacement(run, saving=context.machine.seconds(read=blank, written=blank))


@dataclass(frozen=True, eq=False)
class _Control:
    """The part of a loop that decides when it ends. The one result of ``graph`` is the condition."""

    graph: Graph
    operands: list[int]  # the positions of those that it needs
    updates: dict[int, tuple[Value, Value]]  # a carry before and after a turn, by its position


@functools.lru_cache(maxsize=32)
def _control(loop: LoopSignature) -> _Control | None:
    """Return what ends a loop, if that is scalar integers alone. Floats might round otherwise in a kernel."""
    assert loop.condition
    avals = [*loop.condition.in_avals[: loop.condition_constants], *loop.body.in_avals]
    builder, inputs = Builder(), [Value(aval.shape, aval.dtype) for aval in avals]
    tested, constants, carries, _ = loop.split(inputs)
    going = builder.inline(loop.condition, tested + carries, None)
    pairs = list(zip(carries, builder.inline(loop.body, constants + carries, None)))
    graph, updates = Graph(inputs, builder.nodes, going, builder.constants), dict[int, tuple[Value, Value]]()
    while True:
        nodes, used = between(graph, (), [*going, *(new for _, new in updates.values())])
        if updates == (updates := {i: pair for i, pair in enumerate(pairs) if pair[0] in used}):
            break
    is_exact = all(not v.ndim and isinstance(v.dtype, np.dtype) and v.dtype.kind in "biu" for v in used)
    if not is_exact or any(
        "callback" in node.name or node.name in ("while", "scan", "cond") for node in nodes
    ):
        return None
    return _Control(graph, [i for i, value in enumerate(inputs) if value in used], updates)


@functools.lru_cache(maxsize=32)
def _course(control: _Control, numbers: tuple[int, ...]) -> tuple[int, dict[int, np.ndarray]] | None:
    """Run the control of a loop. Return the number of turns, and its carries at the first few."""
    graph, inputs = control.graph, [control.graph.inputs[i] for i in control.operands]
    olds, news = ([pair[k] for pair in control.updates.values()] for k in range(2))

    def course(*operands: Array) -> tuple[Array, list[Array]]:
        given = dict(zip(inputs, operands))

        def at(state: list[Array], wanted: list[Value]) -> list[Array]:
            return evaluate(graph, given | dict(zip(olds, state)), wanted)

        start = [given[old] for old in olds]
        turns, _ = lax.while_loop(
            lambda now: at(now[1], graph.outputs)[0] & (now[0] <= _MOST_COUNTED),
            lambda now: (now[0] + 1, at(now[1], news)),
            (jnp.zeros((), int), start),
        )
        return turns, lax.scan(lambda state, _: (at(state, news), state), start, length=_MOST_UNROLLED)[1]

    with jax.core.eval_context(), jax.enable_x64(True):
        turns, states = jax.device_get(jax.jit(course)(*map(np.array, numbers, (v.dtype for v in inputs))))
    return (int(turns), dict(zip(control.updates, states))) if turns <= _MOST_COUNTED else None
