"""Primitives that have no tiling rule because they are other primitives in disguise."""

import functools
import itertools

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from outsize.ir.graph import ArrayFunction, Node, Replacement
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite


@rewrite(
    "copy", "device_put", "layout_constraint", "name", "random_clone", "relayout", "reshard",
    "sharding_constraint", "stage", "stop_gradient",
)  # fmt: skip
def identity(node: Node, context: RewriteContext) -> Proposal:
    """Dropped, since it changes no value."""
    return _same


def _same(*operands: Array) -> tuple[Array, ...]:
    return operands


@rewrite("convert_element_type")
def same_dtype(node: Node, context: RewriteContext) -> Proposal:
    # It only drops a weak type, for which an external operation would have the array copied.
    (operand,), (result,) = node.inputs, node.outputs
    return Replacement(_same) if operand.dtype == result.dtype and context.is_large(result.nbytes) else None


@rewrite("optimization_barrier")
def one_barrier_each(node: Node, context: RewriteContext) -> Proposal:
    if len(node.inputs) == 1:
        return None
    return lambda *operands: [lax.optimization_barrier(x) for x in operands]


@rewrite("reshape")
def transposing_reshape(node: Node, context: RewriteContext) -> Proposal:
    order = node.params["dimensions"]
    return None if order is None else lambda x: x.transpose(order).reshape(node.outputs[0].shape)


@rewrite("reshape")
def one_reshape(node: Node, context: RewriteContext) -> Proposal:
    # An array that is flattened and folded again, as between two `shard_map`s, need not be stored in between.
    value, shape = node.inputs[0], node.outputs[0].shape
    while value.shape != shape and value.node and value.node.name in ("reshape", "squeeze"):
        value = value.node.inputs[0]
    return Replacement(_same, [value]) if value.shape == shape and node.params["dimensions"] is None else None


@rewrite("tile")
def tile(node: Node, context: RewriteContext) -> Proposal:
    """A broadcast and a reshape."""
    spread = [n for pair in zip(node.params["reps"], node.inputs[0].shape, strict=True) for n in pair]
    return lambda x: lax.broadcast_in_dim(x, spread, range(1, len(spread), 2)).reshape(node.outputs[0].shape)


@rewrite("empty")
def empty(node: Node, context: RewriteContext) -> Proposal:
    """A broadcast of zero."""
    return lambda: jnp.zeros(node.outputs[0].shape, node.outputs[0].dtype)


@rewrite("slice")
def slice_everything(node: Node, context: RewriteContext) -> Proposal:
    return _same if node.inputs[0].shape == node.outputs[0].shape else None


@rewrite("pad")
def pad_nothing(node: Node, context: RewriteContext) -> Proposal:
    if not any(map(any, node.params["padding_config"])):
        return lambda x, fill: x
    return None if node.inputs[0].size else lambda x, fill: lax.broadcast(fill, node.outputs[0].shape)


@rewrite("concatenate")
def drop_empty_parts(node: Node, context: RewriteContext) -> Proposal:
    if all(value.size for value in node.inputs):
        return None
    return lambda *parts: lax.concatenate([x for x in parts if x.size], node.params["dimension"])


@rewrite("stack")
def stack(node: Node, context: RewriteContext) -> Proposal:
    """A concatenation."""
    axis = node.params["axis"]
    return lambda *parts: lax.concatenate([lax.expand_dims(x, [axis]) for x in parts], axis)


@rewrite("split")
def split(node: Node, context: RewriteContext) -> Proposal:
    """Slices."""
    return _splitter(tuple(map(int, node.params["sizes"])), node.params["axis"])


@functools.lru_cache  # the same function is traced only once, however many layers split alike
def _splitter(sizes: tuple[int, ...], axis: int) -> ArrayFunction:
    ends = [0, *itertools.accumulate(sizes)]
    return lambda x: [lax.slice_in_dim(x, *pair, axis=axis) for pair in itertools.pairwise(ends)]


@rewrite("unstack")
def unstack(node: Node, context: RewriteContext) -> Proposal:
    """Slices."""
    axis = node.params["axis"]
    return lambda x: [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


@rewrite("custom_linear_solve")
def linear_solve(node: Node, context: RewriteContext) -> Proposal:
    """Its solver, inlined."""
    counts = node.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    solve = jaxpr_as_fun(node.params["jaxprs"].solve)
    return lambda *operands: solve(*operands[first : first + counts.solve], *operands[sum(counts) :])
