"""What becomes of each operation under the mode: JAX runs it, it is put off, or the engine runs it now."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.extend.core.primitives import device_put_p, dynamic_slice_p, slice_p

from outsize.disk import bypass, extremes, lazy
from outsize.disk.array import DiskArray
from outsize.disk.lazy import LazyOp
from outsize.disk.mode import EVALUATION, TRACE
from outsize.disk.traits import Call, Traits, describe
from outsize.disk.values import LazyValue, live_shapes
from outsize.engine import settings
from outsize.engine.placement import (
    MemorySpace,
    ResultRequest,
    Shapes,
    Target,
    place_results,
    shapes_for_disk,
)
from outsize.errors import UnsupportedError
from outsize.ir.graph import LONGEST_INT32_AXIS
from outsize.ir.spaces import placed_like
from outsize.machine import Machine

_LONGEST_LAZY_CALL = 64  # equations
_SMALLEST_FILL = 2**16


class _Autodiff(threading.local):
    """Follows eager differentiation, whose backward pass may build a gradient from small arrays alone."""

    shapes: Shapes = frozenset()  # of the DiskArrays in the latest forward pass
    is_forward = False

    def observe(self, shapes: Shapes) -> Shapes:
        """Given the shapes of an operation's DiskArrays, the shapes of result that belong on disk."""
        stack = source_info_util.current_name_stack().stack
        transforms = {entry.name for entry in stack if type(entry).__name__ == "Transform"}
        was_forward, self.is_forward = self.is_forward, "jvp" in transforms and "transpose" not in transforms
        if self.is_forward:
            self.shapes = {*self.shapes, *shapes} if was_forward else shapes
        return {*self.shapes, *shapes} if "transpose" in transforms else shapes


_autodiff = _Autodiff()
_machine = functools.lru_cache(maxsize=8)(Machine)


