"""Decides which carries of a loop are narrow, and gives each one form for all iterations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from outsize.ir import compat
from outsize.scaled.array import assemble
from outsize.scaled.formats import in_whole_bytes
from outsize.scaled.interpreter import Scaler
from outsize.scaled.layout import ScaleLayout
from outsize.scaled.rounding import with_float32_scale
from outsize.scaled.values import Ancestry, ancestry_of, as_operand, descend, narrow, wide

_CONTRACTIONS = {"dot_general", "conv_general_dilated"}
_RELABELLINGS = {"transpose", "reshape", "squeeze"}


def _uses(jaxpr: Any, var: Any) -> set[str]:
    """The primitives that read a variable, seen through calls and changes of shape, and "result"."""
    uses = {"result"} if any(out is var for out in jaxpr.outvars) else set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        for position in (i for i, operand in enumerate(eqn.invars) if operand is var):
            if name in compat.CALLS:
                body = compat.closed(compat.call_body(eqn)).jaxpr
                uses |= _uses(body, body.invars[position])
            else:
                uses |= _uses(jaxpr, eqn.outvars[0]) if name in _RELABELLINGS else {name}
    return uses


def only_contracted(count: int, *readers: tuple[Any, int]) -> list[bool]:
    """Which carries are read by contractions alone; a reader is a jaxpr and where its carries start."""
    found = [
        set().union(*(_uses(closed.jaxpr, closed.jaxpr.invars[start + i]) for closed, start in readers))
        for i in range(count)
    ]
    return [bool(uses) and uses <= _CONTRACTIONS for uses in found]


@dataclass(frozen=True)
class _CarryForm:
    """The form that a carried value has in every iteration.

    It is narrow where that loses nothing more: if the body passes its scale through, or only contracts it
    and so would round it anyway. An accumulator stays wide, since rounding would drop each small step.
    """

    contracted: bool
    ancestry: Ancestry | None = None
    layout: ScaleLayout | None = None  # None if it is wide

    def joined(self, x: Any, control: Ancestry | None, first: bool = False) -> "_CarryForm":
        """The form that also suits ``x``, in a loop whose length depends on ``control``."""
        ancestry, held = ancestry_of(self.ancestry, x, control), narrow(x)
        if ancestry is None or x.dtype != jnp.float32 or math.prod(x.shape) == 1:
            return replace(self, ancestry=ancestry)
        layout = self.layout
        if first and held is not None:
            layout = held.layout
        if self.contracted and in_whole_bytes(ancestry.dtype) == ancestry.dtype:  # as a matmul would round it
            layout = layout or ancestry.layout_for(x.shape)
        elif held is None or (held.layout, held.dtype) != (layout, ancestry.dtype):
            layout = None
        return replace(self, ancestry=ancestry, layout=layout)

    def pack(self, scaler: Scaler, eqn: JaxprEqn, x: Any) -> Any:
        if self.ancestry is None or self.layout is None:
            return descend(self.ancestry, wide(x))
        held = narrow(x)
        if held is not None and (held.layout, held.dtype) == (self.layout, self.ancestry.dtype):
            held = with_float32_scale(x.settled().narrow)
        else:
            held = scaler.round(x, self.ancestry.dtype, self.layout, eqn, "loop carry")
        # The constructor gives every scale one shape, whatever stacking it has been through.
        return scaler.hold(self.ancestry, assemble(held.data, held.scale, self.layout), x)


class Carries:
    """The forms of a loop's carries, found by running its body on shapes until they stop changing."""

    def __init__(self, scaler: Scaler, eqn: JaxprEqn, start: Sequence[Any], contracted: list[bool]) -> None:
        self.scaler, self.eqn, self.start = scaler, eqn, [as_operand(x) for x in start]
        self.forms = [_CarryForm(c).joined(x, None, first=True) for c, x in zip(contracted, self.start)]

    def pack(self, carries: Sequence[Any]) -> list[Any]:
        """Each carry in its form."""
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
