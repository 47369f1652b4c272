"""Evaluating a chain of nodes on one block, with no work along the axes where a value does not vary.

In a block that a mask empties, ``where(mask, q @ k.T, fill)`` is ``fill`` throughout. Its exponential is then
computed once for each row, and the product of that with ``v`` is a product with the mean of ``v``. So the
block costs little, and yet a NaN in ``v``, or a row that is masked throughout, gives what it would in full.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from outsize.ir.graph import Node, Value
from outsize.ir.primitives import ELEMENTWISE
from outsize.tiling.coords import TileCoords
from outsize.tiling.reductions import accumulator_dtype
from outsize.tiling.rules import Domain, State, TileContext, Tiling, tiling_of
from outsize.tiling.spans import Box, Span, loops_of

RELABELLING = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
_BLIND = ELEMENTWISE | RELABELLING | {"dot_general"}  # these do not ask where in the array they are
_IDEMPOTENT = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or"})
# The sums, each with the first of the operands in which it is linear.
_FIRST_LINEAR = {"dot_general": 0, "exp_sum": 2, "reduce_sum": 0}


class Part(NamedTuple):
    """The box of a value that one block needs."""

    value: Value
    box: Box

    @property
    def loops(self) -> frozenset[int]:
        return loops_of(self.box)


class BlockOp(NamedTuple):
    """A node whose factors are each whole, or follow one loop exactly."""

    node: Node
    domain: Domain

    @property
    def tiling(self) -> Tiling:
        return tiling_of(self.node)

    @property
    def operands(self) -> list[Part]:
        return list(map(Part, self.node.inputs, self.tiling.boxes(self.node, self.domain)))

    @property
    def results(self) -> list[Part]:
        return [Part(value, self.tiling.result_box(value, self.domain)) for value in self.node.outputs]


@dataclass(frozen=True)
class BlockCoords(TileCoords):
    """A block of a tile. The last one along a loop is moved back to fit, and so overlaps the one before."""

    fresh: Mapping[int, ArrayLike] = field(default_factory=dict)  # where such loops' new indices start

    def inside(self, shape: Sequence[int], bounds: Iterable[tuple[int, Span, int]]) -> Array | None:
        tests = [
            self.positions(span, shape, axis) >= self.fresh[span.loop]
            for axis, span, _ in bounds
            if span.loop is not None and span.loop in self.fresh
        ]
        return functools.reduce(lax.bitwise_and, tests) if tests else None

    def only(self, loops: frozenset[int]) -> "BlockCoords":
        """Return a block that has a single index along all other loops."""
        sizes = [size if loop in loops else 1 for loop, size in enumerate(self.sizes)]
        return replace(
            self, sizes=sizes, fresh={loop: at for loop, at in self.fresh.items() if loop in loops}
        )


class _Held(NamedTuple):
    array: Array  # of length 1 along the other loops
    varies: frozenset[int]


class Block:
    """The values of one block, computed as they are asked for. ``assumed`` are masks that are uniform."""

    def __init__(
        self,
        makers: Mapping[Part, BlockOp],
        coords: BlockCoords,
        inputs: Mapping[Part, Array],
        assumed: Mapping[Part, bool],
    ) -> None:
        self.makers, self.coords, self.assumed = makers, coords, assumed
        self._held = {part: _Held(array, part.loops) for part, array in inputs.items()}

    def state(self, op: BlockOp) -> State:
        """Return a reduction's state. It has length 1 along the loops where it does not vary."""
        assert op.tiling.reduction
        parts, name = op.operands, op.node.name
        held, loops, count = list(map(self._get, parts)), loops_of(op.domain), None
        if name in _IDEMPOTENT:
            loops = held[0].varies
        elif name in _FIRST_LINEAR and all(jnp.issubdtype(p.value.dtype, jnp.floating) for p in parts):
            loops = frozenset().union(*(operand.varies for operand in held))
            for loop in sorted(loops_of(op.domain) - op.results[0].loops):
                varying = [i for i, operand in enumerate(held) if loop in operand.varies]
                if len(varying) > 1 or any(i < _FIRST_LINEAR[name] for i in varying):
                    continue
                length = self._length(loop)
                for i in varying:
                    held[i] = self._mean(parts[i], held[i], loop, length)
                loops, count = loops - {loop}, length if count is None else count * length
        total, *rest = op.tiling.reduction.partial(*self._arguments(op, held, loops))
        return [total if count is None else total * count.astype(total.dtype), *rest]

    def _length(self, loop: int) -> Array:
        start = self.coords.offsets[loop]
        length = start + self.coords.sizes[loop] - self.coords.fresh.get(loop, start)
        return jnp.asarray(length, jnp.float32)

    def _mean(self, part: Part, held: _Held, loop: int, length: Array) -> _Held:
        """Dividing first keeps a sum from overflowing, which a weight of 0 would turn into NaN."""
        axis = [span.loop for span in part.box].index(loop)
        dtype, bounds = accumulator_dtype(part.value.dtype), [(axis, part.box[axis], part.value.shape[axis])]
        shares = self.coords.masked(held.array.astype(dtype) * (1 / length.astype(dtype)), bounds, 0)
        return _Held(shares.sum(axis, keepdims=True).astype(part.value.dtype), held.varies - {loop})

    def _get(self, part: Part) -> _Held:
        if part.value.literal is not None:
            return _Held(jnp.asarray(part.value.literal), frozenset())
        if part not in self._held:
            self._held[part] = self._compute(self.makers[part])
        return self._held[part]

    def _compute(self, op: BlockOp) -> _Held:
        parts = op.operands
        if op.node.name == "select_n" and parts[0] in self.assumed:
            return self._get(parts[1 + self.assumed[parts[0]]])
        held, loops = list(map(self._get, parts)), loops_of(op.domain)
        if op.node.name in _BLIND:
            loops = frozenset().union(*(operand.varies for operand in held))
        return _Held(op.tiling.emit(*self._arguments(op, held, loops))[0], loops)

    def _arguments(
        self, op: BlockOp, held: Sequence[_Held], loops: frozenset[int]
    ) -> tuple[TileContext, *tuple[Array, ...]]:
        coords, boxes = self.coords.only(loops), [part.box for part in op.operands]
        arrays = [jnp.broadcast_to(operand.array, coords.shape(box)) for operand, box in zip(held, boxes)]
        return TileContext(coords, op.node, op.tiling, op.domain, boxes), *arrays
