"""Users' own rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive

from outsize.ir.interpreter import Rule, source_line
from outsize.scaled.array import ScaledArray
from outsize.scaled.formats import ScalingError, is_float
from outsize.scaled.interpreter import Scaler
from outsize.scaled.promotion import evaluate
from outsize.scaled.quantizing import straight_through
from outsize.scaled.rounding import with_float32_scale
from outsize.scaled.values import ScaledValue, ancestry_of, as_operand, result_type, wide, wide_dtype


def register_scaled_op(
    primitive: Primitive, rule: Rule | None = None, *, override: bool = False
) -> Callable[..., Any]:
    """Have `autoscale` call ``rule(*operands, **params)`` for a primitive, instead of decoding its operands.

    The rule runs when some operand depends on a scaled input. Every float operand reaches it as a
    `ScaledArray`, rounded if need be, and the others as they are. It returns what the primitive does, with
    `ScaledArray`s or plain arrays for floats. Derivatives are the primitive's own. Replacing a rule, built in
    or not, takes ``override=True``. Without ``rule`` this is a decorator.

    >>> import jax.numpy as jnp, outsize as oz
    >>> from jax.extend.core import Primitive
    >>> double_p = Primitive("double")
    >>> _ = double_p.def_abstract_eval(lambda x: x)
    >>> @oz.register_scaled_op(double_p)
    ... def double(x):
    ...     return oz.ScaledArray(x.data, 2 * x.scale, block=x.block, axis=x.axis)
    >>> oz.autoscale(double_p.bind)(oz.ScaledArray(jnp.ones(3, jnp.float16), 4.0))
    ScaledArray(float16[3], scale=8)
    """
    if not isinstance(primitive, Primitive):
        raise ScalingError(f"register_scaled_op takes a primitive, such as jax.lax.sin_p, not {primitive!r}.")
    if rule is None:
        return partial(register_scaled_op, primitive, override=override)
    if primitive.name in Scaler.rules and not override:
        raise ScalingError(f"{primitive.name} already has a scaled rule; pass override=True to replace it.")
    Scaler.rule(primitive)(partial(_apply, rule))
    return rule


def _apply(rule: Rule, scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> Any:
    ancestry = ancestry_of(*operands)
    assert ancestry is not None
    arguments = [
        with_float32_scale(scaler.to_scaled(x, ancestry, eqn, f"operand {i}")) if is_float(x) else wide(x)
        for i, x in enumerate(map(as_operand, operands))
    ]
    returned = rule(*arguments, **eqn.params)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    types = [result_type(eqn, i) for i in range(len(eqn.outvars))]
    shapes, expected = [getattr(x, "shape", x) for x in results], [aval.shape for aval in types]
    if shapes != expected:
        raise ScalingError(
            f"At {source_line(eqn)}, the scaled rule for {eqn.primitive.name} returned {shapes}. "
            f"It must return arrays or ScaledArrays of shapes {expected}."
        )
    ideals = evaluate(eqn, operands) if scaler.differentiable else [None] * len(results)
    values = []
    for x, ideal, aval in zip(results, ideals, types):
        if isinstance(x, ScaledArray) and wide_dtype(aval) == jnp.float32:
            values.append(scaler.hold(ancestry, x, ideal))
            continue
        x = (x.to_array() if isinstance(x, ScaledArray) else x).astype(wide_dtype(aval))
        values.append(ScaledValue(ancestry, straight_through(x, ideal) if is_float(ideal) else x))
    return values if eqn.primitive.multiple_results else values[0]
