"""The primitives that bring symbolic sizes into a jaxpr. They are rewritten, and never run.

A *selector* says which entries of an axis are kept: it is a boolean vector, or a scalar count of
leading entries.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from outsize.bounded.symbols import Dim, shape_of
from outsize.errors import UnsupportedError

# define_size(selector) gives the symbol `size` its value. Parameters: size, bound, origin, and
# from_argument, which is true for the size of a BoundedArray that was passed in.
define_size_p = Primitive("define_size")
define_size_p.multiple_results = True

# Nothing consumes a definition, so it needs an effect to survive JAX's removal of dead code. That
# of a debug callback is the public one that loops, remat and custom derivatives all allow.
_EFFECTS = jax.make_jaxpr(lambda x: jax.debug.callback(print, x))(0.0).effects
define_size_p.def_effectful_abstract_eval(lambda _, **__: ([], _EFFECTS))

# compress(x, selector) keeps the selected entries along `axis`; `size` is the length of the result.
compress_p = Primitive("compress")
# expand(x, selector) is its transpose: the entries go back to their places, among zeros.
expand_p = Primitive("expand")


def _resized(x: Any, _: Any, *, axis: int, size: Dim) -> Any:
    return jax.core.ShapedArray((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype, weak_type=x.weak_type)


def _refuse_ragged_batch(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "A vmap inside oz.dynamic gives each example its own size, which one shape cannot describe. "
        "Wrap the mapped function too: jax.vmap(oz.dynamic(f))."
    )


def _refuse_to_run(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "An array whose size depends on the data was evaluated outside oz.dynamic. "
        "Return it from the function that oz.dynamic wraps, and use the BoundedArray that comes back."
    )


def _make_linear(primitive: Primitive, transpose: Primitive) -> None:
    def transposed(cotangent: Any, x: Any, selector: Any, *, axis: int, size: Dim) -> list[Any]:
        if isinstance(cotangent, ad.Zero):
            return [None, None]
        return [transpose.bind(cotangent, selector, axis=axis, size=x.aval.shape[axis]), None]

    def batched(operands: Any, batch_axes: Any, *, axis: int, size: Dim) -> tuple[Any, int]:
        if batch_axes[1] is not None:
            _refuse_ragged_batch()
        return primitive.bind(*operands, axis=axis + (batch_axes[0] <= axis), size=size), batch_axes[0]

    primitive.def_abstract_eval(_resized)
    ad.defjvp(
        primitive, lambda tangent, _, selector, **params: primitive.bind(tangent, selector, **params), None
    )
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batched


_make_linear(compress_p, expand_p)
_make_linear(expand_p, compress_p)
batching.primitive_batchers[define_size_p] = _refuse_ragged_batch
for _primitive in (define_size_p, compress_p, expand_p):
    _primitive.def_impl(_refuse_to_run)
    mlir.register_lowering(_primitive, _refuse_to_run)


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation of a jaxpr, and of the jaxprs inside it."""
    for eqn in jaxpr.eqns:
        yield from with_nested(eqn)


def with_nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation, and every equation inside it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        yield from equations(jaxpr)


def own_dims(eqn: JaxprEqn) -> list[Dim]:
    """The symbolic dimensions in the types and parameters of one equation."""
    shapes = [shape_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    params = [value for value in eqn.params.values() if not isinstance(value, dict)]
    return [dim for dim in jax.tree.leaves((shapes, params)) if is_symbolic_dim(dim)]


def is_dynamic(eqn: JaxprEqn) -> bool:
    """Whether an equation, or any inside it, involves a size that depends on the data."""
    return any(map(own_dims, with_nested(eqn)))
