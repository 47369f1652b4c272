"""Indices into an axis that is too long for 32 bits.

With x64 off, JAX computes every index in 32 bits, and lets it wrap. So an index is used only if it cannot
have wrapped, and is then widened. Any other is refused.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.errors import UnsupportedError
from outsize.ir.folding import known_value
from outsize.ir.graph import LONGEST_INT32_AXIS, Node, Replacement, Value
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.tiling.indexing import SCATTERS
from outsize.tiling.rules import Flow, tiling_of


def narrow_indices(node: Node) -> dict[int, int]:
    """Return the operands that index a long axis with fewer than 64 bits, each with that axis' length."""
    shape = node.inputs[0].shape
    if node.name == "gather" or node.name in SCATTERS:
        numbers = node.params["dimension_numbers"]
        axes = numbers.start_index_map if node.name == "gather" else numbers.scatter_dims_to_operand_dims
        lengths = {1: max((shape[axis] for axis in axes), default=0)}
    else:
        part = node.inputs[1] if node.name == "dynamic_update_slice" else node.outputs[0]
        first = len(node.inputs) - len(shape)
        lengths = {first + axis: n for axis, n in enumerate(shape) if part.shape[axis] < n}
    return {i: n for i, n in lengths.items() if n > LONGEST_INT32_AXIS and node.inputs[i].dtype.itemsize < 8}


def _before_normalising(index: Value) -> Value | None:
    """Return ``i``, if the index is JAX's ``where(i < 0, i + length, i)``, whose length has wrapped."""
    node = index.node
    if not (node and node.name == "select_n" and len(node.inputs) == 3):
        return None
    test, plain, moved = node.inputs
    steps = [
        (value.node.name, value.node.inputs[0]) for value in (test, moved) if value.node and value.node.inputs
    ]
    return plain if steps == [("lt", plain), ("add", plain)] else None


def _cannot_wrap(index: Value, length: int, context: RewriteContext) -> bool:
    if index in context.arguments or (index.dtype == np.uint32 and length <= 2**32):
        return True
    if (known := known_value(index, context.constants)) is not None:
        return length <= 2**32 and bool((known >= 0).all())  # beyond that, a literal may have wrapped twice
    node = index.node
    if node is None or tiling_of(node).flow is not Flow.COPIES:
        return False
    return all(v.dtype == index.dtype and _cannot_wrap(v, length, context) for v in node.inputs)


@rewrite("dynamic_slice", "dynamic_update_slice", "gather", *SCATTERS)
def wide_indices(node: Node, context: RewriteContext) -> Proposal:
    narrow = narrow_indices(node)
    if not narrow:
        return None
    operands, wrapped = list(node.inputs), {}
    for i, length in narrow.items():
        if plain := _before_normalising(operands[i]):
            operands[i], wrapped[i] = plain, length
        if not _cannot_wrap(operands[i], length, context):
            raise UnsupportedError(
                f"`{node.name}` at {node.source} indexes an axis of {length:,} elements with "
                f"{operands[i].dtype}, which may have wrapped. Switch on 64-bit types: "
                'jax.config.update("jax_enable_x64", True).'
            )
    # The starts of a slice share one dtype.
    indices = [1] if "dimension_numbers" in node.params else range(len(operands))[-operands[0].ndim :]

    def widened(*arrays: Array) -> Array:
        wide = [x.astype(np.int64) if i in indices else x for i, x in enumerate(arrays)]
        for i, length in wrapped.items():
            wide[i] = jnp.where(wide[i] < 0, wide[i] + length, wide[i])
        return node.primitive.bind(*wide, **node.params)

    return Replacement(widened, operands, saving=math.inf)
