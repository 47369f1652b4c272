"""The JAX function that computes one tile of a pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from outsize.planning.costs import Body, Total
from outsize.planning.pulling import Entry
from outsize.program.graph import Value
from outsize.tiling.rules import Tile
from outsize.tiling.site import Site
from outsize.tiling.spans import Box, Span, loops_of, whole

State = list[Array]
Tiles = dict[Value, list[tuple[Box, Array]]]


class Outcome(NamedTuple):
    """What a tile gives: an array for each store, a state for each total, and the carries."""

    stores: list[Array]
    states: list[State]
    carries: list[State]


def runs_backwards(body: Body) -> bool:
    return any(entry.tiling.carry and entry.tiling.carry.reverse for entry in body.carriers)


def merge(body: Body, total: Total, earlier: State, later: State) -> State:
    """Combine the states of tiles that ran one after the other."""
    reduction = total.entry.tiling.reduction
    if reduction is None:  # the last carry
        return later
    is_reversed = runs_backwards(body) and len(body.extents) - 1 in total.loops
    return reduction.merge(later, earlier) if is_reversed else reduction.merge(earlier, later)


def _either(condition: Any, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), first, second)


class Emitter:
    """Traces a body at one size of tile, a block at a time if ``block`` is smaller."""

    def __init__(self, body: Body, sizes: Sequence[int], block: Sequence[int]) -> None:
        self.body, self.sizes = body, tuple(sizes)
        self.blocked = next(((loop, b) for loop, (b, t) in enumerate(zip(block, sizes)) if 2 * b <= t), None)

    def __call__(self, positions: Array, carries: list[State] | None, *reads: Array) -> Outcome:
        """``positions`` holds the loops' offsets and then the scalars that move spans."""
        body, count = self.body, len(self.sizes)
        scalars = {value: positions[count + i] for i, value in enumerate(body.region.scalars)}
        site = Site(body.extents, self.sizes, [positions[loop] for loop in range(count)], scalars)
        tiles: Tiles = defaultdict(list)
        for (value, box), array in zip(body.region.reads, reads, strict=True):
            tiles[value].append((box, array))
        if self.blocked is None:
            return self._compute(site, tiles, body.region.entries, carries)
        return self._in_blocks(site, tiles, carries, *self.blocked)

    def _compute(
        self, site: Site, tiles: Tiles, entries: Iterable[Entry], carries: list[State] | None
    ) -> Outcome:
        states, new_carries = self._emit(site, tiles, entries, carries)
        stores = [_fetch(site, tiles, value, box) for value, box in self.body.stores]
        return Outcome(stores, [states[total.entry.node] for total in self.body.totals], new_carries)

    def _emit(
        self, site: Site, tiles: Tiles, entries: Iterable[Entry], carries: list[State] | None
    ) -> tuple[dict[Any, State], list[State]]:
        states: dict[Any, State] = {}
        new_carries: list[State] = []
        for entry in entries:
            node, tiling = entry.node, entry.tiling
            tile = Tile(site, node, tiling, entry.cell, entry.boxes)
            operands = [_fetch(site, tiles, value, box) for value, box in zip(entry.inputs, entry.boxes)]
            if tiling.reduction and entry.is_reduced:
                states[node] = tiling.reduction.partial(tile, *operands)
                continue
            if tiling.carry and entry.is_carried:
                carry = tiling.carry.initial(tile, *operands)
                if carries is not None:
                    edge = site.extents[-1] - site.sizes[-1] if tiling.carry.reverse else 0
                    carry = _either(site.offsets[-1] == edge, carry, carries[len(new_carries)])
                states[node], results = tiling.carry.step(tile, carry, *operands)
                new_carries.append(states[node])
            else:
                results = tiling.emit(tile, *operands)
            for value, array in zip(node.outputs, results, strict=True):
                box = entry.box(value)
                assert (array.shape, array.dtype) == (site.shape(box), value.dtype), (
                    f"{node.name} gave {array}"
                )
                tiles[value].append((box, array))
        return states, new_carries

    def _in_blocks(
        self, site: Site, tiles: Tiles, carries: list[State] | None, loop: int, size: int
    ) -> Outcome:
        body, length = self.body, self.sizes[loop]
        moving = [entry for entry in body.region.entries if loop in loops_of(entry.cell)]
        self._emit(site, tiles, (e for e in body.region.entries if loop not in loops_of(e.cell)), None)

        def within(inner: Site, box: Box) -> list[Any]:
            return [
                jnp.asarray(inner.start(s) - site.start(s) if s.loop == loop else 0, site.index_dtype)
                for s in box
            ]

        def block(first: Any, carries: list[State] | None, size: int) -> tuple[Outcome, list[list[Any]]]:
            sizes, offsets = list(site.sizes), list(site.offsets)
            sizes[loop], offsets[loop] = size, offsets[loop] + first
            inner = Site(site.extents, sizes, offsets, site.scalars)
            parts: Tiles = defaultdict(list)
            for value, held in tiles.items():
                for box, array in held:
                    if loop in loops_of(box):
                        array = _block_of(array, within(inner, box), inner.shape(box))
                    parts[value].append((box, array))
            return self._compute(inner, parts, moving, carries), [
                within(inner, box) for _, box in body.stores
            ]

        traced_once = jax.jit(block, static_argnums=2, inline=True)

        def advance(done: Outcome, first: Any, size: int, is_first: Any) -> Outcome:
            made, corners = traced_once(jnp.asarray(first, site.index_dtype), done.carries, size)
            stores = [
                lax.dynamic_update_slice(whole, part, corner, allow_negative_indices=False)
                for whole, part, corner in zip(done.stores, made.stores, corners)
            ]
            merged = [merge(body, *triple) for triple in zip(body.totals, done.states, made.states)]
            return Outcome(stores, _either(is_first, made.states, merged), made.carries)

        count, rest = divmod(length, size)
        backwards = runs_backwards(body)
        like = traced_once.eval_shape(jnp.zeros((), site.index_dtype), carries, size)[0]
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like)
        stores = [lax.empty(site.shape(box), value.dtype) for value, box in body.stores]
        done = Outcome(stores, blank.states, carries or blank.carries)
        if rest and backwards:
            done = advance(done, count * size, rest, True)

        def turn(i: Array, done: Outcome) -> Outcome:
            return advance(
                done, (count - 1 - i if backwards else i) * size, size, (i == 0) & (not (rest and backwards))
            )

        done = lax.fori_loop(0, count, turn, done)
        return advance(done, count * size, rest, False) if rest and not backwards else done


def _block_of(tile: Array, start: Sequence[Any], shape: Sequence[int]) -> Array:
    if tile.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2):  # XLA would convert these to slice them
        block = _block_of(lax.bitcast_convert_type(tile, jnp.uint8), start, shape)
        return lax.bitcast_convert_type(block, tile.dtype)
    return lax.dynamic_slice(tile, start, shape, allow_negative_indices=False)


def _fetch(site: Site, tiles: Tiles, value: Value, box: Box) -> Any:
    """A box of a value, out of a tile that has been read or computed."""
    if value.literal is not None:
        return jnp.asarray(value.literal)

    def serves(have: Span, want: Span, length: int) -> bool:
        return have.holds(want.clipped(length))

    for have, array in tiles[value]:
        if all(map(serves, have, box, value.shape)):
            return site.crop(array, have, box)
    for have, array in tiles[value]:  # an axis that had to be computed whole
        if all(serves(h, w, n) or h == whole(n) for h, w, n in zip(have, box, value.shape)):
            return site.crop(array, have, box)
    raise AssertionError(f"no tile of {value} holds {box}")
