"""Other libraries' primitives, which have no tiling rule but are often plain JAX inside."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from outsize.ir import compat
from outsize.ir.graph import Graph, Node, flatten, needs_x64, peak_bytes
from outsize.ir.interpreter import Interpreter, bind
from outsize.rewrites.registry import UNKNOWN, Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.rules import RULES


@rewrite(UNKNOWN)
def inline_implementation(node: Node, context: RewriteContext) -> Proposal:
    # The engine's own primitives take no part: they are made while rewriting, or have no implementation.
    if context.fits or node.name in RULES or node.has_effects or "impl" not in vars(node.primitive):
        return None
    try:
        with jax.enable_x64(needs_x64([*node.inputs, *node.outputs])):
            types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in node.inputs]
            jaxpr = compat.lowered(jax.jit(lambda *xs: node.primitive.impl(*xs, **node.params)).trace(*types))
    except Exception as error:  # foreign code that wants real arrays may fail in any way
        return Declined(f"its implementation cannot be traced ({type(error).__name__})")
    graph = flatten(jaxpr)
    if any(inner.primitive is node.primitive for inner in graph.nodes):
        return Declined("its implementation only compiles it")
    if repr(graph.outputs) != repr(node.outputs):
        return Declined(f"its implementation gives {graph.outputs}")
    held = sum(value.nbytes for value in (*node.inputs, *graph.constants)) + peak_bytes(graph)
    return jaxpr_as_fun(jaxpr) if held > context.machine.small else None


@rewrite("cond")
def equinox_check(node: Node, context: RewriteContext) -> Proposal:
    # `equinox.error_if(x, ...)` chooses between `x` and a callback that raises, and is declared to give an
    # array like `x`. Driving that would store `x`, and leave no room for the callback. So a flag is chosen.
    if context.fits or len(node.params["branches"]) != 2 or node.has_effects:
        return None
    passing, failing = node.params["branches"]
    if sum(v.nbytes for v in node.outputs) <= context.machine.small or not any(_raisers(flatten(failing))):
        return None

    def checked(index: Array, *operands: Array) -> list[Array]:
        has_passed = lax.cond(index == 0, lambda: True, lambda: _FirstRaiser().flag(failing, *operands))
        # The results depend on the flag, so that nothing uses them before the check.
        return [lax.select(has_passed, x, jnp.zeros_like(x)) for x in Interpreter().run(passing, *operands)]

    return checked


def _always_raises(eqn: JaxprEqn) -> bool:
    function = getattr(eqn.params.get("callback"), "callback_func", None)
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return eqn.primitive.name == "pure_callback" and name == ("equinox._errors", "raises")


def _raisers(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if node.eqn and _always_raises(node.eqn))


class _FirstRaiser(Interpreter):
    """Runs a branch as far as its first callback that raises, which is declared to give just a flag."""

    def flag(self, branch: ClosedJaxpr, *operands: Array) -> Array:
        self.flags: list[Array] = []
        self.run(branch, *operands)  # whatever else it traces is dead code
        return self.flags[0]

    def default(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        if _always_raises(eqn):
            self.flags += bind(eqn, operands, result_avals=(jax.core.ShapedArray((), bool),))
        return bind(eqn, operands)
