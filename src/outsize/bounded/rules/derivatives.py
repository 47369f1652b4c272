"""Functions with derivatives of their own, which a `jax.grad` outside `dynamic` must still find.

The function is evaluated in place, with gradients stopped. An identity then attaches its rule to the
results. The rule is traced at symbolic sizes and rewritten too, so it sees the true array.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from outsize.bounded.checks import Verdict
from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded, SlotLayout, data_in, with_layouts
from outsize.ir.interpreter import bind
from outsize.ir.tracing import trace


def _inexact(atoms: Any, start: int = 0) -> list[int]:
    return [i for i, atom in enumerate(atoms) if i >= start and jnp.issubdtype(atom.aval.dtype, jnp.inexact)]


def _replaced(values: Any, places: list[int], new: Any) -> list[Any]:
    replacements = dict(zip(places, new, strict=True))
    return [replacements.get(i, value) for i, value in enumerate(values)]


def _symbolic_type(x: Padded) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct([layout.dim for layout in x.layouts], x.dtype)


class _CustomCall:
    """One call of such a function, as a map from its inexact operands to its inexact results."""

    def __init__(self, padding: Padding, eqn: JaxprEqn) -> None:
        self.padding, self.eqn = padding.detached(), eqn
        self.inputs, self.outputs = _inexact(eqn.invars, eqn.params["num_consts"]), _inexact(eqn.outvars)

    def function(self, operands: list[Any]) -> tuple[Callable[[list[Any]], list[Any]], list[Any]]:
        """The map, and the point at which it is called."""

        def call(inputs: list[Any]) -> list[Any]:
            results = bind(self.eqn, _replaced(operands, self.inputs, inputs))
            return [results[i] for i in self.outputs]

        return call, [operands[i] for i in self.inputs]

    def rewrite(self, f: Callable[..., Any], homes: dict[str, SlotLayout], *args: list[Padded]) -> list[Any]:
        """Apply ``f`` to padded arrays. JAX may ask for this long after the call was traced."""
        inner = self.padding.detached()
        inner.homes = dict(homes)
        with inner.sizes.explained():
            program = trace(f, *([_symbolic_type(x) for x in arg] for arg in args))
        results = inner.evaluate(program.jaxpr, *(x for arg in args for x in arg))
        Verdict(inner.fault, tuple(inner.complaints)).enforce()
        return results

    def with_jvp(self) -> Callable[..., list[Any]]:
        """The identity on results that has the function's tangents."""
        attach = jax.custom_jvp(_identity)

        @attach.defjvp
        def _(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
            results, operands, homes = primals
            directions = [Padded(tangents[1][i].data, operands[i].layouts) for i in self.inputs]

            def jvp(operands: list[Any], directions: list[Any]) -> Any:
                call, point = self.function(operands)
                return jax.jvp(call, (point,), (directions,))

            both = data_in([x.layouts for x in results] * 2, self.rewrite(jvp, homes, operands, directions))
            return both[: len(results)], both[len(results) :]

        return attach

    def with_vjp(self) -> Callable[..., list[Any]]:
        """The identity on results that has the function's cotangents."""
        attach = jax.custom_vjp(_identity)

        def forward(results: list[Padded], operands: list[Padded], homes: dict[str, SlotLayout]) -> Any:
            def value(operands: list[Any]) -> Any:
                return jax.vjp(*self.function(operands))[0]

            layouts = [x.layouts for x in results]
            return data_in(layouts, self.rewrite(value, homes, operands)), (layouts, operands, homes)

        def backward(saved: Any, cotangents: list[Any]) -> Any:
            layouts, operands, homes = saved

            def vjp(operands: list[Any], cotangents: list[Any]) -> Any:
                return jax.vjp(*self.function(operands))[1](cotangents)

            pulled = self.rewrite(vjp, homes, operands, with_layouts(layouts, cotangents))
            data = data_in([operands[i].layouts for i in self.inputs], pulled)
            blank = jax.tree.map(lambda _: None, operands)
            return (
                None,
                _replaced(
                    blank, self.inputs, (Padded(d, blank[i].layouts) for i, d in zip(self.inputs, data))
                ),
                None,
            )

        attach.defvjp(forward, backward)
        return attach


def _identity(results: list[Padded], operands: list[Padded], homes: dict[str, SlotLayout]) -> list[Any]:
    return [x.data for x in results]


@Padding.rule("custom_jvp_call", "custom_vjp_call")
def _custom_call(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Any]:
    stopped = _replaced(
        operands,
        places := _inexact(eqn.invars),
        (Padded(lax.stop_gradient(operands[i].data), operands[i].layouts) for i in places),
    )
    results = padding.evaluate(eqn.params["call_jaxpr"], *stopped)
    call = _CustomCall(padding, eqn)
    inexact = [results[i] for i in call.outputs]
    attach = call.with_jvp() if eqn.primitive.name == "custom_jvp_call" else call.with_vjp()
    data = attach(inexact, list(operands), padding.homes)
    return _replaced(results, call.outputs, (Padded(array, x.layouts) for array, x in zip(data, inexact)))
