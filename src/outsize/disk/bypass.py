"""Handing an operation on arrays in memory back to JAX, as cheaply as can be."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.core.primitives import jit_p

from outsize.disk.mode import EVALUATION

_options = operator.itemgetter(
    "in_shardings", "out_shardings", "in_layouts", "out_layouts",
    "compiler_options_kvs", "ctx_mesh", "donated_invars",
)  # fmt: skip
_jitted: weakref.WeakKeyDictionary[Any, tuple[Any, Callable[..., Any] | None]] = weakref.WeakKeyDictionary()


def evaluate(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """JAX evaluates a jitted call by making a new dispatcher each time. Keeping one is much faster."""
    if primitive is jit_p:
        jaxpr, options = params["jaxpr"], _options(params)
        known, jitted = _jitted.get(jaxpr) or _jitted.setdefault(jaxpr, (options, _jit(jaxpr, params)))
        if jitted and known == options:
            return jitted(*args)
    return EVALUATION.process_primitive(primitive, args, params)


def _jit(jaxpr: Any, params: dict[str, Any]) -> Callable[..., Any] | None:
    """An equal ``jax.jit``, unless the call has options beyond donation."""
    in_shardings, out_shardings, in_layouts, out_layouts, compiler_options, mesh, donated = _options(params)
    is_sharded = any(isinstance(s, jax.sharding.Sharding) for s in (*in_shardings, *out_shardings))
    if is_sharded or any((*in_layouts, *out_layouts)) or compiler_options or not mesh.empty:
        return None
    alive = weakref.ref(jaxpr)  # so that the entry goes when the user's function does

    def call(*args: Any) -> Any:
        return jaxpr_as_fun(alive())(*args)

    call.__name__ = params["name"]
    return jax.jit(call, donate_argnums=[i for i, is_donated in enumerate(donated) if is_donated])
