"""Results of the rewrites that need more than their leaves: scaled arrays and arrays of dynamic size."""

import functools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from outsize.api import packing
from outsize.disk.array import DiskArray
from outsize.disk.calls import BoundCall
from outsize.engine import settings
from outsize.engine.executable import Executable
from outsize.engine.options import CallOptions
from outsize.engine.outputs import Destination
from outsize.engine.placement import MemorySpace, ResultRequest, Target, spread
from outsize.errors import StorageError, UnsupportedError
from outsize.ir.tracing import Program, trace
from outsize.storage import Source, read_metadata, trees
from outsize.storage.joined import JoinedSource
from outsize.storage.nibbles import NibbleSource

_SCALED = "outsize.scaled"  # the key in a file's metadata
# Version 2 adds four-bit data, packed in uint8, and E8M0 scales. A file with neither is written as version 1.
_VERSIONS = 1, 2


def _is_instance(node: Any, module: str, name: str) -> bool:
    """Without importing the class, which has no instances until someone else has."""
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def _is_bounded(node: Any) -> bool:
    return _is_instance(node, "outsize.bounded.array", "BoundedArray")


def _is_scaled(node: Any) -> bool:
    return _is_instance(node, "outsize.scaled.array", "ScaledArray")


def prepare(
    out_spaces: object, program: Program
) -> tuple[Program, list[Target | None], Callable[[Sequence[Any]], Any]]:
    """Return the program to run, the space of each of its results, and what makes the pytree from them."""
    spaces, types = spread(out_spaces, program.out_tree), program.jaxpr.out_avals
    packed: set[int] = set()
    for file in {space for space in spaces if isinstance(space, Destination)}:
        tree = file.structure.unflatten([types[i] for i in file.positions])
        if any(map(_is_bounded, jax.tree.leaves(tree, is_leaf=_is_bounded))):
            raise UnsupportedError(
                f"The size of the result for {file.path} depends on the data, so the file cannot be laid out "
                'beforehand. Send it to "disk", and then call oz.save.'
            )
        file.options["metadata"] = scaled_metadata(tree)
        packed.update(file.positions[i] for i in four_bit_leaves(tree))

    def finish(leaves: Sequence[Any]) -> Any:
        leaves = list(leaves)
        for i in packed:
            leaves[i] = DiskArray(
                NibbleSource(leaves[i]._stored(), types[i].dtype, packing.padding(types[i]))
            )
        return trimmed(program.out_tree.unflatten(leaves))

    return packing.with_packed_results(program, frozenset(packed)), spaces, finish


def four_bit_leaves(tree: Any) -> set[int]:
    """Return the positions, among the leaves of ``tree``, of the scaled data that a file holds packed."""
    positions, count = set(), 0
    for node in jax.tree.leaves(tree, is_leaf=_is_scaled):
        if _is_scaled(node) and node.dtype.name in packing.FOUR_BITS:
            positions.add(count)
        count += 2 if _is_scaled(node) else 1
    return positions


def trimmed(tree: Any) -> Any:
    """``tree`` with each array of dynamic size that is on disk as a `DiskArray` of its true shape."""
    return jax.tree.map(_trimmed, tree, is_leaf=_is_bounded)


def unpadded(tree: Any) -> Any:
    """``tree`` with every array of dynamic size as an array of its true shape."""
    return jax.tree.map(
        lambda node: node.to_array() if _is_bounded(node) else node, tree, is_leaf=_is_bounded
    )


def _trimmed(node: Any) -> Any:
    if not (_is_bounded(node) and isinstance(node.data, DiskArray)):
        return node
    node = type(node)(node.data, [np.asarray(n) if isinstance(n, DiskArray) else n for n in node.shape])
    if not all(isinstance(n, int) for n in node.shape):
        return node
    if node.shape == node.data.shape:
        return node.data
    corner = functools.partial(lax.slice, start_indices=[0] * node.ndim, limit_indices=node.shape)
    options = CallOptions.within(min(settings.current().budget, 2**24))  # a copy gains nothing from more
    return BoundCall(
        Executable(trace(corner, node.data).jaxpr), [node.data], ResultRequest([MemorySpace.DISK])
    ).run(options)[0]


