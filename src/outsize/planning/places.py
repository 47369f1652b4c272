"""Where arrays are, and what the plan may use."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

MIB = 2**20


class Space(enum.Enum):
    MEMORY = "memory"
    DISK = "disk"
    GIVEN = "given"  # a result goes to a sink of the caller's, which cannot be read back


class Place(NamedTuple):
    """Where an array is and how it is laid out."""

    space: Space
    order: tuple[int, ...] | None = None  # from the slowest axis to the fastest; None is C order
    chunks: tuple[int, ...] | None = None
    workspace: int = 0  # what one read or write holds besides its box
    is_on_host: bool = False  # the caller's sink is an array in the host's memory

    @property
    def is_file(self) -> bool:
        return not (self.space is Space.MEMORY or self.is_on_host)

    @property
    def is_plain(self) -> bool:
        return self.order is None and self.chunks is None


IN_MEMORY, ON_DISK = Place(Space.MEMORY), Place(Space.DISK, workspace=MIB)


@dataclass(frozen=True)
class Resources:
    budget: int
    cores: int
    cache: int  # the bytes of one core's own cache; 0 on an accelerator
    measure: Callable[[Any], int]  # the temporary bytes that XLA reports for a pass's kernel
    caution: int = 1  # divides what steps count on, after a kernel has outgrown its estimate

    @property
    def small(self) -> int:
        """Work on arrays up to this size needs no loop."""
        return min(self.budget // 16 // self.caution, 16 * MIB)

    @property
    def working(self) -> int:
        """What a step may count on, however many arrays are kept in memory."""
        return self.budget * 3 // 4 // self.caution

    def likely_place(self, nbytes: int) -> Place:
        """Where an intermediate of this size is expected to end up."""
        return IN_MEMORY if nbytes <= self.budget // 8 else ON_DISK


def share_memory(sizes: list[int], room: int) -> list[Place]:
    """Memory for the smallest arrays while they fit in ``room`` together, and disk for the rest."""
    places = [ON_DISK] * len(sizes)
    for i in sorted(range(len(sizes)), key=sizes.__getitem__):
        room -= sizes[i]
        if room >= 0 or sizes[i] <= 16:
            places[i] = IN_MEMORY
    return places
