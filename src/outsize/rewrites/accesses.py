"""Reads and updates of windows of an array, whichever of JAX's primitives spells them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.evaluation import apply
from outsize.ir.folding import known_value
from outsize.ir.graph import Graph, Node, Replacement, Value, rebuild
from outsize.ir.interpreter import bind
from outsize.rewrites.long_axes import narrow_indices
from outsize.tiling.indexing import SCATTERS, Mode, bounded, window_sizes
from outsize.tiling.slices import clamped


class Windows(NamedTuple):
    """The windows of its first operand that a node reads or updates.

    For ``x[rows]`` with 5 rows of 8, ``axes`` is ``(0,)``, ``sizes`` is ``(1, 8)`` and ``number`` is 5.
    """

    node: Node
    axes: tuple[int, ...]  # those along which indices place them
    sizes: tuple[int, ...]
    indices: list[Value]  # the operands that say where
    number: int

    @property
    def is_update(self) -> bool:
        return self.node.name not in ("gather", "dynamic_slice")

    @property
    def is_slice(self) -> bool:
        return self.node.name.startswith("dynamic")

    def starts(self, indices: list[Array]) -> tuple[dict[int, Array], Array]:
        """Return each window's start along ``axes``, inside the array, and whether that window counts."""
        limits = [self.node.inputs[0].shape[axis] - self.sizes[axis] for axis in self.axes]
        if self.is_slice:
            return dict(enumerate(map(clamped, indices, limits))), jnp.ones((), bool)
        (columns, valid), mode = bounded(indices[0], limits), self.node.params["mode"]
        clamps = mode == Mode.CLIP if self.is_update else mode != Mode.FILL_OR_DROP
        return dict(zip(self.axes, columns)), valid | clamps

    def index_arrays(self, operands: list[Array]) -> list[Array]:
        return operands[-len(self.axes) :] if self.is_slice else operands[1:2]

    def moved(self, operands: list[Array], rows: Array) -> list[Array]:
        """Apply the node to an array that has only some of the rows, where its windows start at ``rows``."""
        starts, valid = self.starts(self.index_arrays(operands))
        starts[0] = jnp.where(valid, rows, -1).astype(starts[0].dtype)
        if self.is_slice:
            return apply(self.node, [*operands[: -len(starts)], *starts.values()])
        assert self.node.eqn
        operands = [operands[0], jnp.stack(list(starts.values()), -1), *operands[2:]]
        return bind(self.node.eqn, operands, indices_are_sorted=False, unique_indices=False)


def windows_of(node: Node | None) -> Windows | None:
    """Return the windows of a gather, a scatter, or a dynamic slice or update, unless indices may wrap."""
    if not (node and node.name in ("gather", "dynamic_slice", "dynamic_update_slice", *SCATTERS)):
        return None
    array = node.inputs[0]
    if not (array.ndim and all(value.size for value in (*node.inputs, *node.outputs))) or narrow_indices(
        node
    ):
        return None
    if node.name.startswith("dynamic"):
        part = node.outputs[0] if node.name == "dynamic_slice" else node.inputs[1]
        return Windows(node, tuple(range(array.ndim)), part.shape, node.inputs[-array.ndim :], 1)
    numbers, is_gather = node.params["dimension_numbers"], node.name == "gather"
    axes = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
    sizes = node.params["slice_sizes"] if is_gather else window_sizes(node)
    count = math.prod(node.inputs[1].shape[:-1])
    return Windows(node, tuple(map(int, axes)), tuple(sizes), node.inputs[1:2], count)


def with_sparse_sums(graph: Graph, least: int) -> Graph:
    """Return a graph that adds windows to arrays of over ``least`` bytes, and not arrays of mostly zeros.

    The gradient of ``x[i]`` is zeros with one row set, which a loop would add whole to its carry.
    """

    def scale(value: Value) -> float | None:
        known = None if value.ndim else known_value(value, graph.constants)
        return known.item() if known is not None and np.isfinite(known) else None

    def terms(value: Value) -> list[tuple[Node, float]] | None:
        """Return the updates of zeros whose weighted sum is a value, if it is one."""
        if not (node := value.node):
            return None
        if node.name == "broadcast_in_dim":
            return [] if scale(node.inputs[0]) == 0 else None
        if node.name in ("scatter-add", "dynamic_update_slice") and windows_of(node):
            before = terms(node.inputs[0])
            return None if before is None or (before and node.name != "scatter-add") else [*before, (node, 1)]
        if node.name in ("add", "add_any") and all(v.shape == value.shape for v in node.inputs):
            first = terms(node.inputs[0])
            second = first and terms(node.inputs[1])
            return first + second if first and second else None
        if node.name == "mul" and all(v.dtype == value.dtype for v in node.inputs):
            factor, other = sorted(node.inputs, key=lambda v: v.ndim)
            if (by := scale(factor)) is not None and (found := terms(other)):
                return [(update, by * weight) for update, weight in found]
        return None

    def added(node: Node) -> Replacement | None:
        if node.name not in ("add", "add_any", "sub") or node.outputs[0].nbytes <= least:
            return None
        (dense, sparse), sign = node.inputs, -1 if node.name == "sub" else 1
        if sign > 0 and terms(dense):
            dense, sparse = sparse, dense
        if dense.shape != sparse.shape or terms(dense) is not None or not (found := terms(sparse)):
            return None

        def add(x: Array, *operands: Array) -> Array:
            given = iter(operands)
            for update, weight in found:
                x = _add_update(x, update, [next(given) for _ in update.inputs[1:]], weight, sign)
            return x

        return Replacement(add, [dense, *(value for update, _ in found for value in update.inputs[1:])])

    return rebuild(graph, replace=added)


def _add_update(x: Array, update: Node, operands: list[Array], weight: float, sign: int) -> Array:
    if update.name == "scatter-add":
        (indices, values), numbers, mode = operands, update.params["dimension_numbers"], update.params["mode"]
    else:
        axes = tuple(range(x.ndim))
        values, indices = operands[0], jnp.stack(operands[1:])
        numbers, mode = lax.ScatterDimensionNumbers(axes, (), axes), Mode.CLIP
    values = values if weight == 1 else values * np.asarray(weight).astype(values.dtype)
    return lax.scatter_add(x, indices, values if sign > 0 else lax.neg(values), numbers, mode=mode)
