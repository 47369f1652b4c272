"""Functions of JAX that shuffle their data several times, spelled again so that they sort it once.

A call's name only says where to look. It is replaced if it computes just what the public function does when
traced afresh, so a user's function of the same name is safe, and so is another version of JAX.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr

from outsize.ir import compat
from outsize.ir.editing import Edit
from outsize.ir.graph import NOTED_CALLS, ArrayFunction, Graph, LibraryCall, Value, bodies, flatten
from outsize.rewrites.registry import RewriteContext
from outsize.tiling.ranks import has_keys

# Pairs of a function that a call may be, and the better spelling of that.
Spellings = Iterator[tuple[ArrayFunction, ArrayFunction]]
SEARCHES = ("searchsorted", "_searchsorted_scan_impl")
_MOST_TABLES = 32  # of a batch, that are searched one after the other


def _description(jaxpr: ClosedJaxpr) -> list[object]:
    """Return something that is equal for jaxprs that compute the same thing in the same way."""
    graph = flatten(jaxpr)
    found: list[object] = [repr(graph), repr(graph.inputs)]
    found += (
        np.asarray(x).tobytes() if not isinstance(x, Tracer) else object() for x in graph.constants.values()
    )
    for node in graph.nodes:
        inner = list(bodies(node))
        found += map(_description, inner)
        found.append(
            [(name, p) for name, p in node.params.items() if not inner or name in ("length", "reverse")]
        )
    return found


def is_call_of(call: LibraryCall, function: ArrayFunction) -> bool:
    body = compat.closed(call.body)
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in body.in_avals]
    try:
        with warnings.catch_warnings(action="ignore"):
            candidate = compat.lowered(jax.jit(function).trace(*types))
    except OverflowError:  # its indices would need 64 bits, so it is not what was called
        return False
    return _description(body) == _description(candidate)


def _searches(call: LibraryCall) -> Spellings:
    table, keys = call.inputs[0], call.inputs[-1]
    for side in ("left", "right") if len(call.inputs) == 2 else ():
        search = functools.partial(jnp.searchsorted, side=side)
        if table.ndim == 1:  # these methods count the smaller elements, in whatever order they are
            for method in ("sort", "compare_all") if keys.size > 1024 else ("sort",):
                yield functools.partial(search, method=method), functools.partial(_search_sorted_copy, search)
        elif table.ndim == 2 and table.shape[0] <= _MOST_TABLES:
            for axis in (0, None) if keys.shape[:1] == table.shape[:1] else (None,):
                yield jax.vmap(search, (0, axis)), functools.partial(_search_each, search, axis)


def _search_sorted_copy(search: Callable[..., Array], table: Array, keys: Array) -> Array:
    return search(jnp.sort(table), keys)


def _search_each(search: Callable[..., Array], axis: int | None, tables: Array, keys: Array) -> Array:
    return jnp.stack([search(table, keys if axis is None else keys[i]) for i, table in enumerate(tables)])


def _memberships(call: LibraryCall) -> Spellings:
    for invert, method in itertools.product(
        (False, True), ("sort", "binary_search") * (len(call.inputs) == 2)
    ):
        isin = functools.partial(_flat_isin, invert=invert)
        yield functools.partial(isin, method=method), isin


def _flat_isin(x: Array, y: Array, invert: bool, method: str = "compare_all") -> Array:
    return jnp.isin(x, y, invert=invert, method=method).ravel()


def _positions(x: Array) -> Array:
    return lax.broadcasted_iota(jnp.result_type(int), x.shape, x.ndim - 1)


def _run_edges(ordered: Array, differ: Callable[[Array, Array], Array] = lax.ne) -> tuple[Array, Array]:
    """Return which elements start a run of equal ones along the last axis, and which end one."""
    changes, none = differ(ordered[..., 1:], ordered[..., :-1]), [(0, 0, 0)] * (ordered.ndim - 1)
    return lax.pad(changes, True, [*none, (1, 0, 0)]), lax.pad(changes, True, [*none, (0, 1, 0)])


def _by_lanes(x: Array, axis: int | None) -> Array:
    return x.ravel() if axis is None else jnp.moveaxis(x, axis, -1)


def _modes(call: LibraryCall) -> Spellings:
    from jax.scipy import stats  # which is slow to import, and has been if it made this call

    for axis, keepdims in itertools.product([*range(call.inputs[0].ndim), None], (False, True)):
        if len(call.inputs) == 1:
            function = functools.partial(stats.mode, axis=axis, keepdims=keepdims)
            yield function, functools.partial(_mode, axis, call.outputs)


def _mode(axis: int | None, results: Sequence[Value], x: Array) -> list[Array]:
    ordered = jnp.sort(_by_lanes(x, axis))
    starts, _ = _run_edges(ordered, lambda a, b: (a != b) & ((a == a) | (b == b)))
    so_far = _positions(ordered) - lax.cummax(jnp.where(starts, _positions(ordered), 0), ordered.ndim - 1)
    longest, end = so_far.max(-1, keepdims=True), so_far.argmax(-1, keepdims=True)
    found = jnp.take_along_axis(ordered, end - longest, -1, mode="clip"), longest + 1
    return [x.reshape(value.shape).astype(value.dtype) for x, value in zip(found, results)]


def _rankings(call: LibraryCall) -> Spellings:
    from jax.scipy import stats

    axes = [None] if call.outputs[0].ndim == 1 else range(call.inputs[0].ndim)
    for method, axis in itertools.product(("average", "ordinal", "min", "max", "dense"), axes):
        if len(call.inputs) == 1:
            function = functools.partial(stats.rankdata, method=method, axis=axis)
            yield function, functools.partial(_ranks, method, axis, call.outputs[0])


def _ranks(method: str, axis: int | None, result: Value, x: Array) -> Array:
    x = _by_lanes(x, axis)
    (ordered, order), last = lax.sort_key_val(x, _positions(x)), x.ndim - 1
    starts, ends = _run_edges(ordered)
    first = lax.cummax(jnp.where(starts, _positions(x), 0), last).astype(result.dtype)
    after = lax.cummin(jnp.where(ends, _positions(x) + 1, x.shape[-1]), last, reverse=True).astype(
        result.dtype
    )
    ranks = {
        "average": 0.5 * (after + first + 1),
        "ordinal": _positions(x) + 1,
        "min": first + 1,
        "max": after,
        "dense": jnp.cumsum(starts, last),
    }[method].astype(result.dtype)
    ranks = lax.sort_key_val(order, jnp.where(jnp.isnan(ordered[..., -1:]), jnp.nan, ranks))[1]
    return ranks if axis is None else jnp.moveaxis(ranks, -1, axis)


_SPELLINGS: dict[str, Callable[[LibraryCall], Spellings]] = {
    "searchsorted": _searches,
    "_in1d": _memberships,
    "mode": _modes,
    "rankdata": _rankings,
}
NOTED_CALLS.update(_SPELLINGS, SEARCHES)


def respell_calls(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    for call in {call.outputs[0]: call for call in graph.calls()}.values():  # the outermost
        if call.name not in _SPELLINGS or not all(
            has_keys(value.dtype) and value.size for value in call.inputs
        ):
            continue
        sorted_operands = call.inputs[:1] if call.name == "searchsorted" else call.inputs
        if context.is_large(sum(value.nbytes for value in sorted_operands)):
            for function, better in _SPELLINGS[call.name](call):
                if is_call_of(call, function):
                    yield Edit(call.outputs, better, call.inputs)
                    break
