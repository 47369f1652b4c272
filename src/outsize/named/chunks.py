"""One pass over a named axis, a chunk at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from outsize.named.reductions import Extreme, Sum, is_narrow
from outsize.named.resources import Resources


@dataclass(frozen=True)
class NamedAxis:
    """A name, with its size and resources."""

    name: str
    size: Any
    resources: Resources

    @property
    def is_looped(self) -> bool:
        # A symbolic size cannot be cut into chunks of a static size.
        return self.resources.chunks > 1 and isinstance(self.size, int) and self.size > 1


def run_pass(
    axis: NamedAxis,
    element: Callable[..., tuple[list[Any], list[Any]]],
    shared: Sequence[Any],
    arrays: Sequence[Any],
    reductions: Sequence[tuple[Sum | Extreme, Any]],
) -> tuple[list[Any], list[Any]]:
    """Map ``element(shared, rows)`` over the leading axis of ``arrays``.

    Its first results are stacked and its second reduced. ``reductions`` has the kind of each reduction and
    the type of its result. A shorter last chunk runs on its own, since padding could reach a gradient
    as a NaN.
    """
    # Rounding down keeps the last chunk small, which matters since XLA may run it beside the loop.
    devices = axis.resources.devices
    length = max(axis.size // (axis.resources.chunks * devices), 1) * devices
    count, rest = divmod(axis.size, length)
    # The gradient of a shared value is a sum over the chunks, which scan holds in that value's dtype.
    widened = {i: lax.convert_element_type(x, jnp.float32) for i, x in enumerate(shared) if is_narrow(x)}

    # Without the checkpoint, a gradient would keep the intermediate values of every chunk.
    @jax.checkpoint
    def step(states: list[Any], chunks: list[Any]) -> tuple[list[Any], list[Any]]:
        values = [_with_derivative_of(widened[i], x) if i in widened else x for i, x in enumerate(shared)]
        rows = [axis.resources.shard(chunk, 0) for chunk in chunks]
        stacked, terms = jax.vmap(functools.partial(element, values))(rows)
        return [kind.add(state, x) for (kind, _), state, x in zip(reductions, states, terms)], stacked

    states = [kind.start(aval) for kind, aval in reductions]
    chunked = [lax.slice_in_dim(x, 0, count * length).reshape(count, length, *x.shape[1:]) for x in arrays]
    states, stacked = lax.scan(step, states, [axis.resources.shard(x, 1) for x in chunked])
    stacked = [x.reshape(count * length, *x.shape[2:]) for x in stacked]
    if rest:
        states, last = step(states, [lax.slice_in_dim(x, count * length, None) for x in arrays])
        stacked = [jnp.concatenate(parts) for parts in zip(stacked, last)]
    return stacked, [kind.finish(state) for (kind, _), state in zip(reductions, states)]


@jax.custom_jvp
def _with_derivative_of(wide: Any, narrow: Any) -> Any:
    """``narrow``, so that the wide copy is dead code unless it is differentiated."""
    return narrow


@_with_derivative_of.defjvp
def _narrowed_tangent(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _with_derivative_of(*primals), tangents[0].astype(primals[1].dtype)
