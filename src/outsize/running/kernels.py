"""Compiled kernels, shared by all passes of the same structure."""

import collections
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.planning.costs import Body
from outsize.planning.plan import Pass
from outsize.program.graph import Value
from outsize.running.emitting import Emitter, State, merge
from outsize.tiling.spans import Box

_MOST_CACHED = 512
_LONGEST_NARROW_AXIS = 2**30  # leaves room for the halos and sums of 32-bit positions


class Kernel:
    """A body, compiled for one size of tile."""

    def __init__(self, kernels: "Kernels", sizes: tuple[int, ...]) -> None:
        body = kernels.body
        emitter = Emitter(body, sizes, kernels.block)
        positions = jax.ShapeDtypeStruct([len(sizes) + len(body.region.scalars)], kernels.index_dtype)
        reads = [
            jax.ShapeDtypeStruct([s.size(sizes) for s in box], value.dtype)
            for value, box in body.region.reads
        ]

        def kernel(*operands: Any) -> Any:
            return tuple(emitter(*operands))

        with jax.enable_x64(kernels.is_wide):
            self.carry_types = jax.eval_shape(kernel, positions, None, *reads)[2] if body.carriers else []
            self.compiled = jax.jit(kernel).lower(positions, self.carry_types, *reads).compile()

    def blank_carries(self) -> list[State]:
        """Stand-ins for the first tile, which takes its carries from its operands."""
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self.carry_types)


class Kernels:
    """The kernels of one body: for each size of tile, and for combining the totals over each set of loops."""

    def __init__(self, body: Body, block: tuple[int, ...]) -> None:
        self.body, self.block = body, block
        lengths = [
            n for entry in body.region.entries for v in (*entry.inputs, *entry.node.outputs) for n in v.shape
        ]
        reach = max(0, *lengths, *(entry.tiling.reach // 4 for entry in body.region.entries))
        # Positions are 64-bit where they must be, whatever the types of the program's own values.
        self.is_wide = bool(jax.config.jax_enable_x64) or (reach > _LONGEST_NARROW_AXIS and body.has_motion)
        self.index_dtype = np.dtype(np.int64 if self.is_wide else np.int32)
        self.groups: dict[frozenset[int], list[int]] = collections.defaultdict(list)
        for i, total in enumerate(body.totals):
            self.groups[total.loops].append(i)
        self.merge = jax.jit(self._merge, static_argnums=0)
        self._compiled: dict[tuple[int, ...], Kernel] = {}
        self._compiling = threading.Lock()

    def _merge(self, loops: frozenset[int], earlier: list[State], later: list[State]) -> list[State]:
        totals = [self.body.totals[i] for i in self.groups[loops]]
        return [merge(self.body, *triple) for triple in zip(totals, earlier, later)]

    def __getitem__(self, sizes: tuple[int, ...]) -> Kernel:
        with self._compiling:
            if sizes not in self._compiled:
                self._compiled[sizes] = Kernel(self, sizes)
            return self._compiled[sizes]


_by_structure: collections.OrderedDict[Hashable, Kernels] = collections.OrderedDict()
_by_pass: weakref.WeakKeyDictionary[Pass, Kernels] = weakref.WeakKeyDictionary()
_lookup = threading.Lock()


def kernels_of(step: Pass) -> Kernels:
    known = _by_pass.get(step)
    if known is None or known.block != step.tiles.block:
        settings = (
            jax.config.jax_enable_x64,
            jax.config.jax_default_matmul_precision,
            jax.config.jax_default_device,
        )
        key = _structure(step.body), step.tiles.block, settings
        with _lookup:
            known = _by_structure.pop(key, None) or Kernels(step.body, step.tiles.block)
            _by_pass[step] = _by_structure[key] = known
            if len(_by_structure) > _MOST_CACHED:
                _by_structure.popitem(last=False)
    return known


def measure(step: Pass) -> int:
    """The temporary bytes that XLA reports for a pass's full tile."""
    return kernels_of(step)[step.tiles.tile].compiled.memory_analysis().temp_size_in_bytes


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
