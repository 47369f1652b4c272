"""The rank-one update of a Cholesky factor, by a Givens rotation for each row in turn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import Matrix, blocks, tile_room
from outsize.external.linalg.rewriting import has_large_matrix, in_lapack_types
from outsize.ir.graph import Node
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite


@rewrite("cholesky_update")
def update_by_rows(node: Node, context: RewriteContext) -> Proposal:
    """A large factor is updated in one pass."""
    if not has_large_matrix(node, context):
        return None
    vector = node.inputs[1]
    if context.is_large(vector.shape[-1] * vector.dtype.itemsize / 2):
        return Declined("its rows are too long to be held whole")
    return in_lapack_types(UpdateCholesky(), node)


@dataclass(frozen=True)
class UpdateCholesky(MatrixOp):
    """The operands are those of `lax.linalg.cholesky_update`."""

    name = "update_cholesky"

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[:1]

    def describe(self, algorithm: Algorithm) -> None:
        r, w, result = algorithm.arrays
        height = max(tile_room(algorithm.memory, r.dtype, 2) // w.size, 1)
        algorithm.add(_update, 1, Use(r, reads=1), Use(w, reads=1), Use(result, writes=1), height=height)


def _update(task: int, r: Matrix, w: Matrix, result: Matrix, *, height: int) -> None:
    rest, rotate = w.read()[0], blas.routine("rot", r.dtype)
    for rows in blocks(r.shape[0], height):
        strip = r[rows].read("C")
        for k, row in enumerate(strip, rows.start):
            if y := float(rest[k]):
                length = math.hypot(x := float(row[k]), y)
                rotate(row, rest, x / length, y / length, overwrite_x=True, overwrite_y=True)
        result[rows].write(strip)
        del strip, row
