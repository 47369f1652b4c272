"""Which equations use a named axis, and which values vary along it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, unmapped_aval

from outsize.ir.interpreter import bind
from outsize.ir.staging import trace_flat

T = TypeVar("T")


def with_axes(sizes: Mapping[str, Any], compute: Callable[[], T]) -> T:
    """The value of ``compute()``, with the names bound so that it can trace collectives over them."""
    results: list[T] = []

    def call() -> None:
        results.append(compute())

    bound = call
    for name, size in sizes.items():
        bound = jax.vmap(bound, axis_name=name, axis_size=size)
    bound()
    return results[0]


def is_bound(name: str) -> bool:
    """Whether an enclosing map has an axis of this name."""
    try:
        jax.lax.axis_size(name)
    except NameError:
        return False
    return True


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """``eqn``, and every equation nested in it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from within(inner)


def variables(atoms: Iterable[Any]) -> list[Any]:
    """The atoms that are not literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def names_of(eqn: JaxprEqn) -> tuple[str, ...]:
    """The named axes of a collective, and none for any other equation."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes"))
    return tuple(a for a in (axes if isinstance(axes, tuple | list) else [axes]) if isinstance(a, str))


def varying_results(
    f: Callable[..., Sequence[Any]], avals: Sequence[Any], varying: Sequence[bool], name: str, size: Any
) -> list[bool]:
    """Which results of ``f``, a function of one element, ``vmap`` finds to vary along ``name``."""
    found: list[bool] = []

    @jax.custom_batching.custom_vmap
    def probe(results: list[Any]) -> list[Any]:
        found[:] = [False] * len(results)
        return results

    @probe.def_vmap
    def _(axis_size: Any, batched: list[list[bool]], results: list[Any]) -> tuple[list[Any], list[bool]]:
        found[:] = batched[0]
        return results, batched[0]

    in_axes = [0 if flag else None for flag in varying]
    whole = [unmapped_aval(size, axis, aval) for axis, aval in zip(in_axes, avals)]
    trace_flat(jax.vmap(lambda *xs: probe(list(f(*xs))), in_axes, axis_name=name, axis_size=size), whole)
    return found


def couples_elements(eqn: JaxprEqn, name: str, size: int) -> bool:
    """Whether ``eqn`` or its derivative would give another answer on a part of the axis ``name``."""
    return any(
        name in names_of(inner) or _draws_by_batch(inner) or _derivative_uses(inner, name, size)
        for inner in within(eqn)
    )


def _draws_by_batch(eqn: JaxprEqn) -> bool:
    """Under ``vmap``, XLA's generator draws for a whole batch from its first key."""
    dtypes = [str(getattr(atom.aval, "dtype", "")) for atom in eqn.invars]
    return eqn.primitive.name == "rng_bit_generator" or (
        eqn.primitive.name.startswith("random_") and any(dtype.endswith("rbg>") for dtype in dtypes)
    )


def _derivative_uses(eqn: JaxprEqn, name: str, size: int) -> bool:
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return False

    def inexact_results(*operands: Any) -> list[Any]:
        return [x for x in bind(eqn, operands) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def derivative(*operands: Any) -> list[Any]:
        # The leading constants are not differentiable.
        count = eqn.params["num_consts"]
        results, pull_back = jax.vjp(functools.partial(inexact_results, *operands[:count]), *operands[count:])
        return list(pull_back(results))

    try:
        jaxpr = with_axes({name: size}, lambda: trace_flat(derivative, [atom.aval for atom in eqn.invars]))
    except Exception:
        # A rule may refuse to be differentiated. Chunks leave the name unbound, so any use of it raises.
        return False
    return any(name in names_of(inner) for outer in jaxpr.eqns for inner in within(outer))
