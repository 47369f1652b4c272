"""Families of JAX's primitives by name, where one that JAX lacks is harmless, and the engine's own."""

from collections.abc import Callable, Sequence

from jax.core import ShapedArray
from jax.extend.core import Primitive

# Each result element depends on the same element of each operand, which may be a scalar or have
# axes of size 1.
ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to
    erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne
    neg nextafter not one_minus_square or polygamma polynomial population_count pow random_gamma_grad real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi threefry2x32 xor zeta
    """.split()  # noqa: SIM905
)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "sign"})


def internal_primitive(
    name: str, result_types: Callable[..., ShapedArray | Sequence[ShapedArray]], *, several: bool = False
) -> Primitive:
    """Return a primitive that is traced but never lowered: a tiling rule or an external operation runs it."""
    made = Primitive(name)
    made.multiple_results = several
    made.def_abstract_eval(result_types)
    return made


# A copy that is always stored, so that its users run in later passes.
store_p = internal_primitive("store", lambda x: x)
# A copy that gives a result of the program an array of its own.
result_p = internal_primitive("result", lambda x, *, position: x)
# A float as it was rounded, which the compiler may not fuse with the arithmetic that follows.
rounded_p = internal_primitive("rounded", lambda x: x)
