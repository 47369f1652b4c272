"""One-sided block Jacobi: rotating pairs of blocks of rows until all rows are orthogonal.

The rows are then the right singular vectors, and their lengths the singular values. A *round* rotates
disjoint pairs, and a *sweep* of rounds meets every pair. The work is in double precision whatever the matrix
is in, since each row goes through hundreds of rotations.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from outsize.external.linalg import blas
from outsize.external.linalg.algorithm import Algorithm, MatrixOp, Use
from outsize.external.linalg.matrix import (
    Matrix,
    block,
    blocks,
    copy,
    count_blocks,
    evened,
    tile_room,
)

_EXPECTED_SWEEPS, _MOST_SWEEPS = 8, 60
_MOST_SLACK = 64
_FLOAT64 = np.dtype(np.float64)
_EPS = float(np.finfo(np.float64).eps)
_LAPACK_BLOCK = 32


class Convergence(NamedTuple):
    """What is known after a sweep, or of one pair."""

    longest: float  # row
    error: float  # the largest product of two rows, over what is tolerated; NaN on failure
    sweeps: float = 0
    slack: float = 1  # multiplies the tolerance

    @classmethod
    def read(cls, row: Matrix) -> "Convergence":
        return cls(*row.read()[0].tolist())

    def write(self, row: Matrix) -> None:
        row.write(np.array([self], _FLOAT64))


def _goes_on(row: Matrix) -> bool:
    progress = Convergence.read(row)
    return progress.error > 1 and progress.sweeps < _MOST_SWEEPS


def partners(count: int, turn: int) -> list[tuple[int, ...]]:
    """Return the pairs of blocks in a round, and those that sit it out.

    Successive sweeps of these rounds rotate in the same order as going along the rows of pairs would. With
    the longer rows put first in each pair, that sorts the rows, and so brings equal singular values together.

    >>> partners(5, 3)
    [(0, 3), (1, 2), (4,)]
    """
    pairs = ((i, (turn - i) % count) for i in range(count))
    return [(i, j) if i < j else (i,) for i, j in pairs if i <= j]


@dataclass(frozen=True)
class OrthogonalizeRows(MatrixOp):
    """Gives the singular values of ``a + shift * I`` less the shift, and its right singular vectors as rows.

    They come in no order. The operands are the square ``a``, and a pair: the largest magnitude in it, and the
    shift as a multiple of that. A row of length zero stays zero. All is NaN if the rotations do not converge.
    """

    name = "jacobi_sweeps"
    is_shifted: bool

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        a, scales = operands
        return [ShapedArray(a.shape[:-1], scales.dtype), a]

    def describe(self, algorithm: Algorithm) -> None:
        a, scales, values, vectors = algorithm.arrays
        n, dtype = a.shape[0], np.result_type(a.dtype, _FLOAT64)
        # A Gram matrix loses rows under sqrt(eps) of the longest, which shifted or narrow input lacks.
        by_gram = self.is_shifted or dtype != a.dtype
        room = tile_room(algorithm.memory, dtype, 1)
        height = evened(n, min(math.isqrt(int(room / (3.2 if by_gram else 8))), n + 1) // 2)
        count, width = count_blocks(n, height), evened(n, (room - 4 * height**2) // (4 * height))
        tolerance = 4 * _EPS * math.sqrt(2 * height) if dtype == a.dtype else 1e-11
        rotate = functools.partial(_rotate, width=width, by_gram=by_gram, tolerance=tolerance)

        def rows() -> Matrix:
            return algorithm.temporary(n, n, dtype, height)

        def records(length: int) -> Matrix:
            return algorithm.temporary(length, len(Convergence._fields), _FLOAT64, count)

        def sweep(old: Matrix, before: Matrix) -> tuple[Matrix, Matrix]:
            turns = range(count) if count > 2 else range(1, count)
            sizes = [count // 2 + (count % 2 or 1 - turn % 2) for turn in turns]
            notes, after, first = records(sum(sizes)), records(1), 0
            for turn, size in zip(turns, sizes):
                new = rows()
                uses = Use(old, reads=2), Use(new, writes=1), Use(before, reads=size)
                algorithm.add(rotate, size, *uses, Use(notes[first : first + size], writes=1), turn=turn)
                old, first = new, first + size
            algorithm.add(_sum_up, 1, Use(notes, reads=1), Use(before, reads=1), Use(after, writes=1))
            return old, after

        start, progress = rows(), records(1)
        uses = Use(a, reads=1, width=width), Use(scales, reads=count), Use(start, writes=1)
        algorithm.add(_start, count, *uses, Use(progress, writes=1), width=width)
        end, progress = algorithm.iterate(sweep, (start, progress), _goes_on, _EXPECTED_SWEEPS)
        uses = Use(end, reads=2), Use(scales, reads=count), Use(progress, reads=count)
        algorithm.add(_finish, count, *uses, Use(values, writes=1), Use(vectors, writes=1), width=width)


def _scaling(scales: Matrix) -> tuple[float, float]:
    """Return a power of two that keeps the squares of the matrix in range, and the shift after it."""
    largest, shift = scales.read()[0].tolist()
    factor = 2.0 ** -min(max(math.frexp(largest)[1], -1000), 1000)
    return factor, shift * (largest * factor)


def _start(task: int, a: Matrix, scales: Matrix, new: Matrix, progress: Matrix, *, width: int) -> None:
    rows, (factor, shift) = new.bands()[task], _scaling(scales)
    for columns in blocks(a.shape[1], width):
        tile = a[rows, columns].read("F").astype(new.dtype, copy=False)
        tile *= factor
        diagonal = np.arange(max(rows.start, columns.start), min(rows.stop, columns.stop))
        tile[diagonal - rows.start, diagonal - columns.start] += shift
        new[rows, columns].write(tile)
        del tile
    if task == 0:
        Convergence(longest=0, error=math.inf).write(progress)


def _read_pair(pair: Sequence[Matrix], columns: slice) -> np.ndarray:
    first, second = (rows[:, columns] for rows in pair)
    tile = np.empty((first.shape[0] + second.shape[0], first.shape[1]), first.dtype, "F")
    first.read_into(tile[: first.shape[0]])
    second.read_into(tile[first.shape[0] :])
    return tile


def _rotate(
    task: int,
    old: Matrix,
    new: Matrix,
    before: Matrix,
    notes: Matrix,
    *,
    turn: int,
    width: int,
    by_gram: bool,
    tolerance: float,
) -> None:
    assert old.height
    n, height = old.shape[0], old.height
    members = [block(i, height) for i in partners(count_blocks(n, height), turn)[task]]
    rotation, note = None, Convergence(0, 0)
    if len(members) == 2:
        find = _rotation_by_gram if by_gram else _rotation_by_qr
        rotation, note = find([old[rows] for rows in members], width, Convergence.read(before), tolerance)
    note.write(notes[task : task + 1])
    # A pair that is orthogonal enough stays as it is. So a sweep with no rotation has seen every two rows.
    if rotation is None:
        for rows in members:
            copy(old[rows].T, new[rows].T, 2 * width)
        return
    for columns in blocks(n, width):
        tile = _read_pair([old[rows] for rows in members], columns)
        for rows, weights in zip(members, (rotation[:height], rotation[height:])):
            rotated = np.zeros((len(weights), tile.shape[1]), tile.dtype, "F")
            blas.add_product(rotated, weights, tile)
            new[rows, columns].write(rotated)
        del tile, rotated


def _assess(gram: np.ndarray, known: Convergence, tolerance: float, noise: float) -> Convergence:
    """Judge the lower triangle of a Gram matrix, by what dropping each product would change in the matrix."""
    lengths = np.sqrt(np.abs(gram.diagonal().real))  # the matrix may be negated
    if not np.isfinite(lengths).all():
        return Convergence(math.nan, math.nan)
    longest = max(known.longest, lengths.max())
    floor = max(noise * lengths.max() ** 2, (tolerance * longest) ** 2, np.finfo(np.float64).tiny)
    allowed = known.slack * np.maximum(tolerance * longest * lengths, floor)
    ratios = np.abs(gram)
    np.fill_diagonal(ratios, 0)
    ratios /= np.maximum.outer(allowed, allowed)
    return Convergence(longest, ratios.max())


def _rotation_by_gram(
    pair: Sequence[Matrix], width: int, known: Convergence, tolerance: float
) -> tuple[np.ndarray | None, Convergence]:
    size, dtype = sum(rows.shape[0] for rows in pair), pair[0].dtype
    gram = np.zeros((size, size), dtype, "F")
    for columns in blocks(pair[0].shape[1], width):
        blas.add_gram(gram, _read_pair(pair, columns), -1)  # negated, so that the longest rows come first
    note = _assess(gram, known, tolerance, noise=4 * _EPS * math.sqrt(size))
    if not note.error > 1:
        return None, note
    solve = blas.routine("heevd" if dtype.kind == "c" else "syevd", dtype)
    _, vectors, info = solve(gram, lower=True, overwrite_a=True)
    return (None, note._replace(error=math.nan)) if info else (blas.conjugate(vectors).T, note)


def _rotation_by_qr(
    pair: Sequence[Matrix], width: int, known: Convergence, tolerance: float
) -> tuple[np.ndarray | None, Convergence]:
    size, dtype = sum(rows.shape[0] for rows in pair), pair[0].dtype
    r, append = np.zeros((size, size), dtype, "F"), blas.routine("tpqrt", dtype)
    for columns in blocks(pair[0].shape[1], width):
        tile = np.asfortranarray(blas.conjugate(_read_pair(pair, columns)).T)
        r = append(0, min(_LAPACK_BLOCK, size), r, tile, overwrite_a=True, overwrite_b=True)[0]
        del tile
    gram = np.zeros_like(r)
    blas.add_gram(gram, r.conj().T)
    note = _assess(gram, known, tolerance, noise=0)
    del gram
    if not note.error > 1:
        return None, note
    *_, rotation, info = blas.routine("gesdd", dtype)(r)
    if info:  # as happens, rarely, to divide and conquer
        *_, rotation, info = blas.routine("gesvd", dtype)(r)
    return (None, note._replace(error=math.nan)) if info else (np.ascontiguousarray(rotation), note)


def _sum_up(task: int, notes: Matrix, before: Matrix, after: Matrix) -> None:
    longest, error, *_ = np.max([notes[band].read().max(0) for band in notes.bands()], 0)
    last = Convergence.read(before)
    # Among close singular values, LAPACK's own rotations can be a little less accurate than the tolerance.
    is_stalled = error > last.error / 2 and max(error, 2) * last.slack <= _MOST_SLACK
    Convergence(longest, error, last.sweeps + 1, last.slack * (2 if is_stalled else 1)).write(after)


def _finish(
    task: int, end: Matrix, scales: Matrix, progress: Matrix, values: Matrix, vectors: Matrix, *, width: int
) -> None:
    rows, (factor, shift), parts = end.bands()[task], _scaling(scales), blocks(end.shape[1], width)
    lengths = np.sqrt(sum(np.linalg.norm(end[rows, columns].read("C"), axis=1) ** 2 for columns in parts))
    if not Convergence.read(progress).error <= 1:
        lengths = np.full_like(lengths, math.nan)
    values[:, rows].write(((lengths - shift) / factor).astype(values.dtype)[None])
    divisors = np.where(lengths == 0, 1, lengths)[:, None]
    for columns in parts:
        vectors[rows, columns].write((end[rows, columns].read("C") / divisors).astype(vectors.dtype))
