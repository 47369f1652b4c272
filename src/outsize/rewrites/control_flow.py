"""Loops and branches that can be written out, or put in a form that the host can drive."""

import functools

from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from outsize.ir.control_flow import loop_signature, rebuild_while
from outsize.ir.graph import Node, Replacement
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite

_PLATFORMS = {"gpu": ["cuda", "rocm"]}  # what the name of a back end may stand for


def _evaluate(body: ClosedJaxpr, *operands: Array) -> list[Array]:
    return jaxpr_as_fun(body)(*operands)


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