def apply(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """The results of one operation, as `Trace.process_primitive` gives them."""
    on_disk = [x for x in args if isinstance(x, Tracer)]
    if leaked := on_disk and [x for x in on_disk if not isinstance(x, DiskArray)]:
        return EVALUATION.process_primitive(primitive, leaked, params)  # which explains the leak
    if primitive is device_put_p:
        return _device_put(args, params) if on_disk else bypass.evaluate(primitive, args, params)
    if primitive is slice_p and on_disk and (starts := _moving_starts(on_disk[0], params)):
        sizes = tuple(b - a for a, b in zip(params["start_indices"], params["limit_indices"]))
        return apply(dynamic_slice_p, [*args, *starts], {"slice_sizes": sizes})
    traits, machine = describe(primitive, args, params), _machine(settings.current().budget)
    shapes = _autodiff.observe({x.shape for x in on_disk if x.ndim}) if on_disk or _autodiff.shapes else set()
    if not on_disk:
        if traits is None:
            return EVALUATION.process_primitive(primitive, args, params)
        shapes = _shapes_to_join(traits, shapes, machine)
        is_large = traits.peak > machine.budget or traits.growth > machine.large
        is_placed = any(
            result.region_space in (MemorySpace.DISK, MemorySpace.HOST) for result in traits.results
        )
        if not (shapes or is_large or is_placed or traits.is_external) or any(map(_is_sharded, args)):
            return bypass.evaluate(primitive, args, params)
    if traits is None:
        raise UnsupportedError(
            f"`{params.get('name', primitive.name)}` uses a DiskArray together with references or tokens, "
            "which cannot be tiled. Pass arrays only, or load the DiskArray with oz.materialize."
        )
    call = Call(traits, primitive, params, source_info_util.current().traceback)
    results = _results(call, args, _spaces(traits, on_disk, shapes, machine), machine)
    return results if primitive.multiple_results else results[0]


TRACE.apply = apply


def _moving_starts(x: Tracer, params: dict[str, Any]) -> list[np.int32] | None:
    """Return the starts of a small slice as operands, so that the minibatches of a loop share a kernel."""
    lengths = [b - a for a, b in zip(params["start_indices"], params["limit_indices"])]
    is_dense = max(params["strides"] or [1]) == 1 and max(x.shape, default=0) <= LONGEST_INT32_AXIS
    is_small = 0 < 4 * math.prod(lengths) <= x.size
    return list(map(np.int32, params["start_indices"])) if is_dense and is_small else None


def _device_put(args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """A DiskArray stays where it is."""
    return [
        x.__copy__() if isinstance(x, DiskArray) else device_put_p.bind(x, **dict(zip(params, zip(own))))[0]
        for x, *own in zip(args, *params.values())
    ]


def _is_sharded(x: Any) -> bool:
    return isinstance(x, jax.Array) and len(x.sharding.device_set) > 1


def _shapes_to_join(traits: Traits, gradients: Shapes, machine: Machine) -> Shapes:
    """The results of work in memory that belong with DiskArrays: their gradients, and their `zeros_like`."""
    if not gradients and traits.growth < _SMALLEST_FILL:
        return gradients
    is_fill = traits.growth >= max(_SMALLEST_FILL, machine.budget // 1024) and not any(
        a.ndim for a in traits.in_avals
    )
    return {a.shape for a in traits.out_avals if a.shape in gradients or (is_fill and a.shape in live_shapes)}


def _spaces(traits: Traits, on_disk: Sequence[Tracer], gradients: Shapes, machine: Machine) -> list[Target]:
    shapes = {*gradients, *shapes_for_disk(traits.results, [x.shape for x in on_disk])}
    if len(traits.out_avals) == 1 and any(1 < x.size == traits.out_avals[0].size for x in on_disk):
        shapes.add(traits.out_avals[0].shape)  # a transpose or a reshape
    # Eager code holds many results at once, so each call gets less room than one of `oz.jit`.
    return place_results(traits.results, ResultRequest([None] * len(traits.results), shapes), machine.large)


def _results(call: Call, args: Sequence[Any], spaces: list[Target], machine: Machine) -> list[Any]:
    traits, is_residual = call.traits, _autodiff.is_forward
    in_memory = [aval for x, aval in zip(args, traits.in_avals) if not isinstance(x, DiskArray)]
    is_urgent = (
        traits.has_effects
        or any(result.region_space for result in traits.results)
        or sum(aval.size * aval.dtype.itemsize for aval in in_memory) > machine.large
        or (not is_residual and (traits.length > _LONGEST_LAZY_CALL or set(spaces) != {MemorySpace.DISK}))
    )
    operands = [x._operand() if isinstance(x, DiskArray) else x for x in args]
    if not is_urgent:
        lazy.shorten(operands, machine)
        operands = [_own_copy(x, aval) for x, aval in zip(operands, traits.in_avals)]
    step = LazyOp(call, extremes.taken_again(traits, operands), is_residual)
    promised = step.promise()
    wanted = {
        contents: space
        for contents, space in zip(promised, spaces)
        if is_urgent or space is not MemorySpace.DISK
    }
    computed = lazy.compute(wanted, [step]) if wanted or traits.has_effects else {}
    results = [
        DiskArray._of(contents) if space is MemorySpace.DISK else _typed(computed[contents], aval)
        for contents, space, aval in zip(promised, spaces, traits.out_avals)
    ]
    if len(operands) == len(results) == 1 and spaces == [MemorySpace.DEVICE]:
        extremes.note(call, operands[0], results[0])
    return results


def _own_copy(operand: Any, aval: jax.core.ShapedArray) -> Any:
    """Its owner may change or donate an array in memory before a lazy step reads it."""
    if isinstance(operand, LazyValue):
        return operand
    return np.array(operand, aval.dtype) if isinstance(aval.dtype, np.dtype) else operand.copy()


def _typed(result: Any, aval: jax.core.ShapedArray) -> Any:
    if not isinstance(result, jax.Array):
        return result
    if jax.typeof(result).weak_type != aval.weak_type:
        params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
        result = lax.convert_element_type_p.bind(result, **params)
    return placed_like(result, aval)
