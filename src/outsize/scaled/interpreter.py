"""The interpreter behind `autoscale`: plain operands stay plain, and the rest compute in float32."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from outsize.ir import compat
from outsize.ir.control_flow import CONTROL_FLOW
from outsize.ir.interpreter import Interpreter, Rule, bind
from outsize.scaled.array import ScaledArray
from outsize.scaled.formats import FLOAT32, FORMATS, NARROW_FLOATS, is_float
from outsize.scaled.layout import ScaleLayout
from outsize.scaled.marks import MARKED_CALL, is_backward, is_marked_function, mark_of
from outsize.scaled.promotion import evaluate
from outsize.scaled.quantizing import halved, straight_through
from outsize.scaled.report import Recorder
from outsize.scaled.rounding import exact_scalar, measure
from outsize.scaled.values import Ancestry, ScaledValue, ancestry_of, descend, narrow, wide

ROUNDING = "cast"  # the mark of `cast_forward`, which makes even a plain operand narrow
RESULT = "result"  # the role of a rounding whose data is kept, unlike a matmul's operand
_WORTH_HALVING = 1 << 14  # elements


@dataclass
class Scaler(Interpreter):
    """Evaluates a jaxpr on `ScaledValue`s and plain arrays. Plain operands stay plain, unless cast."""

    differentiable: bool = False  # whether every ScaledValue must keep a wide form, to carry its derivative
    recorder: Recorder | None = None
    dtype: np.dtype = FLOAT32  # the widest of the scaled arguments, which a cast of a plain array takes on
    caller: JaxprEqn | None = None  # where the program called the marked function that is running
    in_backward_pass: bool = False
    mark_rules: ClassVar[dict[str | None, Rule]] = {}

    @classmethod
    def mark_rule(cls, kind: str) -> Callable[[Rule], Rule]:
        """Register ``rule(scaler, eqn, *operands, **settings)`` for a marked function. It returns a list."""
        return lambda rule: cls.mark_rules.setdefault(kind, rule)

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if self.caller is None and is_marked_function(eqn):
            return replace(self, caller=eqn).apply(eqn, operands)
        if is_backward(eqn, self.in_backward_pass) != self.in_backward_pass:
            return replace(self, in_backward_pass=not self.in_backward_pass).apply(eqn, operands)
        if any(isinstance(x, ScaledValue) for x in operands) or _needs_a_scale(eqn, self.in_backward_pass):
            return super().apply(eqn, operands)
        return bind(eqn, operands)

    def default(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        ancestry = ancestry_of(*operands)
        return [descend(ancestry, result) for result in evaluate(eqn, operands)]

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
        self,
        x: Any,
        dtype: np.dtype,
        layout: ScaleLayout,
        eqn: JaxprEqn | None,
        role: str,
        scale_dtype: np.dtype = FLOAT32,
    ) -> ScaledArray:
        """Measure and round an operand. The result has no derivative."""
        values = source = self.detached(jnp.asarray(wide(x), jnp.float32))
        if role == RESULT and values.size >= _WORTH_HALVING and FORMATS[dtype].precision <= 6:
            # The values wait for their scale. On disk, 16 bits each make that cheaper than a float32 result.
            source = lax.optimization_barrier(halved(values))
        rounded = measure(source, dtype, layout, scale_dtype, loud=True)
        self.record(eqn, role, values, rounded)
        return rounded

    def record(self, eqn: JaxprEqn | None, role: str, values: jax.Array, rounded: ScaledArray) -> None:
        """Add a rounding to the report, if one is being made."""
        if self.recorder is not None:
            self.recorder.watch(eqn, role, values, rounded)

    def to_scaled(self, x: Any, ancestry: Ancestry, eqn: JaxprEqn | None, role: str) -> ScaledArray:
        """A float operand as it was cast, or else in the dtype of ``ancestry``. It has no derivative."""
        held, shape = narrow(x), x.shape
        if math.prod(shape) == 1:
            return exact_scalar(self.detached(wide(x)), ancestry.dtype)
        if held is not None and (held.dtype == ancestry.dtype or x.is_cast):
            return x.settled().narrow
        return self.round(x, ancestry.dtype, ancestry.layout_for(shape), eqn, role)

    def detached(self, x: Any) -> Any:
        """``x``, for work whose derivative comes from elsewhere."""
        return lax.stop_gradient(x) if self.differentiable else x


def _needs_a_scale(eqn: JaxprEqn, in_backward_pass: bool) -> bool:
    """Return True if ``eqn`` is, or calls, a cast that has a scale even when its operand is plain.

    The first cotangents of a backward pass depend on no argument, and a small loss would flush them to zero.
    """
    name, in_backward_pass = eqn.primitive.name, is_backward(eqn, in_backward_pass)
    if name == MARKED_CALL and mark_of(eqn)[0] == ROUNDING:
        return True
    if name == "convert_element_type":
        dtype = eqn.params["new_dtype"]
        loses_range = dtype in NARROW_FLOATS and dtype != jnp.bfloat16
        return in_backward_pass and loses_range and is_float(eqn.invars[0].aval)
    if name not in compat.CALLS and name not in CONTROL_FLOW:
        return False
    return any(
        _needs_a_scale(e, in_backward_pass) for body in jaxprs_in_params(eqn.params) for e in body.eqns
    )


@Scaler.rule(MARKED_CALL)
def _marked_call(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    kind, settings = mark_of(eqn)
    if kind in Scaler.mark_rules:
        return Scaler.mark_rules[kind](scaler, eqn, *operands, **settings)
    return scaler.run(compat.call_body(eqn), *operands)
