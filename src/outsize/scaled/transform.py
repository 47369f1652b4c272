"""`autoscale`: from a function's arguments to the interpreter, and from its results back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from outsize.errors import UnsupportedError
from outsize.program.tracing import Program, trace
from outsize.scaled.array import ScaledArray, assemble, is_scaled
from outsize.scaled.formats import is_float
from outsize.scaled.interpreter import Scaler
from outsize.scaled.report import Recorder, RoundingReport
from outsize.scaled.rounding import exact_scalar, straight_through
from outsize.scaled.values import Value, ancestry_of, wide


def autoscale(f: Callable[..., Any]) -> Any:
    """Let ``f``, written for float32 arrays, take `ScaledArray`s.

    Matmuls and convolutions take narrow operands and accumulate in float32. The rest is computed in float32,
    or on the narrow data where that is exact. Each float result that depends on a scaled argument is a
    `ScaledArray` of that argument's dtype (the widest, if several). Arguments that are not arrays reach ``f``
    as they are, and with no scaled argument this is ``f``.

    Like `jax.grad` it traces ``f`` on every call, so put `jax.jit` around it. To train, differentiate inside,
    as ``autoscale(jax.grad(f))``: outside, JAX gives the cotangent of narrow data the same narrow dtype.

    ``autoscale(f).report(*args, **kwargs)`` runs ``f`` and returns a table of the places where it rounds.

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
        call = _Call.of(f, args, kwargs)
        return call.result_tree.unflatten(_differentiable(call.program)(call.operands))

    def report(*args: Any, **kwargs: Any) -> RoundingReport:
        """Run the function, and tell what each rounding point did to the values."""
        if isinstance(jnp.zeros(()) + 0, jax.core.Tracer):
            raise UnsupportedError(
                "report needs the values, so it cannot run under jax.jit; call it outside."
            )
        recorder = Recorder()
        if _has_scaled((args, kwargs)):
            call = _Call.of(f, args, kwargs)
            run = functools.partial(_run, Scaler(recorder=recorder), call.program)
            jax.block_until_ready(jax.jit(run)(call.operands))
        return recorder.report()

    scaled.report = report  # type: ignore[attr-defined]
    return scaled


def _has_scaled(tree: Any) -> bool:
    return any(map(is_scaled, jax.tree.leaves(tree, is_leaf=is_scaled)))


def _logical(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, jnp.float32) if is_scaled(x) else x


@dataclass(frozen=True)
class _Call:
    """A function traced on float32, and the flat operands of its program."""

    program: Program
    operands: list[Any]
    result_tree: Any

    @staticmethod
    def of(f: Callable[..., Any], args: Any, kwargs: Any) -> "_Call":
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_scaled)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, ScaledArray | jax.Array | np.ndarray)}

        def of_arrays(arrays: dict[int, Any]) -> Any:
            args, kwargs = tree.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            # A ScaledArray that f made or closed over would be taken for two results.
            return jax.tree.map(
                lambda x: x.to_array() if is_scaled(x) else x, f(*args, **kwargs), is_leaf=is_scaled
            )

        closed, results = jax.make_jaxpr(of_arrays, return_shape=True)(
            {i: _logical(x) for i, x in arrays.items()}
        )
        # What f closes over may be a tracer, which a derivative rule must receive as an operand.
        count, operands = len(closed.consts), [*closed.consts, *arrays.values()]
        program = trace(
            lambda *flat: jax.core.eval_jaxpr(closed.jaxpr, flat[:count], *flat[count:]),
            *map(_logical, operands),
        )
        return _Call(program, operands, jax.tree.structure(results))


def _run(scaler: Scaler, program: Program, operands: list[Any]) -> list[Any]:
    jaxpr = program.jaxpr.jaxpr
    results = scaler.run(program.jaxpr, *(scaler.enter(x) if is_scaled(x) else x for x in operands))
    makers = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    return [_leave(scaler, x, makers.get(id(var))) for x, var in zip(results, jaxpr.outvars)]


def _leave(scaler: Scaler, x: Any, maker: Any) -> Any:
    """A result as the caller gets it."""
    ancestry = ancestry_of(x)
    if not isinstance(x, Value) or ancestry is None or not is_float(x):
        return jnp.asarray(wide(x))
    if math.prod(x.shape) == 1:
        return exact_scalar(wide(x), ancestry.dtype)
    held = scaler.to_scaled(x, ancestry, maker, "result")
    if not scaler.differentiable:
        return held
    ideal = wide(x) / held.layout.spread(held.scale)
    return assemble(straight_through(held.data, ideal), held.scale, held.layout)


def _differentiable(program: Program) -> Callable[[list[Any]], list[Any]]:
    """The interpreted program. Only when it is differentiated do float32 values run beside the narrow ones."""

    @jax.custom_jvp
    def run(operands: list[Any]) -> list[Any]:
        return _run(Scaler(), program, operands)

    def jvp(primals: Any, tangents: Any) -> Any:
        leaves, tree = jax.tree.flatten(primals[0])
        moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

        def of_moving(moved: dict[int, Any]) -> list[Any]:
            operands = tree.unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)])
            return _run(Scaler(differentiable=True), program, operands)

        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))

    run.defjvp(jvp, symbolic_zeros=True)
    return run
