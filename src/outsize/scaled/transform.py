"""`autoscale`: from a function's arguments to the interpreter, and from its results back."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr

from outsize.errors import UnsupportedError
from outsize.ir.tracing import trace
from outsize.scaled.array import ScaledArray, assemble, in_mode, is_scaled
from outsize.scaled.formats import is_float, widest
from outsize.scaled.interpreter import RESULT, Scaler
from outsize.scaled.quantizing import straight_through
from outsize.scaled.report import Recorder, RoundingReport
from outsize.scaled.rounding import exact_scalar
from outsize.scaled.values import ScaledValue, ancestry_of, wide

Operands = tuple[list[Any], list[Any]]  # the values of a jaxpr's constants, and its arguments


def autoscale(f: Callable[..., Any]) -> Any:
    """Let ``f``, written for float32 arrays, take `ScaledArray`s.

    Matmuls and convolutions take narrow operands and accumulate in float32. The rest is computed in float32,
    or on the narrow data where that is exact. Each float result that depends on a scaled argument is a
    `ScaledArray` of that argument's dtype (the widest, if several). Arguments that are not arrays reach ``f``
    as they are, and with no scaled argument this is ``f``.

    Like `jax.grad` it traces ``f`` on every call, so put `jax.jit` around it. To train, differentiate inside,
    as ``autoscale(jax.grad(f))``: outside, JAX gives the cotangent of narrow data the same narrow dtype.

    ``autoscale(f).report(*args, **kwargs)`` runs ``f`` and returns a table of the places where it rounds.

    A result of one element is not rounded, and one that a cast has just rounded keeps that dtype. ``astype``
    to a narrow float rounds at a measured scale. A loop's carry stays in float32 unless the body only passes
    it on or multiplies by it, since in FP8 16 + 1 is 16. Limits:

    - A product takes bfloat16 operands (float32 with float16 data) where no one scale could serve its sum, as
      when scales vary along the summed axis. It can overflow above about 1e33.
    - A long, thin float32 operand, as in the gradient of a linear model, stays in float32, since measuring it
      would take a second pass. It can overflow above about 1e30.
    - Matmuls stay in float32 inside ``shard_map``, the solvers of ``jnp.linalg``, and a ``while_loop`` whose
      test is vmapped. On a GPU, FP8 operands are widened unless there is no batch axis and the sides are
      multiples of 16 from 32 up.
    - The range is float32's, without denormals. e4m3 and int8 hold a mask's infinities as data that
      overflows, so ``mask * 1e-3`` is finite. Under an infinite or NaN scale, a zero of ``relu`` or of
      padding can be NaN.
    - After a narrow ``astype``, these get that dtype with no scale: bitcasts, callbacks, references,
      ``lax.reduce``, primitives with no rule, and custom derivatives when ``jax.grad`` is outside. So does an
      array that depends on no scaled argument, except in a backward pass.
    - Integer and four-bit data cannot be differentiated through.

    >>> import jax.numpy as jnp, outsize as oz
    >>> x = oz.as_scaled(jnp.full(1024, 2.0**40), jnp.float8_e4m3fn)
    >>> float(oz.autoscale(lambda x: jnp.sqrt(x @ x))(x)) == 2.0**45
    True
    >>> [point.underflowed for point in oz.autoscale(lambda x: x.at[:512].set(1.0)).report(x)]
    [0.5]
    """

    @functools.wraps(f)
    def scaled(*args: Any, **kwargs: Any) -> Any:
        if not _has_scaled((args, kwargs)):
            return f(*args, **kwargs)
        jaxpr, operands, result_tree = _traced(f, args, kwargs)
        return result_tree.unflatten(_differentiable(jaxpr)(operands))

    def report(*args: Any, **kwargs: Any) -> RoundingReport:
        """Run the function, and tell what each rounding point did to the values."""
        if isinstance(jnp.zeros(()) + 0, jax.core.Tracer):
            raise UnsupportedError(
                "report needs the values, so it cannot run under jax.jit; call it outside."
            )
        recorder = Recorder()
        if _has_scaled((args, kwargs)):
            jaxpr, operands, _ = _traced(f, args, kwargs)
            jax.jit(functools.partial(_run, Scaler(recorder=recorder), jaxpr))(operands)
        return recorder.report()

    scaled.report = report  # type: ignore[attr-defined]
    return scaled


def _has_scaled(tree: Any) -> bool:
    return any(map(is_scaled, jax.tree.leaves(tree, is_leaf=is_scaled)))


def _logical(x: Any) -> Any:
    """The type that the function sees for an argument."""
    if not is_scaled(x):
        return x
    return jax.typeof(x.data).update(dtype=np.dtype(jnp.float32), weak_type=False)


def _decoded(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.to_array() if is_scaled(x) else x, tree, is_leaf=is_scaled)


def _traced(f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Operands, Any]:
    """The open jaxpr of ``f`` on float32, its operands, and the pytree of its result."""
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_scaled)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, ScaledArray | jax.Array | np.ndarray)}

    def of_arrays(*values: Any) -> Any:
        args, kwargs = tree.unflatten(_substituted(leaves, dict(zip(arrays, values))))
        return _decoded(f(*args, **kwargs))  # f may make ScaledArrays of its own, or close over some

    of_arrays.__name__ = getattr(f, "__name__", "function")
    program = trace(of_arrays, *map(_logical, arrays.values()))
    # A constant may be a tracer, which a derivative rule must receive as an operand.
    return program.jaxpr.jaxpr, (list(program.jaxpr.consts), list(arrays.values())), program.out_tree


def _substituted(leaves: list[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(i, leaf) for i, leaf in enumerate(leaves)]


def _run(scaler: Scaler, jaxpr: Any, operands: Operands) -> list[Any]:
    constants, arguments = operands
    scaler = replace(scaler, dtype=widest(x.dtype for x in arguments if is_scaled(x)))
    values = [scaler.enter(x) if is_scaled(x) else x for x in arguments]
    results = scaler.run(ClosedJaxpr(jaxpr, constants), *values)
    makers = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    return [_leave(scaler, x, makers.get(id(var))) for x, var in zip(results, jaxpr.outvars)]


def _leave(scaler: Scaler, x: Any, maker: Any) -> Any:
    """A result as the caller gets it."""
    ancestry = ancestry_of(x)
    if not isinstance(x, ScaledValue) or ancestry is None or not is_float(x):
        return jnp.asarray(wide(x))
    if math.prod(x.shape) == 1:
        return exact_scalar(wide(x), x.narrow.dtype if x.is_cast and x.narrow is not None else ancestry.dtype)
    held = scaler.to_scaled(x, ancestry, maker, RESULT)
    if not scaler.differentiable:
        return held
    scale = held.scale.astype(jnp.float32)
    ideal = wide(x) / held.layout.spread(jnp.where(scale == 0, 1, scale))
    return assemble(straight_through(held.data, ideal), held.scale, held.layout)


def _differentiable(jaxpr: Any) -> Callable[[Operands], list[Any]]:
    """The interpreted program. Only under differentiation do float32 values run beside the narrow ones."""
    if jaxpr.effects:  # Not every effect may happen inside a custom_jvp.
        return functools.partial(_run, Scaler(differentiable=True), jaxpr)

    @jax.custom_jvp
    def run(operands: Operands) -> list[Any]:
        return _run(Scaler(), jaxpr, operands)

    def jvp(primals: Any, tangents: Any) -> Any:
        tree: Any
        leaves, tree = jax.tree.flatten(primals[0])
        moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

        def of_moving(moved: dict[int, Any]) -> list[Any]:
            return _run(Scaler(differentiable=True), jaxpr, tree.unflatten(_substituted(leaves, moved)))

        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))

    run.defjvp(jvp, symbolic_zeros=True)
    return run


def call_scaled(f: Callable[..., Any], *args: Any) -> Any:
    """Call ``autoscale(f)`` on arguments that may be on disk."""
    return in_mode(autoscale(f), *args)


def _binary(op: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[ScaledArray, Any], Any]:
    def method(self: ScaledArray, other: Any) -> Any:
        if not isinstance(other, ScaledArray | jax.Array | np.ndarray | np.generic | int | float):
            return NotImplemented
        return call_scaled(op, other, self) if reflected else call_scaled(op, self, other)

    return method


def _attach_operators() -> None:
    """Give `ScaledArray` the operators and methods that run under `autoscale`."""
    methods: dict[str, Any] = {
        "T": property(lambda self: call_scaled(jnp.transpose, self)),
        "reshape": lambda self, *shape: call_scaled(lambda x: x.reshape(*shape), self),
        "__getitem__": lambda self, index: call_scaled(lambda x: x[index], self),
        "__neg__": lambda self: call_scaled(operator.neg, self),
        "__abs__": lambda self: call_scaled(abs, self),
    }
    for name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
        methods[f"__{name}__"] = _binary(getattr(operator, name))
        methods[f"__r{name}__"] = _binary(getattr(operator, name), reflected=True)
    for name in ("lt", "le", "eq", "gt", "ge", "ne"):
        methods[f"__{name}__"] = _binary(getattr(operator, name))
    for name, method in methods.items():
        setattr(ScaledArray, name, method)


_attach_operators()
