"""Kernels as bytes: exported on the client, and compiled once on each worker."""

import hashlib
import itertools
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import export

from outsize.caching import Recent
from outsize.errors import UnsupportedError
from outsize.planner.cost import LoopIndices
from outsize.planner.plan import Pass
from outsize.runtime.kernels import kernels_of
from outsize.runtime.kernels.base import Kernel, KernelSet
from outsize.runtime.kernels.pausing import Leg, PausingKernel, PausingKernels
from outsize.runtime.kernels.xla import CompiledKernels, Traceable, TracedKernels
from outsize.tiling.rules import State

_MOST_CACHED = 512
_CUSTOM_CALL = re.compile(r'custom_call @"?([\w.$]+)')

StateShapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class ExportedKernels:
    """Every kernel that one pass needs."""

    key: str
    is_wide: bool
    tiles: dict[tuple[int, ...], list[Leg]]  # whose code is bytes; most kernels have one
    merges: dict[tuple[LoopIndices, StateShapes], bytes]
    # Custom calls that JAX does not promise to keep, so that only the same version may run them.
    unstable: frozenset[str]


def _shapes(states: list[State]) -> StateShapes:
    return tuple(array.shape for array in jax.tree.leaves(states))


def _types(tree: Any, avals: Sequence[Any]) -> Any:
    return tree.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])


_exported: weakref.WeakKeyDictionary[TracedKernels, dict[Hashable, ExportedKernels]] = (
    weakref.WeakKeyDictionary()
)


def exported_kernels(step: Pass, platform: str) -> ExportedKernels | KernelSet:
    """Return what a worker needs to run a pass. Kernels that are not XLA's go as they are."""
    kernels = kernels_of(step)
    if not isinstance(kernels, TracedKernels):
        return kernels
    known, key = _exported.setdefault(kernels, {}), (step.tiles.tile, platform)
    if key not in known:
        try:
            with jax.enable_x64(kernels.is_wide):
                known[key] = _pack(step, kernels, platform)
        except (NotImplementedError, ValueError, ImportError) as error:
            raise UnsupportedError(
                f"The kernel for {step.source or step.method} cannot be exported to workers: {error}. "
                'Install "outsize[cluster]" if a package is missing, or run this part without cluster=.'
            ) from error
    return known[key]


def _pack(step: Pass, kernels: TracedKernels, platform: str) -> ExportedKernels:
    unstable: set[str] = set()

    def exported(function: Callable[..., Any], *types: Any) -> export.Exported:
        jitted = jax.jit(function)
        try:
            return export.export(jitted, platforms=[platform])(*types)
        except ValueError:
            text = jitted.trace(*types).lower(lowering_platforms=(platform,)).as_text()
            unstable.update(_CUSTOM_CALL.findall(text))
            waived = [export.DisabledSafetyCheck.custom_call(target) for target in sorted(unstable)]
            return export.export(jitted, platforms=[platform], disabled_checks=waived)(*types)

    tiles: dict[tuple[int, ...], list[Leg]] = {}
    merges = {}
    lengths = [
        sorted({size, extent % size or size}) for size, extent in zip(step.tiles.tile, step.nest.extents)
    ]
    for sizes in itertools.product(*lengths):
        legs = kernels.legs(sizes) if isinstance(kernels, PausingKernels) else [Leg(kernels.function(sizes))]
        tiles[sizes] = []
        for leg in legs:
            tile = exported(leg.code[0], *leg.code[1])
            tiles[sizes].append(leg._replace(code=bytes(tile.serialize())))
        _, states, _ = _types(tile.out_tree, tile.out_avals)
        for loops, members in kernels.groups.items():
            group = [states[i] for i in members]
            if (loops, _shapes(group)) not in merges:
                merge = exported(lambda a, b, loops=loops: kernels.merge(loops, a, b), group, group)
                merges[loops, _shapes(group)] = bytes(merge.serialize())
    key = hashlib.sha256(repr((kernels.is_wide, [*tiles], [*merges])).encode())
    for leg in itertools.chain(*tiles.values(), map(Leg, merges.values())):
        key.update(leg.code + repr(leg.fetches).encode())
    return ExportedKernels(key.hexdigest(), kernels.is_wide, tiles, merges, frozenset(unstable))


def load(data: bytes) -> export.Exported:
    loaded = export.deserialize(bytearray(data))
    if "lapack_" in loaded.mlir_module():
        # JAX binds LAPACK when it lowers a call to it; a loaded kernel would call a null pointer.
        jax.jit(jnp.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), jnp.float32))
    return loaded


def _traceable(data: bytes) -> Traceable:
    loaded = load(data)
    return loaded.call, _types(loaded.in_tree, loaded.in_avals)[0]


class Received(CompiledKernels):
    """The kernels that were exported."""

    def __init__(self, exported: ExportedKernels) -> None:
        super().__init__(exported.is_wide)
        self._exported = exported
        self._merges: dict[tuple[LoopIndices, StateShapes], Any] = {}

    def function(self, sizes: tuple[int, ...]) -> Traceable:
        return _traceable(self._exported.tiles[sizes][0].code)

    def __getitem__(self, sizes: tuple[int, ...]) -> Kernel:
        legs = self._exported.tiles[sizes]
        with self._compiling, jax.enable_x64(self.is_wide):
            if len(legs) > 1 and sizes not in self._compiled:
                self._compiled[sizes] = PausingKernel(leg._replace(code=_traceable(leg.code)) for leg in legs)
        return super().__getitem__(sizes)

    def merge(self, loops: LoopIndices, earlier: list[State], later: list[State]) -> list[State]:
        key = loops, _shapes(earlier)
        with self._compiling:
            if key not in self._merges:
                self._merges[key] = (
                    jax.jit(load(self._exported.merges[key]).call).lower(earlier, later).compile()
                )
        return self._merges[key](earlier, later)


_received: Recent[Received] = Recent(_MOST_CACHED)


def receive(exported: ExportedKernels | KernelSet) -> KernelSet:
    if isinstance(exported, KernelSet):
        return exported
    return _received.get(exported.key, lambda: Received(exported))
