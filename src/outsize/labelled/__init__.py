"""Lazy arrays for xarray, with NumPy's functions and dtypes, planned as one JAX program when values are wanted.

`outsize_xarray` has the entry points through which xarray comes here.
"""

from outsize.labelled import general, hooks, manipulation, numerics, quantiles, statistics

__all__ = ["general", "hooks", "manipulation", "numerics", "quantiles", "statistics"]  # each registers itself
