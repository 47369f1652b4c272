"""`dynamic`: trace with symbolic sizes, then rewrite to plain JAX."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.tree_util import keystr

from outsize.bounded import rules  # noqa: F401  Registers them.
from outsize.bounded.array import BoundedArray
from outsize.bounded.checks import Verdict
from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded
from outsize.bounded.operations import as_array
from outsize.bounded.primitives import equations, own_dims
from outsize.bounded.symbols import symbols_in
from outsize.bounded.tracing import SymbolicSizes
from outsize.ir.tracing import trace


def dynamic(f: Callable[..., Any]) -> Callable[..., Any]:
    """Let the sizes of arrays inside ``f`` depend on the data.

    `compress`, `nonzero`, `unique`, `iota` and `broadcast` make such arrays, and ordinary ``jax.numpy``
    code works on them. They leave and enter as `BoundedArray`s. Arrays and numbers among the arguments
    are traced, and ``f`` is compiled once for each set of shapes, whatever the sizes turn out to be.

    Strings and Python bools are static. A check that fails is an `OutsizeError`, or under ``jax.jit`` a
    ``JaxRuntimeError`` with the same message. JAX traces with symbolic sizes of at least 1, and so:

    - ``len(kept)`` and most comparisons of sizes are refused. ``kept.size == 0`` is false.
    - ``kept[:1]`` is an error on an empty selection, and so is joining its ``kept[1:]`` to another array. In
      a program that has ``kept[1:]``, ``kept.size - 1`` is never below 0.
    - ``lax.top_k(kept, 3)`` needs 3 entries, even in a branch that is not taken. So may a slice of a slice.
    - ``jnp.convolve``, ``jnp.interp``, ``jax.random.permutation`` and a search in such an array cannot be
      traced, except ``searchsorted`` with ``method="compare_all"``.
    - For ``prod``, ``cumprod`` and ``cummax`` along a dynamic axis, put ``jax.grad`` outside.
    - A ``vmap`` inside uses one mask for all examples; ``jax.vmap(dynamic(f))`` gives each its own.
    - A loop's carry cannot change size, and a size that differs at each step cannot leave the loop.
    - Random numbers are those of the trimmed shape if the first axis alone is dynamic.

    >>> import jax, jax.numpy as jnp, outsize as oz
    >>> mean_log = oz.dynamic(lambda x: jnp.log(oz.compress(x > 0, x)).mean())
    >>> jax.grad(mean_log)(jnp.array([0.5, 0.0, 2.0])).tolist()
    [1.0, 0.0, 0.25]
    """

    @functools.wraps(f)
    def symbolic(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map_with_path(
            _enter, (args, kwargs), is_leaf=lambda x: isinstance(x, BoundedArray | _Static)
        )
        return f(*args, **kwargs)

    @jax.jit
    @functools.wraps(f)
    def rewritten(*args: Any, **kwargs: Any) -> tuple[Any, Verdict]:
        sizes = SymbolicSizes()
        program = sizes.trace(symbolic, *args, **kwargs)
        padding = Padding(sizes)
        results = map(_leave, padding.evaluate(program.jaxpr, *jax.tree.leaves((args, kwargs))))
        return jax.tree.unflatten(program.out_tree, results), Verdict(
            padding.fault, tuple(padding.complaints)
        )

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(lambda x: _Static(x) if isinstance(x, str | bool) else x, (args, kwargs))
        if (outer := SymbolicSizes.active()) and _shares_sizes(outer, symbolic, args, kwargs):
            return symbolic(*args, **kwargs)
        results, verdict = rewritten(*args, **kwargs)
        verdict.enforce()
        return results

    return call


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: str | bool


def _enter(path: Any, x: Any) -> Any:
    if isinstance(x, BoundedArray):
        return as_array(x, f"argument {keystr(path[1:])}")
    return x.value if isinstance(x, _Static) else x


def _leave(result: Padded) -> Any:
    if not result.dynamic_axes:
        return result.data
    result = result.compacted().masked()
    return BoundedArray(result.data, [layout.count for layout in result.layouts])


def _shares_sizes(outer: SymbolicSizes, f: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether sizes pass between ``f`` and the dynamic function that calls it.

    If none do, it is rewritten apart, so that under ``vmap`` each example can have its own.
    """
    earlier = set(outer.origins)
    jaxpr = trace(f, *args, **kwargs).jaxpr
    used = symbols_in([own_dims(eqn) for eqn in equations(jaxpr)])
    return bool(symbols_in([aval.shape for aval in jaxpr.out_avals]) or earlier.intersection(used))
