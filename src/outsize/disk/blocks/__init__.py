"""Users' own block operations."""

from outsize.disk.blocks.operation import BlockParallelOp, make_op

__all__ = ["BlockParallelOp", "make_op"]
