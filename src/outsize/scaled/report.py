"""What rounding did to the values, for finding where precision goes."""

import math
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.errors import format_table
from outsize.ir.interpreter import source_line
from outsize.scaled.array import ScaledArray


@dataclass(frozen=True)
class RoundingPoint:
    """One place where `autoscale` rounds. In a loop, the figures cover every iteration."""

    source: str  # file:line:column (function)
    role: str  # such as "dot_general left operand"
    dtype: np.dtype
    shape: tuple[int, ...]
    calls: int
    min_scale: float
    max_scale: float
    underflowed: float  # the share of values that were not zero and became zero
    saturated: float  # the share of values that were infinite or NaN, or became so
    error: float  # the largest relative error of any call, in the 2-norm of the finite values

    def cells(self) -> list[str]:
        """The row of the printed table."""
        scales = dict.fromkeys(f"{scale:.3g}" for scale in (self.min_scale, self.max_scale))
        return [
            Path(self.source).name,
            self.role,
            f"{self.dtype}{list(self.shape)}",
            str(self.calls),
            " to ".join(scales),
            *(f"{100 * share:.3g}%" for share in (self.underflowed, self.saturated, self.error)),
        ]


class RoundingReport(tuple[RoundingPoint, ...]):
    """The `RoundingPoint`s of one run, in program order. Prints as a table."""

    def __str__(self) -> str:
        header = ["source", "rounds", "to", "calls", "scale", "underflowed", "saturated", "error"]
        return format_table([header, *(point.cells() for point in self)])

    __repr__ = __str__


class Recorder:
    """Gathers a report from callbacks, which unlike results can leave any loop or branch."""

    def __init__(self) -> None:
        self._points: list[RoundingPoint] = []
        self._lock = threading.Lock()

    def watch(self, eqn: JaxprEqn | None, role: str, values: jax.Array, rounded: ScaledArray) -> None:
        """Add a rounding point, whose figures arrive whenever it runs."""
        if not values.size:
            return
        source = "an argument" if eqn is None else source_line(eqn)
        if eqn is not None:
            role = f"{eqn.params.get('name', eqn.primitive.name).rpartition('.')[2]} {role}"
        point = RoundingPoint(source, role, rounded.dtype, rounded.shape, 0, math.inf, -math.inf, 0, 0, 0)
        self._points.append(point)
        jax.debug.callback(partial(self._add, len(self._points) - 1), *_figures(values, rounded))

    def _add(self, index: int, *figures: Any) -> None:
        min_scale, max_scale, underflowed, saturated, error = map(float, figures)
        with self._lock:
            point = self._points[index]
            calls = point.calls + 1
            self._points[index] = replace(
                point,
                calls=calls,
                min_scale=float(np.minimum(point.min_scale, min_scale)),
                max_scale=float(np.maximum(point.max_scale, max_scale)),
                underflowed=point.underflowed + (underflowed - point.underflowed) / calls,
                saturated=point.saturated + (saturated - point.saturated) / calls,
                error=max(point.error, error),
            )

    def report(self) -> RoundingReport:
        """The points that have run."""
        jax.effects_barrier()
        return RoundingReport(point for point in self._points if point.calls)


@jax.jit
def _figures(values: jax.Array, rounded: ScaledArray) -> tuple[jax.Array, ...]:
    decoded = lax.optimization_barrier(rounded).to_array()  # on a GPU, XLA would skip the rounding
    finite = jnp.isfinite(values) & jnp.isfinite(decoded)
    before, after = jnp.where(finite, values, 0), jnp.where(finite, decoded, 0)
    unit = jnp.clip(jnp.abs(before).max(), 2.0**-126, 2.0**126)  # keeps the squares in range
    total = jnp.square(before / unit).sum()
    error = jnp.sqrt(jnp.square((after - before) / unit).sum() / jnp.where(total > 0, total, 1))
    underflowed = (before != 0) & (after == 0)
    scale = rounded.scale.astype(jnp.float32)
    return scale.min(), scale.max(), underflowed.mean(), (~finite).mean(), error
