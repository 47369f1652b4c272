"""Run unchanged JAX programs, gradients included, on arrays that do not fit."""

from outsize.errors import BudgetError, OutsizeError, StorageError, UnsupportedError

__all__ = ["BudgetError", "OutsizeError", "StorageError", "UnsupportedError"]
