"""Where the results of a call go."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax

from outsize.errors import OutsizeError, StorageError
from outsize.planning import regions
from outsize.planning.places import IN_MEMORY, ON_DISK, Place, Space, share_memory
from outsize.program.graph import Value
from outsize.running.arrays import place_of
from outsize.storage import MemorySink, Output, Sink, Source, publish_together

_MEMORY_SPACES = {jax.memory.Space.Device: "device", jax.memory.Space.Host: "host"}


class SpaceError(OutsizeError, ValueError):
    """``out_spaces`` names no space, or does not match the result."""


class Destination:
    """A file that takes some of a call's results, in the shape of a pytree."""

    def __init__(self, path: Any, structure: Any, positions: Sequence[int], **options: Any) -> None:
        self.path, self.structure, self.positions, self.options = path, structure, positions, options

    def open(self, results: Sequence[Value]) -> Output:
        specs = [jax.ShapeDtypeStruct(results[i].shape, results[i].dtype) for i in self.positions]
        if "overwrite" not in self.options and os.path.lexists(self.path):
            raise StorageError(
                f"{self.path} exists, and out_spaces replaces nothing. Delete it or choose another path; "
                'or send the result to "disk", and call oz.save with overwrite=True.'
            )
        return Output(self.path, self.structure.unflatten(specs), **self.options)


# For each result: "device", "host", "disk", a file, or None to choose by its size.
Spaces = Sequence[str | Destination | None]
HOST_ALONE = "host alone"  # the space of a result that is filled tile by tile, and never on the device whole


def space_name(space: Any) -> str | None:
    """One of "device", "host" and "disk", or None."""
    if space is None or (isinstance(space, str) and space in ("device", "host", "disk")):
        return space
    if isinstance(space, jax.memory.Space) and space in _MEMORY_SPACES:
        return _MEMORY_SPACES[space]
    raise SpaceError(
        f'out_spaces has {space!r}. Use "device", "host", "disk", None, or a pathlib.Path to write to.'
    )


def spread(out_spaces: Any, out_tree: Any) -> Spaces:
    """The space of each result, from a pytree prefix."""
    if out_spaces is None:
        return [None] * out_tree.num_leaves
    prefix: Any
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
    spaces: list[str | Destination | None] = []
    for space, part in zip(wanted, parts):
        positions, structure = jax.tree.flatten(part)
        is_file = isinstance(space, os.PathLike)
        spaces += [Destination(space, structure, positions) if is_file else space_name(space)] * len(
            positions
        )
    return spaces


class Files(contextlib.ExitStack):
    """The files among a call's spaces, which appear together once all is computed."""

    def open(self, spaces: Spaces, results: Sequence[Value]) -> dict[int, Sink]:
        destinations = dict.fromkeys(space for space in spaces if isinstance(space, Destination))
        self._outputs = [(file, self.enter_context(file.open(results))) for file in destinations]
        sinks = {i: sink for file, output in self._outputs for i, sink in zip(file.positions, output.sinks)}
        on_host = [i for i, space in enumerate(spaces) if space == HOST_ALONE]
        return sinks | {i: MemorySink(results[i].shape, results[i].dtype) for i in on_host}

    def publish(self) -> dict[int, Source]:
        """Put every file in place, or none, and return the array that each of their results became."""
        published = publish_together([output for _, output in self._outputs])
        positions = [i for file, _ in self._outputs for i in file.positions]
        return dict(zip(positions, itertools.chain.from_iterable(published), strict=True))


def places(
    results: Sequence[Value],
    spaces: Spaces,
    sinks: dict[int, Sink],
    disk_shapes: frozenset[tuple[int, ...]],
    budget: int,
) -> list[Place]:
    """The place of each result. Those with the shape of an operand on disk join it there."""
    chosen: list[Place | None] = []
    for i, (value, space) in enumerate(zip(results, spaces)):
        if isinstance(space, Destination):
            chosen.append(
                place_of(sinks[i].layout, Space.GIVEN) if sinks else ON_DISK._replace(space=Space.GIVEN)
            )
        elif space == HOST_ALONE:
            chosen.append(Place(Space.GIVEN, is_on_host=True))
        elif space is not None:
            chosen.append(ON_DISK if space == "disk" else IN_MEMORY)
        else:
            chosen.append(
                regions.named_place(value) or (ON_DISK if value.ndim and value.shape in disk_shapes else None)
            )
    taken = sum(value.nbytes for value, place in zip(results, chosen) if place is IN_MEMORY)
    free = iter(
        share_memory([v.nbytes for v, place in zip(results, chosen) if not place], budget // 4 - taken)
    )
    return [place or next(free) for place in chosen]