def scaled_metadata(tree: Any) -> dict[str, str]:
    """What a file must hold besides the leaves of ``tree`` for its scaled arrays to open as such."""
    marks = jax.tree.map(lambda node: _Mark(node) if _is_scaled(node) else node, tree, is_leaf=_is_scaled)
    named = {"": marks} if isinstance(marks, _Mark) else trees.flatten(marks)[0]
    found = {name: mark for name, mark in named.items() if isinstance(mark, _Mark)}
    if not found:
        return {}
    version = max(mark.version for mark in found.values())
    return {
        _SCALED: json.dumps({"version": version, "arrays": {n: mark.layout for n, mark in found.items()}})
    }


class _Mark:
    """A leaf that stands for a scaled array."""

    def __init__(self, array: Any) -> None:
        self.layout = {"block": array.block, "axis": array.axis}
        data, scale = jax.tree.leaves(array)
        if data.dtype.name in packing.FOUR_BITS:
            self.layout["packed"] = {"dtype": data.dtype.name, "padding": packing.padding(data)}
        self.version = 2 if "packed" in self.layout or scale.dtype == jnp.float8_e8m0fnu else 1


def with_scaled(sources: Any, key: str | None) -> Any:
    """What `open_source` gave, as `DiskArray`s, with the parts of each scaled array put together."""
    leaves = jax.tree.leaves(sources)
    text = read_metadata(leaves[0]).get(_SCALED) if leaves else None
    layouts = _read_layouts(text, leaves[0].name) if text else {}

    def build(node: Any, path: list[str]) -> Any:
        if isinstance(node, Source):
            return DiskArray(node)
        if isinstance(node, list | tuple):
            return type(node)(build(child, [*path, str(i)]) for i, child in enumerate(node))
        if not isinstance(node, dict):
            return node
        if "/".join(path) in layouts and set(node) == {"data", "scale"}:
            return _assembled(node["data"], node["scale"], **layouts["/".join(path)])
        node = dict(node)
        for name in [k.removesuffix("/data") for k in node if str(k).endswith("/data")]:  # a group comes flat
            if "/".join([*path, name]) in layouts and f"{name}/scale" in node:
                node[name] = {part: node.pop(f"{name}/{part}") for part in ("data", "scale")}
        return {name: build(child, [*path, str(name)]) for name, child in node.items()}

    return build(sources, [key.strip("/")] if key else [])


def _read_layouts(text: str, name: str) -> dict[str, dict[str, Any]]:
    try:
        stored = json.loads(text)
        if stored["version"] in _VERSIONS:
            return {path: _read_layout(entry) for path, entry in stored["arrays"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise StorageError(
            f"The description of the scaled arrays in {name} is damaged. Write it again."
        ) from None
    raise StorageError(
        f"{name} describes its scaled arrays in version {stored['version']}, and this Outsize reads up to "
        f"version {_VERSIONS[-1]}. Upgrade Outsize."
    )


def _read_layout(entry: dict[str, Any]) -> dict[str, Any]:
    layout = {"block": entry["block"], "axis": entry["axis"]}
    if "packed" in entry:
        layout["packed"] = (
            packing.FOUR_BITS[entry["packed"]["dtype"]],
            (0, 1).index(entry["packed"]["padding"]),
        )
    return layout


def _assembled(
    data: Source,
    scale: Source,
    block: int | None,
    axis: int | None,
    packed: tuple[np.dtype, int] | None = None,
) -> Any:
    from outsize.scaled import ScaledArray

    is_joined = isinstance(data, JoinedSource)
    if packed is not None:
        if data.dtype != np.uint8 or (packed[1] and data.shape[-1:] in ((), (0,))):
            raise StorageError(
                f"{data.name} is described as pairs of {packed[0]} in uint8, but is {data.dtype} of shape "
                f"{data.shape}. Write it again."
            )
        data = NibbleSource(data, *packed)
    has_own_rows = scale.shape[:1] == data.shape[:1] and len(scale.shape) == len(data.shape)
    if is_joined and not has_own_rows:
        raise StorageError(
            f"{data.name} joins scaled arrays whose rows share scales. Open each file by itself."
        )
    return ScaledArray(DiskArray(data), DiskArray(scale), block=block, axis=axis)
