"""The products of `jax.experimental.sparse`, in every format, and the choice of how to compute each.

A product gathers from the dense operand, multiplies, and adds into the result. That is one pass while tiles
can hold the axes that it gathers and adds along, and otherwise it is a `SparseProduct`. JAX's other sparse
primitives are plain JAX inside, and are inlined like any library's.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.external.csr import EntryRows
from outsize.external.sparse_product import SparseProduct
from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.primitives import store_p
from outsize.machine import Machine
from outsize.rewrites.registry import Proposal, RewriteContext, pattern, rewrite
from outsize.tiling.indexing import others

_RUN = 512  # the bytes of a dense row that are worth reading by themselves


class _SparseDot(NamedTuple):
    """A ``dot_general`` of a sparse array with a dense one.

    The sparse array has batch axes, then axes that its indices address, and then axes that each entry spans.
    """

    shape: Sequence[int]
    contracted: tuple[Sequence[int], Sequence[int]]
    batched: tuple[Sequence[int], Sequence[int]]
    is_sorted: bool  # by its first index
    node: Node
    machine: Machine

    def __call__(self, values: Array, indices: list[Array], dense: Array) -> Array:
        """``indices`` has an array for each axis that they address, or one with a last axis for those."""
        is_packed = len(indices) == 1
        count = indices[0].ndim - 1 - is_packed
        is_matrix = len(self.shape) == count + 2 == values.ndim + 1 and len(self.contracted[0]) == 1
        # A `vmap` over the dense operand alone gives the matrix batch axes that it does not vary along.
        is_shared = len(self.batched[0]) == count and all(
            math.prod(x.shape[:count]) == 1 for x in (values, *indices)
        )
        if is_matrix and is_shared and self._is_beyond_tiles(values, dense):
            return self._externally(*(lax.squeeze(x, range(count)) for x in (values, *indices)), dense=dense)
        columns = [indices[0][..., i] for i in range(indices[0].shape[-1])] if is_packed else indices
        return self._in_tiles(values, columns, dense, count)

    def _is_beyond_tiles(self, values: Array, dense: Array) -> bool:
        (axis,), (result,), operand = self.contracted[1], self.node.outputs, self.node.inputs[-1]
        if not (values.size and dense.size and result.size and jnp.issubdtype(result.dtype, jnp.number)):
            return False
        lengths = [dense.shape[a] for a in others(dense.ndim, [axis])]
        if math.prod(lengths[1:]) * result.dtype.itemsize > self.machine.untiled:
            return False
        # A tile holds whole columns of both dense arrays. If the entries are too many to be read again for
        # each tile, it must hold all columns; and else enough of them to be read in runs.
        width = math.prod(lengths)
        if 3 * values.size * values.dtype.itemsize <= self.machine.large:
            width = min(width, max(_RUN // operand.dtype.itemsize, 1), _contiguous_after(operand, axis))
        return max(self.shape[-2:]) * width * result.dtype.itemsize > self.machine.large

    def _externally(self, values: Array, *indices: Array, dense: Array) -> Array:
        ((contracted,), (axis,)), batch = self.contracted, list(self.batched[1])
        is_transposed = contracted == len(self.shape) - 2
        rows, columns = self.shape[-2:][:: -1 if is_transposed else 1]
        dtype = self.node.outputs[0].dtype
        product = SparseProduct((rows, columns), is_transposed, dtype, self.is_sorted and not is_transposed)
        dense = dense.transpose([axis, *batch, *others(dense.ndim, [axis], batch)])
        return jnp.moveaxis(product(dense.astype(dtype), values.astype(dtype), *indices)[0], 0, len(batch))

    def _in_tiles(self, values: Array, indices: list[Array], dense: Array, count: int) -> Array:
        """Map a product with a vector over every other axis. That puts those first, for tiles to cut."""
        (contracted, dense_contracted), (batched, dense_batched) = self.contracted, self.batched
        result = self.node.outputs[0]
        # The sparse array's axes are named by their numbers, and the dense array's own by those that follow.
        rank, free = len(self.shape), others(dense.ndim, dense_contracted, dense_batched)
        names = dict(
            zip(
                [*dense_contracted, *dense_batched, *free],
                [*contracted, *batched, *range(rank, rank + len(free))],
            )
        )
        order = [*batched, *others(rank + len(free), contracted, batched)]
        addressed, entry = range(count, count + len(indices)), -1
        kept, mapped = ([a for a in order if (a in addressed) == wanted] for wanted in (True, False))
        summed = [axis for axis in contracted if axis < count]
        grid = [*(self.shape[axis] for axis in summed), values.shape[count]]

        def times_vector(weights: Array, vector: Array, *columns: Array) -> Array:
            places = {axis: lax.broadcasted_iota(np.int32, grid, i) for i, axis in enumerate(summed)}
            places.update(zip(addressed, (jnp.broadcast_to(column, grid) for column in columns)))
            taken = vector.at[tuple(places[axis] for axis in contracted)].get(mode="fill", fill_value=0)
            terms = jnp.broadcast_to(weights, grid).astype(result.dtype) * taken.astype(result.dtype)
            if not kept:
                return terms.sum(dtype=result.dtype)
            zeros = jnp.zeros([self.shape[axis] for axis in kept], result.dtype)
            return zeros.at[tuple(places[axis] for axis in kept)].add(terms)

        operands = [
            _arranged(
                values, [*range(count), entry, *range(addressed.stop, rank)], [*mapped, *summed, entry]
            ),
            _arranged(dense, [names[axis] for axis in range(dense.ndim)], [*mapped, *contracted]),
            *(_arranged(column, [*range(count), entry], [*mapped, *summed, entry]) for column in indices),
        ]
        cores = [_core("v", len(grid)), _core("d", len(contracted)), *[_core("i", len(grid))] * len(indices)]
        products = jnp.vectorize(times_vector, signature=f"{','.join(cores)}->{_core('r', len(kept))}")(
            *operands
        )
        return jnp.broadcast_to(_arranged(products, [*mapped, *kept], order), result.shape)


def _arranged(x: Array, names: list[int], order: list[int]) -> Array:
    """Put named axes in another order, in which those that an array lacks have the length 1."""
    x = x.transpose([names.index(name) for name in order if name in names])
    return lax.expand_dims(x, [i for i, name in enumerate(order) if name not in names])


def _core(letter: str, count: int) -> str:
    return f"({','.join(f'{letter}{i}' for i in range(count))})"


def _contiguous_after(value: Value, axis: int) -> int:
    """Return the elements that follow each other, where a value is stored, for one index along an axis."""
    if value.node and value.node.name == "transpose":
        return _contiguous_after(value.node.inputs[0], value.node.params["permutation"][axis])
    return math.prod(value.shape[axis + 1 :])


def _is_small(node: Node, context: RewriteContext) -> bool:
    """Return True if a product fits whole, with the terms that it forms for every entry."""
    values, dense, result = node.inputs[0], node.inputs[-1], node.outputs[0]
    terms = values.nbytes * max(dense.size // min(dense.shape, default=1), 1) if dense.size else 0
    return (
        context.fits or sum(value.nbytes for value in (*node.inputs, result)) + terms <= context.machine.small
    )


def _entry_rows(offsets: Array, entries: int, context: RewriteContext) -> Array:
    """Return the row of each entry of compressed sparse rows."""
    if math.prod(offsets.shape[:-1]) > 1:
        ends = jnp.vectorize(lambda row: jnp.zeros(entries, row.dtype).at[row].add(1), signature="(m)->(n)")(
            offsets
        )
        return ends.cumsum(-1) - 1
    row = offsets.reshape(-1)
    is_large = context.is_large(row.size * row.dtype.itemsize)
    (rows,) = EntryRows(entries)(row if is_large else store_p.bind(row))  # the copy is kept in memory
    return lax.expand_dims(rows, range(offsets.ndim - 1))


@pattern("bcoo_dot_general")
def coordinate_product(node: Node, context: RewriteContext) -> Proposal:
    (values, indices, dense), about = node.inputs, node.params["lhs_spinfo"]
    if _is_small(node, context):
        return None
    contracted, batched = node.params["dimension_numbers"]
    dot = _SparseDot(about.shape, contracted, batched, about.indices_sorted, node, context.machine)
    maker = indices.node
    is_flipped = maker and maker.name == "bcoo_transpose" and list(maker.params["permutation"]) == [1, 0]
    if (
        maker
        and is_flipped
        and values is maker.outputs[0]
        and indices.shape[1:] == (2,)
        and len(dot.contracted[0]) == 1
    ):
        values, indices = maker.inputs  # `matrix.T @ x` needs no copy of the indices
        contracted = [1 - dot.contracted[0][0]], dot.contracted[1]
        dot = dot._replace(shape=about.shape[::-1], contracted=contracted, is_sorted=False)
    return Replacement(lambda weights, places, x: dot(weights, [places], x), [values, indices, dense])


@pattern("bcsr_dot_general")
def compressed_product(node: Node, context: RewriteContext) -> Proposal:
    if _is_small(node, context):
        return None
    contracted, batched = node.params["dimension_numbers"]
    dot = _SparseDot(node.params["lhs_spinfo"].shape, contracted, batched, True, node, context.machine)
    return lambda values, columns, offsets, x: dot(
        values, [_entry_rows(offsets, columns.shape[-1], context), columns], x
    )


def _unbatched(node: Node, context: RewriteContext, first: Array, second: Array) -> list[Array]:
    """Return the rows and the columns of the entries of a `COO` or a `CSR`."""
    return (
        [first, second] if node.name.startswith("coo") else [_entry_rows(second, len(first), context), first]
    )


@pattern("coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat")
def unbatched_product(node: Node, context: RewriteContext) -> Proposal:
    if _is_small(node, context):
        return None
    about, contracted = node.params.get("spinfo"), ([0 if node.params["transpose"] else 1], [0])
    shape, is_sorted = (about.shape, about.rows_sorted) if about else (node.params["shape"], True)
    dot = _SparseDot(shape, contracted, ([], []), is_sorted, node, context.machine)
    return lambda values, first, second, x: dot(values, _unbatched(node, context, first, second), x)


@rewrite("coo_todense", "csr_todense")
def unbatched_to_dense(node: Node, context: RewriteContext) -> Proposal:
    if context.fits:
        return None
    zeros = functools.partial(jnp.zeros, node.outputs[0].shape, node.outputs[0].dtype)
    return lambda values, *indices: zeros().at[tuple(_unbatched(node, context, *indices))].add(values)
