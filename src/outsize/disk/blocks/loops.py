"""A block operation and its gradient, as loops that slice their inputs and update their result in place."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from outsize.disk.blocks import schedule
from outsize.disk.blocks.schedule import BlockError, Group
from outsize.errors import UnsupportedError
from outsize.storage.boxes import Shape
from outsize.tiling.reductions import accumulator_dtype


def _add_at(total: jax.Array, block: jax.Array, start: Sequence[Any]) -> jax.Array:
    summed = lax.dynamic_slice(total, start, block.shape) + block.astype(total.dtype)
    return lax.dynamic_update_slice(total, summed, start)


def _require_indexable(name: str, shapes: Sequence[Shape]) -> None:
    longest = max((n for shape in shapes for n in shape), default=0)
    if longest - 1 > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise UnsupportedError(
            f"{name} has an axis of {longest:,} elements, which int32 cannot index. "
            'Switch on 64-bit types: jax.config.update("jax_enable_x64", True).'
        )


class Loops:
    """One operation on inputs of given types. ``traced`` are the constructor's arguments that are arrays."""

    def __init__(
        self,
        construct: Callable[..., Any],
        inputs: Any,
        traced: Any,
        block_bytes: int,
        has_own_backward: bool,
    ) -> None:
        op, shapes = construct(**traced), [x.shape for x in inputs]
        self.construct, self.name = construct, type(op).__name__
        self.shape = self._output_shape(op.output_shape(*shapes))
        _require_indexable(self.name, [self.shape, *shapes])
        itemsize = max([4, *(x.dtype.itemsize for x in inputs)])
        self.edge = schedule.choose_edge([self.shape, *shapes], block_bytes // itemsize)
        self.grids = tuple(schedule.grid(shape, self.edge) for shape in shapes)
        self.groups = schedule.groups(self.op(traced).index_map, self.name, [self.shape, *shapes], self.edge)
        self.has_own_backward = has_own_backward
        self.dtype = jnp.result_type(*inputs)
        if self.groups:
            blocks = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(self.groups[0].shapes[1:], inputs)]
            self.dtype = jnp.result_type(*jax.tree.leaves(jax.eval_shape(self._unchecked, traced, blocks)))
        # A sum hands every part the same cotangent. Any other `combine` needs what it had accumulated.
        self.keeps_history = not all(group.is_first or self._is_sum(group, traced) for group in self.groups)

    def op(self, traced: Any) -> Any:
        """An instance of the user's class."""
        op = self.construct(**traced)
        object.__setattr__(op, "grids", self.grids)  # it may be a frozen dataclass
        return op

    def _output_shape(self, returned: Any) -> Shape:
        try:
            shape = tuple(map(operator.index, returned))
        except TypeError:
            shape = (-1,)
        if any(n < 0 for n in shape):
            raise BlockError(f"{self.name}.output_shape returned {returned!r}. Return a tuple of lengths.")
        return shape

    def _is_sum(self, group: Group, traced: Any) -> bool:
        block = jax.ShapeDtypeStruct(group.shapes[0], self.dtype)
        jaxpr = jax.make_jaxpr(functools.partial(self._combine, traced))(block, block).jaxpr
        if [eqn.primitive.name for eqn in jaxpr.eqns] != ["add"]:
            return False
        return {*map(id, jaxpr.eqns[0].invars)} == {*map(id, jaxpr.invars)} and (
            jaxpr.outvars[0] is jaxpr.eqns[0].outvars[0]
        )

    def _checked(self, method: str, block: Any, shape: Shape, dtype: Any) -> jax.Array:
        found = getattr(block, "shape", None)
        if found != shape:
            what = f"a {type(block).__name__}" if found is None else f"a block of shape {found}"
            raise BlockError(
                f"{self.name}.{method} returned {what} where a block of shape {shape} belongs. "
                "Take sizes from the blocks that it is given: those at an edge are smaller."
            )
        is_wider = jnp.issubdtype(block.dtype, jnp.inexact) or not np.can_cast(block.dtype, dtype)
        if is_wider and not jnp.issubdtype(dtype, jnp.inexact):
            raise BlockError(
                f"{self.name}.{method} returned {block.dtype} where {dtype} belongs. "
                "Convert the blocks in forward_block."
            )
        return jnp.asarray(block, dtype)

    def _unchecked(self, traced: Any, blocks: Sequence[Any]) -> Any:
        return self.op(traced).forward_block(*blocks)

    def _part(self, shape: Shape, traced: Any, blocks: Sequence[Any]) -> jax.Array:
        return self._checked("forward_block", self._unchecked(traced, blocks), shape, self.dtype)

    def _combine(self, traced: Any, acc: jax.Array, part: jax.Array) -> jax.Array:
        return self._checked("combine", self.op(traced).combine(acc, part), acc.shape, self.dtype)

    def _total_dtype(self, dtype: Any, position: int) -> Any:
        """In what to sum the blocks of one array. A narrow float would soon stop growing."""
        wide = accumulator_dtype(dtype)
        is_option = position > len(self.grids)  # to whose cotangent every application adds
        return wide if wide != dtype and (is_option or schedule.is_reused(self.groups, position)) else dtype

    def forward(self, inputs: Any, traced: Any, keep: bool = False) -> tuple[jax.Array, list[Any]]:
        """The result and, if asked to keep it, what each application of `combine` started from."""

        def turn(group: Group, result: jax.Array, row: jax.Array) -> tuple[jax.Array, Any]:
            (corner, *starts), (shape, *shapes) = group.starts(row, self.edge), group.shapes
            part = self._part(shape, traced, list(map(lax.dynamic_slice, inputs, starts, shapes)))
            if group.is_first:
                return lax.dynamic_update_slice(result, part.astype(result.dtype), corner), None
            if not self.keeps_history:
                return _add_at(result, part, corner), None
            acc = lax.dynamic_slice(result, corner, shape)
            combined = self._combine(traced, acc, part)
            return lax.dynamic_update_slice(result, combined, corner), acc if keep else None

        dtype = self.dtype if self.keeps_history else self._total_dtype(self.dtype, 0)
        result, history = jnp.zeros(self.shape, dtype), []
        for group in self.groups:
            result, accs = lax.scan(functools.partial(turn, group), result, group.table)
            history.append(accs)
        return result.astype(self.dtype), history

    def _pull_back(self, traced: Any, blocks: list[Any], d_part: jax.Array) -> tuple[Any, Sequence[Any]]:
        """The cotangents of ``traced`` and of the blocks."""
        derived = functools.partial(self._part, d_part.shape)
        if not self.has_own_backward:
            return jax.vjp(derived, traced, blocks)[1](d_part)
        given: Any = self.op(traced).backward_block(d_part, *blocks)
        given = given if isinstance(given, tuple | list) else [given]
        if len(given) != len(blocks):
            raise BlockError(
                f"{self.name}.backward_block returned {len(given)} blocks for {len(blocks)} inputs. "
                "Return one for each, or None for one that has no gradient."
            )
        return traced and jax.vjp(lambda traced: derived(traced, blocks), traced)[1](d_part)[0], given

    def backward(self, residuals: Any, d_result: Any) -> tuple[Any, Any]:
        inputs, traced, history, wanted = residuals
        leaves = jax.tree.leaves((inputs, traced))
        rebuild = functools.partial(jax.tree.unflatten, jax.tree.structure((inputs, traced)))
        if isinstance(d_result, SymbolicZero):
            return rebuild([None] * len(leaves))

        def turn(group: Group, state: Any, scanned: Any) -> tuple[Any, None]:
            (totals, d_accs), (row, acc) = state, scanned
            (corner, *starts), (shape, *shapes) = group.starts(row, self.edge), group.shapes
            blocks = list(map(lax.dynamic_slice, inputs, starts, shapes))
            d_part = lax.dynamic_slice(d_accs if self.keeps_history else d_result, corner, shape)
            d_combine = None
            if acc is not None:
                pull = jax.vjp(self._combine, traced, acc, self._part(shape, traced, blocks))[1]
                d_combine, d_acc, d_part = pull(d_part)
                d_accs = lax.dynamic_update_slice(d_accs, d_acc, corner)
            d_forward, d_blocks = self._pull_back(traced, blocks, d_part)
            totals = dict(totals)
            for i, (d_block, block, start) in enumerate(zip(d_blocks, blocks, starts)):
                if i in totals and d_block is not None:
                    d_block = self._checked("backward_block", d_block, block.shape, block.dtype)
                    totals[i] = _add_at(totals[i], d_block, start)
            for d_traced in (d_forward, d_combine):
                for i, d_leaf in enumerate(jax.tree.leaves(d_traced), len(inputs)):
                    if i in totals:
                        totals[i] += d_leaf.astype(totals[i].dtype)
            return (totals, d_accs), None

        zeros = {i: jnp.zeros(leaves[i].shape, self._total_dtype(leaves[i].dtype, i + 1)) for i in wanted}
        state = zeros, d_result if self.keeps_history else None
        for group, accs in zip(self.groups[::-1], history[::-1]):
            state, _ = lax.scan(functools.partial(turn, group), state, (group.table, accs), reverse=True)
        return rebuild([state[0][i].astype(x.dtype) if i in wanted else None for i, x in enumerate(leaves)])

    def differentiable(self) -> Callable[..., jax.Array]:
        def with_residuals(*primals: Any) -> tuple[jax.Array, Any]:
            leaves, tree = jax.tree.flatten(primals)
            inputs, traced = jax.tree.unflatten(tree, [leaf.value for leaf in leaves])
            # Keys are part of a pytree's structure, so they reach the backward pass as plain integers.
            wanted = {i: None for i, leaf in enumerate(leaves) if leaf.perturbed}
            result, history = self.forward(inputs, traced, self.keeps_history)
            return result, (inputs, traced, history, wanted)

        apply = jax.custom_vjp(lambda inputs, traced: self.forward(inputs, traced)[0])
        apply.defvjp(with_residuals, self.backward, symbolic_zeros=True)
        return apply
