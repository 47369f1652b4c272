"""The arrays that expressions start from."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.labelled.expression import ArrayOp, Expression, carrier, expression, replaced
from outsize.storage import Source
from outsize.storage.boxes import Shape
from outsize.storage.joined import JoinedSource
from outsize.storage.views import OneRow

_MOST_CONSTANT_BYTES = 2**16


@dataclass(frozen=True)
class Constant(ArrayOp):
    """A small array, whose values the planner can see."""

    data: bytes
    dtype: np.dtype
    form = "array"

    def values(self, shape: Shape) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(shape)

    def lower(self, shape: Shape, *operands: Array) -> Array:
        return jnp.asarray(self.values(shape))


class Input(ArrayOp):
    """An argument of the program."""

    def lower(self, shape: Shape, *operands: Array) -> Array:
        raise AssertionError("an input is given, not computed")


@dataclass(frozen=True, eq=False)
class InMemory(Input):
    array: np.ndarray
    form = "array"


class OnDisk(Input):
    """A stored array. It is opened when it is first read, since most variables of a dataset never are."""

    def __init__(self, opener: Callable[[], Source]) -> None:
        self._opener = opener

    @functools.cached_property
    def source(self) -> Source:
        return self._opener()

    @property
    def form(self) -> Hashable:
        return "stored"


def from_numpy(array: np.ndarray) -> Expression:
    """Return the values that ``array`` has now."""
    dtype = array.dtype.newbyteorder("=")
    if array.nbytes <= _MOST_CONSTANT_BYTES:
        data = array.astype(dtype, copy=False).tobytes()
        return expression(Constant(data, carrier(dtype)), (), array.shape, dtype)
    kept = array if isinstance(array, np.memmap) else np.array(array, dtype, order="C")
    return expression(InMemory(kept.view(carrier(kept.dtype))), (), array.shape, dtype)


def from_source(source: Source, dtype: np.dtype) -> Expression:
    return expression(OnDisk(functools.partial(_itself, source)), (), source.shape, dtype)


def _itself(source: Source) -> Source:
    return source


def held(x: Expression) -> np.ndarray | None:
    """Return the values of ``x`` if they are in memory already."""
    match x.operation:
        case Constant() as constant:
            return constant.values(x.shape).view(x.dtype)
        case InMemory(array) if not isinstance(array, np.memmap):
            return array.view(x.dtype)
    return None


def is_stored(x: Expression) -> bool:
    return isinstance(x.operation, OnDisk)


def joined(parts: Sequence[Expression], axis: int) -> Expression:
    """Return stored arrays as one, so that a thousand files are planned as fast as one."""
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    opener = functools.partial(_join, [part.operation for part in parts], axis)  # type: ignore[misc]
    return expression(OnDisk(opener), (), shape, parts[0].dtype)


def as_row(x: Expression) -> Expression:
    """Return a stored array with a new first axis."""
    assert isinstance(x.operation, OnDisk)
    return expression(OnDisk(functools.partial(_one_row, x.operation)), (), (1, *x.shape), x.dtype)


def _join(parts: list[OnDisk], axis: int) -> Source:
    return JoinedSource([part.source for part in parts], axis)


def _one_row(part: OnDisk) -> Source:
    return OneRow(part.source)
