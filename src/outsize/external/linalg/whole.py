"""One call of LAPACK, for a matrix that is too large for a kernel's copies but fits in a task.

That is many times faster than Jacobi sweeps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import Matrix, fill, nan_of


def _spectrum_type(a: ShapedArray) -> ShapedArray:
    return ShapedArray(a.shape[:-1], np.finfo(a.dtype).dtype)


def _read_finite(a: Matrix) -> np.ndarray | None:
    matrix = a.read("F")
    return matrix if all(np.isfinite(column).all() for column in matrix.T) else None


def _write_all(results: Sequence[Matrix], arrays: Sequence[np.ndarray] | None) -> None:
    for i, result in enumerate(results):
        if arrays:
            result.write(np.atleast_2d(arrays[i]))
        else:
            fill(result, nan_of(result.dtype), 1)


@dataclass(frozen=True)
class WholeEigh(MatrixOp):
    """Gives the eigenvectors and the eigenvalues of a Hermitian matrix."""

    name = "whole_eigh"
    copies = 3.5  # of the matrix, that LAPACK holds

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return [operands[0], _spectrum_type(operands[0])]

    def describe(self, algorithm: Algorithm) -> None:
        a, *results = algorithm.arrays
        algorithm.add(self._decompose, 1, Use(a, reads=1), *(Use(x, writes=1) for x in results))

    def _decompose(self, task: int, a: Matrix, *results: Matrix) -> None:
        if (matrix := _read_finite(a)) is None:
            return _write_all(results, None)
        solve = blas.routine("heevd" if a.dtype.kind == "c" else "syevd", a.dtype)
        values, vectors, info = solve(matrix, lower=True, overwrite_a=True)
        _write_all(results, None if info else [vectors, values])


@dataclass(frozen=True)
class WholeSVD(MatrixOp):
    """Gives what `lax.linalg.svd`'s primitive does for a square matrix."""

    name = "whole_svd"
    has_vectors: bool

    @property
    def copies(self) -> float:
        return 8 if self.has_vectors else 1.5

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return [_spectrum_type(operands[0]), *operands * (2 * self.has_vectors)]

    def describe(self, algorithm: Algorithm) -> None:
        a, *results = algorithm.arrays
        algorithm.add(self._decompose, 1, Use(a, reads=1), *(Use(x, writes=1) for x in results))

    def _decompose(self, task: int, a: Matrix, *results: Matrix) -> None:
        from scipy.linalg import LinAlgError, svd

        if (matrix := _read_finite(a)) is None:
            return _write_all(results, None)
        try:
            found = svd(matrix, compute_uv=self.has_vectors, overwrite_a=True, check_finite=False)
        except LinAlgError:
            return _write_all(results, None)
        _write_all(results, [found[1], found[0], found[2]] if self.has_vectors else [found])
