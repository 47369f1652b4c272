"""Compiled kernels, shared by all passes of the same structure."""

import abc
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.planning.costs import Body
from outsize.planning.plan import Pass
from outsize.program.graph import Value
from outsize.running import devices
from outsize.running.emitting import Emitter, State, merge
from outsize.running.recent import Recent
from outsize.tiling.spans import Box

_MOST_CACHED = 512
_LONGEST_NARROW_AXIS = 2**30  # leaves room for the halos and sums of 32-bit positions
# Those that change what a primitive computes without showing in its parameters.
SETTINGS = "jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable"

Loops = tuple[int, ...]


class Kernel:
    """A function of positions, carries and tiles, compiled for the types of these."""

    def __init__(self, function: Callable[..., Any], types: Sequence[Any]) -> None:
        self.index_dtype, self.carry_types = types[0].dtype, types[1]
        self.compiled = jax.jit(function).lower(*types).compile()

    def blank_carries(self) -> list[State]:
        """Stand-ins for the first tile, which takes its carries from its operands."""
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self.carry_types)


class KernelSet(abc.ABC):
    """The kernels of one body: for each size of tile, and for combining the totals over each set of loops."""

    def __init__(self, is_wide: bool) -> None:
        self.is_wide = is_wide  # whether they need 64-bit types
        self._compiled: dict[tuple[int, ...], Kernel] = {}
        self._compiling = threading.Lock()

    @abc.abstractmethod
    def function(self, sizes: tuple[int, ...]) -> tuple[Callable[..., Any], Sequence[Any]]:
        """What computes a tile, and the types of its arguments."""

    @abc.abstractmethod
    def merge(self, loops: Loops, earlier: list[State], later: list[State]) -> list[State]: ...

    def __getitem__(self, sizes: tuple[int, ...]) -> Kernel:
        with self._compiling:
            if sizes not in self._compiled:
                with jax.enable_x64(self.is_wide):
                    self._compiled[sizes] = Kernel(*self.function(sizes))
            return self._compiled[sizes]


class Kernels(KernelSet):
    """Kernels that are traced from a body."""

    def __init__(self, body: Body, block: tuple[int, ...]) -> None:
        self.body, self.block, self.groups = body, block, groups_of(body)
        lengths = [
            n for entry in body.region.entries for v in (*entry.inputs, *entry.node.outputs) for n in v.shape
        ]
        reach = max(0, *lengths, *(entry.tiling.reach // 4 for entry in body.region.entries))
        # Positions are 64-bit where they must be, whatever the types of the program's own values.
        super().__init__(bool(jax.config.jax_enable_x64) or reach > _LONGEST_NARROW_AXIS)
        self._jitted_merge = jax.jit(self._merge, static_argnums=0)

    def function(self, sizes: tuple[int, ...]) -> tuple[Callable[..., Any], Sequence[Any]]:
        body = self.body
        emitter = Emitter(body, sizes, self.block)
        index_dtype = np.int64 if self.is_wide else np.int32
        positions = jax.ShapeDtypeStruct([len(sizes) + len(body.region.scalars)], index_dtype)
        reads = [
            jax.ShapeDtypeStruct([s.size(sizes) for s in box], value.dtype)
            for value, box in body.region.reads
        ]

        def kernel(*operands: Any) -> Any:
            return tuple(emitter(*operands))

        carries = jax.eval_shape(kernel, positions, None, *reads)[2] if body.carriers else []
        return kernel, [positions, carries, *reads]

    def merge(self, loops: Loops, earlier: list[State], later: list[State]) -> list[State]:
        return self._jitted_merge(loops, earlier, later)

    def _merge(self, loops: Loops, earlier: list[State], later: list[State]) -> list[State]:
        totals = [self.body.totals[i] for i in self.groups[loops]]
        return [merge(self.body, *triple) for triple in zip(totals, earlier, later)]


def groups_of(body: Body) -> dict[Loops, list[int]]:
    """The numbers of the totals over each set of loops."""
    groups: dict[Loops, list[int]] = {}
    for i, total in enumerate(body.totals):
        groups.setdefault(tuple(sorted(total.loops)), []).append(i)
    return groups


_by_structure: Recent[Kernels] = Recent(_MOST_CACHED)
_by_pass: weakref.WeakKeyDictionary[Pass, Kernels] = weakref.WeakKeyDictionary()


def kernels_of(step: Pass) -> Kernels:
    known = _by_pass.get(step)
    if known is None or known.block != step.tiles.block:
        settings = devices.current(), *(getattr(jax.config, name, None) for name in SETTINGS)
        key = _structure(step.body), step.tiles.block, settings
        known = _by_pass[step] = _by_structure.get(key, lambda: Kernels(step.body, step.tiles.block))
    return known


def measure(step: Pass) -> int:
    """The temporary bytes that XLA reports for a pass's full tile."""
    analysis: Any = kernels_of(step)[step.tiles.tile].compiled.memory_analysis()
    return analysis.temp_size_in_bytes


def _structure(body: Body) -> Hashable:
    """Equal for bodies that differ only in which values they work on."""
    numbers: dict[Value, int] = {}

    def name(value: Value) -> Hashable:
        if value.literal is not None:
            return value.dtype, value.literal.tobytes()
        return numbers.setdefault(value, len(numbers)), value.shape, value.dtype

    def spans(box: Box) -> Hashable:
        return tuple((*span[:4], tuple((name(v), factor) for v, factor in span.terms)) for span in box)

    def pieces(pairs: Sequence[tuple[Value, Box]]) -> Hashable:
        return tuple((name(value), spans(box)) for value, box in pairs)

    entries = tuple(
        (e.node.signature(), spans(e.cell), *map(name, (*e.inputs, *e.node.outputs)))
        for e in body.region.entries
    )
    return body.extents, entries, pieces(body.region.reads), pieces(body.results), len(body.stores)
