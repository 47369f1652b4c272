"""The class that defines a block operation, and the function that is made from it."""

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from outsize.disk.blocks.loops import Loops
from outsize.disk.blocks.schedule import Shape
from outsize.disk.mode import switched_on
from outsize.engine import settings
from outsize.engine.placement import for_disk
from outsize.ir.functions import ArgumentError

_LARGEST_BLOCK = 4 * 2**20


class BlockParallelOp(abc.ABC):
    """An operation that is defined block by block. Subclass it, and pass the subclass to `make_op`.

    Blocks have one length along every axis, chosen from the budget; the last along an axis may be shorter.
    ``self.grids[i]`` is the number of blocks along each axis of input ``i``.

    >>> import numpy as np, outsize as oz
    >>> class RowSums(oz.BlockParallelOp):
    ...     def output_shape(self, shape):
    ...         return shape[:1]
    ...     def index_map(self, out_idx):
    ...         return [((out_idx[0], k),) for k in range(self.grids[0][1])]
    ...     def forward_block(self, block):
    ...         return block.sum(axis=1)
    >>> oz.make_op(RowSums)(oz.DiskArray.from_numpy(np.ones((2, 3)))).tolist()
    [3.0, 3.0]
    """

    grids: tuple[Shape, ...]

    @abc.abstractmethod
    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        """The shape of the result, from those of the inputs."""

    @abc.abstractmethod
    def index_map(self, out_idx: Shape) -> Sequence[Sequence[Shape]]:
        """The parts of one output block: a list of tuples, each with one block index for each input."""

    @abc.abstractmethod
    def forward_block(self, *blocks: jax.Array) -> jax.Array:
        """One part of an output block, in that block's shape."""

    def combine(self, acc: jax.Array, partial: jax.Array) -> jax.Array:
        """The parts so far merged with the next, in the order of `index_map`. By default, their sum."""
        return acc + partial

    def backward_block(self, d_out_block: jax.Array, *blocks: jax.Array) -> Sequence[jax.Array | None]:
        """The cotangent of each block, from that of `forward_block`'s result. By default, by autodiff."""
        return jax.vjp(self.forward_block, *blocks)[1](d_out_block)


def make_op(cls: type[BlockParallelOp], /, **options: Any) -> Callable[..., Any]:
    """A function that applies a `BlockParallelOp` to arrays of any size within the budget.

    Keyword arguments, given here or to the function, go to the constructor. They may be traced.

    >>> import outsize as oz
    >>> class Scale(oz.BlockParallelOp):
    ...     def __init__(self, factor):
    ...         self.factor = factor
    ...     def output_shape(self, shape):
    ...         return shape
    ...     def index_map(self, out_idx):
    ...         return [(out_idx,)]
    ...     def forward_block(self, block):
    ...         return self.factor * block
    >>> oz.make_op(Scale)(oz.DiskArray.from_numpy([1, 2]), factor=3).tolist()
    [3, 6]
    """
    if not (isinstance(cls, type) and issubclass(cls, BlockParallelOp)):
        raise ArgumentError(f"make_op takes a subclass of BlockParallelOp, and was given {cls!r}.")
    if inspect.isabstract(cls):
        raise ArgumentError(f"{cls.__name__} must define {' and '.join(sorted(cls.__abstractmethods__))}.")
    has_own_backward = cls.backward_block is not BlockParallelOp.backward_block

    @functools.lru_cache(maxsize=32, typed=True)
    def jitted(block_bytes: int, /, **static: Any) -> Callable[..., Any]:
        def run(inputs: Any, traced: Any) -> Any:
            loops = Loops(functools.partial(cls, **static), inputs, traced, block_bytes, has_own_backward)
            result = loops.differentiable()(inputs, traced)
            return for_disk(result) if result.ndim else result

        run.__name__ = cls.__name__
        return jax.jit(run)

    def operation(*inputs: Any, **overrides: Any) -> Any:
        given = {**options, **overrides}
        traced = {name: value for name, value in given.items() if _holds_jax_arrays(value)}
        static = {name: value for name, value in given.items() if name not in traced}
        build = jitted if _is_hashable(tuple(static.values())) else jitted.__wrapped__
        with switched_on():
            return build(min(settings.current().budget // 32, _LARGEST_BLOCK), **static)(inputs, traced)

    operation.__name__, operation.__doc__ = cls.__name__, cls.__doc__
    return operation


def _holds_jax_arrays(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
