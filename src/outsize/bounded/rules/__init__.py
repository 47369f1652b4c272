"""For each primitive, what it does to padded arrays. Importing a module registers its rules."""

from outsize.bounded.rules import (
    control,
    derivatives,
    lookups,
    reductions,
    selection,
    shapes,
    slices,
    slotwise,
)

__all__ = ["control", "derivatives", "lookups", "reductions", "selection", "shapes", "slices", "slotwise"]
