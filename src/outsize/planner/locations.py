"""Where the arrays of a plan are."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from outsize.machine import MIB


class Medium(enum.Enum):
    MEMORY = "memory"
    DISK = "disk"
    GIVEN = "given"  # a result goes to a sink of the caller's, which cannot be read back


class Location(NamedTuple):
    """Where an array is, and its layout. A Zarr array is ``Location(Medium.DISK, chunks=(100, 100))``."""

    medium: Medium
    order: tuple[int, ...] | None = None  # from the slowest axis to the fastest; None is C order
    chunks: tuple[int, ...] | None = None
    workspace: int = 0  # what one read or write holds besides its box
    is_on_host: bool = False  # the caller's sink is an array in the host's memory
    is_remote: bool = False

    @property
    def is_file(self) -> bool:
        return not (self.medium is Medium.MEMORY or self.is_on_host)

    @property
    def is_plain(self) -> bool:
        return self.order is None and self.chunks is None


IN_MEMORY, ON_DISK = Location(Medium.MEMORY), Location(Medium.DISK, workspace=MIB)


def view_location(parts: Sequence[Location]) -> Location:
    """Return the location of a view, which is that of the part that costs most to read."""
    return max(parts, key=lambda part: (part.medium is not Medium.MEMORY, part.is_remote, part.workspace))


def share_memory(sizes: Sequence[int], room: int) -> list[Location]:
    """Give memory to the smallest arrays while they fit in ``room`` together, and disk to the rest."""
    locations = [ON_DISK] * len(sizes)
    for i in sorted(range(len(sizes)), key=sizes.__getitem__):
        room -= sizes[i]
        if room >= 0 or sizes[i] <= 16:
            locations[i] = IN_MEMORY
    return locations
