"""Regions that must run fused."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from outsize.disk.array import DiskArray
from outsize.disk.mode import switched_on
from outsize.engine import placement
from outsize.ir.functions import function_name
from outsize.ir.tracing import Program, trace
from outsize.tiling.elementwise import BOUNDARY

# The identity at a region's edge. It is linear, so tangents and cotangents cross the same edges.
boundary_p = Primitive(BOUNDARY)
boundary_p.def_impl(lambda x, **_: x)
boundary_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(boundary_p, lambda context, x, **_: [x])
batching.defvectorized(boundary_p)
ad.deflinear2(
    boundary_p,
    lambda cotangent, _, entering, **params: [boundary_p.bind(cotangent, entering=not entering, **params)],
)

_Spaces = tuple[str | None, ...]
_regions: weakref.WeakKeyDictionary[Program, dict[tuple[_Spaces, _Spaces], Callable[..., Any]]]
_regions = weakref.WeakKeyDictionary()


def space_of(x: Any) -> str | None:
    """Where an array is. None for a Python scalar, and for a traced value, which could be anywhere."""
    while isinstance(x, jax.core.Tracer) and not isinstance(x, DiskArray):
        x = getattr(x, "primal", None)  # eager differentiation carries the array itself
    if isinstance(x, jax.Array):
        return "disk" if isinstance(x, DiskArray) else "device"
    return "host" if isinstance(x, np.ndarray) and not isinstance(x, np.memmap) else None


def fused(*, out_spaces: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for a function none of whose intermediates may be written to disk.

    ``out_spaces`` is a pytree prefix of the result, of ``"device"``, ``"host"``, ``"disk"``,
    ``jax.memory.Space`` and None. The backward pass keeps only the inputs, and recomputes the rest. If the
    function cannot run fused within the budget, the error names the intermediate.

    >>> import jax.numpy as jnp, numpy as np, outsize as oz
    >>> @oz.fused(out_spaces=("disk", "device"))
    ... def clip(x):
    ...     return jnp.minimum(x, 2), jnp.sum(x > 2)
    >>> clipped, count = clip(oz.DiskArray.from_numpy(np.arange(5.0)))
    >>> type(clipped).__name__, int(count)
    ('DiskArray', 2)
    """
    names = jax.tree.map(_space_name, out_spaces)

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(f)
        def region(*args: Any, **kwargs: Any) -> Any:
            program = trace(f, *args, **kwargs)
            inputs = [*program.jaxpr.consts, *jax.tree.leaves((args, kwargs))]
            key: Any = tuple(map(space_of, inputs)), tuple(placement.spread(names, program.out_tree))
            known = _regions.setdefault(program, {})
            if key not in known:
                name = function_name(f)
                name = program.debug_info.func_src_info if name == "<lambda>" else name
                known[key] = _between_boundaries(program.jaxpr.jaxpr, len(program.jaxpr.consts), name, *key)
            with switched_on():
                return program.out_tree.unflatten(known[key](*inputs))

        return region

    return decorate


def _space_name(space: Any) -> str | None:
    try:
        return placement.space_name(space)
    except placement.SpaceError:
        raise placement.SpaceError(
            f"out_spaces has {space!r}. "
            'A fused region takes "device", "host", "disk", a jax.memory.Space or None.'
        ) from None


def _between_boundaries(
    jaxpr: Any, constants: int, name: str, in_spaces: _Spaces, out_spaces: _Spaces
) -> Callable[..., Any]:
    def cross(values: Sequence[Any], spaces: _Spaces, entering: bool) -> list[Any]:
        return [boundary_p.bind(x, region=name, entering=entering, space=s) for x, s in zip(values, spaces)]

    def region(*inputs: Any) -> list[Any]:
        inside = cross(inputs, in_spaces, entering=True)
        outputs = jax.core.eval_jaxpr(jaxpr, inside[:constants], *inside[constants:])
        return cross(outputs, out_spaces, entering=False)

    region.__name__ = name
    # With the boundaries inside the checkpoint, the backward pass recomputes them too.
    return jax.jit(jax.checkpoint(region))
