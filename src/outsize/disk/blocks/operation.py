"""The class that defines a block operation, and the function that is made from a user's class."""

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from outsize.disk.array import from_reader
from outsize.disk.blocks.base import UserOp
from outsize.disk.blocks.custom import CustomOp, apply_custom
from outsize.disk.blocks.loops import Loops
from outsize.disk.blocks.schedule import BlockError
from outsize.disk.mode import switched_on
from outsize.engine import settings
from outsize.engine.placement import for_disk
from outsize.ir.functions import ArgumentError
from outsize.ir.spaces import unpinned
from outsize.storage import is_reader
from outsize.storage.boxes import Shape

_LARGEST_BLOCK = 4 * 2**20


class BlockParallelOp(UserOp):
    """An operation that is defined block by block. Subclass it, and pass the subclass to `make_op`.

    Blocks have one length along every axis, chosen from the budget; the last along an axis may be shorter.
    ``self.grids[i]`` is the number of blocks along each axis of input ``i``.

    The table of block indices is built in Python and held in memory. Floats are summed in at least float32.
    Another ``combine`` works in the result's dtype, and its gradient stores a block for each part.
    ``jax.jvp`` does not apply directly, though ``jax.hessian`` does. Define the class method
    ``from_inputs(*types, **options)`` if the constructor needs the inputs' shapes.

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


def make_op(
    cls: type[BlockParallelOp | CustomOp], /, *, doc: str | None = None, **options: Any
) -> Callable[..., Any]:
    """Return a function that applies a `BlockParallelOp` or a `CustomOp` to arrays of any size.

    Its docstring is ``doc``, or else the class's. Other keyword arguments, given here or to the function, go
    to ``cls.from_inputs``, and by default to the constructor. Those of a `BlockParallelOp` may be traced.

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
    if not (isinstance(cls, type) and issubclass(cls, BlockParallelOp | CustomOp)):
        raise ArgumentError(
            f"make_op takes a subclass of BlockParallelOp or CustomOp, and was given {cls!r}."
        )
    if inspect.isabstract(cls):
        raise ArgumentError(f"{cls.__name__} must define {' and '.join(sorted(cls.__abstractmethods__))}.")
    if doc is not None and "doc" in inspect.signature(cls.__init__).parameters:
        options["doc"], doc = doc, None  # the class's own option of that name comes first

    @functools.lru_cache(maxsize=32, typed=True)
    def jitted(block_bytes: int, /, **static: Any) -> Callable[..., Any]:
        def run(inputs: Any, traced: Any) -> Any:
            inputs = tuple(map(unpinned, inputs))
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
            construct = functools.partial(_construct, cls, *types)
            if issubclass(cls, CustomOp):
                # The work may be put off, and by then the caller may have changed its arrays.
                own = {name: x.copy() if type(x) is np.ndarray else x for name, x in static.items()}
                results = apply_custom(construct(**own), inputs, own)
            else:
                construct = functools.partial(construct, **static)
                has_own_backward = (
                    type(construct(**traced)).backward_block is not BlockParallelOp.backward_block
                )
                loops = Loops(construct, inputs, traced, block_bytes, has_own_backward)
                results = loops.differentiable()(inputs, traced)
            return jax.tree.map(lambda result: for_disk(result) if result.ndim else result, results)

        run.__name__ = cls.__name__
        return jax.jit(run)

    def operation(*inputs: Any, **overrides: Any) -> Any:
        given = {**options, **overrides}
        traced = {name: value for name, value in given.items() if _holds_jax_arrays(value)}
        if traced and issubclass(cls, CustomOp):
            raise ArgumentError(
                f"The option {next(iter(traced))!r} of {cls.__name__} holds a JAX array. The options of a "
                "CustomOp are fixed while tracing: pass the array as an input."
            )
        inputs = tuple(from_reader(x) if is_reader(x) else x for x in inputs)
        static = {name: value for name, value in given.items() if name not in traced}
        build = jitted if _is_hashable(tuple(static.values())) else jitted.__wrapped__
        with switched_on():
            return build(min(settings.current().budget // 32, _LARGEST_BLOCK), **static)(inputs, traced)

    operation.__name__, operation.__doc__ = cls.__name__, cls.__doc__ if doc is None else doc
    return operation


def _construct(cls: type[UserOp], /, *inputs: jax.ShapeDtypeStruct, **options: Any) -> Any:
    op = cls.from_inputs(*inputs, **options)
    if not isinstance(op, cls):
        raise BlockError(f"{cls.__name__}.from_inputs returned {op!r}. Return an instance of {cls.__name__}.")
    return op


def _holds_jax_arrays(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
