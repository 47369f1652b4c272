"""Jaxprs of flat functions, and the expansion of JAX's high-level primitives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.interpreters import partial_eval

from outsize.ir import compat
from outsize.ir.functions import UNNAMED
from outsize.ir.interpreter import Interpreter, bind

source_info_util.register_exclusion(__file__)


def trace_flat(
    f: Callable[..., Sequence[Any]], avals: Sequence[Any], info: DebugInfo = UNNAMED, *, lower: bool = False
) -> ClosedJaxpr:
    """The jaxpr of a function from flat arguments to flat results, with no cache."""
    wrapped = linear_util.wrap_init(f, debug_info=info)
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, avals, lower=lower)
    return ClosedJaxpr(jaxpr, consts)


def renamed(jaxpr: ClosedJaxpr, info: DebugInfo) -> ClosedJaxpr:
    """``jaxpr`` with other debugging information."""
    return ClosedJaxpr(jaxpr.jaxpr.replace(debug_info=info), jaxpr.consts)


def expanded(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """``jaxpr`` with ordinary primitives in place of the high-level ones."""
    info = jaxpr.jaxpr.debug_info
    variables = [var for eqn in jaxpr.eqns for var in (*eqn.invars, *eqn.outvars)]
    if jaxpr.jaxpr.is_high and not any(var.aval.is_high for var in variables):
        # Lowering the whole program would also drop its custom derivatives.
        jaxpr = trace_flat(functools.partial(_Expander().run, jaxpr), jaxpr.in_avals, info)
    if jaxpr.jaxpr.is_high:
        jaxpr = trace_flat(jaxpr_as_fun(jaxpr), jaxpr.in_avals, info, lower=True)
    return jaxpr


class _Expander(Interpreter):
    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        bodies = {name: _expanded_parameter(value) for name, value in eqn.params.items()}
        avals = [atom.aval for atom in eqn.invars]
        if not eqn.primitive.is_high(*avals, **bodies):
            return bind(eqn, operands, **bodies)
        return jaxpr_as_fun(trace_flat(lambda *xs: bind(eqn, xs), avals, lower=True))(*operands)


def _expanded_parameter(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_expanded_parameter, value))
    if isinstance(value, ClosedJaxpr):
        return expanded(value)
    if isinstance(value, Jaxpr) and value.is_high:
        return expanded(compat.closed(value)).jaxpr
    return value
