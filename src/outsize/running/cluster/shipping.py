"""Kernels as bytes: exported on the client, and compiled once on each worker."""

import hashlib
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import export

from outsize.errors import UnsupportedError
from outsize.planning.plan import Pass
from outsize.running.emitting import State
from outsize.running.kernels import Kernels, KernelSet, Loops, kernels_of
from outsize.running.recent import Recent

_MOST_CACHED = 512
_CUSTOM_CALL = re.compile(r'custom_call @"?([\w.$]+)')

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Shipment:
    """Every kernel that one pass needs."""

    key: str
    is_wide: bool
    tiles: dict[tuple[int, ...], bytes]
    merges: dict[tuple[Loops, Shapes], bytes]
    # Custom calls that JAX does not promise to keep, so that only the same version may run them.
    unstable: frozenset[str]


def _shapes(states: list[State]) -> Shapes:
    return tuple(array.shape for array in jax.tree.leaves(states))


def _types(tree: Any, avals: Sequence[Any]) -> Any:
    return tree.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])


_shipments: weakref.WeakKeyDictionary[Kernels, dict[Any, Shipment]] = weakref.WeakKeyDictionary()


def shipment_of(step: Pass, platform: str) -> Shipment:
    kernels = kernels_of(step)
    known, key = _shipments.setdefault(kernels, {}), (step.tiles.tile, platform)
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


def _pack(step: Pass, kernels: Kernels, platform: str) -> Shipment:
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

    tiles, merges = {}, {}
    lengths = [
        sorted({size, extent % size or size}) for size, extent in zip(step.tiles.tile, step.body.extents)
    ]
    for sizes in itertools.product(*lengths):
        function, types = kernels.function(sizes)
        tile = exported(function, *types)
        tiles[sizes] = bytes(tile.serialize())
        _, states, _ = _types(tile.out_tree, tile.out_avals)
        for loops, members in kernels.groups.items():
            group = [states[i] for i in members]
            if (loops, _shapes(group)) not in merges:
                merge = exported(lambda a, b, loops=loops: kernels.merge(loops, a, b), group, group)
                merges[loops, _shapes(group)] = bytes(merge.serialize())
    key = hashlib.sha256(repr((kernels.is_wide, [*tiles], [*merges])).encode())
    for data in (*tiles.values(), *merges.values()):
        key.update(data)
    return Shipment(key.hexdigest(), kernels.is_wide, tiles, merges, frozenset(unstable))


def load(data: bytes) -> export.Exported:
    loaded = export.deserialize(bytearray(data))
    if "lapack_" in loaded.mlir_module():
        # JAX binds LAPACK when it lowers a call to it; a loaded kernel would call a null pointer.
        jax.jit(jnp.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), jnp.float32))
    return loaded


class Received(KernelSet):
    """The kernels of a shipment."""

    def __init__(self, shipment: Shipment) -> None:
        super().__init__(shipment.is_wide)
        self._shipment = shipment
        self._merges: dict[tuple[Loops, Shapes], Any] = {}

    def function(self, sizes: tuple[int, ...]) -> tuple[Callable[..., Any], Sequence[Any]]:
        loaded = load(self._shipment.tiles[sizes])
        return loaded.call, _types(loaded.in_tree, loaded.in_avals)[0]

    def merge(self, loops: Loops, earlier: list[State], later: list[State]) -> list[State]:
        key = loops, _shapes(earlier)
        with self._compiling:
            if key not in self._merges:
                self._merges[key] = (
                    jax.jit(load(self._shipment.merges[key]).call).lower(earlier, later).compile()
                )
        return self._merges[key](earlier, later)


_received: Recent[Received] = Recent(_MOST_CACHED)


def receive(shipment: Shipment) -> Received:
    return _received.get(shipment.key, lambda: Received(shipment))
