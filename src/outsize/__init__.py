"""Run unchanged JAX programs, gradients included, on arrays that do not fit."""

from outsize import extend
from outsize.api.files import open, save
from outsize.api.jit import jit
from outsize.api.rewrites import as_scaled, autoscale, compress, dynamic, nonzero, unique, xmap
from outsize.bounded import BoundedArray, broadcast, iota
from outsize.disk.array import DiskArray
from outsize.disk.blocks import BlockParallelOp, make_op
from outsize.disk.fused import fused
from outsize.disk.mode import memory_budget, set_memory_budget
from outsize.disk.operations import add, dot, materialize, mul, square, sub, sum, transpose
from outsize.errors import BudgetError, OutsizeError, StorageError, UnsupportedError
from outsize.named import SerialLoop
from outsize.scaled import ScaledArray, register_scaled_op

__version__ = "0.1.0"
__all__ = [
    "BlockParallelOp",
    "BoundedArray",
    "BudgetError",
    "DiskArray",
    "OutsizeError",
    "ScaledArray",
    "SerialLoop",
    "StorageError",
    "UnsupportedError",
    "add",
    "as_scaled",
    "autoscale",
    "broadcast",
    "compress",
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
    "save",
    "set_memory_budget",
    "square",
    "sub",
    "sum",
    "transpose",
    "unique",
    "xmap",
]
