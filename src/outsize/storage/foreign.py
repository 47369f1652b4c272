"""Recognising the objects of other libraries, without importing those or reading anything."""

import sys

import numpy as np

# Their arrays are values already, and pandas slices by label.
_IN_MEMORY = frozenset({"jax", "jaxlib", "numpy", "pandas"})


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class without importing it: whoever holds an instance has done so."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_reader(value: object) -> bool:
    """Return True if ``value`` is an array of another library, for which `open_source` gives one source.

    Nothing is read. Arrays of NumPy and JAX, and pytrees of them, are not readers.

    >>> class Squares:
    ...     shape, dtype = (10,), np.dtype("int32")
    ...     def __getitem__(self, index):
    ...         return np.arange(10, dtype="int32")[index] ** 2
    >>> is_reader(Squares()), is_reader(np.arange(10))
    (True, False)
    """
    kind = type(value)
    if not hasattr(kind, "__getitem__") or hasattr(kind, "__jax_array__"):
        return False
    if any(base.__module__.partition(".")[0] in _IN_MEMORY for base in kind.__mro__):
        return False
    if is_instance(value, "h5py", "Dataset") or is_instance(value, "tensorstore", "TensorStore"):
        return True
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return False
    try:
        np.dtype(value.dtype)
    except (TypeError, ValueError):  # as for a tensor of PyTorch
        return False
    from jax import tree_util

    return tree_util.all_leaves([value])
