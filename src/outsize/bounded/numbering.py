"""Telling which values were computed alike, so that ``x > 0`` written twice is one mask."""

import copy
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from outsize.bounded.layout import Padded


class Numbering:
    """Gives one number to equal constants, and to results of one operation on operands numbered alike."""

    def __init__(self) -> None:
        self._numbers: dict[int, tuple[Any, int]] = {}  # By id. Holding the value keeps its id unique.
        self._computations: dict[Hashable, int] = {}

    def nested(self) -> "Numbering":
        """The same numbers, for a body whose values must not outlive its trace."""
        inner = copy.copy(self)
        inner._numbers = dict(self._numbers)
        return inner

    def same(self, left: Any, right: Any) -> bool:
        """Whether two values are certainly equal."""
        return self._number_of(left) == self._number_of(right)

    def record(self, eqn: JaxprEqn, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Number the results of an equation that is a function of its operands alone."""
        key = eqn.primitive, tuple(eqn.params.items()), tuple(map(self._number_of, operands))
        for index, result in enumerate(results):
            self._assign(result, (key, index))

    def _number_of(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._assign(value, _fingerprint(value))
        return self._numbers[id(value)][1]

    def _assign(self, value: Any, computation: Hashable) -> None:
        number = self._computations.setdefault(computation, len(self._computations))
        self._numbers.setdefault(id(value), (value, number))


def _fingerprint(value: Any) -> Hashable:
    """Equal for equal constants. A value whose elements cannot be read equals no other."""
    is_traced = isinstance(value, Padded | jax.core.Tracer)
    if is_traced or jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended):
        return object()
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
