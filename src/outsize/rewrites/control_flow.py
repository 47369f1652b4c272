"""Loops and branches that can be written out, or put in a form that the host can drive."""

import functools

from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from outsize.ir.control_flow import loop_signature, rebuild_while
from outsize.ir.graph import Node, Replacement, flatten
from outsize.ir.primitives import ELEMENTWISE
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_LOCAL = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "gather", "pad", "reshape", "slice", "squeeze"}
_PLATFORMS = {"gpu": ["cuda", "rocm"]}  # what the name of a back end may stand for
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_NODES = 40, 1000


def _evaluate(body: ClosedJaxpr, *operands: Array) -> list[Array]:
    return jaxpr_as_fun(body)(*operands)


@rewrite("scan")
def unroll(node: Node, context: RewriteContext) -> Proposal:
    """A few local steps on a large carry are unrolled, and fuse into one pass."""
    loop, length = loop_signature(node.name, node.params), node.params["length"]
    carry = sum(value.nbytes for value in node.outputs)
    if loop.carried < len(node.outputs) or node.has_effects or not context.is_large(carry):
        return None
    if length > _MOST_UNROLLED_STEPS:
        return Declined(f"it has more than {_MOST_UNROLLED_STEPS} steps")
    names = [inner.name for inner in flatten(loop.body).nodes]
    if length * len(names) > _MOST_UNROLLED_NODES:
        return Declined(f"it would make more than {_MOST_UNROLLED_NODES} nodes")
    if distant := sorted(set(names) - _LOCAL):
        return Declined(f"`{distant[0]}` in its body is not local")

    def steps(*operands: Array) -> list[Array]:
        _, constants, state, scanned = loop.split(operands)
        for i in range(length)[:: -1 if node.params["reverse"] else 1]:
            state = _evaluate(loop.body, *constants, *state, *(x[i] for x in scanned))
        return state

    spared = max(length - 1, 0) * carry
    return Replacement(steps, saving=context.machine.seconds(read=spared, written=spared))


@rewrite("while")
def until_all_lanes_end(node: Node, context: RewriteContext) -> Proposal:
    # Under `vmap` the condition is an array, and the host can only test a scalar.
    loop = loop_signature(node.name, node.params)
    if context.fits or not (loop.condition and loop.condition.out_avals[0].shape):
        return None
    return functools.partial(rebuild_while, _evaluate, loop)


@rewrite("cond")
def for_this_platform(node: Node, context: RewriteContext) -> Proposal:
    # `lax.platform_dependent`, as in `jnp.diagonal`. Driving it would store the operands of every branch.
    choices = zip(node.params.get("branches_platforms") or (), node.params["branches"])
    here = set(_PLATFORMS.get(context.machine.platform, [context.machine.platform]))
    for platforms, branch in choices:
        if platforms is None or here.issubset(platforms):
            return Replacement(functools.partial(_evaluate, branch), node.inputs[1:])
        if here.intersection(platforms):
            break
    return None
