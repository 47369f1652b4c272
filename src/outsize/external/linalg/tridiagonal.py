"""Long tridiagonal systems, by LAPACK's pivoted elimination on one stretch of rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import (
    Matrix,
    block,
    count_blocks,
    evened,
    fill,
    nan_of,
    square_side,
    tile_room,
)
from outsize.external.linalg.rewriting import in_lapack_types, matrix_bytes
from outsize.ir.graph import Node, Value
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

_VECTORS = 16  # of a stretch's length, that a task holds beside the right-hand sides
_LONGEST_STRETCH = 2**16  # which stays in the cache


@rewrite("tridiagonal_solve")
def long_tridiagonal(node: Node, context: RewriteContext) -> Proposal:
    """A long system is eliminated in one pass, and solved in another."""
    diagonal, sides = node.inputs[1], node.inputs[3]
    if not context.is_large(3 * diagonal.shape[-1] * diagonal.dtype.itemsize + matrix_bytes(sides)):
        return None
    if node.params.get("perturb_singular"):
        return Declined("its perturbations depend on the whole factor")
    return in_lapack_types(SolveTridiagonal(), node)


@dataclass(frozen=True)
class SolveTridiagonal(MatrixOp):
    """The operands are those of `lax.linalg.tridiagonal_solve`. A singular matrix gives NaN."""

    name = "solve_tridiagonal"

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[3:]

    def batch_shape(self, operands: Sequence[Value]) -> tuple[int, ...]:
        return operands[3].shape[:-2]

    def describe(self, algorithm: Algorithm) -> None:
        *diagonals, b, x = algorithm.arrays
        (n, count), room = b.shape, tile_room(algorithm.memory, b.dtype, 4)
        width = evened(count, room // square_side(n, room))
        height = min(max(4 * room // (4 * width + _VECTORS), 2), _LONGEST_STRETCH)
        panels = count_blocks(count, width)
        # Each panel of right-hand sides has a copy of the three diagonals of U, which spares tasks waiting.
        upper, y = (algorithm.temporary(n, columns, b.dtype, height) for columns in (3 * panels, count))
        singular = algorithm.temporary(1, panels, np.dtype(bool), 1)
        algorithm.add(
            _eliminate, panels,
            *(Use(diagonal, reads=panels) for diagonal in diagonals), Use(b, reads=1, width=width),
            Use(upper, writes=1), Use(y, writes=1), Use(singular, writes=1), width=width,
        )  # fmt: skip
        uses = Use(upper, reads=1), Use(y, reads=1), Use(singular, reads=1), Use(x, writes=1)
        algorithm.add(_substitute, panels, *uses, width=width)


def _padded(vector: Matrix, first: int, length: int, value: int) -> np.ndarray:
    """Read from ``first``, with ``value`` for whatever lies past the end."""
    part, there = np.full(length, value, vector.dtype), vector[:, first : first + length]
    there.read_into(part[None, : there.size])
    return part


def _eliminate(
    task: int,
    lower: Matrix,
    main: Matrix,
    above: Matrix,
    b: Matrix,
    upper: Matrix,
    y: Matrix,
    singular: Matrix,
    *,
    width: int,
) -> None:
    """Each stretch takes in the first row of the next, and hands on what the elimination leaves of it.

    One more row, of the identity, makes room for that row's element above the diagonal.
    """
    columns, n = block(task, width), main.size
    b, y, upper = b[:, columns], y[:, columns], upper[:, block(task, 3)]
    factorise, solve = (blas.routine(name, b.dtype) for name in ("gttrf", "gttrs"))
    carried, is_singular = None, False
    for rows in y.bands():
        first, size = rows.start, rows.stop - rows.start
        dl, du = _padded(lower, first + 1, size + 1, 0), _padded(above[:, : n - 1], first, size + 1, 0)
        d, sides = _padded(main, first, size + 2, 1), np.zeros((size + 2, b.shape[1]), b.dtype, "F")
        dl[-1], d[-1] = 0, 1
        b[first : rows.stop + 1].read_into(sides[: min(size + 1, n - first)])
        if carried:
            d[0], du[0], sides[0] = carried
        dl, d, du, du2, pivots, _ = factorise(dl, d, du, True, True, True)
        is_singular |= not d[:size].all()
        upper[rows].write(np.stack([d[:size], du[:size], du2]).T)
        ones, zeros = np.ones_like(d), np.zeros_like(du)  # with the identity for U, this only applies L
        sides, _ = solve(dl, ones, zeros, zeros[1:], pivots, sides, overwrite_b=True)
        y[rows].write(sides[:size])
        carried = d[size], du[size], sides[size].copy()
    singular[:, task : task + 1].write(np.array([[is_singular]]))


def _substitute(task: int, upper: Matrix, y: Matrix, singular: Matrix, x: Matrix, *, width: int) -> None:
    """Each stretch ends in two rows of the identity, which hold the unknowns that follow it."""
    columns = block(task, width)
    y, x, upper = y[:, columns], x[:, columns], upper[:, block(task, 3)]
    if singular[:, task : task + 1].read().any():
        return fill(x, nan_of(x.dtype), y.bands()[0].stop)
    following = np.zeros((2, y.shape[1]), y.dtype)
    for rows in reversed(y.bands()):
        size = rows.stop - rows.start
        diagonals, sides = (
            np.zeros((size + 2, 3), y.dtype, "F"),
            np.empty((size + 2, y.shape[1]), y.dtype, "F"),
        )
        upper[rows].read_into(diagonals[:size])
        y[rows].read_into(sides[:size])
        diagonals[size:, 0], sides[size:] = 1, following
        d, du, du2 = diagonals.T
        unmoved = np.arange(1, size + 3, dtype=np.int32)
        solve = blas.routine("gttrs", y.dtype)
        sides, _ = solve(np.zeros_like(du[1:]), d, du[:-1], du2[:-2], unmoved, sides, overwrite_b=True)
        x[rows].write(sides[:size])
        following = sides[:2].copy()
