"""From a Python function to a `Program`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from outsize.program import compat


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function: its jaxpr, and the pytrees of its ``(args, kwargs)`` and of its result."""

    jaxpr: ClosedJaxpr
    in_tree: Any
    out_tree: Any

    @property
    def debug_info(self) -> Any:
        """Has ``func_name``, ``func_src_info``, ``arg_names`` and ``result_paths``."""
        return self.jaxpr.jaxpr.debug_info


def trace(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Trace ``f`` on the shapes and dtypes of its arguments."""
    args, kwargs = jax.tree.map(abstract, (args, kwargs))
    traced = jax.jit(f).trace(*args, **kwargs)
    return Program(compat.lowered(traced), jax.tree.structure((args, kwargs)), traced.out_tree)


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype that JAX gives to ``leaf``."""
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
