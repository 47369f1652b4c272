"""Loops, branches, rematerialisation and custom derivatives, rebuilt around their interpreted bodies."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.ir import compat
from outsize.ir.control_flow import CONTROL_FLOW, checkpointed
from outsize.ir.interpreter import Interpreter, bind
from outsize.scaled.array import ScaledArray, assemble
from outsize.scaled.carries import Carries, only_contracted
from outsize.scaled.formats import is_float
from outsize.scaled.interpreter import Scaler
from outsize.scaled.movement import unblocked
from outsize.scaled.promotion import evaluate
from outsize.scaled.quantizing import straight_through
from outsize.scaled.values import (
    Ancestry,
    ScaledValue,
    ancestry_of,
    descend,
    narrow,
    promoted,
    result_type,
    wide,
)


def _lean(scaler: Scaler, x: Any) -> Any:
    """An operand in a single form, so that no decoded copy crosses into a body."""
    if narrow(x) is None:
        return x
    return x.settled() if scaler.differentiable else replace(x.settled(), wide=None)


def _scannable(x: Any) -> Any:
    """An operand whose scale has an entry for each step."""
    held = narrow(x)
    if held is None:
        return x
    held = unblocked(held, [0])
    if held.layout.varying <= {0}:
        # Each step gets a scalar, which the constructor would align with the last axis instead.
        scales = jnp.broadcast_to(held.scale.reshape(-1), held.shape[:1])
        return replace(x, narrow=ScaledArray.tree_unflatten((None, None), (held.data, scales)))
    scales = jnp.broadcast_to(held.scale, held.shape[:1] + held.layout.counts[1:])
    return replace(x, narrow=assemble(held.data, scales, held.layout))


def _stackable(scaler: Scaler, x: Any) -> Any:
    """A step's result. What a cast has rounded stays narrow, as the backward pass of a scan needs it."""
    return _lean(scaler, x) if narrow(x) is not None and x.is_cast else descend(ancestry_of(x), wide(x))


def _aligned(x: Any) -> Any:
    """A stacked result, whose scale is given the rank of its data."""
    held = narrow(x)
    return x if held is None else replace(x, narrow=assemble(held.data, held.scale, held.layout))


@Scaler.rule("scan")
def _scan(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    body, params = eqn.params["jaxpr"], eqn.params
    if not params["length"]:
        return scaler.decline(eqn, *operands)
    first, count = compat.scan_counts(params)
    lean = [_lean(scaler, x) for x in operands]
    constants, stacks = lean[:first], [_scannable(x) for x in lean[first + count :]]
    forms = Carries(scaler, eqn, operands[first : first + count], only_contracted(count, (body, first)))

    def trial(carries: list[Any]) -> tuple[list[Any], None]:
        slices = jax.tree.map(lambda stack: stack[0], stacks)
        return scaler.run(body, *constants, *carries, *slices)[:count], None

    def run(jaxpr: Any, *args: Any) -> list[Any]:
        results = scaler.run(jaxpr, *args)
        return forms.pack(results[:count]) + [_stackable(scaler, y) for y in results[count:]]

    results = CONTROL_FLOW["scan"](run, eqn, [*constants, *forms.settle(trial), *stacks])
    return results[:count] + [_aligned(y) for y in results[count:]]


@Scaler.rule("while")
def _while(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    for_test, for_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    if test.out_avals[0].shape:  # vmap has given each example a test of its own, which while_loop cannot take
        return scaler.decline(eqn, *operands)
    constants = [_lean(scaler, x) for x in operands[: for_test + for_body]]
    start = operands[for_test + for_body :]
    forms = Carries(scaler, eqn, start, only_contracted(len(start), (test, for_test), (body, for_body)))

    def trial(carries: list[Any]) -> tuple[list[Any], Ancestry | None]:
        going = scaler.run(test, *constants[:for_test], *carries)
        return scaler.run(body, *constants[for_test:], *carries), ancestry_of(*going)

    def run(jaxpr: Any, *args: Any) -> list[Any]:
        results = scaler.run(jaxpr, *args)
        return [wide(results[0])] if jaxpr is test else forms.pack(results)

    return CONTROL_FLOW["while"](run, eqn, [*constants, *forms.settle(trial)])


@Scaler.rule("cond")
def _cond(scaler: Scaler, eqn: JaxprEqn, index: Any, *operands: Any) -> list[Any]:
    if eqn.params.get("branches_platforms") is not None:  # chosen when compiling, which switch cannot say
        return scaler.decline(eqn, index, *operands)
    ancestries = [ancestry_of(index)] * len(eqn.outvars)

    def branch(body: Any, operands: list[Any]) -> list[Any]:
        results = scaler.run(body, *operands)
        ancestries[:] = map(ancestry_of, ancestries, results)
        return [promoted(wide(x)) for x in results]

    branches = [partial(branch, body) for body in eqn.params["branches"]]
    results = lax.switch(wide(index), branches, [_lean(scaler, x) for x in operands])
    return [
        x.astype(result_type(eqn, i).dtype) if ancestry is None and is_float(x) else descend(ancestry, x)
        for i, (ancestry, x) in enumerate(zip(ancestries, results))
    ]


class _Recomputing(Interpreter):
    """Marks a checkpoint as a recomputation, which XLA must not merge with the forward pass."""


@_Recomputing.rule("remat2")
def _mark(_: _Recomputing, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    return bind(eqn, operands, differentiated=True)


@Scaler.rule("remat2")
def _checkpoint(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    params = eqn.params
    body = checkpointed(
        eqn, lambda operands: [_lean(scaler, x) for x in scaler.run(params["jaxpr"], *operands)]
    )
    lean = [_lean(scaler, x) for x in operands]
    if not params["differentiated"]:
        return body(lean)
    jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(lean)
    return jax.tree.unflatten(jax.tree.structure(shapes), _Recomputing().run(jaxpr, *jax.tree.leaves(lean)))


@Scaler.rule("custom_jvp_call", "custom_vjp_call")
def _custom_derivative(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    body = compat.call_body(eqn)
    if not scaler.differentiable:
        return scaler.run(body, *operands)
    if eqn.effects:  # which must happen once
        return scaler.decline(eqn, *operands)
    inner, constants = replace(scaler, differentiable=False), scaler.detached(operands)
    results = []
    for x, ideal in zip(inner.run(body, *constants), evaluate(eqn, operands)):
        values = straight_through(wide(x), ideal) if is_float(ideal) else ideal
        results.append(replace(x, wide=values) if isinstance(x, ScaledValue) else values)
    return results
