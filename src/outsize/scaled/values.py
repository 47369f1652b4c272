"""What the interpreter holds for a variable that depends on a scaled input."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from outsize.scaled.array import ScaledArray
from outsize.scaled.exponents import ScaleFactor
from outsize.scaled.formats import NARROW_FLOATS, widest
from outsize.scaled.layout import ScaleLayout, inherited
from outsize.scaled.rounding import rescaled


@dataclass(frozen=True)
class Ancestry:
    """The widest dtype and the layouts of the scaled arrays that a value comes from."""

    dtype: np.dtype
    layouts: frozenset[ScaleLayout]

    def layout_for(self, shape: tuple[int, ...]) -> ScaleLayout:
        return inherited(shape, self.layouts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledValue:
    """A value in one or both of two equal forms: ``wide``, and ``narrow`` times the scalar ``gain``.

    ``wide`` has the dtype that the program gave it, which may be an integer, but float32 in place of a narrow
    float. Only it has a derivative, so no cotangent is ever narrow inside a function. It is absent only for a
    float32 with no gain.
    """

    ancestry: Ancestry = field(metadata={"static": True})
    wide: Any = None
    narrow: ScaledArray | None = None
    gain: ScaleFactor | None = None
    # Whether the program chose the narrow form, so that a result keeps it whatever the ancestry.
    is_cast: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.narrow.shape if self.narrow is not None else self.wide.shape

    @property
    def dtype(self) -> Any:
        return np.dtype(jnp.float32) if self.wide is None else self.wide.dtype

    def settled(self) -> "ScaledValue":
        """The same value with no gain."""
        if self.narrow is None or self.gain is None:
            return self
        return replace(self, narrow=rescaled(self.narrow, self.gain), gain=None)


def result_type(eqn: JaxprEqn, position: int = 0) -> Any:
    """The shape and dtype that the program gives to a result of ``eqn``."""
    return eqn.outvars[position].aval


def wide_dtype(aval: Any) -> np.dtype:
    """Return the dtype of the wide form of a value that has the type ``aval`` in the program."""
    return np.dtype(jnp.float32) if aval.dtype in NARROW_FLOATS else aval.dtype


def as_operand(x: Any) -> Any:
    """``x`` with a shape and a dtype, which a literal may lack."""
    return x if isinstance(x, ScaledValue) else jnp.asarray(x)


def wide(x: Any) -> Any:
    """A `ScaledValue` or a plain operand as the ordinary array that the program expects."""
    if not isinstance(x, ScaledValue):
        return x
    return x.narrow.to_array() if x.wide is None and x.narrow is not None else x.wide


def narrow(x: Any) -> ScaledArray | None:
    """The narrow form of an operand, less its gain, if it has one."""
    return x.narrow if isinstance(x, ScaledValue) else None


def ancestry_of(*operands: Any) -> Ancestry | None:
    """The joint ancestry of `ScaledValue`s and of other ancestries; None if all are plain."""
    found = [
        x.ancestry if isinstance(x, ScaledValue) else x
        for x in operands
        if isinstance(x, ScaledValue | Ancestry)
    ]
    if not found:
        return None
    layouts = {held.layout for held in map(narrow, operands) if held is not None}
    return Ancestry(widest(a.dtype for a in found), frozenset(layouts.union(*(a.layouts for a in found))))


def descend(ancestry: Ancestry | None, array: Any) -> Any:
    """An ordinary array as a `ScaledValue` of this ancestry, or as it is if there is none."""
    return array if ancestry is None else ScaledValue(ancestry, promoted(array))


def promoted(x: Any) -> Any:
    """Return an array of a narrow float in float32, and anything else as it is."""
    if getattr(x, "dtype", None) in NARROW_FLOATS and isinstance(jax.typeof(x), jax.core.ShapedArray):
        return jnp.asarray(x).astype(jnp.float32)
    return x
