"""Comparing a lazy array with its own maximum or minimum.

Floats that are computed twice may differ in their last bits, so ``y == y.max()`` could find nothing in a
lazy ``y``. Such a comparison takes the maximum again, in its own program, where the planner can see both.
"""

import hashlib
from typing import Any

import jax
import numpy as np
from jax import lax

from outsize.disk.array import DiskArray
from outsize.disk.lazy import LazyOp
from outsize.disk.traits import Call, Traits, describe
from outsize.disk.values import LazyValue
from outsize.ir.primitives import COMPARISONS

_EXTREMES = frozenset(["reduce_max", "reduce_min"])


def note(call: Call, operand: Any, result: jax.Array) -> None:
    """Remember a call of one operand, if it took an extreme of a lazy array."""
    is_lazy = isinstance(operand, LazyValue) and operand.step
    takes_extreme = not _EXTREMES.isdisjoint(call.traits.primitives)
    if is_lazy and takes_extreme and jax.dtypes.issubdtype(result.dtype, np.floating):
        operand.extremes[_digest(result)] = call


def taken_again(traits: Traits, operands: list[Any]) -> list[Any]:
    """The operands of a call. If it compares, an extreme of another operand becomes lazy too."""
    if COMPARISONS.isdisjoint(traits.primitives):
        return operands
    known = {key: (call, x) for x in operands if isinstance(x, LazyValue) for key, call in x.extremes.items()}

    def again(operand: Any, aval: Any) -> Any:
        if isinstance(operand, LazyValue) or not isinstance(aval.dtype, np.dtype):
            return operand
        found = known.get(_digest(np.asarray(operand, aval.dtype)))
        return _promised(*found, aval.shape) if found else operand

    return list(map(again, operands, traits.in_avals)) if known else operands


def _promised(call: Call, operand: LazyValue, shape: tuple[int, ...]) -> LazyValue:
    (extreme,) = LazyOp(call, [operand]).promise()
    params = {"new_sizes": shape, "dimensions": None, "sharding": None}
    traits = describe(lax.reshape_p, [DiskArray._of(extreme)], params)
    assert traits
    return LazyOp(Call(traits, lax.reshape_p, params, call.traceback), [extreme]).promise()[0]


def _digest(array: Any) -> bytes:
    return hashlib.blake2b(np.asarray(array).tobytes() + array.dtype.name.encode(), digest_size=16).digest()
