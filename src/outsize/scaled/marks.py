"""Marks that tell `autoscale` what a piece of a program means, and that nothing else has to know.

A marked function is ordinary JAX, which runs under `jax.jit`, on files and under the other rewrites. Its mark
is a `jax.named_scope` that holds its settings as JSON, where a rule of the `Scaler` finds it.
"""

import functools
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

# Reports and plans give the user's line, not one of this package.
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)

_PREFIX = "outsize.scaled."
MARKED_CALL = "custom_vmap_call"  # the primitive that a `marked` function becomes


def mark(kind: str, **settings: Any) -> AbstractContextManager[Any]:
    """Mark the equations that are traced inside this block."""
    return jax.named_scope(f"{_PREFIX}{kind}:{json.dumps(settings)}")


def mark_of(eqn: JaxprEqn) -> tuple[str | None, dict[str, Any]]:
    """Return the kind of an equation's innermost mark, or None, and that mark's settings."""
    for scope in reversed(eqn.source_info.name_stack.stack):
        if scope.name.startswith(_PREFIX):
            kind, settings = scope.name.removeprefix(_PREFIX).split(":", 1)
            return kind, {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(settings).items()}
    return None, {}


def is_marked_function(eqn: JaxprEqn) -> bool:
    """Return True for the call of a `marked` function. Its body is cached, so only it has the user's line."""
    return eqn.primitive.name == "jit" and eqn.params["name"].startswith(_PREFIX)


def is_backward(eqn: JaxprEqn, in_backward_call: bool) -> bool:
    """Return True if ``eqn`` computes a cotangent, going by the scopes that JAX itself has opened."""
    for scope in reversed(eqn.source_info.name_stack.stack):
        if scope.name == "rematted_computation":
            return False
        if scope.name == "transpose" and type(scope).__name__ == "Transform":
            return True
    return in_backward_call


def marked(kind: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make ``f(*arrays, **settings)`` one marked equation, whose results have no derivative.

    Under `jax.vmap` it is called again with the mapped axis first, so its settings count axes from the end.
    """

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        def body(settings: tuple[tuple[str, Any], ...], *arrays: jax.Array) -> Any:
            def mapped(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
                stacks = [
                    x if m else jnp.broadcast_to(x, (size, *x.shape)) for x, m in zip(arrays, is_mapped)
                ]
                results = staged(settings, *stacks)
                return results, jax.tree.map(lambda _: True, results)

            function = custom_vmap(lambda *arrays: f(*arrays, **dict(settings)))
            function.def_vmap(mapped)
            with mark(kind, **dict(settings)):
                return function(*arrays)

        body.__name__ = _PREFIX + kind
        staged = jax.jit(body, static_argnums=0)

        @functools.wraps(f)
        def call(*arrays: jax.Array, **settings: Any) -> Any:
            return staged(tuple(settings.items()), *lax.stop_gradient(arrays))

        return call

    return decorate
