"""Run unchanged JAX programs, gradients included, on arrays that do not fit."""

from outsize.api.files import open, save
from outsize.api.jit import jit
from outsize.bounded import BoundedArray, broadcast, compress, dynamic, iota, nonzero, unique
from outsize.disk.array import DiskArray
from outsize.disk.blocks import BlockParallelOp, make_op
from outsize.disk.fused import fused
from outsize.disk.mode import memory_budget, set_memory_budget
from outsize.disk.operations import add, dot, materialize, mul, square, sub, sum, transpose
from outsize.errors import BudgetError, OutsizeError, StorageError, UnsupportedError
from outsize.named import SerialLoop, xmap
from outsize.scaled import ScaledArray, as_scaled, autoscale, register_scaled_op
