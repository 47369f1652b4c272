"""Lazy arrays for xarray, with NumPy's functions and dtypes, which are planned as one JAX program.

`outsize_xarray` has the entry points through which xarray comes here.
"""

from outsize.labelled import by_hand, general, hooks, manipulation, numerics, quantiles, statistics

__all__ = [
    "by_hand",
    "general",
    "hooks",
    "manipulation",
    "numerics",
    "quantiles",
    "statistics",
]  # each registers itself
