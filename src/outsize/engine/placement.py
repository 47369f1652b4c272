"""Where the results of a call live. `place_results` decides that for `oz.jit` and for plain JAX alike."""

import enum
import os
from collections.abc import Sequence, Set
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from outsize.engine.outputs import Destination
from outsize.errors import OutsizeError
from outsize.ir.graph import Graph, Value
from outsize.ir.tracing import TreeDef
from outsize.planner.locations import IN_MEMORY, share_memory
from outsize.planner.regions import named_space
from outsize.storage import Sink

Shapes = Set[tuple[int, ...]]
_FOR_DISK = "outsize_disk"


class MemorySpace(enum.StrEnum):
    DEVICE = "device"  # a jax.Array
    HOST = "host"  # a NumPy array
    DISK = "disk"  # a DiskArray in scratch space


Target = MemorySpace | Destination | Sink  # the last is written, and gives no result
_JAX_SPACES = {jax.memory.Space.Device: MemorySpace.DEVICE, jax.memory.Space.Host: MemorySpace.HOST}


class SpaceError(OutsizeError, ValueError):
    """``out_spaces`` names no space, or does not match the result."""


class ResultType(NamedTuple):
    """What placement knows of one result."""

    shape: tuple[int, ...]
    nbytes: int
    region_space: MemorySpace | None  # where the fused region that gives it sends it
    is_marked: bool  # by `for_disk`
    has_elements: bool  # the gradient of an integer has none


class ResultRequest(NamedTuple):
    """What the caller says about the results. With ``ResultRequest([None])``, one goes by its size."""

    asked: Sequence[Target | None]
    disk_shapes: Shapes = frozenset()  # those that belong with the operands on disk


def for_disk(x: jax.Array) -> jax.Array:
    """Mark a result to be a `DiskArray` however small, if a call on `DiskArray`s returns it."""
    return checkpoint_name(x, _FOR_DISK)


def _before_pinning(value: Value) -> Value:
    """Look through the transfer by which a region sends a result to pinned host memory."""
    node = value.node
    if node and node.name == "device_put" and node.params["devices"][value.index] == jax.memory.Space.Host:
        return node.inputs[value.index]
    return value


def result_types(graph: Graph) -> tuple[ResultType, ...]:
    def described(value: Value) -> ResultType:
        is_marked = bool(value.node and value.node.name == "name" and value.node.params["name"] == _FOR_DISK)
        return ResultType(
            value.shape,
            value.nbytes,
            space_name(named_space(_before_pinning(value))),
            is_marked,
            value.dtype != jax.dtypes.float0,
        )

    return tuple(map(described, graph.outputs))


def shapes_for_disk(results: Sequence[ResultType], operands: Sequence[tuple[int, ...]]) -> Shapes:
    """Return the shapes of the results that join a call's operands on disk, given the shapes of those."""
    marked = {result.shape for result in results if result.is_marked and operands}
    return frozenset({shape for shape in operands if shape} | marked)


def place_results(results: Sequence[ResultType], request: ResultRequest, room: int) -> list[Target]:
    """Return where each result goes. The first of these that applies decides:

    1. what the caller asked for;
    2. what a fused region names;
    3. disk, if it has the shape of an operand there, as a gradient does;
    4. memory for the smallest, while all results in memory fit in ``room``, and disk for the rest.
    """
    chosen = [
        asked
        or result.region_space
        or (MemorySpace.DISK if result.has_elements and result.shape in request.disk_shapes else None)
        for result, asked in zip(results, request.asked, strict=True)
    ]
    taken = sum(
        result.nbytes
        for result, target in zip(results, chosen)
        if target in (MemorySpace.DEVICE, MemorySpace.HOST)
    )
    rest = iter(
        share_memory([result.nbytes for result, target in zip(results, chosen) if not target], room - taken)
    )
    return [
        target or (MemorySpace.DEVICE if next(rest) is IN_MEMORY else MemorySpace.DISK) for target in chosen
    ]


def space_name(space: object) -> MemorySpace | None:
    """Return the space that a user named, or None if the choice is ours."""
    if space is None:
        return None
    if isinstance(space, str) and space in list(MemorySpace):
        return MemorySpace(space)
    if isinstance(space, jax.memory.Space) and space in _JAX_SPACES:
        return _JAX_SPACES[space]
    raise SpaceError(
        f'out_spaces has {space!r}. Use "device", "host", "disk", None, or a pathlib.Path to write to.'
    )


def spread(out_spaces: object, out_tree: TreeDef) -> list[Target | None]:
    """Return what is asked for each result, from a pytree prefix."""
    if out_spaces is None:
        return [None] * out_tree.num_leaves
    prefix: TreeDef
    wanted, prefix = jax.tree.flatten(out_spaces, is_leaf=lambda leaf: leaf is None)
    try:
        parts = prefix.flatten_up_to(out_tree.unflatten(range(out_tree.num_leaves)))
    except (ValueError, TypeError) as error:
        raise SpaceError(
            f"out_spaces must be a pytree prefix of the result, which is {out_tree}: {error}"
        ) from None
    paths = [os.path.realpath(space) for space in wanted if isinstance(space, os.PathLike)]
    if len(set(paths)) < len(paths):
        raise SpaceError(
            "out_spaces names one file twice. Give each its own path, or one path to the whole pytree."
        )
    spaces: list[Target | None] = []
    for space, part in zip(wanted, parts):
        positions, structure = jax.tree.flatten(part)
        is_file = isinstance(space, os.PathLike)
        spaces += [Destination(space, structure, positions) if is_file else space_name(space)] * len(
            positions
        )
    return spaces
