"""The interpreter behind `autoscale`: plain operands stay plain, and the rest compute in float32."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.program.interpreter import Interpreter, bind
from outsize.scaled.array import ScaledArray
from outsize.scaled.layout import ScaleLayout
from outsize.scaled.report import Recorder
from outsize.scaled.rounding import exact_scalar, measure, straight_through
from outsize.scaled.values import Ancestry, ScaledValue, ancestry_of, descend, narrow, wide


@dataclass
class Scaler(Interpreter):
    """Evaluates a jaxpr on `ScaledValue`s and plain arrays. An equation of plain operands runs as it is."""

    differentiable: bool = False  # whether every ScaledValue must keep a wide form, to carry its derivative
    recorder: Recorder | None = None

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if any(isinstance(x, ScaledValue) for x in operands):
            return super().apply(eqn, operands)
        return bind(eqn, operands)

    def default(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        ancestry = ancestry_of(*operands)
        return [descend(ancestry, result) for result in bind(eqn, [wide(x) for x in operands])]

    def decline(self, eqn: JaxprEqn, *operands: Any) -> Any:
        """`default`, for a rule to return."""
        results = self.default(eqn, list(operands))
        return results if eqn.primitive.multiple_results else results[0]

    def enter(self, x: ScaledArray) -> ScaledValue:
        """The `ScaledValue` of a scaled argument."""
        x.layout.check()
        ancestry = Ancestry(x.dtype, frozenset([x.layout]))
        if self.differentiable:
            return ScaledValue(ancestry, x.to_array(), lax.stop_gradient(x))
        return ScaledValue(ancestry, narrow=x)

    def hold(self, ancestry: Ancestry, held: ScaledArray, ideal: Any) -> ScaledValue:
        """The `ScaledValue` of ``held``, which has the derivative of the operand ``ideal``."""
        if self.differentiable:
            return ScaledValue(ancestry, straight_through(held.to_array(), wide(ideal)), held)
        return ScaledValue(ancestry, narrow=held)

    def round(
        self, x: Any, dtype: np.dtype, layout: ScaleLayout, eqn: JaxprEqn | None, role: str
    ) -> ScaledArray:
        """Measure and round an operand. The result has no derivative."""
        values = self.detached(jnp.asarray(wide(x), jnp.float32))
        rounded = measure(values, dtype, layout, loud=True)
        if self.recorder is not None:
            self.recorder.watch(eqn, role, values, rounded)
        return rounded

    def to_scaled(self, x: Any, ancestry: Ancestry, eqn: JaxprEqn | None, role: str) -> ScaledArray:
        """A float operand in the dtype of ``ancestry``, rounded if it must be. It has no derivative."""
        held, shape = narrow(x), x.shape
        if math.prod(shape) == 1:
            return exact_scalar(self.detached(wide(x)), ancestry.dtype)
        if held is not None and held.dtype == ancestry.dtype:
            return x.settled().narrow
        return self.round(x, ancestry.dtype, ancestry.layout_for(shape), eqn, role)

    def detached(self, x: Any) -> Any:
        """``x``, for work whose derivative comes from elsewhere."""
        return lax.stop_gradient(x) if self.differentiable else x
