"""The product of two large matrices, a square tile at a time.

A pass holds several partial sums of each tile, or else panels that span the contraction. Here BLAS adds to
one tile in place, as it does in memory. So that tile can take most of the budget, and least is read again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from outsize.external.linalg import blas, patterns
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import Matrix, block, blocks, count_blocks, evened, tile_room
from outsize.ir.graph import Node, Replacement, Value
from outsize.machine import Machine
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.elementwise import BOUNDARY
from outsize.tiling.rules import MULTIPLY_ADD

_SLABS = 4  # a tile's side, over the length of the contraction that is read at once
_LONGEST_CONTRACTION = 16  # relative to the result's side; a longer sum is left to the pairwise tree
_PARTIAL_SUMS = 24  # a pass that cuts the contraction holds about so many tiles


@rewrite("dot_general")
def product_by_tiles(node: Node, context: RewriteContext) -> Proposal:
    """On a CPU, matrices that are far over the budget are multiplied in square tiles by BLAS."""
    (summed, batch), result, machine = node.params["dimension_numbers"], node.outputs[0], context.machine
    if any(batch) or any(value.ndim != 2 for value in (*node.inputs, result)) or machine.platform != "cpu":
        return None
    if not all(context.is_large(value.nbytes) for value in (*node.inputs, result)):
        return None
    if any(value.dtype != result.dtype for value in node.inputs) or result.dtype.char not in "fdFD":
        return Declined("BLAS does not have its types")
    (a, turn_a, conjugate_a), (b, turn_b, conjugate_b) = map(patterns.unwrapped, node.inputs)
    length = node.inputs[0].shape[summed[0][0]]
    if result.nbytes > 2 * (a.nbytes + b.nbytes) or length > _LONGEST_CONTRACTION * max(result.shape):
        return Declined("it is far from square")
    sources = [_sources(a), _sources(b)]
    if any(value.node and value.node.name == BOUNDARY for found in sources for value in found):
        return Declined("it may be inside a fused region")
    turned = turn_a != (summed[0][0] == 0), turn_b != (summed[1][0] == 1)
    conjugated = conjugate_a, conjugate_b
    product = Product(turned, conjugated, a is b and turned[0] != turned[1] and not any(conjugated))
    sizes = [min(x.nbytes, sum(v.nbytes for v in found if not v.node)) for x, found in zip((a, b), sources)]
    # A pass may hand its result straight to the next operation, and compute its operands on the way.
    copied = result.nbytes + sum(value.nbytes for value in {a, b} if value.node)
    cut = product.tiles(result.shape, length, result.dtype, machine.working)
    read = cut.share * (a.nbytes * cut.across + b.nbytes * cut.down)
    spared = _read_by_a_pass(result, length, sizes, machine) - read - copied
    halved = product.is_symmetric * MULTIPLY_ADD * result.size * length / 3
    if spared < (read / 4 if copied > result.nbytes else 0):
        return Declined("a pass reads about as little")
    return Replacement(product, [a, b], machine.seconds(read=spared, operations=halved))


def _sources(value: Value) -> set[Value]:
    """Return a value and all that it is computed from."""
    found, waiting = set(), [value]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.node.inputs if value.node else ()
    return found


def _read_by_a_pass(result: Value, length: int, sizes: Sequence[int], machine: Machine) -> float:
    """Estimate the bytes that the better of two loop nests would read, given those behind each operand."""
    (m, n), (left, right), room = result.shape, sizes, machine.working / result.dtype.itemsize
    panel, side = max(room / length, 1), math.sqrt(room / _PARTIAL_SUMS)
    return min(
        left + right * math.ceil(m / panel),
        right + left * math.ceil(n / panel),
        left * math.ceil(n / side) + right * math.ceil(m / side),
    )


class _Tiles(NamedTuple):
    height: int
    width: int
    depth: int  # of a slab
    down: int  # how many there are
    across: int
    share: float  # of them that are computed


@dataclass(frozen=True)
class Product(MatrixOp):
    """``a @ b``, where each operand may first be transposed and conjugated."""

    name = "product_by_tiles"
    transposed: tuple[bool, bool]
    conjugated: tuple[bool, bool]
    is_symmetric: bool  # it is ``a @ a.T``, so each tile also gives its mirror image

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        a, b = (x.shape[::-1] if turned else x.shape for x, turned in zip(operands, self.transposed))
        return [ShapedArray((a[0], b[1]), operands[0].dtype)]

    def describe(self, algorithm: Algorithm) -> None:
        *operands, c = algorithm.arrays
        operands = [x.T if turned else x for x, turned in zip(operands, self.transposed)]
        a, b = (x.conj() if conjugated else x for x, conjugated in zip(operands, self.conjugated))
        cut = self.tiles(c.shape, a.shape[1], c.dtype, algorithm.memory)
        left = _slabs(algorithm, a, cut.height, cut.depth, cut.across * cut.share)
        right = left if self.is_symmetric else _slabs(algorithm, b.T, cut.width, cut.depth, cut.down)
        algorithm.add(self._multiply_tile, cut.down * cut.across, left, right, Use(c, writes=1), cut=cut)

    def tiles(self, shape: Sequence[int], length: int, dtype: np.dtype, memory: int) -> _Tiles:
        (m, n), room = shape, tile_room(memory, dtype, 1 + 2 / _SLABS)
        height = evened(m, math.isqrt(room))
        width = height if self.is_symmetric else evened(n, min(room // height, 2 * math.isqrt(room)))
        depth = evened(length, 2 * room // _SLABS // (height + width))
        down, across = count_blocks(m, height), count_blocks(n, width)
        return _Tiles(height, width, depth, down, across, (down + 1) / (2 * down) if self.is_symmetric else 1)

    def _multiply_tile(self, task: int, a: Matrix, bt: Matrix, c: Matrix, *, cut: _Tiles) -> None:
        i, j = divmod(task, cut.across)
        if self.is_symmetric and i > j:
            return
        rows, columns = block(i, cut.height), block(j, cut.width)
        total = np.zeros(c[rows, columns].shape, c.dtype)
        for inner in blocks(a.shape[1], cut.depth):
            blas.add_product(total, a[rows, inner].read(), bt[columns, inner].read().T)
        c[rows, columns].write(total)
        if self.is_symmetric and i < j:
            c[columns, rows].write(total.T)


def _slabs(algorithm: Algorithm, x: Matrix, height: int, depth: int, reads: float) -> Use:
    """Return the use of an operand in slabs, or of a copy if they would be read with their gaps."""
    direct = Use(x, reads, width=height if x.is_transposed else depth)
    width = max(tile_room(algorithm.memory, x.dtype, 1) // height, 1)
    once = Use(x, reads=1, width=height if x.is_transposed else width)
    if reads * algorithm.waste(direct) <= algorithm.waste(once) + 1 + reads:
        return direct
    packed = algorithm.temporary(*x.shape, x.dtype, height)
    algorithm.add(_pack, count_blocks(x.shape[0], height), once, Use(packed, writes=1), width=width)
    return Use(packed, reads)


def _pack(task: int, x: Matrix, packed: Matrix, *, width: int) -> None:
    rows = packed.bands()[task]
    for columns in blocks(x.shape[1], width):
        packed[rows, columns].write(x[rows, columns].read("F"))
