"""Triangular solves by blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import Matrix, block, blocks, count_blocks, evened, square_side, tile_room
from outsize.external.linalg.patterns import unwrapped
from outsize.external.linalg.rewriting import has_large_matrix, in_lapack_types
from outsize.ir.graph import Node, Replacement
from outsize.machine import SEEK
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite

_TALLEST_STRIP = 256  # enough for a product to run at full speed


@rewrite("triangular_solve")
def blocked_solve(node: Node, context: RewriteContext) -> Proposal:
    """A large triangle is solved by blocks, and read once if the right-hand sides are few."""
    if not has_large_matrix(node, context):
        return None
    (triangle, sides), params = node.inputs, node.params
    stored = unwrapped(triangle)
    solve = SolveTriangle(
        left=params["left_side"],
        lower=params["lower"] != stored.is_transposed,
        transpose=params["transpose_a"] != stored.is_transposed,
        conjugate=params["conjugate_a"] != stored.is_conjugated,
        unit=params["unit_diagonal"],
    )
    return Replacement(in_lapack_types(solve, node), [stored.value, sides])


@dataclass(frozen=True)
class SolveTriangle(MatrixOp):
    """The operands and the parameters are those of `lax.linalg.triangular_solve`."""

    name = "solve_triangle"
    left: bool
    lower: bool
    transpose: bool
    conjugate: bool
    unit: bool

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return operands[1:]

    @property
    def _is_turned(self) -> bool:
        """Whether the triangle is transposed once the equation is in the form ``t @ x = b``."""
        return self.transpose == self.left

    @property
    def _is_forward(self) -> bool:
        return self.lower != self._is_turned

    def describe(self, algorithm: Algorithm) -> None:
        t, b, x = algorithm.arrays
        t = t.conj() if self.conjugate else t
        t = t.T if self._is_turned else t
        b, x = (b, x) if self.left else (b.T, x.T)
        (n, count), room = b.shape, tile_room(algorithm.memory, t.dtype, 3)
        side = square_side(n, room)
        if b.size <= room // 2:
            height = min(room // n, _TALLEST_STRIP)
            uses = Use(t, reads=_strip_share(t, height)), Use(b, reads=1), Use(x, writes=1)
            return algorithm.add(self._solve_in_memory, 1, *uses, height=height)
        width = evened(count, room // side)
        solved, panels = algorithm.temporary(n, count, t.dtype, side), count_blocks(count, width)
        for rows in self._in_order(n, side):
            known = self._known(rows)
            algorithm.add(
                self._solve_tile, panels,
                Use(t[rows, known], reads=panels, width=side), Use(t[rows, rows], reads=panels, width=side),
                Use(b[rows], reads=1, width=width if self.left else side), Use(solved[known], reads=1),
                Use(solved[rows], writes=1), Use(x[rows], writes=1), width=width,
            )  # fmt: skip

    def _in_order(self, n: int, size: int) -> list[slice]:
        return blocks(n, size)[:: 1 if self._is_forward else -1]

    def _known(self, rows: slice) -> slice:
        """Return the unknowns that are found before these."""
        return slice(0, rows.start) if self._is_forward else slice(rows.stop, None)

    def _solve_tile(
        self,
        panel: int,
        beside: Matrix,
        diagonal: Matrix,
        b: Matrix,
        known: Matrix,
        kept: Matrix,
        x: Matrix,
        *,
        width: int,
    ) -> None:
        columns = block(panel, width)
        tile = b[:, columns].read()
        for inner in known.bands():
            blas.add_product(tile, beside[:, inner].read(), known[inner, columns].read(), -1)
        blas.solve_triangle(diagonal.read(), tile, lower=self._is_forward, unit=self.unit)
        kept[:, columns].write(tile)
        x[:, columns].write(tile)

    def _solve_in_memory(self, task: int, t: Matrix, b: Matrix, x: Matrix, *, height: int) -> None:
        """Hold the right-hand sides, and go through the triangle in the order in which it is stored."""
        sides, n = b.read("C"), t.shape[0]
        is_by_rows = t.order == "C"
        for rows in self._in_order(n, height):
            # A strip runs from the diagonal to one edge: over the known unknowns, or the ones still to come.
            if is_by_rows == self._is_forward:
                span, others = slice(0, rows.stop), slice(0, rows.start)
                square, rest = rows, others
            else:
                span, others = slice(rows.start, n), slice(rows.stop, n)
                square, rest = slice(0, rows.stop - rows.start), slice(rows.stop - rows.start, None)
            strip = t[rows, span].read() if is_by_rows else t[span, rows].read().T
            if is_by_rows:
                blas.add_product(sides[rows], strip[:, rest], sides[others], -1)
            diagonal = strip[:, square] if is_by_rows else strip[:, square].T
            blas.solve_triangle(diagonal, sides[rows], lower=self._is_forward, unit=self.unit)
            if not is_by_rows:
                blas.add_product(sides[others], strip[:, rest].T, sides[rows], -1)
            del strip, diagonal
        x.write(sides)


def _strip_share(t: Matrix, height: int) -> float:
    """Return the share of a matrix that strips of one triangle cover, with their short gaps."""
    n = t.shape[0]
    bridged = min(SEEK // t.dtype.itemsize / n, 1)
    return min((1 + height / n + bridged**2) / 2, 1)
