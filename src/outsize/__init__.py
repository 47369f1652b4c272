"""Run unchanged JAX programs, gradients included, on arrays that do not fit."""

import importlib
import threading
import typing

from outsize.errors import BudgetError, CostWarning, OutsizeError, StorageError, UnsupportedError
from outsize.ir import epoch as _epoch  # noqa: F401  It cannot wait for its first use.
from outsize.version import __version__ as __version__

# A name is imported at its first use, so that a program waits only for the parts that it needs.
_HOMES = {
    "api.files": ["open", "save"],
    "api.jit": ["jit"],
    "api.rewrites": [
        "as_scaled",
        "autoscale",
        "cast_backward",
        "cast_forward",
        "compress",
        "data_and_scale",
        "dynamic",
        "nonzero",
        "rescale",
        "unique",
        "xmap",
    ],
    "bounded": ["BoundedArray", "broadcast", "iota"],
    "disk.array": ["DiskArray"],
    "disk.blocks": ["BlockParallelOp", "CustomOp", "make_op"],
    "disk.fused": ["fused"],
    "disk.mode": ["memory_budget", "set_memory_budget"],
    "disk.operations": ["add", "dot", "materialize", "mul", "square", "sub", "sum", "transpose"],
    "named": ["SerialLoop"],
    "scaled": ["ScaledArray", "as_unscaled", "debug_callback", "register_scaled_op"],
}
_importing = threading.RLock()  # two threads that import one package by different doors may see half of it

if typing.TYPE_CHECKING:
    from outsize import extend
    from outsize.api.files import open, save
    from outsize.api.jit import jit
    from outsize.api.rewrites import (
        as_scaled,
        autoscale,
        cast_backward,
        cast_forward,
        compress,
        data_and_scale,
        dynamic,
        nonzero,
        rescale,
        unique,
        xmap,
    )
    from outsize.bounded import BoundedArray, broadcast, iota
    from outsize.disk.array import DiskArray
    from outsize.disk.blocks import BlockParallelOp, CustomOp, make_op
    from outsize.disk.fused import fused
    from outsize.disk.mode import memory_budget, set_memory_budget
    from outsize.disk.operations import add, dot, materialize, mul, square, sub, sum, transpose
    from outsize.named import SerialLoop
    from outsize.scaled import ScaledArray, as_unscaled, debug_callback, register_scaled_op
else:

    def __getattr__(name: str) -> typing.Any:
        if name == "extend":
            with _importing:
                return importlib.import_module("outsize.extend")
        for home, names in _HOMES.items():
            if name in names:
                with _importing:
                    module = importlib.import_module(f"outsize.{home}")
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'outsize' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "BlockParallelOp",
    "BoundedArray",
    "BudgetError",
    "CostWarning",
    "CustomOp",
    "DiskArray",
    "OutsizeError",
    "ScaledArray",
    "SerialLoop",
    "StorageError",
    "UnsupportedError",
    "add",
    "as_scaled",
    "as_unscaled",
    "autoscale",
    "broadcast",
    "cast_backward",
    "cast_forward",
    "compress",
    "data_and_scale",
    "debug_callback",
    "dot",
    "dynamic",
    "extend",
    "fused",
    "iota",
    "jit",
    "make_op",
    "materialize",
    "memory_budget",
    "mul",
    "nonzero",
    "open",
    "register_scaled_op",
    "rescale",
    "save",
    "set_memory_budget",
    "square",
    "sub",
    "sum",
    "transpose",
    "unique",
    "xmap",
]
