"""What both kinds of users' operations share."""

import abc
from typing import Any, Self

import jax


class UserOp(abc.ABC):  # noqa: B024
    """An operation that `make_op` turns into a function."""

    @classmethod
    def from_inputs(cls, /, *inputs: jax.ShapeDtypeStruct, **options: Any) -> Self:
        """Build the operation for inputs of these shapes and dtypes. By default, ``cls(**options)``."""
        return cls(**options)
