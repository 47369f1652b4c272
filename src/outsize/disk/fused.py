"""Regions that must run fused."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from outsize.disk.array import DiskArray
from outsize.disk.fused_call import fused_call
from outsize.disk.mode import is_staging, switched_on
from outsize.engine import placement
from outsize.ir.epoch import pins_results
from outsize.ir.functions import function_name
from outsize.ir.spaces import is_pinned, placed_like, unpinned
from outsize.ir.tracing import Program, trace
from outsize.tiling.elementwise import BOUNDARY

# The identity at a region's edge. It is linear, so tangents and cotangents cross the same edges.
boundary_p = Primitive(BOUNDARY)
boundary_p.def_impl(lambda x, **_: x)
boundary_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(boundary_p, lambda context, x, **_: [x])
batching.defvectorized(boundary_p)
ad.deflinear2(
    boundary_p, lambda cotangent, _, entering, **params: [_cross(cotangent, entering=not entering, **params)]
)
_HOST = jax.memory.Space.Host


def _cross(x: jax.Array, *, region: str, entering: bool, space: str | None) -> jax.Array:
    """Inside a region every array has the device's type, so that any two can be combined."""
    return boundary_p.bind(unpinned(x), region=region, entering=entering, space=space)


def _pinned(x: jax.Array) -> jax.Array:
    # With its source named, the transfer's transpose brings a cotangent back from the host.
    return jax.device_put(x, _HOST, src=jax.memory.Space.Device)  # type: ignore[arg-type]


class _Edges(NamedTuple):
    """Where a region's arrays are. With the program, this decides the function that is compiled."""

    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    pinned: tuple[bool, ...]  # for each result, whether JAX is to type and place it on the host


_regions: weakref.WeakKeyDictionary[Program, dict[tuple[_Edges, bool], Callable[..., Any]]]
_regions = weakref.WeakKeyDictionary()


def space_of(x: Any) -> str | None:
    """Where an array is. None for a Python scalar, and for a traced value, which could be anywhere."""
    if is_pinned(x):
        return "device"  # it is a `jax.Array`, whose type says the rest
    while isinstance(x, Tracer) and not isinstance(x, DiskArray):
        x = getattr(x, "primal", None)  # eager differentiation carries the array itself
    if isinstance(x, jax.Array):
        return "disk" if isinstance(x, DiskArray) else "device"
    return "host" if isinstance(x, np.ndarray) and not isinstance(x, np.memmap) else None


def fused(
    *, out_spaces: Any, custom_call: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for a function none of whose intermediates may be written to disk.

    Its arguments may come from device, host and disk together. The backward pass keeps only the inputs, and
    recomputes the rest. If the function cannot run fused within the budget, the error names the intermediate.

    A float may be recomputed, so an element on the threshold of a comparison can fall on each side in turn. A
    value that is compared with its own maximum is still computed once. Inside ``jax.jit``, ``Space.Host`` is
    part of a result's type, so pass that to another region or move it with ``jax.device_put``. The body of a
    ``custom_call`` may have no effects.

    Args:
        out_spaces: A pytree prefix of the result, of ``"device"``, ``"host"``, ``"disk"``,
            ``jax.memory.Space`` and None. Under ``jax.jit``, ``Space.Host`` is pinned host memory.
        custom_call: Whether ``jax.jit`` on CUDA lowers the region to XLA's custom call ``fused``, as
            ``jax.experimental.fused`` does. This has not been run on a GPU.

    >>> import jax.numpy as jnp, numpy as np, outsize as oz
    >>> @oz.fused(out_spaces=("disk", "device"))
    ... def clip(x):
    ...     return jnp.minimum(x, 2), jnp.sum(x > 2)
    >>> clipped, count = clip(oz.DiskArray.from_numpy(np.arange(5.0)))
    >>> type(clipped).__name__, int(count)
    ('DiskArray', 2)
    """
    names = jax.tree.map(_space_name, out_spaces)
    pinned = jax.tree.map(lambda space: "host" if space is _HOST else None, out_spaces)

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(f)
        def region(*args: Any, **kwargs: Any) -> Any:
            typed_args, typed_kwargs = jax.tree.map(_without_space, (args, kwargs))
            program = trace(f, *typed_args, **typed_kwargs)
            inputs = [*program.jaxpr.consts, *jax.tree.leaves((args, kwargs))]
            outputs: Any = placement.spread(names, program.out_tree)
            on_host = tuple(map(bool, placement.spread(pinned, program.out_tree)))
            if any(on_host) and not (pins_results.value and _is_compiling()):
                on_host = (False,) * len(on_host)  # an eager call gives NumPy arrays, which mix freely
            key = _Edges(tuple(map(space_of, inputs)), tuple(outputs), on_host), custom_call
            known = _regions.setdefault(program, {})
            if key not in known:
                name = function_name(f)
                name = program.debug_info.func_src_info if name == "<lambda>" else name
                known[key] = _between_boundaries(program, name, *key)
            with switched_on():
                return program.out_tree.unflatten(known[key](*inputs))

        return region

    return decorate


def _without_space(leaf: object) -> object:
    return unpinned(jax.typeof(leaf)) if is_pinned(leaf) else leaf


def _space_name(space: Any) -> str | None:
    try:
        return placement.space_name(space)
    except placement.SpaceError:
        raise placement.SpaceError(
            f"out_spaces has {space!r}. "
            'A fused region takes "device", "host", "disk", a jax.memory.Space or None.'
        ) from None


def _is_compiling() -> bool:
    """Return True if work is being staged, as by ``jax.jit``. Eager ``grad`` and ``vmap`` run it."""
    return is_staging() and isinstance(boundary_p.bind(False, region="", entering=True, space=None), Tracer)


def _between_boundaries(program: Program, name: str, edges: _Edges, custom_call: bool) -> Callable[..., Any]:
    jaxpr, constants = program.jaxpr.jaxpr, len(program.jaxpr.consts)

    def region(*inputs: jax.Array) -> list[jax.Array]:
        inside = [_cross(x, region=name, entering=True, space=s) for x, s in zip(inputs, edges.inputs)]
        # A closed-over array has no other type in the body than the one that it was traced with.
        closed = map(placed_like, inside, [var.aval for var in jaxpr.constvars])
        results = jax.core.eval_jaxpr(jaxpr, list(closed), *inside[constants:])
        outside = [_cross(x, region=name, entering=False, space=s) for x, s in zip(results, edges.outputs)]
        return [_pinned(x) if pinned else x for x, pinned in zip(outside, edges.pinned)]

    def as_custom_call(*inputs: jax.Array) -> list[jax.Array]:
        return fused_call(region, *inputs)

    region.__name__ = as_custom_call.__name__ = name
    # With the boundaries inside the checkpoint, the backward pass recomputes them too.
    return jax.jit(as_custom_call if custom_call else jax.checkpoint(region))
