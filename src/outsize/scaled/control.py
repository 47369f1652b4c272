"""Loops, branches, rematerialisation and custom derivatives, rebuilt around their interpreted bodies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.program import compat
from outsize.program.interpreter import Interpreter, bind
from outsize.scaled.array import ScaledArray, assemble
from outsize.scaled.formats import is_float
from outsize.scaled.interpreter import Scaler
from outsize.scaled.layout import Layout
from outsize.scaled.movement import unblocked
from outsize.scaled.rounding import straight_through
from outsize.scaled.values import Ancestry, Value, ancestry_of, as_operand, descend, narrow, wide

_CONTRACTIONS = {"dot_general", "conv_general_dilated"}
_RELABELLINGS = {"transpose", "reshape", "squeeze"}


def _uses(jaxpr: Any, var: Any) -> set[str]:
    """The primitives that read a variable, seen through calls and changes of shape, and "result"."""
    uses = {"result"} if any(out is var for out in jaxpr.outvars) else set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        for position in (i for i, operand in enumerate(eqn.invars) if operand is var):
            if name in compat.CALL_BODIES:
                body = compat.closed(eqn.params[compat.CALL_BODIES[name]]).jaxpr
                uses |= _uses(body, body.invars[position])
            else:
                uses |= _uses(jaxpr, eqn.outvars[0]) if name in _RELABELLINGS else {name}
    return uses


def _only_contracted(count: int, *readers: tuple[Any, int]) -> list[bool]:
    """Which carries are read by contractions alone; a reader is a jaxpr and where its carries start."""
    found = [
        set().union(*(_uses(closed.jaxpr, closed.jaxpr.invars[start + i]) for closed, start in readers))
        for i in range(count)
    ]
    return [bool(uses) and uses <= _CONTRACTIONS for uses in found]


@dataclass(frozen=True)
class _Carry:
    """The form that a carried value has in every iteration.

    It is narrow where that loses nothing more: if the body passes its scale through, or only contracts it
    and so would round it anyway. An accumulator stays wide, since rounding would drop each small step.
    """

    contracted: bool
    ancestry: Ancestry | None = None
    layout: Layout | None = None  # None if it is wide

    def joined(self, x: Any, control: Ancestry | None, first: bool = False) -> "_Carry":
        """The form that also suits ``x``, in a loop whose length depends on ``control``."""
        ancestry, held = ancestry_of(self.ancestry, x, control), narrow(x)
        if ancestry is None or x.dtype != jnp.float32 or math.prod(x.shape) == 1:
            return replace(self, ancestry=ancestry)
        layout = self.layout
        if first and held is not None:
            layout = held.layout
        if self.contracted:
            layout = layout or ancestry.layout_for(x.shape)
        elif held is None or (held.layout, held.dtype) != (layout, ancestry.dtype):
            layout = None
        return replace(self, ancestry=ancestry, layout=layout)

    def pack(self, scaler: Scaler, eqn: JaxprEqn, x: Any) -> Any:
        if self.ancestry is None or self.layout is None:
            return descend(self.ancestry, wide(x))
        held = narrow(x)
        if held is not None and (held.layout, held.dtype) == (self.layout, self.ancestry.dtype):
            held = x.settled().narrow
        else:
            held = scaler.round(x, self.ancestry.dtype, self.layout, eqn, "loop carry")
        # The constructor gives every scale one shape, whatever stacking it has been through.
        return scaler.hold(self.ancestry, assemble(held.data, held.scale, self.layout), x)


class _Loop:
    """The forms of a loop's carries, found by running its body on shapes until they stop changing."""

    def __init__(self, scaler: Scaler, eqn: JaxprEqn, start: Sequence[Any], contracted: list[bool]) -> None:
        self.scaler, self.eqn, self.start = scaler, eqn, [as_operand(x) for x in start]
        self.forms = [_Carry(c).joined(x, None, first=True) for c, x in zip(contracted, self.start)]

    def pack(self, carries: Sequence[Any]) -> list[Any]:
        return [form.pack(self.scaler, self.eqn, as_operand(x)) for form, x in zip(self.forms, carries)]

    def settle(self, step: Callable[[list[Any]], tuple[list[Any], Ancestry | None]]) -> list[Any]:
        """The first carries in their final forms. ``step`` gives the next, and what the loop's end needs."""

        def update() -> None:
            carries, control = step(self.pack(self.start))
            self.forms = [form.joined(as_operand(x), control) for form, x in zip(self.forms, carries)]

        previous = None
        while self.forms != previous:
            previous = self.forms
            jax.eval_shape(lambda: update())  # a new function each time, which JAX has not cached
        return self.pack(self.start)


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


