"""Users' own operations on arrays of any size.

A `BlockParallelOp` becomes JAX `loops` over a `schedule` of blocks, which the planner treats like any others.
A `CustomOp` becomes a `step` of the plan, in which the user's Python reads and writes `boxes`.
"""

from outsize.disk.blocks.custom import CustomOp
from outsize.disk.blocks.operation import BlockParallelOp, make_op

__all__ = ["BlockParallelOp", "CustomOp", "make_op"]
