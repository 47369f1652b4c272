"""``psum``, ``pmax`` and ``pmin`` as ordinary reductions, at once or a chunk at a time."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def is_narrow(x: Any) -> bool:
    """Whether ``x`` holds floats that a sum must widen to float32."""
    dtype = jax.typeof(x).dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


class Sum:
    """Adds in the dtype of its operand, which `Simplifier` has widened."""

    def whole(self, x: Any, axes: tuple[int, ...]) -> Any:
        return lax.reduce_sum(x, axes)

    def start(self, aval: Any) -> Any:
        return _zeros(aval, aval.dtype)

    def add(self, total: Any, chunk: Any) -> Any:
        return total + self.whole(chunk, (0,))

    def finish(self, total: Any) -> Any:
        return total


@dataclass(frozen=True)
class Extreme:
    """The largest or the smallest. It counts ties, which share a gradient equally whatever their chunks."""

    largest: bool

    def whole(self, x: Any, axes: tuple[int, ...]) -> Any:
        if jnp.issubdtype(x.dtype, jnp.floating) and len(axes) == 1 and x.shape[axes[0]] != 0:
            return _reduce_finding_winner(self, axes[0], x)
        return self.reduce(x, axes)

    def reduce(self, x: Any, axes: tuple[int, ...]) -> Any:
        return (lax.reduce_max if self.largest else lax.reduce_min)(x, axes)

    def start(self, aval: Any) -> Any:
        return _zeros(aval, aval.dtype), _zeros(aval, jnp.float32)

    def add(self, state: Any, chunk: Any) -> Any:
        best, count = state
        new = self.whole(chunk, (0,))
        new_count = jnp.maximum(jnp.sum(chunk == new, 0, jnp.float32), 1)
        best = jnp.where(count > 0, best, new)  # Not every dtype has an infinity to start from.
        winner = self.pick(best, new)
        # A NaN equals nothing, but wins.
        count, new_count = (
            jnp.where((x == winner) | (x != x), n, 0) for x, n in ((best, count), (new, new_count))
        )
        total = count + new_count
        if jnp.issubdtype(winner.dtype, jnp.inexact):
            winner = _pick_sharing_ties(self, best, new, new_count / total)
        return winner, total

    def finish(self, state: Any) -> Any:
        return state[0]

    def pick(self, a: Any, b: Any) -> Any:
        return lax.max(a, b) if self.largest else lax.min(a, b)


def _zeros(aval: Any, dtype: Any) -> Any:
    """Sharded as ``aval`` is, since a loop's carry may not change its type."""
    return jnp.zeros(aval.shape, dtype, out_sharding=aval.sharding if any(aval.sharding.spec) else None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _reduce_finding_winner(extreme: Extreme, axis: int, x: Any) -> Any:
    return extreme.reduce(x, (axis,))


@_reduce_finding_winner.defjvp
def _tangent_of_winners(extreme: Extreme, axis: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # JAX's rule finds the winners by == alone, and loses the gradient when XLA computes x again in
    # another fusion with another last bit. The position of the first winner cannot be lost.
    (x,), (tangent,) = primals, tangents
    best = _reduce_finding_winner(extreme, axis, x)
    first = (jnp.argmax if extreme.largest else jnp.argmin)(x, axis, keepdims=True)
    wins = (x == jnp.expand_dims(best, axis)) | (lax.broadcasted_iota(first.dtype, x.shape, axis) == first)
    share = (1 / jnp.sum(wins, axis, jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
    return best, jnp.sum(tangent * wins.astype(x.dtype), axis) * share


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pick_sharing_ties(extreme: Extreme, a: Any, b: Any, share_of_b: Any) -> Any:
    return extreme.pick(a, b)


@_pick_sharing_ties.defjvp
def _share_tangents(extreme: Extreme, primals: Any, tangents: Any) -> tuple[Any, Any]:
    share = primals[2].astype(primals[0].dtype)
    return _pick_sharing_ties(extreme, *primals), (1 - share) * tangents[0] + share * tangents[1]


REDUCTIONS: dict[str, Sum | Extreme] = {"psum": Sum(), "pmax": Extreme(True), "pmin": Extreme(False)}