def _widened(x: Any) -> Any:
    return descend(ancestry_of(x), wide(x))


@Scaler.rule("scan")
def _scan(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    body, params = eqn.params["jaxpr"], eqn.params
    if not params["length"]:
        return scaler.decline(eqn, *operands)
    first, count = compat.scan_counts(params)
    lean = [_lean(scaler, x) for x in operands]
    constants, stacks = lean[:first], [_scannable(x) for x in lean[first + count :]]
    loop = _Loop(scaler, eqn, operands[first : first + count], _only_contracted(count, (body, first)))

    def trial(carries: list[Any]) -> tuple[list[Any], None]:
        slices = jax.tree.map(lambda stack: stack[0], stacks)
        return scaler.run(body, *constants, *carries, *slices)[:count], None

    def step(carries: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = scaler.run(body, *constants, *carries, *slices)
        return loop.pack(results[:count]), [_widened(y) for y in results[count:]]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carries, stacked = lax.scan(step, loop.settle(trial), stacks, **options)
    return [*carries, *stacked]


@Scaler.rule("while")
def _while(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    for_test, for_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    if test.out_avals[0].shape:  # vmap has given each example a test of its own, which while_loop cannot take
        return scaler.decline(eqn, *operands)
    constants, start = (
        [_lean(scaler, x) for x in operands[: for_test + for_body]],
        operands[for_test + for_body :],
    )
    loop = _Loop(scaler, eqn, start, _only_contracted(len(start), (test, for_test), (body, for_body)))

    def going(carries: list[Any]) -> Any:
        return scaler.run(test, *constants[:for_test], *carries)[0]

    def step(carries: list[Any]) -> list[Any]:
        return scaler.run(body, *constants[for_test:], *carries)

    packed = loop.settle(lambda carries: (step(carries), ancestry_of(going(carries))))
    return lax.while_loop(lambda c: wide(going(c)), lambda c: loop.pack(step(c)), packed)


@Scaler.rule("cond")
def _cond(scaler: Scaler, eqn: JaxprEqn, index: Any, *operands: Any) -> list[Any]:
    if eqn.params.get("branches_platforms") is not None:  # chosen when compiling, which switch cannot say
        return scaler.decline(eqn, index, *operands)
    ancestries = [ancestry_of(index)] * len(eqn.outvars)

    def branch(body: Any, operands: list[Any]) -> list[Any]:
        results = scaler.run(body, *operands)
        ancestries[:] = map(ancestry_of, ancestries, results)
        return [wide(x) for x in results]

    branches = [partial(branch, body) for body in eqn.params["branches"]]
    results = lax.switch(wide(index), branches, [_lean(scaler, x) for x in operands])
    return list(map(descend, ancestries, results))


class _Recomputing(Interpreter):
    """Marks a checkpoint as a recomputation, which XLA must not merge with the forward pass."""


@_Recomputing.rule("remat2")
def _mark(_: _Recomputing, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    return bind(eqn, operands, differentiated=True)


@Scaler.rule("remat2")
def _checkpoint(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    params = eqn.params
    body = jax.checkpoint(
        lambda operands: [_lean(scaler, x) for x in scaler.run(params["jaxpr"], *operands)],
        prevent_cse=params["prevent_cse"] is not False,
        policy=params["policy"],
    )
    lean = [_lean(scaler, x) for x in operands]
    if not params["differentiated"]:
        return body(lean)
    jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(lean)
    return jax.tree.unflatten(jax.tree.structure(shapes), _Recomputing().run(jaxpr, *jax.tree.leaves(lean)))


@Scaler.rule("custom_jvp_call", "custom_vjp_call")
def _custom_derivative(scaler: Scaler, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    body = eqn.params[compat.CALL_BODIES[eqn.primitive.name]]
    if not scaler.differentiable:
        return scaler.run(body, *operands)
    if eqn.effects:  # which must happen once
        return scaler.decline(eqn, *operands)
    inner, constants = replace(scaler, differentiable=False), scaler.detached(operands)
    results = []
    for x, ideal in zip(inner.run(body, *constants), bind(eqn, [wide(x) for x in operands])):
        values = straight_through(wide(x), ideal) if is_float(ideal) else ideal
        results.append(replace(x, wide=values) if isinstance(x, Value) else values)
    return results
