"""The array namespace of `ChunkedArray`: NumPy's, whose functions hand lazy arrays back to us.

It is not NumPy itself, since xarray would then give the arrays to bottleneck, which loads them.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def asarray(x: Any, dtype: DTypeLike | None = None, **options: Any) -> Any:
    if not hasattr(x, "chunks"):
        return np.asarray(x, dtype, **options)
    return x if dtype is None else x.astype(dtype)


def astype(x: Any, dtype: DTypeLike, **options: Any) -> Any:
    return x.astype(dtype, **options)


def __getattr__(name: str) -> Any:
    return getattr(np, name)
