"""How LU and QR cut a matrix into panels of columns, and a panel into tiles."""

import math
from typing import NamedTuple

from outsize.external.linalg.matrix import count_blocks, square_side


class Panels(NamedTuple):
    """Panels of ``width`` columns, in tiles of ``height`` rows and at most ``room`` elements.

    >>> Panels.of(rows=10**6, columns=2500, room=10**6)
    Panels(width=834, height=834, room=1000000)
    >>> Panels.of(rows=10**6, columns=100, room=10**6)
    Panels(width=100, height=10000, room=1000000)
    """

    width: int
    height: int
    room: int

    @classmethod
    def of(cls, rows: int, columns: int, room: int) -> "Panels":
        width = square_side(columns, room)
        # A multiple of the width, so that no diagonal tile straddles two bands.
        return cls(width, min(room // width**2 * width, rows), room)

    def fits(self, rows: int, columns: int) -> bool:
        """Return True if LAPACK can have a panel whole."""
        return rows * columns <= 3 * self.room

    def halvings(self, rows: int) -> int:
        """Return how many times a panel is halved before its parts fit or are single columns."""
        return math.ceil(math.log2(min(count_blocks(rows * self.width, 3 * self.room), self.width)))
