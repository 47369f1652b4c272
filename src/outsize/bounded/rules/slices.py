"""Reading and writing runs of an axis, where position matters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from outsize.bounded.checks import IndexRangeError
from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded, SlotLayout, resize, slots_of
from outsize.bounded.symbols import Dim, shape_of

# These index their sorted operand even if it is empty, where NumPy answers NaN.
_QUANTILES = frozenset(
    prefix + name for prefix in ("", "nan", "_") for name in ("median", "percentile", "quantile")
)


def in_quantile(padding: Padding) -> bool:
    """Whether an index out of range should give NaN, and not an error."""
    return padding.is_within(_QUANTILES)


def check_in_range(padding: Padding, ok: Any, layout: SlotLayout) -> None:
    """Fail at run time unless ``ok``, as NumPy does for a bad index."""
    message = f"An index or slice at {padding.line} is out of range for an axis whose true size is {{size}}."
    padding.check(ok, f"{message} Test the size with lax.cond first.", layout.count, IndexRangeError)


def known(index: Any) -> Any:
    """A scalar index as an int, unless it is traced."""
    return index.astype(int) if isinstance(index, jax.core.Tracer) else int(index)


def clamped(start: Any, size: Any, layout: SlotLayout) -> Any:
    """The nearest start from which ``size`` entries fit, which is how XLA treats one out of range."""
    if isinstance(start, int) and isinstance(last := layout.count - size, int):
        return max(0, min(start, last))
    return jnp.maximum(0, jnp.minimum(start, layout.count - size))


def window(padding: Padding, x: Padded, axis: int, start: Any, dim: Dim, step: int = 1) -> Padded:
    """``dim`` entries of an axis from position ``start``, all of which must exist."""
    source = x.layouts[axis]
    if dim == source.dim:
        return x
    target = padding.packed(dim)
    fits = True
    if source.is_dynamic or target.is_dynamic:
        fits = (target.count == 0) | ((start >= 0) & (start + (target.count - 1) * step < source.count))
    if isinstance(start, int) and start >= 0 and source.is_packed:
        data = resize(x.data, axis, start, max(0, (target.slots - 1) * step + 1))
        result = x.with_axis(axis, target, lax.slice_in_dim(data, 0, None, step, axis)).gated([axis])
    else:
        result = x.picked(axis, target, start + step * jnp.arange(target.slots))
    if in_quantile(padding) and jnp.issubdtype(x.dtype, jnp.inexact):
        return Padded(jnp.where(fits, result.data, jnp.nan), result.layouts)
    check_in_range(padding, fits, source)
    return result


@Padding.rule("slice")
def _slice(padding: Padding, eqn: JaxprEqn, x: Padded) -> Padded:
    shape = shape_of(eqn.outvars[0])
    steps = eqn.params["strides"] or [1] * len(shape)
    for axis, (start, dim, step) in enumerate(zip(eqn.params["start_indices"], shape, steps)):
        if is_symbolic_dim(step):
            padding.refuse(eqn, "has a step of dynamic size")
        x = window(padding, x, axis, padding.value(start), dim, step)
    return x


@Padding.rule("dynamic_slice")
def _dynamic_slice(padding: Padding, eqn: JaxprEqn, x: Padded, *starts: Padded) -> Padded:
    for axis, (index, dim) in enumerate(zip(starts, eqn.params["slice_sizes"])):
        start, source = known(index.data), x.layouts[axis]
        # One entry is how x[i] arrives, which must not pass for its neighbour.
        if dim != 1 or not source.is_dynamic:
            start = clamped(start, padding.packed(dim).count, source)
        x = window(padding, x, axis, start, dim)
    return x


def _placed(
    x: Padded, layouts: tuple[SlotLayout, ...], starts: list[Any], steps: list[int], rest: Any
) -> Padded:
    """An array that holds ``x`` at some starts and steps, and ``rest`` elsewhere."""
    shape = slots_of(layouts)
    covered = jnp.ones(shape, bool)
    for axis, (target, start, step) in enumerate(zip(layouts, starts, steps)):
        if start is None:
            x = x.moved(axis, target)
            continue
        position, gap = jnp.divmod(target.positions() - start, step)
        inside = (position >= 0) & (position < x.layouts[axis].count) & (gap == 0)
        covered &= lax.broadcast_in_dim(inside, shape, (axis,))
        x = x.picked(axis, target, position)
    return Padded(lax.select(covered, x.data, jnp.broadcast_to(rest, shape)), layouts).gated()


@Padding.rule("dynamic_update_slice")
def _dynamic_update_slice(
    padding: Padding, eqn: JaxprEqn, x: Padded, update: Padded, *indices: Padded
) -> Padded:
    starts = []
    for index, whole, part in zip(indices, x.layouts, update.layouts):
        if whole.dim != part.dim and (whole.is_dynamic or part.is_dynamic):
            check_in_range(padding, part.count <= whole.count, whole)
        starts.append(None if whole.dim == part.dim else clamped(known(index.data), part.count, whole))
    return _placed(update, x.layouts, starts, [1] * len(starts), x.data)


@Padding.rule("pad")
def _pad(padding: Padding, eqn: JaxprEqn, x: Padded, fill: Padded) -> Padded:
    config, shape = eqn.params["padding_config"], shape_of(eqn.outvars[0])
    moving = [
        widths != (0, 0, 0) and (own.is_dynamic or any(map(is_symbolic_dim, widths)))
        for own, widths in zip(x.layouts, map(tuple, config))
    ]
    data = lax.pad(
        x.data, fill.data, [(0, 0, 0) if moves else widths for moves, widths in zip(moving, config)]
    )
    x = Padded(
        data, tuple(own if own.is_dynamic else SlotLayout.static(n) for own, n in zip(x.layouts, data.shape))
    )
    if not any(moving):
        return x.gated()
    for own, (_, _, interior) in zip(x.layouts, config):
        if own.is_dynamic and (interior != 0 or padding.extent(own.dim)[0] < 0):
            # JAX worked out the size of the result as if no selection were empty.
            check_in_range(padding, padding.value(own.dim) >= int(interior != 0), own)
    layouts = tuple(
        padding.packed(dim) if moves else own for moves, dim, own in zip(moving, shape, x.layouts)
    )
    starts = [padding.value(low) if moves else None for moves, (low, _, _) in zip(moving, config)]
    return _placed(x, layouts, starts, [padding.value(interior) + 1 for _, _, interior in config], fill.data)
