"""Errors about sizes, and the checks that only the running program can make."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from outsize.errors import OutsizeError


class SizeError(OutsizeError, ValueError, TypeError):
    """Sizes do not agree, exceed their bound, or are too small for an operation."""


class IndexRangeError(SizeError, IndexError):
    """An index or slice lies outside the true size of an array."""


Complaint = tuple[type[SizeError], str]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fault:
    """The first check that failed, numbered from 1, and the size that its message quotes.

    It travels through loops and branches as a value. A callback at the check itself would raise
    from a branch that is not taken, since ``vmap`` runs them all.
    """

    number: Any = 0
    size: Any = 0

    def unless(self, ok: Any, number: int, size: Any) -> "Fault":
        """This fault, or check ``number`` if that is the first to fail."""
        keep = jnp.logical_or(ok, self.number != 0)
        return Fault(jnp.where(keep, self.number, number), jnp.where(keep, self.size, size))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Verdict:
    """A fault, with the complaints that its number refers to."""

    fault: Fault
    complaints: tuple[Complaint, ...] = field(metadata={"static": True})

    def enforce(self) -> None:
        """Raise now if the fault is known; otherwise make the traced program raise."""
        if not self.complaints:
            return
        number, size = self.fault.number, self.fault.size
        if isinstance(number, jax.core.Tracer):
            number, size = _one_for_the_batch(number, size)
        try:
            known = int(number)
        except jax.errors.JAXTypeError:
            lax.cond(number != 0, lambda: jax.debug.callback(self._raise, number, size), lambda: None)
        else:
            self._raise(known, size)

    def _raise(self, number: Any, size: Any) -> None:
        if number:
            error, message = self.complaints[int(number) - 1]
            raise error(message.replace("{size}", str(int(size))))


@custom_vmap
def _one_for_the_batch(number: Any, size: Any) -> tuple[Any, Any]:
    return number, size


@_one_for_the_batch.def_vmap
def _pick_a_failure(batch: int, _: Any, number: Any, size: Any) -> Any:
    # Otherwise vmap would call back to Python once for each example.
    numbers, sizes = (jnp.pad(jnp.broadcast_to(each, batch), (1, 0)) for each in (number, size))
    worst = jnp.argmax(numbers)
    return _one_for_the_batch(numbers[worst], sizes[worst]), (False, False)
