"""BLAS on tiles in either memory order, in place.

BLAS wants columns to be contiguous. A tile whose rows are contiguous goes in as its transpose, and is not
copied.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np


def routine(name: str, dtype: np.dtype) -> Callable[..., Any]:
    """Return SciPy's wrapper of a BLAS or LAPACK routine, which is the library that JAX calls on a CPU."""
    from scipy.linalg import blas, lapack

    name = {"f": "s", "d": "d", "F": "c", "D": "z"}[dtype.char] + name
    return getattr(blas, name, None) or getattr(lapack, name)


def _by_columns(x: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return ``x`` or its transpose, whichever has contiguous columns, and True if it is the transpose."""
    is_by_rows = not x.flags.f_contiguous and (x.flags.c_contiguous or x.strides[0] > x.strides[1])
    return (x.T, True) if is_by_rows else (x, False)


def _store(result: np.ndarray, x: np.ndarray) -> None:
    """SciPy works on a copy of an array that is not contiguous."""
    if result is not x:
        x[...] = result


def conjugate(x: np.ndarray) -> np.ndarray:
    """Conjugate in place."""
    return np.conjugate(x, out=x) if x.dtype.kind == "c" else x


def add_product(c: np.ndarray, a: np.ndarray, b: np.ndarray, sign: int = 1) -> None:
    """``c += sign * a @ b``"""
    if not (c.size and a.size):
        return
    c, is_transposed = _by_columns(c)
    (a, turn_a), (b, turn_b) = map(_by_columns, (b.T, a.T) if is_transposed else (a, b))
    _store(routine("gemm", c.dtype)(sign, a, b, 1, c, turn_a, turn_b, overwrite_c=True), c)


def add_gram(c: np.ndarray, a: np.ndarray, sign: int = 1) -> None:
    """``c += sign * a @ a.conj().T``, in the lower triangle. ``a`` is copied if its order differs."""
    c, is_transposed = _by_columns(c)
    update = routine("herk" if c.dtype.kind == "c" else "syrk", c.dtype)
    a, trans = (a.T, 2) if is_transposed else (a, 0)
    _store(update(sign, a, 1, c, trans, lower=not is_transposed, overwrite_c=True), c)


def solve_triangle(t: np.ndarray, x: np.ndarray, *, lower: bool, unit: bool = False) -> None:
    """``x = inv(t) @ x``. Only one triangle of ``t`` is used, with ones on its diagonal if ``unit``."""
    _triangular("trsm", t, x, lower, unit)


def multiply_triangle(t: np.ndarray, x: np.ndarray, *, lower: bool) -> None:
    """``x = t @ x``. Only one triangle of ``t`` is used."""
    _triangular("trmm", t, x, lower, False)


def _triangular(name: Literal["trsm", "trmm"], t: np.ndarray, x: np.ndarray, lower: bool, unit: bool) -> None:
    (x, on_right), (t, is_turned) = _by_columns(x), _by_columns(t)
    flags = on_right, lower != is_turned, on_right != is_turned, unit
    _store(routine(name, x.dtype)(1, t, x, *flags, overwrite_b=True), x)
