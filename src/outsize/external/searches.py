"""Recognising searches and tests of membership in long tables, and the lookups at the positions they find."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.external.lanes import viewed
from outsize.external.merge_search import Answer, MergeSearch, Neighbour
from outsize.external.nonzero import indexes_rows
from outsize.external.sort import zero_below
from outsize.ir.editing import Edit
from outsize.ir.graph import ArrayFunction, Graph, LibraryCall, Node, Value, needed
from outsize.rewrites.index_values import IndexValues, unshaped
from outsize.rewrites.library_calls import SEARCHES, is_call_of
from outsize.rewrites.registry import RewriteContext
from outsize.tiling.indexing import Mode
from outsize.tiling.ranks import has_keys

_PAGE = 4096  # what a search for one key reads at least
_MOST_COMPARED = 256  # elements of a set; comparing with more is slower than a binary search
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def merge_searches(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Replace each binary search of a long table that would read most of it at every step."""
    for call in {call.outputs[0]: call for call in reversed(graph.calls())}.values():  # the innermost
        if call.name not in SEARCHES or len(call.inputs) != 2 or len(call.outputs) != 1:
            continue
        table, keys = call.inputs
        if table.ndim != 1 or table.dtype != keys.dtype or not has_keys(table.dtype):
            continue
        if context.is_large(table.nbytes) and keys.size * _PAGE > table.nbytes:
            for side in _SIDES:
                if any(is_call_of(call, search) for search in _binary_searches(side)):
                    yield _merge(call, side, graph)
                    break


def _binary_searches(side: str) -> Iterator[ArrayFunction]:
    def under_gradient(search: Callable[..., Array], table: Array, keys: Array) -> Array:
        return jax.vjp(search, table, keys)[0]  # which may move work out of the loop

    searches = [functools.partial(jnp.searchsorted, side=side, method=m) for m in ("scan", "scan_unrolled")]
    yield from searches
    yield from (functools.partial(under_gradient, search) for search in searches)


def _merge(call: LibraryCall, side: Literal["left", "right"], graph: Graph) -> Edit:
    (table, keys), (positions,) = call.inputs, call.outputs
    assert positions.node
    values = IndexValues({positions: (0, table.size)})
    answers: dict[Value, Answer] = {}
    vectors: list[Value] = []
    for node in graph.nodes[positions.node.id :]:
        if node.name != "gather" or (vector := node.inputs[0]).ndim != 1 or not indexes_rows(node, 0):
            continue
        index, is_ready = values.describe(node.inputs[1]), vector.node is None or vector.node < positions.node
        if not (index and index.source is positions and is_ready and vector.size <= 2 * table.size):
            continue
        inside = index.within(0, vector.size - 1)
        if inside == index or node.params["mode"] != Mode.FILL_OR_DROP:
            vectors += [] if vector in vectors else [vector]
            answers[node.outputs[0]] = Neighbour(2 + vectors.index(vector), *inside[1:])
    if _is_used_otherwise(positions, answers, graph):
        answers[positions] = "position"
    search = MergeSearch(side, table.dtype, zero_below(table.dtype), tuple(answers.values()), positions.dtype)

    def merge(keys: Array, *tables: Array) -> list[Array]:
        return [
            x.reshape(value.shape) for x, value in zip(search(viewed(keys, [keys.size]), *tables), answers)
        ]

    return Edit(list(answers), merge, [keys, table, *vectors])


def _is_used_otherwise(positions: Value, lookups: Iterable[Value], graph: Graph) -> bool:
    replaced = {value.node for value in lookups}
    live = needed([node for node in graph.nodes if node not in replaced], graph.outputs)
    return positions.node in live


def merge_memberships(graph: Graph, context: RewriteContext) -> Iterator[Edit]:
    """Replace each comparison of all the elements of one array with all those of another, as in `isin`."""
    for node in graph.nodes:
        pairs = node.inputs[0].node if node.name in ("reduce_or", "reduce_and") else None
        if not (pairs and pairs.name == ("eq" if node.name == "reduce_or" else "ne")):
            continue
        shape, axes = node.inputs[0].shape, node.params["axes"]
        key_shape = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        set_shape = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
        by_shape = {value.shape: unshaped(value) for value in pairs.inputs}
        if by_shape.keys() != {key_shape, set_shape} or not has_keys(pairs.inputs[0].dtype):
            continue
        keys, members = by_shape[key_shape], by_shape[set_shape]
        if min(keys.size, members.size) > _MOST_COMPARED and context.is_large(node.inputs[0].nbytes):
            yield _membership(node, keys, members, context)


def _membership(node: Node, keys: Value, members: Value, context: RewriteContext) -> Edit:
    def fits(value: Value) -> bool:
        return value.nbytes <= context.machine.untiled

    def is_member(x: Array, y: Array) -> Array:
        if fits(members):
            ordered = jnp.sort(y.ravel())
            found = ordered.at[jnp.searchsorted(ordered, x)].get(mode="clip") == x
        elif fits(keys):  # one read of the members marks the keys that they meet
            ordered = jnp.sort(x.ravel())
            at = jnp.searchsorted(ordered, y)
            met = (
                jnp.zeros(x.size, np.uint8)
                .at[at]
                .max((ordered.at[at].get(mode="clip") == y).astype(np.uint8))
            )
            found = met[jnp.searchsorted(ordered, x)] > 0
        else:
            search = MergeSearch("left", x.dtype, zero_below(x.dtype), ("member",))
            (found,) = search(viewed(x, [x.size]), lax.sort(viewed(y, [y.size])))
        return (found if node.name == "reduce_or" else ~found).reshape(node.outputs[0].shape)

    return Edit(node.outputs, is_member, [keys, members])
