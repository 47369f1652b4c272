"""The JAX function that computes one tile of a pass."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from outsize.ir.graph import Node, Value
from outsize.planner.bounds import TileOp
from outsize.planner.cost import Accumulator, LoopNest
from outsize.planner.stages import find_stages
from outsize.tiling.coords import TileCoords
from outsize.tiling.edges import picked
from outsize.tiling.periodic import joined
from outsize.tiling.rules import State, TileContext
from outsize.tiling.spans import Box, Span, loops_of, whole

T = TypeVar("T")
LoadedTiles = dict[Value, list[tuple[Box, Array]]]
Corners = list[list[Array]]


class KernelOutput(NamedTuple):
    """What a tile gives: an array for each store, a state for each accumulator, and the carries."""

    stores: list[Array]
    states: list[State]
    carries: list[State]


def merge(nest: LoopNest, accumulator: Accumulator, earlier: State, later: State) -> State:
    """Combine the states of tiles that ran one after the other."""
    reduction = accumulator.op.tiling.reduction
    if reduction is None:  # the last carry
        return later
    is_reversed = nest.runs_backwards and len(nest.extents) - 1 in accumulator.loops
    return reduction.merge(later, earlier) if is_reversed else reduction.merge(earlier, later)


def _either(condition: ArrayLike, first: T, second: T) -> T:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), first, second)


class Emitter:
    """Traces a nest at one size of tile, a block at a time if ``block`` is smaller."""

    def __init__(self, nest: LoopNest, sizes: Sequence[int], block: Sequence[int]) -> None:
        self.nest, self.sizes, self.stages = nest, tuple(sizes), find_stages(nest.body.ops)
        self.block = tuple(map(min, block, sizes))
        self.blocked = next(((loop, b) for loop, (b, t) in enumerate(zip(block, sizes)) if 2 * b <= t), None)

    def __call__(self, positions: Array, carries: list[State] | None, *reads: Array) -> KernelOutput:
        """``positions`` holds the loops' offsets, the scalars that move spans, and a zero."""
        nest, count = self.nest, len(self.sizes)
        scalars = {value: positions[count + i] for i, value in enumerate(nest.body.scalars)}
        coords = TileCoords(
            nest.extents, self.sizes, [positions[loop] for loop in range(count)], scalars, positions[-1]
        )
        tiles: LoadedTiles = defaultdict(list)
        for (value, box), array in zip(nest.body.reads, reads, strict=True):
            tiles[value].append((box, array))
        if self.stages.ends and self.block != self.sizes and not (nest.accumulators or nest.carriers):
            return self._in_overlapping_blocks(coords, tiles)
        if self.blocked is None:
            return self._compute(coords, tiles, self.stages.ops, carries)
        if nest.accumulators and self.blocked[0] not in nest.accumulators[0].loops:
            return self._side_by_side(coords, tiles, *self.blocked)
        return self._in_blocks(coords, tiles, carries, *self.blocked)

    def _compute(
        self, coords: TileCoords, tiles: LoadedTiles, ops: Iterable[TileOp], carries: list[State] | None
    ) -> KernelOutput:
        states, new_carries = self._emit(coords, tiles, ops, carries)
        stores = [_fetch(coords, tiles, value, box) for value, box in self.nest.stores]
        return KernelOutput(
            stores, [states[accumulator.op.node] for accumulator in self.nest.accumulators], new_carries
        )

    def _emit(
        self, coords: TileCoords, tiles: LoadedTiles, ops: Iterable[TileOp], carries: list[State] | None
    ) -> tuple[dict[Node, State], list[State]]:
        states: dict[Node, State] = {}
        new_carries: list[State] = []
        for op in ops:
            node, tiling = op.node, op.tiling
            tile = TileContext(coords, node, tiling, op.domain, op.boxes)
            operands = [
                picked(coords, self._tile(coords, tiles, value, source), source, box)
                for value, source, box in zip(op.inputs, op.sources, op.boxes)
            ]
            if tiling.reduction and op.is_reduced:
                states[node] = tiling.reduction.partial(tile, *operands)
                continue
            if tiling.carry and op.is_carried:
                carry = tiling.carry.initial(tile, *operands)
                if carries is not None:
                    edge = coords.extents[-1] - coords.sizes[-1] if tiling.carry.reverse else 0
                    carry = _either(coords.offsets[-1] == edge, carry, carries[len(new_carries)])
                states[node], results = tiling.carry.step(tile, carry, *operands)
                new_carries.append(states[node])
            else:
                results = tiling.emit(tile, *operands)
            if node.is_pinned or node in self.stages.ends:  # or XLA may compute it again for each use
                results = lax.optimization_barrier(results)
            for value, array in zip(node.outputs, results, strict=True):
                box = op.box(value)
                assert (array.shape, array.dtype) == (coords.shape(box), value.dtype), (
                    f"{node.name} gave {array}"
                )
                tiles[value].append((box, array))
            if held := self.stages.pads.get(node):
                tiles[held.value].insert(0, (held.box, results[0]))
        return states, new_carries

    def _tile(self, coords: TileCoords, tiles: LoadedTiles, value: Value, box: Box) -> Array:
        """Return a box of a value, which may first have to be joined from its pieces."""
        is_missing = any(span.wrap for span in box) and not any(_holds(have, box) for have, _ in tiles[value])
        if is_missing:
            hull, axes = next(join for join in self.nest.body.joins[value] if _holds(join[0], box))
            array = joined(coords, functools.partial(_fetch, coords, tiles, value), hull, axes)
            # XLA would join them again for each neighbour.
            tiles[value].append((hull, array if hull == box else lax.optimization_barrier(array)))
        return _fetch(coords, tiles, value, box)

    def _block(
        self, coords: TileCoords, tiles: LoadedTiles, loops: Sequence[int]
    ) -> Callable[[Sequence[ArrayLike], Sequence[int], list[State] | None], tuple[KernelOutput, Corners]]:
        """Emit the ops that all blocks along some loops share, and return the function of one block.

        It takes the block's starts and sizes along those loops, and also gives the places of its stores.
        """

        def moves(box: Box) -> bool:
            return not loops_of(box).isdisjoint(loops)

        moving: list[TileOp] = []
        guarded: set[Value] = set()  # thin values that each block takes from its own rows
        for op in self.stages.ops:
            if not moves(op.domain) and (guarded.intersection(op.inputs) or any(map(moves, op.sources))):
                guarded.update(op.node.outputs)
            if moves(op.domain) or guarded.intersection(op.node.outputs):
                moving.append(op)
            else:
                self._emit(coords, tiles, [op], None)

        def block(
            firsts: Sequence[ArrayLike], lengths: Sequence[int], carries: list[State] | None
        ) -> tuple[KernelOutput, Corners]:
            sizes, offsets = list(coords.sizes), list(coords.offsets)
            for loop, first, length in zip(loops, firsts, lengths):
                sizes[loop], offsets[loop] = length, offsets[loop] + first
            inner = TileCoords(coords.extents, sizes, offsets, coords.scalars, coords.zero)

            def corner(box: Box) -> list[Array]:
                starts = (inner.start(s) - coords.start(s) if s.loop in loops else 0 for s in box)
                return [jnp.asarray(start, coords.index_dtype) for start in starts]

            parts: LoadedTiles = defaultdict(list)
            for value, held in tiles.items():
                for box, array in held:
                    parts[value].append(
                        (box, _block_of(array, corner(box), inner.shape(box)) if moves(box) else array)
                    )
            return self._compute(inner, parts, moving, carries), [corner(box) for _, box in self.nest.stores]

        return block

    def _in_overlapping_blocks(self, coords: TileCoords, tiles: LoadedTiles) -> KernelOutput:
        """Run blocks along several loops. The last along each moves back, so that all have one size."""
        loops = [loop for loop, size in enumerate(self.block) if size < self.sizes[loop]]
        block, lengths = self._block(coords, tiles, loops), [self.block[loop] for loop in loops]
        counts = [-(-self.sizes[loop] // self.block[loop]) for loop in loops]

        def turn(i: Array, stores: list[Array]) -> list[Array]:
            places = zip(loops, lengths, jnp.unravel_index(i, counts))
            made, corners = block(
                [jnp.minimum(j * n, self.sizes[loop] - n) for loop, n, j in places], lengths, None
            )
            return list(map(_with_block, stores, made.stores, corners))

        stores = [lax.empty(coords.shape(box), value.dtype) for value, box in self.nest.stores]
        return KernelOutput(lax.fori_loop(0, math.prod(counts), turn, stores), [], [])

    def _side_by_side(self, coords: TileCoords, tiles: LoadedTiles, loop: int, size: int) -> KernelOutput:
        """Run blocks along a loop that nothing is reduced along, so each has its own part of the states."""
        block, length = self._block(coords, tiles, [loop]), self.sizes[loop]
        like = jax.eval_shape(lambda: block([0], [length], None)[0])

        def turn(i: Array, done: KernelOutput) -> KernelOutput:
            first = jnp.minimum(i * size, length - size)  # the last moves back, so that all have one size
            made, corners = block([first], [size], None)

            def placed(whole: Array, part: Array) -> Array:
                starts = [first * ((n - m) // (length - size)) for n, m in zip(whole.shape, part.shape)]
                return _with_block(whole, part, starts)

            stores = list(map(_with_block, done.stores, made.stores, corners))
            return KernelOutput(stores, jax.tree.map(placed, done.states, made.states), [])

        blank = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), like)
        return lax.fori_loop(0, -(-length // size), turn, blank)

    def _in_blocks(
        self, coords: TileCoords, tiles: LoadedTiles, carries: list[State] | None, loop: int, size: int
    ) -> KernelOutput:
        nest, length, along = self.nest, self.sizes[loop], self._block(coords, tiles, [loop])

        def block(first: ArrayLike, carries: list[State] | None, size: int) -> tuple[KernelOutput, Corners]:
            return along([first], [size], carries)

        traced_once = jax.jit(block, static_argnums=2, inline=True)

        def advance(done: KernelOutput, first: ArrayLike, size: int, is_first: ArrayLike) -> KernelOutput:
            made, corners = traced_once(jnp.asarray(first, coords.index_dtype), done.carries, size)
            stores = list(map(_with_block, done.stores, made.stores, corners))
            merged = [merge(nest, *triple) for triple in zip(nest.accumulators, done.states, made.states)]
            return KernelOutput(stores, _either(is_first, made.states, merged), made.carries)

        count, rest = divmod(length, size)
        backwards = nest.runs_backwards
        like = traced_once.eval_shape(jnp.zeros((), coords.index_dtype), carries, size)[0]
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like)
        stores = [lax.empty(coords.shape(box), value.dtype) for value, box in nest.stores]
        done = KernelOutput(stores, blank.states, carries or blank.carries)
        if rest and backwards:
            done = advance(done, count * size, rest, True)

        def turn(i: Array, done: KernelOutput) -> KernelOutput:
            return advance(
                done, (count - 1 - i if backwards else i) * size, size, (i == 0) & (not (rest and backwards))
            )

        done = lax.fori_loop(0, count, turn, done)
        return advance(done, count * size, rest, False) if rest and not backwards else done


def _with_block(tile: Array, block: Array, corner: Sequence[Array]) -> Array:
    return lax.dynamic_update_slice(tile, block, corner, allow_negative_indices=False)


def _block_of(tile: Array, start: Sequence[Array], shape: Sequence[int]) -> Array:
    if tile.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2):  # XLA would convert these to slice them
        block = _block_of(lax.bitcast_convert_type(tile, jnp.uint8), start, shape)
        return lax.bitcast_convert_type(block, tile.dtype)
    return lax.dynamic_slice(tile, start, shape, allow_negative_indices=False)


def _holds(have: Box, want: Box) -> bool:
    return all(map(Span.holds, have, want))


def _fetch(coords: TileCoords, tiles: LoadedTiles, value: Value, box: Box) -> Array:
    """A box of a value, out of a tile that has been read or computed."""
    if value.literal is not None:
        return jnp.asarray(value.literal)

    def serves(have: Span, want: Span, length: int) -> bool:
        return have.holds(want.clipped(length))

    for have, array in tiles[value]:
        if all(map(serves, have, box, value.shape)):
            return coords.crop(array, have, box)
    for have, array in tiles[value]:  # an axis that had to be computed whole
        if all(serves(h, w, n) or (h == whole(n) and not w.wrap) for h, w, n in zip(have, box, value.shape)):
            return coords.crop(array, have, box)
    raise AssertionError(f"no tile of {value} holds {box}")
