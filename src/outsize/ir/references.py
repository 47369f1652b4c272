"""Mutable arrays that a function makes for itself, rewritten as ordinary values."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from outsize.errors import UnsupportedError
from outsize.ir.control_flow import loop_signature, switch
from outsize.ir.interpreter import Interpreter, bind, source_line
from outsize.ir.staging import trace_flat


def without_references(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Return a jaxpr with the same results, in which each write to a ``jax.new_ref`` gives a new value."""
    if not _uses_references(jaxpr):
        return jaxpr
    return trace_flat(functools.partial(_Discharge().run, jaxpr), jaxpr.in_avals)


def _uses_references(jaxpr: ClosedJaxpr) -> bool:
    return any(isinstance(var.aval, jax.ref.AbstractRef) for eqn in jaxpr.eqns for var in eqn.outvars) or any(
        _uses_references(body) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params)
    )


@dataclass(eq=False)
class _Variable:
    """What a reference holds at this point of the program."""

    value: Array


Held = Sequence[Array | _Variable]
Results = list[Array]


class _Discharge(Interpreter):
    def apply(self, eqn: JaxprEqn, operands: list[Array | _Variable]) -> Results:
        has_variable = any(isinstance(x, _Variable) for x in operands)
        makes_one = eqn.primitive.name in self.rules or any(
            map(_uses_references, jaxprs_in_params(eqn.params))
        )
        return super().apply(eqn, operands) if has_variable or makes_one else bind(eqn, operands)

    def default(self, eqn: JaxprEqn, operands: list[Array | _Variable]) -> Results:
        if any(isinstance(x, _Variable) for x in operands):
            raise _refusal(eqn)
        return bind(eqn, operands)

    def threaded(self, operands: Held) -> tuple[list[_Variable], Callable[..., tuple[Results, Results]]]:
        """Return the operands that are variables, and a `run` that takes and gives their values too."""
        variables = list(dict.fromkeys(x for x in operands if isinstance(x, _Variable)))

        def run(body: ClosedJaxpr, values: Results, *arguments: Array | _Variable) -> tuple[Results, Results]:
            _assign(variables, values)
            return self.run(body, *arguments), [variable.value for variable in variables]

        return variables, run


def _assign(variables: Sequence[_Variable], values: Results) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value


def _refusal(eqn: JaxprEqn) -> UnsupportedError:
    return UnsupportedError(
        f"`{eqn.primitive.name}` at {source_line(eqn)} uses a reference in a way that cannot be tiled. "
        "Read the reference first, and work on its value."
    )


@_Discharge.rule("new_ref")
def _new(_: _Discharge, eqn: JaxprEqn, value: Array) -> _Variable:
    return _Variable(jnp.asarray(value))


@_Discharge.rule("empty_ref")
def _empty(_: _Discharge, eqn: JaxprEqn) -> _Variable:
    aval: Any = eqn.outvars[0].aval
    return _Variable(jnp.zeros(aval.shape, aval.dtype))


@_Discharge.rule("freeze")
def _freeze(_: _Discharge, eqn: JaxprEqn, variable: _Variable) -> Array:
    return variable.value


def _indices(eqn: JaxprEqn, leaves: Sequence[Array]) -> list[tuple[object, ...]]:
    """Return the NumPy indices that an access applies, one after the other."""
    transforms = eqn.params["tree"].unflatten(leaves)
    if not all(hasattr(transform, "indices") for transform in transforms):
        raise _refusal(eqn)
    return [
        tuple(
            slice(i.start, i.start + (i.size - 1) * i.stride + 1, i.stride)
            if hasattr(i, "stride") and isinstance(i.start, int)
            else i
            for i in transform.indices
        )
        for transform in transforms
    ]


def _read(x: Array, indices: Sequence[tuple[object, ...]]) -> Array:
    return _read(x[indices[0]], indices[1:]) if indices else x


def _written(x: Array, indices: Sequence[tuple[object, ...]], value: Array, adds: bool) -> Array:
    if not indices:
        return x + value if adds else jnp.asarray(value, x.dtype)
    if len(indices) == 1 and adds:
        return x.at[indices[0]].add(value)
    return x.at[indices[0]].set(_written(x[indices[0]], indices[1:], value, adds))


@_Discharge.rule("get")
def _get(_: _Discharge, eqn: JaxprEqn, variable: _Variable, *leaves: Array) -> Array:
    return _read(variable.value, _indices(eqn, leaves))


@_Discharge.rule("swap", "addupdate")
def _write(
    _: _Discharge, eqn: JaxprEqn, variable: _Variable, value: Array, *leaves: Array
) -> Array | Results:
    old, indices, adds = variable.value, _indices(eqn, leaves), eqn.primitive.name == "addupdate"
    variable.value = _written(old, indices, value, adds)
    return [] if adds else _read(old, indices)


@_Discharge.rule("cond")
def _cond(self: _Discharge, eqn: JaxprEqn, index: Array, *operands: Any) -> Results:
    variables, run = self.threaded(operands)
    before = [variable.value for variable in variables]
    results, after = switch(
        eqn, index, [functools.partial(run, b, before, *operands) for b in eqn.params["branches"]]
    )
    _assign(variables, after)
    return results


@_Discharge.rule("scan")
def _scan(self: _Discharge, eqn: JaxprEqn, *operands: Any) -> Results:
    loop, params = loop_signature(eqn.primitive.name, eqn.params), eqn.params
    _, constants, start, scanned = loop.split(operands)
    if any(isinstance(x, _Variable) for x in scanned):
        raise _refusal(eqn)
    variables, run = self.threaded(constants)

    def step(state: tuple[Results, Results], rows: Results) -> tuple[tuple[Results, Results], Results]:
        results, values = run(loop.body, state[1], *constants, *state[0], *rows)
        return (results[: loop.carried], values), results[loop.carried :]

    state = start, [variable.value for variable in variables]
    (carry, after), stacked = lax.scan(step, state, scanned, params["length"], params["reverse"])
    _assign(variables, after)
    return [*carry, *stacked]


@_Discharge.rule("while")
def _while(self: _Discharge, eqn: JaxprEqn, *operands: Any) -> Results:
    loop = loop_signature(eqn.primitive.name, eqn.params)
    tested, constants, start, _ = loop.split(operands)
    variables, run = self.threaded(operands)

    def with_test(carry: Results, values: Results) -> tuple[Array, Results, Results]:
        (going,), values = run(loop.condition, values, *tested, *carry)  # which may write too
        return going, carry, values

    _, carry, after = lax.while_loop(
        lambda state: state[0],
        lambda state: with_test(*run(loop.body, state[2], *constants, *state[1])),
        with_test(start, [variable.value for variable in variables]),
    )
    _assign(variables, after)
    return carry
