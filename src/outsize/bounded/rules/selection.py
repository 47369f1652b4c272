"""Where sizes come from: defining them, filtering by them, and reading them as values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from outsize.bounded.checks import SizeError
from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded, SlotLayout
from outsize.bounded.primitives import compress_p, define_size_p, expand_p
from outsize.bounded.tracing import SAME_MASK_ADVICE

_X64_ADVICE = "Set jax_enable_x64 to count that far."


def _largest_int() -> int:
    return int(jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max)


def introduce(padding: Padding, eqn: JaxprEqn, selector: Any) -> None:
    """Bring the size that ``eqn`` defines into scope, unless it is there."""
    size, bound = eqn.params["size"], eqn.params["bound"]
    if str(size) in padding.homes:
        return
    mask = Padded.of(selector)
    padding.homes[str(size)] = (
        mask.layouts[0].filtered(size, mask.data)
        if mask.layouts
        else SlotLayout.packed(size, bound, jnp.clip(selector, 0, bound))
    )
    padding.bounds.setdefault(str(size), bound)
    padding.definitions[str(size)] = selector, eqn


@Padding.rule(define_size_p)
def _define_size(padding: Padding, eqn: JaxprEqn, operand: Padded) -> list[Any]:
    name, bound, origin = str(eqn.params["size"]), eqn.params["bound"], eqn.params["origin"]
    selector = operand.plain()
    introduce(padding, eqn, selector)
    home = padding.homes[name]
    if not operand.layouts:
        message = f"The size from {origin} is {{size}}, outside 0 to its bound of {bound}. Raise the bound."
        padding.check((selector >= 0) & (selector <= bound), message, selector)
    elif home.slots > _largest_int():
        fits = jnp.sum(home.valid(), dtype=jnp.float32) < 0.999 * _largest_int()
        padding.check(fits, f"The mask at {origin} keeps too many entries for an int32. {_X64_ADVICE}")
    if least := padding.sizes.minimums.get(name):
        message = (
            f"The code at {least.line} needs a size of at least {least.count}, but that from {origin} is"
        )
        padding.check(home.count >= least.count, f"{message} {{size}}.", home.count)

    first_selector, first = padding.definitions[name]
    if first_selector is None or not padding.numbering.same(first_selector, selector):
        message = f"The size from {first.params['origin']} is combined with another, from {origin}."
        if not (first.params["from_argument"] and eqn.params["from_argument"]):
            raise SizeError(f"{message} {SAME_MASK_ADVICE}")
        padding.check(selector == home.count, f"{message} The second is {{size}}.", selector)
    return []


def _selection(padding: Padding, size: Any, selector: Padded) -> SlotLayout:
    (home,) = padding.layouts([size])
    # A size that has left a branch is known only by its count.
    is_lost = selector.layouts and home.kind != "filtered"
    return selector.layouts[0].filtered(size, selector.data) if is_lost else home


@Padding.rule(compress_p)
def _compress(padding: Padding, eqn: JaxprEqn, x: Padded, selector: Padded) -> Padded:
    axis, kept = eqn.params["axis"], _selection(padding, eqn.params["size"], selector)
    if kept.is_packed:
        return x.moved(axis, kept).masked(0, [axis])
    return x.with_axis(axis, kept, x.moved(axis, kept.parts[0]).data).gated([axis])


@Padding.rule(expand_p)
def _expand(padding: Padding, eqn: JaxprEqn, x: Padded, selector: Padded) -> Padded:
    axis = eqn.params["axis"]
    kept = _selection(padding, x.layouts[axis].dim, selector)
    x = x.moved(axis, kept).masked(0, [axis])
    if kept.is_packed:
        return x.moved(axis, SlotLayout.static(eqn.params["size"]))
    return x.with_axis(axis, kept.parts[0], x.data)


@Padding.rule("dim_as_value")
def _dim_as_value(padding: Padding, eqn: JaxprEqn) -> Any:
    dim = eqn.params["dim"]
    if padding.extent(dim)[1] > _largest_int():
        # The mean of a large matrix divides by more than an int32 holds, but converts it first.
        estimate = padding.count(dim, jnp.float32)
        dtypes = [
            consumer.params.get("new_dtype", int) for consumer in padding.consumers.get(eqn.outvars[0], [])
        ]
        if dtypes and all(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
            return estimate
        message = f"The size used at {padding.line} is too large for an int32. {_X64_ADVICE}"
        padding.check(estimate < 0.999 * _largest_int(), message)
    if padding.is_within({"cov"}):
        # It divides by n - 1, and tests for emptiness in Python. NumPy answers NaN, not 0 / -1.
        return jnp.maximum(padding.count(dim), 0)
    return padding.count(dim)
