"""Finds the floats that a loop must store, because computing them again could break a tie."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from outsize.ir.primitives import COMPARISONS
from outsize.named.variation import names_of, variables, within

_KEEP_TIES = frozenset(
    ["sub", "div", "abs", "convert_element_type", "broadcast_in_dim", "reshape", "stop_gradient"]
)


def compared_with_their_extreme(equations: Sequence[JaxprEqn], name: str) -> Iterator[Any]:
    """The floats ``x`` of tests like ``x == pmax(x)``, which recomputing could miss by a last bit."""
    for extreme in equations:
        if extreme.primitive.name not in ("pmax", "pmin") or name not in names_of(extreme):
            continue
        before, after, tested = set(variables(extreme.invars)), set(extreme.outvars), set()
        for eqn in equations:
            if not after.isdisjoint(variables(eqn.invars)):
                after.update(eqn.outvars)
                if any(inner.primitive.name in COMPARISONS for inner in within(eqn)):
                    tested.update(variables(eqn.invars))
        for eqn in reversed(equations):
            if not before.isdisjoint(eqn.outvars):
                before.update(variables(eqn.invars))
            elif not tested.isdisjoint(eqn.outvars) and (
                after.isdisjoint(eqn.outvars) or eqn.primitive.name in _KEEP_TIES
            ):
                tested.update(variables(eqn.invars))
        yield from (var for var in tested & before if jnp.issubdtype(var.aval.dtype, jnp.inexact))
