"""Rewrites collectives into forms that ``vmap`` gets right, and what it leaves into ordinary operations."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from outsize.errors import UnsupportedError
from outsize.ir.control_flow import checkpointed
from outsize.ir.interpreter import Interpreter, bind, source_line
from outsize.ir.staging import trace_flat
from outsize.named.axes import AxisError
from outsize.named.reductions import REDUCTIONS, is_narrow
from outsize.named.variation import names_of, with_axes, within

_DERIVATIVE_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk")


class Simplifier(Interpreter):
    """Leaves collectives over one name each, and none over positional axes. The rest stays as it is."""

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        self.sizes = sizes  # Of the names of this xmap, the outermost first.

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if not any(inner.primitive.name in self.rules and _is_collective(inner) for inner in within(eqn)):
            return bind(eqn, operands)
        if eqn.params.get("axis_index_groups") is not None and self.owns(eqn):
            raise UnsupportedError(
                f"xmap: the collective at {source_line(eqn)} has axis_index_groups, which named axes do not "
                "support. Reshape the axis into two, and name each."
            )
        return super().apply(eqn, operands)

    def owns(self, eqn: JaxprEqn) -> bool:
        """Whether the collective is over a name of this xmap."""
        return any(name in self.sizes for name in names_of(eqn))


def _is_collective(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in REDUCTIONS or bool(names_of(eqn))


@Simplifier.rule(*REDUCTIONS)
def _reduce(self: Simplifier, eqn: JaxprEqn, x: Any) -> Any:
    axes = eqn.params["axes"]
    positional = tuple(axis for axis in axes if isinstance(axis, int))
    if eqn.primitive.name == "psum" and is_narrow(x) and (positional or self.owns(eqn)):
        return _reduce(self, eqn, lax.convert_element_type(x, jnp.float32)).astype(x.dtype)
    if positional:
        x = REDUCTIONS[eqn.primitive.name].whole(x, positional)
    # The innermost name first, so that a loop over it need not communicate along the outer ones.
    for name in reversed([*self.sizes]):
        if name in axes:
            if not isinstance(self.sizes[name], int):
                # vmap multiplies a uniform value by the size, and cannot if that is symbolic.
                x = lax.select(lax.axis_index(name) >= 0, x, x)
            (x,) = bind(eqn, [x], axes=(name,))
    if others := tuple(axis for axis in axes if not isinstance(axis, int) and axis not in self.sizes):
        (x,) = bind(eqn, [x], axes=others)
    return x


def _gathered(x: Any, names: Sequence[str]) -> Any:
    """Every element's ``x`` along a new leading axis, in the order of ``axis_index(names)``."""
    shape = jnp.shape(x)
    for name in reversed(names):
        x = lax.all_gather(x, name)
    return x.reshape(math.prod(x.shape[: len(names)]), *shape)


@Simplifier.rule("all_gather")
def _all_gather(self: Simplifier, eqn: JaxprEqn, x: Any) -> Any:
    if len(names_of(eqn)) == 1 or not self.owns(eqn):
        return bind(eqn, [x])[0]
    gathered = jnp.moveaxis(_gathered(x, names_of(eqn)), 0, eqn.params["all_gather_dimension"])
    return gathered.reshape(eqn.outvars[0].aval.shape)  # type: ignore[attr-defined]


@Simplifier.rule("ppermute")
def _ppermute(self: Simplifier, eqn: JaxprEqn, x: Any) -> Any:
    if not self.owns(eqn):
        return bind(eqn, [x])[0]
    names = names_of(eqn)
    size = lax.axis_size(names)
    pairs = np.array(eqn.params["perm"], np.int32).reshape(-1, 2) % max(size, 1)
    if any(len(set(column)) < len(pairs) for column in pairs.T):
        raise AxisError(
            f"xmap: the ppermute over {names} at {source_line(eqn)} repeats a source or a destination. "
            "List each at most once."
        )
    if len(names) == 1 and len(pairs) == size:
        return bind(eqn, [x], perm=tuple(map(tuple, pairs.tolist())))[0]
    sources = np.full(size, -1, np.int32)
    sources[pairs[:, 1]] = pairs[:, 0]
    source = jnp.asarray(sources)[lax.axis_index(names)]
    return lax.select(source >= 0, _gathered(x, names)[source], jnp.zeros_like(x))


@Simplifier.rule("remat2")
def _checkpoint(self: Simplifier, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    return checkpointed(eqn, functools.partial(self.run, eqn.params["jaxpr"]))(*operands)


@Simplifier.rule("custom_jvp_call", "custom_vjp_call")
def _keep_derivative(self: Simplifier, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    body = eqn.params["call_jaxpr"]
    simplified = trace_flat(functools.partial(self.run, body), body.in_avals, body.jaxpr.debug_info)
    rules = {key: _with_names(eqn.params[key], self.sizes) for key in _DERIVATIVE_RULES if key in eqn.params}
    return bind(eqn, operands, call_jaxpr=simplified, **rules)


def _with_names(rule: linear_util.WrappedFun, sizes: Mapping[str, Any]) -> linear_util.WrappedFun:
    """JAX traces a derivative rule when it is first needed, which is after the names have gone."""
    return linear_util.wrap_init(
        lambda *args: with_axes(sizes, lambda: rule.call_wrapped(*args)), debug_info=rule.debug_info
    )
