"""Evaluating equations in float32 where the program has a narrow float, so that values keep their range."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.ir.interpreter import bind
from outsize.ir.primitives import ELEMENTWISE
from outsize.scaled.formats import FLOAT32, NARROW_FLOATS
from outsize.scaled.values import ScaledValue, promoted, wide

# These mean the same in every float dtype. Others, such as a bitcast or a callback, need the program's own.
_ANY_FLOAT = (ELEMENTWISE - {"nextafter"}) | frozenset(
    """
    all_gather all_to_all approx_top_k argmax argmin broadcast_in_dim concatenate conv_general_dilated
    cumlogsumexp cummax cummin cumprod cumsum debug_callback debug_print device_put dot_general dynamic_slice
    dynamic_update_slice gather optimization_barrier pad pmax pmin ppermute psum psum_invariant pvary
    ragged_dot_general reduce_max reduce_min reduce_prod reduce_sum reduce_window_max reduce_window_min
    reduce_window_sum reshape reshard rev select_and_gather_add select_and_scatter_add sharding_constraint
    slice sort split squeeze stack tile top_k transpose unstack
    """.split()  # noqa: SIM905
)
# These hold a jaxpr of the program's dtype, so they are traced again.
_SCATTERS = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}


def evaluate(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply ``eqn`` to the wide forms of its operands. A result of a narrow float type may be float32."""
    name, arrays = eqn.primitive.name, [wide(x) for x in operands]
    if not any(getattr(var.aval, "dtype", None) in NARROW_FLOATS for var in (*eqn.invars, *eqn.outvars)):
        return bind(eqn, arrays)
    if name in _SCATTERS:
        options = {key: eqn.params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        operand, indices, updates = map(promoted, arrays)
        return [_SCATTERS[name](operand, indices, updates, eqn.params["dimension_numbers"], **options)]
    if name in _ANY_FLOAT or (name == "scatter" and eqn.params["update_jaxpr"] is None):
        keys = [
            key for key in ("new_dtype", "preferred_element_type") if eqn.params.get(key) in NARROW_FLOATS
        ]
        changes: dict[str, Any] = dict.fromkeys(keys, FLOAT32)
        if name == "reduce_precision":  # which jax.checkpoint applies to what it saves
            changes["exponent_bits"] = jnp.finfo(FLOAT32).nexp
        return bind(eqn, [promoted(x) for x in arrays], **changes)
    return bind(eqn, [as_declared(x, var.aval) for x, var in zip(operands, eqn.invars)])


def as_declared(x: Any, aval: Any) -> Any:
    """Return an operand as an ordinary array of the dtype that the program gave it, range or no range."""
    return wide(x).astype(aval.dtype) if isinstance(x, ScaledValue) and x.dtype != aval.dtype else wide(x)
