"""What an operation needs and gives, worked out once for each type of its operands."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.extend.core.primitives import jit_p

from outsize.planning import regions
from outsize.program.graph import Value, flatten, peak_bytes
from outsize.program.staging import trace_flat

_FOR_DISK = "outsize_disk"
_DEAR = frozenset(["conv_general_dilated", "dot_general", "fft", "scan", "sort", "while"])


def for_disk(x: Any) -> Any:
    """``x``, marked to be a `DiskArray` however small if a call on `DiskArray`s returns it."""
    return checkpoint_name(x, _FOR_DISK)


def is_for_disk(value: Value) -> bool:
    return value.node is not None and value.node.name == "name" and value.node.params["name"] == _FOR_DISK


@dataclass(frozen=True, eq=False)
class Traits:
    """Holds no jaxpr, so that it keeps no compiled function alive."""

    in_avals: tuple[Any, ...]
    out_avals: tuple[Any, ...]
    sizes: tuple[int, ...]  # the bytes of each result
    spaces: tuple[str | None, ...]  # where a fused region sends each result
    marked: frozenset[tuple[int, ...]]  # the shapes of the results that `for_disk` marks
    primitives: frozenset[str]
    length: int  # the number of equations, with calls inlined
    has_effects: bool
    peak: int  # the most bytes that it allocates if nothing is fused
    growth: int  # the bytes of the largest result, if that is larger than every operand

    @property
    def is_dear(self) -> bool:
        """Whether running it again costs more than reading its results."""
        return not _DEAR.isdisjoint(self.primitives)


def _traits_of(jaxpr: Any) -> Traits:
    graph = flatten(jaxpr)
    sizes = tuple(value.nbytes for value in graph.outputs)
    largest = max(sizes, default=0)
    return Traits(
        in_avals=tuple(jaxpr.in_avals),
        out_avals=tuple(jaxpr.out_avals),
        sizes=sizes,
        spaces=tuple(
            v.node.params["space"] if v.node and regions.named_place(v) else None for v in graph.outputs
        ),
        marked=frozenset(value.shape for value in graph.outputs if is_for_disk(value)),
        primitives=frozenset(node.name for node in graph.nodes),
        length=len(graph.nodes),
        has_effects=bool(jaxpr.effects),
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


_by_jaxpr: weakref.WeakKeyDictionary[Any, Traits | None] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=2048)
def _describe(primitive: Primitive, params: Any, avals: tuple[Any, ...]) -> Traits | None:
    if primitive.ref_primitive or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None
    return _if_on_arrays(trace_flat(functools.partial(bind, primitive, dict(params)), avals))


def _if_on_arrays(jaxpr: Any) -> Traits | None:
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)):
        return None
    try:
        return _traits_of(jaxpr)
    except AttributeError:  # some value inside has no shape
        return None
