"""Operations that read and write their own boxes: the class that defines one, and its derivative."""

import abc
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from outsize.disk.blocks.base import UserOp
from outsize.disk.blocks.boxes import BoxReader, BoxWriter
from outsize.disk.blocks.schedule import BlockError
from outsize.disk.blocks.step import CustomStep
from outsize.errors import UnsupportedError
from outsize.ir.functions import ArgumentError
from outsize.ir.tracing import TreeDef
from outsize.storage import MemorySource


class CustomOp(UserOp):
    """An operation that reads and writes its own boxes, in any order. Pass a subclass to `make_op`.

    Its methods run as ordinary Python, on objects that have ``shape`` and ``dtype``. Slicing one reads a box
    as a NumPy array, and assigning to a slice of a result writes one. Results start as zeros, and can be read
    back. While they run, ``self.budget`` is the number of bytes that the operation may hold.

    Indices are integers, ``...`` and slices with no step. The inputs are stored before it runs. It has first
    derivatives in reverse mode only, runs once for each element under ``vmap`` and on one worker of a
    cluster, and starts over in a resumed run. Under plain ``jax.jit`` with no budget set, it is a callback.

    >>> import outsize as oz
    >>> class RunningTotal(oz.CustomOp):
    ...     def output_type(self, x):
    ...         return x
    ...     def memory(self, x):
    ...         return 2 * x.shape[1] * x.dtype.itemsize  # two rows
    ...     def forward(self, out, x):
    ...         total = 0
    ...         for i in range(len(x)):
    ...             out[i] = total = total + x[i]
    >>> oz.make_op(RunningTotal)(oz.DiskArray.from_numpy([[1, 2], [3, 4]])).tolist()
    [[1, 2], [4, 6]]
    """

    budget: int

    @abc.abstractmethod
    def output_type(self, *inputs: jax.ShapeDtypeStruct) -> Any:
        """Return the result's ``jax.ShapeDtypeStruct``, or a pytree of them, from those of the inputs."""

    @abc.abstractmethod
    def memory(self, *inputs: jax.ShapeDtypeStruct) -> int:
        """Return the bytes that `forward` and `backward` need. ``self.budget`` will be at least this."""

    @abc.abstractmethod
    def forward(self, out: Any, *inputs: BoxReader) -> None:
        """Fill ``out``, which has the structure that `output_type` gave."""

    def backward(self, d_inputs: Sequence[BoxWriter | None], d_out: Any, *inputs: BoxReader) -> None:
        """Fill the cotangent of each input from that of the result. One that is not wanted is None."""
        raise NotImplementedError


def apply_custom(op: CustomOp, inputs: Sequence[jax.Array], options: Mapping[str, object]) -> Any:
    """Return the results of an operation that was built for these traced inputs from ``options``."""
    name = type(op).__name__
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    if not all(isinstance(x.dtype, np.dtype) for x in inputs):
        raise ArgumentError(f"{name} works on NumPy arrays, which cannot hold keys. Use jax.random.key_data.")
    results, tree = _output_types(op, types)
    step = functools.partial(CustomStep, op, options, _declared_memory(op, types))
    forward = step(type(op).forward, functools.partial(_call_forward, tree), results)
    if not any(jnp.issubdtype(result.dtype, jnp.inexact) for result in results):
        return tree.unflatten(forward(*map(jax.lax.stop_gradient, inputs)))

    def with_residuals(*primals: CustomVJPPrimal) -> tuple[list[jax.Array], Any]:
        if type(op).backward is CustomOp.backward:
            raise UnsupportedError(
                f"{name} has no gradient. Define its method `backward`, or apply jax.lax.stop_gradient to "
                "its inputs."
            )
        values = [primal.value for primal in primals]
        # Keys are part of a pytree's structure, so they reach the backward pass as plain integers.
        wanted = {i: None for i, p in enumerate(primals) if p.perturbed and _is_float(p.value.dtype)}
        return forward(*values), (values, wanted)

    def backward(residuals: Any, cotangents: Sequence[jax.Array | SymbolicZero]) -> tuple[Any, ...]:
        values, wanted = residuals
        given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
        gradients: dict[int, jax.Array] = {}
        if given and wanted:
            call = functools.partial(_call_backward, tree, results, tuple(given), tuple(wanted))
            avals = tuple(ShapedArray(types[i].shape, types[i].dtype) for i in wanted)
            gradients = dict(zip(wanted, step(type(op).backward, call, avals)(*given.values(), *values)))
        return tuple(map(gradients.get, range(len(values))))

    differentiable = jax.custom_vjp(lambda *values: forward(*values))
    differentiable.defvjp(with_residuals, backward, symbolic_zeros=True)
    return tree.unflatten(differentiable(*inputs))


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _output_types(
    op: CustomOp, inputs: Sequence[jax.ShapeDtypeStruct]
) -> tuple[tuple[ShapedArray, ...], TreeDef]:
    returned = op.output_type(*inputs)
    leaves, tree = jax.tree.flatten(returned)
    if not leaves or not all(
        isinstance(leaf, jax.ShapeDtypeStruct)
        and isinstance(leaf.dtype, np.dtype)
        and all(isinstance(n, int | np.integer) and n >= 0 for n in leaf.shape)
        for leaf in leaves
    ):
        raise BlockError(
            f"{type(op).__name__}.output_type returned {returned!r}. "
            "Return a jax.ShapeDtypeStruct of numbers or booleans, or a tuple of them."
        )
    dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves]
    return tuple(ShapedArray(tuple(map(int, x.shape)), dtype) for x, dtype in zip(leaves, dtypes)), tree


def _declared_memory(op: CustomOp, inputs: Sequence[jax.ShapeDtypeStruct]) -> int:
    returned = op.memory(*inputs)
    if not isinstance(returned, int | np.integer) or returned < 0:
        raise BlockError(f"{type(op).__name__}.memory returned {returned!r}. Return a whole number of bytes.")
    return operator.index(returned)


def _call_forward(
    tree: TreeDef, op: CustomOp, operands: Sequence[BoxReader], results: Sequence[BoxWriter]
) -> object:
    return op.forward(tree.unflatten(results), *operands)


def _call_backward(
    tree: TreeDef,
    outputs: Sequence[ShapedArray],
    given: Sequence[int],
    wanted: Sequence[int],
    op: CustomOp,
    operands: Sequence[BoxReader],
    results: Sequence[BoxWriter],
) -> object:
    """The operands are the cotangents of the outputs at ``given``, and then the inputs."""

    def zeros(aval: ShapedArray) -> BoxReader:
        array = np.broadcast_to(np.zeros((), aval.dtype), aval.shape)
        return BoxReader(MemorySource(array, "Zeros"), aval.dtype, "a cotangent", op.budget)

    cotangents, inputs, gradients = (
        dict(zip(given, operands)),
        operands[len(given) :],
        dict(zip(wanted, results)),
    )
    d_out = tree.unflatten([cotangents[i] if i in given else zeros(aval) for i, aval in enumerate(outputs)])
    d_inputs = tuple(map(gradients.get, range(len(inputs))))
    return op.backward(d_inputs, d_out, *inputs)  # type: ignore[func-returns-value]
