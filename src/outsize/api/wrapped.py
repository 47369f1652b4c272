"""Results of the rewrites that need more than their leaves: scaled arrays and arrays of dynamic size."""

import functools
import json
import sys
from typing import Any

import jax
import numpy as np
from jax import lax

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

_SCALED = "outsize.scaled"  # the key in a file's metadata
_VERSION = 1


def _is_instance(node: Any, module: str, name: str) -> bool:
    """Without importing the class, which has no instances until someone else has."""
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def _is_bounded(node: Any) -> bool:
    return _is_instance(node, "outsize.bounded.array", "BoundedArray")


def _is_scaled(node: Any) -> bool:
    return _is_instance(node, "outsize.scaled.array", "ScaledArray")


def asked_spaces(out_spaces: object, program: Program) -> list[Target | None]:
    """Return the space that is asked for each of a program's results."""
    spaces = spread(out_spaces, program.out_tree)
    for file in {space for space in spaces if isinstance(space, Destination)}:
        tree = file.structure.unflatten(file.positions)
        if any(map(_is_bounded, jax.tree.leaves(tree, is_leaf=_is_bounded))):
            raise UnsupportedError(
                f"The size of the result for {file.path} depends on the data, so the file cannot be laid out "
                'beforehand. Send it to "disk", and then call oz.save.'
            )
        file.options["metadata"] = scaled_metadata(tree)
    return spaces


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
    arrays = {name: mark.layout for name, mark in named.items() if isinstance(mark, _Mark)}
    return {_SCALED: json.dumps({"version": _VERSION, "arrays": arrays})} if arrays else {}


class _Mark:
    """A leaf that stands for a scaled array."""

    def __init__(self, array: Any) -> None:
        self.layout = {"block": array.block, "axis": array.axis}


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
        if stored["version"] == _VERSION:
            return {path: {"block": at["block"], "axis": at["axis"]} for path, at in stored["arrays"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise StorageError(
            f"The description of the scaled arrays in {name} is damaged. Write it again."
        ) from None
    raise StorageError(
        f"{name} describes its scaled arrays in version {stored['version']}, and this Outsize reads version "
        f"{_VERSION}. Upgrade Outsize."
    )


def _assembled(data: Source, scale: Source, block: int | None, axis: int | None) -> Any:
    from outsize.scaled import ScaledArray

    has_own_rows = scale.shape[:1] == data.shape[:1] and len(scale.shape) == len(data.shape)
    if isinstance(data, JoinedSource) and not has_own_rows:
        raise StorageError(
            f"{data.name} joins scaled arrays whose rows share scales. Open each file by itself."
        )
    return ScaledArray(DiskArray(data), DiskArray(scale), block=block, axis=axis)
