"""Kernels that XLA compiles, shared by all passes of the same structure."""

import abc
import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.caching import Recent
from outsize.ir import compat
from outsize.ir.graph import Node, Value, needs_x64
from outsize.ir.primitives import result_p
from outsize.planner.cost import LoopIndices, LoopNest
from outsize.planner.plan import Pass
from outsize.runtime import devices
from outsize.runtime.codegen import Emitter, merge
from outsize.runtime.grid import Point
from outsize.runtime.kernels.base import Kernel, KernelSet, Tile
from outsize.tiling.rules import State
from outsize.tiling.spans import Box

_MOST_CACHED = 512
_LONGEST_NARROW_AXIS = 2**30  # leaves room for the halos and sums of 32-bit positions
# Those that change what a primitive computes without showing in its parameters.
SETTINGS = "jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable"

Traceable = tuple[Callable[..., Any], Sequence[Any]]  # a JAX function, and pytrees of its arguments' types


_CACHED_FROM, _JAX_DEFAULT = "jax_persistent_cache_min_compile_time_secs", 1.0


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compile a kernel, through JAX's persistent cache if there is one.

    By default that keeps only what took a second to compile, and a plan is many kernels that each take less.
    """
    with contextlib.ExitStack() as afterwards:
        if jax.config.jax_compilation_cache_dir and getattr(jax.config, _CACHED_FROM) == _JAX_DEFAULT:
            afterwards.callback(jax.config.update, _CACHED_FROM, _JAX_DEFAULT)
            jax.config.update(_CACHED_FROM, 0.0)
        return lowered.compile(compat.compiler_options())


class CompiledKernel(Kernel):
    def __init__(self, function: Callable[..., Any], types: Sequence[Any]) -> None:
        self._index_dtype, self._carry_types, self.has_carries = types[0].dtype, types[1], bool(types[1])
        self._executable = compiled(jax.jit(function).lower(*types))

    @property
    def temporary_bytes(self) -> int:  # type: ignore[override]
        analysis: Any = self._executable.memory_analysis()
        return analysis.temp_size_in_bytes

    def __call__(
        self, positions: Sequence[int], carries: list[State] | None, *tiles: Tile
    ) -> tuple[Sequence[Tile], list[State], list[State]]:
        if carries is None:  # the first tile takes its carries from its operands, and ignores these
            carries = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self._carry_types)
        return jax.block_until_ready(
            self._executable(np.array([*positions, 0], self._index_dtype), carries, *tiles)
        )


class CompiledKernels(KernelSet):
    """Kernels that are compiled from JAX functions, each at its first use."""

    runs_on_device = True

    def __init__(self, is_wide: bool) -> None:
        self.is_wide = is_wide
        self._compiled: dict[Point, Kernel] = {}
        self._compiling = threading.Lock()

    @abc.abstractmethod
    def function(self, sizes: Point) -> Traceable: ...

    def __getitem__(self, sizes: Point) -> Kernel:
        with self._compiling:
            if sizes not in self._compiled:
                with jax.enable_x64(self.is_wide):
                    self._compiled[sizes] = CompiledKernel(*self.function(sizes))
            return self._compiled[sizes]


class TracedKernels(CompiledKernels):
    """Kernels whose functions come from the tiling rules of a loop nest."""

    def __init__(self, nest: LoopNest, block: Point) -> None:
        self.nest, self.block, self.groups = nest, block, nest.groups
        values = [value for op in nest.body.ops for value in (*op.inputs, *op.node.outputs)]
        counts_far = any(op.tiling.max_index // 4 > _LONGEST_NARROW_AXIS for op in nest.body.ops)
        # Positions are 64-bit where they must be, whatever the types of the program's own values.
        super().__init__(counts_far or needs_x64(values, _LONGEST_NARROW_AXIS))
        self._jitted_merge = jax.jit(self._merge, static_argnums=0)

    def function(self, sizes: Point) -> Traceable:
        nest = self.nest
        emitter = Emitter(nest, sizes, self.block)
        positions = jax.ShapeDtypeStruct(
            [len(sizes) + len(nest.body.scalars) + 1], np.int64 if self.is_wide else np.int32
        )
        reads = [
            jax.ShapeDtypeStruct([s.size(sizes) for s in box], value.dtype) for value, box in nest.body.reads
        ]

        def kernel(*operands: Any) -> tuple[Any, ...]:
            return tuple(emitter(*operands))

        carries = jax.eval_shape(kernel, positions, None, *reads)[2] if nest.carriers else []
        return kernel, [positions, carries, *reads]

    def merge(self, loops: LoopIndices, earlier: list[State], later: list[State]) -> list[State]:
        return self._jitted_merge(loops, earlier, later)

    def _merge(self, loops: LoopIndices, earlier: list[State], later: list[State]) -> list[State]:
        accumulators = [self.nest.accumulators[i] for i in self.groups[loops]]
        return [merge(self.nest, *triple) for triple in zip(accumulators, earlier, later)]


_by_structure: Recent[TracedKernels] = Recent(_MOST_CACHED)


def xla_kernels(step: Pass) -> TracedKernels:
    """Return the kernels of a pass. Identical layers of a network get the same, and so compile once."""
    settings = devices.current(), *(getattr(jax.config, name, None) for name in SETTINGS)
    key = _structure(step.nest), step.tiles.block, settings
    return _by_structure.get(key, lambda: TracedKernels(step.nest, step.tiles.block))


def _structure(nest: LoopNest) -> Hashable:
    """Return a key that is equal for nests that differ only in which values they work on."""
    numbers: dict[Value, int] = {}

    def name(value: Value) -> Hashable:
        if value.literal is not None:
            return value.dtype, value.literal.tobytes()
        return numbers.setdefault(value, len(numbers)), value.shape, value.dtype

    def spans(box: Box) -> Hashable:
        return tuple(
            (*span[:4], span.wrap, tuple((name(v), factor) for v, factor in span.terms)) for span in box
        )

    def accesses(pairs: Sequence[tuple[Value, Box]]) -> Hashable:
        return tuple((name(value), spans(box)) for value, box in pairs)

    def computation(node: Node) -> Hashable:
        return result_p if node.primitive is result_p else node.signature()  # whichever result it gives

    ops = tuple(
        (computation(e.node), e.node.is_pinned, spans(e.domain), *map(name, (*e.inputs, *e.node.outputs)))
        for e in nest.body.ops
    )
    return nest.extents, ops, accesses(nest.body.reads), accesses(nest.results), len(nest.stores)
