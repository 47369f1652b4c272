"""Reductions of an array that is never held: it is computed in cache-sized blocks from far smaller ones.

To the planner, a sweep over the scores of attention looks like a product of queries, keys and values. Its
tiles can be as large as those allow, since only one block of scores exists at a time.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from outsize.ir.graph import Node, Value
from outsize.ir.primitives import internal_primitive
from outsize.tiling.blocks import Block, BlockCoords, BlockOp, Part
from outsize.tiling.intervals import bounds_of
from outsize.tiling.rules import Factor, Flow, Kind, Reduction, State, TileContext, Tiling, rule
from outsize.tiling.spans import Box, loops_of

LONGEST_SWEEP = 4  # the seconds that one tile should take at most
_ALIGNMENT = 16  # elements of the longest vector register


class Gate(NamedTuple):
    """A mask, and the value that spares work if it has that throughout a block."""

    mask: Part
    closed: bool


class Sweep:
    """Loops, the ``ops`` that compute a block from the ``inputs``, and the ``reductions`` of that block."""

    def __init__(
        self,
        extents: Sequence[int],
        inputs: Sequence[Part],
        ops: Sequence[BlockOp],
        reductions: Sequence[BlockOp],
        gates: Sequence[Gate],
        block: Sequence[int],
    ) -> None:
        self.extents, self.inputs, self.ops, self.reductions = tuple(extents), inputs, ops, reductions
        self.gates, self.block = gates, tuple(block)
        self.makers = {op.results[0]: op for op in ops}
        self.results = [part for op in reductions for part in op.results]

    @property
    def cost(self) -> float:
        """The operations for each element, if no block is skipped."""

        def work(op: BlockOp) -> float:
            spans = [span for i, span in enumerate(op.domain) if i not in op.tiling.free_factors]
            return op.tiling.cost * math.prod(span.size(self.block) for span in spans)

        return sum(map(work, (*self.ops, *self.reductions))) / math.prod(self.block)

    @functools.cached_property
    def structure(self) -> Hashable:
        """A key that is equal for sweeps that compute alike, so that identical layers compile once."""
        numbers: dict[Value, int] = {}

        def name(part: Part) -> Hashable:
            value = part.value
            known = (
                numbers.setdefault(value, len(numbers)) if value.literal is None else value.literal.tobytes()
            )
            return known, repr(value), part.box

        inputs = tuple(map(name, self.inputs))
        ops = tuple(
            (op.node.signature(), *map(name, (*op.operands, *op.results)))
            for op in (*self.ops, *self.reductions)
        )
        gates = tuple((name(gate.mask), gate.closed) for gate in self.gates)
        return inputs, ops, len(self.ops), gates, self.block

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sweep) and self.structure == other.structure

    def __hash__(self) -> int:
        return hash((self.extents, self.block, len(self.ops)))

    def __repr__(self) -> str:
        return f"Sweep{self.structure}"  # a checkpoint knows the plan by this


def block_bytes(inputs: Sequence[Part], ops: Sequence[BlockOp], block: Sequence[int]) -> int:
    """Return an estimate of what one block holds: its inputs, its results, and its largest intermediates."""

    def nbytes(part: Part) -> int:
        return math.prod(span.size(block) for span in part.box) * max(part.value.dtype.itemsize, 4)

    made = [nbytes(part) for op in ops for part in op.results]
    totals = sum(nbytes(part) for op in ops for part in op.results if part.loops != loops_of(op.domain))
    return sum(map(nbytes, inputs)) + 2 * totals + 3 * max(made)


def _types(*_: ShapedArray, sweep: Sweep) -> list[ShapedArray]:
    return [ShapedArray(value.shape, value.dtype) for value, _ in sweep.results]


sweep_p = internal_primitive("sweep", _types, several=True)


def _even_block(length: int, most: int) -> int:
    """Return the size of the fewest blocks that cover a length with little overlap."""
    size = -(-length // -(-length // most))
    return min(-(-size // _ALIGNMENT) * _ALIGNMENT, most, length) if size > _ALIGNMENT else size


def _block_states(sweep: Sweep, coords: BlockCoords, arrays: Sequence[Array]) -> list[State]:
    inputs = dict(zip(sweep.inputs, arrays))

    def states(assumed: dict[Part, bool]) -> list[State]:
        block = Block(sweep.makers, coords, inputs, assumed)
        return [
            [jnp.broadcast_to(x, coords.shape(box)) for x, box in _with_boxes(op, block.state(op))]
            for op in sweep.reductions
        ]

    choice = jnp.asarray(0)
    for number, (mask, closed) in enumerate(sweep.gates, 1):
        low, high = bounds_of(mask, sweep.makers, coords, inputs)
        choice = jnp.where(low if closed else ~high, number, choice)
    cases = [{}, *({mask: closed} for mask, closed in sweep.gates)]
    return lax.switch(choice, [functools.partial(states, assumed) for assumed in cases])


def _with_boxes(op: BlockOp, state: State) -> Iterator[tuple[Array, Box]]:
    """Pair the arrays of a state with their boxes. One that is no result is a scalar, or like the last."""
    results = op.results
    for i, array in enumerate(state):
        yield array, results[min(i, len(results) - 1)].box if array.ndim else ()


def _tile_states(sweep: Sweep, tile: TileContext, operands: Sequence[Array]) -> list[State]:
    """Return the state of each reduction over a tile."""
    index_dtype, lengths = tile.coords.index_dtype, tile.coords.shape(tile.domain)
    origins = [tile.coords.start(span) for span in tile.domain]
    sizes = list(map(_even_block, lengths, sweep.block))
    counts = [-(-length // size) for length, size in zip(lengths, sizes)]

    def corner(box: Box, starts: Sequence[Array]) -> list[Array]:
        return [jnp.zeros((), index_dtype) if span.loop is None else starts[span.loop] for span in box]

    @functools.partial(jax.jit, inline=True)
    def block(indices: Sequence[Array]) -> list[State]:
        coords, starts = locate(indices)
        arrays = [
            lax.dynamic_slice(x, corner(box, starts), coords.shape(box), allow_negative_indices=False)
            for x, (_, box) in zip(operands, sweep.inputs)
        ]
        return _block_states(sweep, coords, arrays)

    def locate(indices: Sequence[Array]) -> tuple[BlockCoords, list[Array]]:
        starts = [jnp.minimum(i * size, length - size) for i, size, length in zip(indices, sizes, lengths)]
        ragged = [loop for loop, size in enumerate(sizes) if lengths[loop] % size]
        fresh = {loop: origins[loop] + indices[loop] * sizes[loop] for loop in ragged}
        offsets = [origin + start for origin, start in zip(origins, starts)]
        return BlockCoords(sweep.extents, sizes, offsets, {}, tile.coords.zero, fresh), starts

    def absorb(op: BlockOp, totals: State, made: State, indices: Sequence[Array]) -> State:
        assert op.tiling.reduction
        coords, starts = locate(indices)
        boxes = [box for _, box in _with_boxes(op, made)]
        before = [
            lax.dynamic_slice(total, corner(box, starts), x.shape, allow_negative_indices=False)
            for total, box, x in zip(totals, boxes, made)
        ]
        is_first = sum(i for loop, i in enumerate(indices) if loop not in op.results[0].loops) == 0
        after = []
        for total, box, old, new, merged in zip(
            totals, boxes, before, made, op.tiling.reduction.merge(before, made)
        ):
            new = lax.select(is_first, new, merged)
            fresh = coords.inside(new.shape, [(axis, span, 0) for axis, span in enumerate(box)])
            new = new if fresh is None else lax.select(fresh, new, old)
            after.append(
                lax.dynamic_update_slice(total, new, corner(box, starts), allow_negative_indices=False)
            )
        return after

    def step(number: Array, totals: list[State]) -> list[State]:
        indices: list[Array] = []
        for count in reversed(counts):
            indices.insert(0, lax.rem(number, jnp.asarray(count, index_dtype)))
            number = lax.div(number, jnp.asarray(count, index_dtype))
        return [absorb(*triple, indices) for triple in zip(sweep.reductions, totals, block(indices))]

    first = [jnp.zeros((), index_dtype)] * len(counts)
    if math.prod(counts) == 1:
        return block(first)
    blank = [
        [jnp.zeros([span.size(lengths) for span in box], x.dtype) for x, box in _with_boxes(op, state)]
        for op, state in zip(sweep.reductions, block.eval_shape(first))
    ]
    return lax.fori_loop(first[0], jnp.asarray(math.prod(counts), index_dtype), step, blank)


def _state_lengths(sweep: Sweep) -> list[int]:
    def states(*arrays: Array) -> list[State]:
        block = Block(sweep.makers, coords, dict(zip(sweep.inputs, arrays)), {})
        return list(map(block.state, sweep.reductions))

    coords = BlockCoords(sweep.extents, sweep.block, [0] * len(sweep.block), {}, jnp.zeros((), int))
    types = [jax.ShapeDtypeStruct(coords.shape(box), value.dtype) for value, box in sweep.inputs]
    return list(map(len, jax.eval_shape(states, *types)))


@rule("sweep")
def swept(node: Node) -> Tiling:
    sweep: Sweep = node.params["sweep"]
    ops, counts = [*sweep.ops, *sweep.reductions], [len(op.results) for op in sweep.reductions]
    reductions = [op.tiling.reduction for op in sweep.reductions if op.tiling.reduction]
    lengths = functools.cache(functools.partial(_state_lengths, sweep))

    def joined(states: Sequence[State]) -> State:
        results = [x for state, count in zip(states, counts) for x in state[:count]]
        return results + [x for state, count in zip(states, counts) for x in state[count:]]

    def parted(state: State) -> list[State]:
        results, others = iter(state), iter(state[len(node.outputs) :])
        return [
            [next(results if i < count else others) for i in range(length)]
            for count, length in zip(counts, lengths())
        ]

    def partial(tile: TileContext, *operands: Array) -> State:
        return joined(_tile_states(sweep, tile, operands))

    def merge(lower: State, higher: State) -> State:
        return joined([each.merge(a, b) for each, a, b in zip(reductions, parted(lower), parted(higher))])

    def emit(tile: TileContext, *operands: Array) -> list[Array]:
        return [x.astype(value.dtype) for x, value in zip(partial(tile, *operands), node.outputs)]

    def kind(loop: int) -> Kind:
        kept = {loop in part.loops for part in sweep.results}
        return Kind.WHOLE if len(kept) > 1 else Kind.PARALLEL if True in kept else Kind.REDUCED

    decides = any(
        op.tiling.flow is Flow.JUMPS and any(jnp.issubdtype(v.dtype, jnp.inexact) for v in op.node.inputs)
        for op in sweep.ops
    )
    return Tiling(
        [Factor(extent, kind(loop)) for loop, extent in enumerate(sweep.extents)],
        [[span.loop for span in box] for _, box in sweep.inputs],
        [[span.loop for span in box] for _, box in sweep.results],
        emit,
        Reduction(partial, merge, max(each.state_size for each in reductions)),
        cost=sweep.cost,
        fixed_bytes=block_bytes(sweep.inputs, ops, sweep.block),
        max_index=max(op.tiling.max_index for op in ops),
        flow=Flow.BRANCHES if decides else Flow.SUMS,
        maskable=False,
    )
