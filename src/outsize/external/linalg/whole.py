"""One call of LAPACK, for a matrix that is too large for a kernel's copies but fits in a task.

That is many times faster than Jacobi sweeps.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import Matrix, fill, nan_of


def _spectrum_type(a: ShapedArray) -> ShapedArray:
    return ShapedArray(a.shape[:-1], np.finfo(a.dtype).dtype)


class _OneCall(MatrixOp):
    @abc.abstractmethod
    def decompose(self, matrix: np.ndarray) -> Sequence[np.ndarray] | None:
        """Return the results for a finite matrix, which may be overwritten, or None if LAPACK fails."""

    def describe(self, algorithm: Algorithm) -> None:
        a, *results = algorithm.arrays
        algorithm.add(self._run, 1, Use(a, reads=1), *(Use(x, writes=1) for x in results))

    def _run(self, task: int, a: Matrix, *results: Matrix) -> None:
        matrix = a.read("F")
        arrays = self.decompose(matrix) if all(np.isfinite(column).all() for column in matrix.T) else None
        for i, result in enumerate(results):
            if arrays:
                result.write(np.atleast_2d(arrays[i]))
            else:
                fill(result, nan_of(result.dtype), 1)


@dataclass(frozen=True)
class WholeEigh(_OneCall):
    """Gives the eigenvectors and the eigenvalues of a Hermitian matrix."""

    name = "whole_eigh"
    copies = 3.5  # of the matrix, that LAPACK holds

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return [operands[0], _spectrum_type(operands[0])]

    def decompose(self, matrix: np.ndarray) -> Sequence[np.ndarray] | None:
        solve = blas.routine("heevd" if matrix.dtype.kind == "c" else "syevd", matrix.dtype)
        values, vectors, info = solve(matrix, lower=True, overwrite_a=True)
        return None if info else [vectors, values]


@dataclass(frozen=True)
class WholeSVD(_OneCall):
    """Gives what `lax.linalg.svd`'s primitive does for a square matrix."""

    name = "whole_svd"
    has_vectors: bool

    @property
    def copies(self) -> float:
        return 8 if self.has_vectors else 1.5

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return [_spectrum_type(operands[0]), *operands * (2 * self.has_vectors)]

    def decompose(self, matrix: np.ndarray) -> Sequence[np.ndarray] | None:
        from scipy.linalg import LinAlgError, svd

        try:
            found = svd(matrix, compute_uv=self.has_vectors, overwrite_a=True, check_finite=False)
        except LinAlgError:
            return None
        return [found[1], found[0], found[2]] if self.has_vectors else [found]
