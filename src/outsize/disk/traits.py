"""What an operation needs and gives, worked out once for each type of its operands."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.core.primitives import jit_p

from outsize.engine.placement import ResultType, result_types
from outsize.external.base import has_external_op
from outsize.ir.graph import flatten, peak_bytes
from outsize.ir.staging import trace_flat

_EXPENSIVE = frozenset(["conv_general_dilated", "custom_op", "dot_general", "fft", "scan", "sort", "while"])


@dataclass(frozen=True, eq=False)
class Traits:
    """Holds no jaxpr, so that it keeps no compiled function alive."""

    in_avals: tuple[ShapedArray, ...]
    out_avals: tuple[ShapedArray, ...]
    results: tuple[ResultType, ...]
    primitives: frozenset[str]
    length: int  # the number of equations, with calls inlined
    has_effects: bool
    is_external: bool  # it has a step that the engine must run, however small its arrays
    peak: int  # the most bytes that it allocates if nothing is fused
    growth: int  # the bytes of the largest result, if that is larger than every operand

    @property
    def is_expensive(self) -> bool:
        """Whether running it again costs more than reading its results."""
        return not _EXPENSIVE.isdisjoint(self.primitives)


@dataclass(frozen=True)
class Call:
    """An operation without its operands. Two are equal if they compute the same."""

    traits: Traits
    primitive: Primitive = field(compare=False)
    params: dict[str, Any] = field(compare=False)
    traceback: Any = field(compare=False)


def _traits_of(jaxpr: ClosedJaxpr) -> Traits:
    graph = flatten(jaxpr)
    largest = max((value.nbytes for value in graph.outputs), default=0)
    return Traits(
        in_avals=tuple(jaxpr.in_avals),
        out_avals=tuple(jaxpr.out_avals),
        results=result_types(graph),
        primitives=frozenset(node.name for node in graph.nodes),
        length=len(graph.nodes),
        has_effects=bool(jaxpr.effects),
        is_external=has_external_op(jaxpr),
        peak=peak_bytes(graph),
        growth=largest if all(value.nbytes < largest for value in graph.inputs) else 0,
    )


def bind(primitive: Primitive, params: dict[str, Any], *operands: Any) -> list[Any]:
    results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


def describe(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Traits | None:
    """None for an operation on something other than arrays, such as a reference or a token."""
    if primitive is jit_p:
        jaxpr = params["jaxpr"]
        try:
            return _by_jaxpr[jaxpr]
        except KeyError:
            return _by_jaxpr.setdefault(jaxpr, _if_on_arrays(jaxpr))
    key = primitive, tuple(params.items()), tuple(map(jax.typeof, args))
    try:
        return _describe(*key)
    except NotImplementedError:  # a primitive that can only run eagerly
        return None
    except TypeError:  # a parameter is not hashable, or the operands are wrong and JAX will say so again
        pass
    return _describe.__wrapped__(*key)


_by_jaxpr: weakref.WeakKeyDictionary[ClosedJaxpr, Traits | None] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=2048)
def _describe(primitive: Primitive, params: Any, avals: tuple[ShapedArray, ...]) -> Traits | None:
    if primitive.ref_primitive or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None
    return _if_on_arrays(trace_flat(functools.partial(bind, primitive, dict(params)), avals))


def _if_on_arrays(jaxpr: ClosedJaxpr) -> Traits | None:
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)):
        return None
    try:
        return _traits_of(jaxpr)
    except AttributeError:  # some value inside has no shape
        return None
