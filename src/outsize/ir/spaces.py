"""JAX's memory spaces, which are part of an array's type. It refuses to mix arrays of two spaces."""

from typing import TypeVar, cast

import jax
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import JaxprEqn

from outsize.ir.interpreter import Interpreter

T = TypeVar("T")


def is_pinned(x: object) -> bool:
    """Return True for a JAX array, a tracer or an abstract value in pinned host memory."""
    aval = jax.typeof(x) if isinstance(x, jax.Array) else x
    return isinstance(aval, ShapedArray) and aval.memory_space == jax.memory.Space.Host


def unpinned(x: T) -> T:
    """Return an array in the device's memory, or the type that it would have there."""
    if not is_pinned(x):
        return x
    if isinstance(x, ShapedArray):
        return cast(T, x.update(memory_space=jax.memory.Space.Device))
    return jax.device_put(x, jax.memory.Space.Device)


def is_about_spaces(error: Exception) -> bool:
    """Return True if JAX refused types for their memory spaces. It has no class of error for that."""
    return "<host>" in str(error)


def placed_like(x: jax.Array, aval: AbstractValue) -> jax.Array:
    """Return a result in pinned host memory if its type says so."""
    return jax.device_put(x, jax.memory.Space.Host) if is_pinned(aval) else x


class WithoutTransfers(Interpreter):
    """Evaluates a jaxpr with every array typed as the device's, and no move between memory spaces."""

    def default(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        operands = list(map(unpinned, operands))  # a constant may be pinned
        if eqn.primitive.name == "device_put" and all(map(is_transfer, eqn.params["devices"])):
            return operands
        return super().default(eqn, operands)


def is_transfer(target: object) -> bool:
    """Return True if this target of a ``device_put`` is a memory space."""
    return isinstance(target, jax.memory.Space) or getattr(target, "memory_kind", None) == "pinned_host"
