"""The machine that a plan is made for: its memory and how that is shared out, its cores, and its speed."""

from dataclasses import dataclass
from typing import NamedTuple

MIB = 2**20
SEEK = 8192  # starting another run in a file costs as much as this many bytes


class Rates(NamedTuple):
    """Seconds on one core. Only their ratios matter."""

    read: float = 5e-10  # a byte of a plain file
    write: float = 1e-9
    decode: float = 6e-9  # a byte of a chunked file, in either direction
    fetch: float = 1e-8  # a byte of a remote array, besides
    copy: float = 1e-10  # a byte in memory
    repack: float = 4.3e-10  # a byte of a reused panel, which a product rearranges for each tile
    operation: float = 1e-10  # an addition; rules count their work in these
    dispatch: float = 2e-4  # one call of a kernel
    acceleration: float = 100  # how many cores a modest GPU is worth


@dataclass(frozen=True)
class Machine:
    """Everything about the hardware that a plan depends on. Each property is a share of the budget, in bytes.

    >>> machine = Machine(budget=64 * MIB, cores=2)
    >>> machine.small // MIB, machine.large // MIB, machine.working // MIB
    (4, 8, 48)
    """

    budget: int
    cores: int = 1
    cache: int = MIB  # of one core
    platform: str = "cpu"
    is_accelerator: bool = False
    rates: Rates = Rates()  # noqa: RUF009
    safety: int = 1  # divides what passes count on, after a kernel has outgrown its estimate
    expects_locality: bool = True  # until a call has found the indices of a lookup to be scattered

    @property
    def utmost(self) -> int:
        """What a pass may take if it cannot run in `working`."""
        return self.budget * 19 // 20

    @property
    def working(self) -> int:
        """What a step may count on, however many arrays are kept in memory."""
        return self.budget * 3 // 4 // self.safety

    @property
    def kept(self) -> int:
        """The most that intermediates may hold between steps."""
        return self.budget // 2

    @property
    def iteration(self) -> int:
        """The most that one step of a scan may hold and still run inside a kernel."""
        return self.budget // 3

    @property
    def branch(self) -> int:
        """The most that a while loop or a conditional may hold and still run inside a kernel."""
        return self.budget // 4

    @property
    def results(self) -> int:
        """The most that a call's results hold together, unless the user asks for more."""
        return self.budget // 4

    @property
    def large(self) -> int:
        """An array over this size is expected to be on disk."""
        return self.budget // 8

    @property
    def small(self) -> int:
        """Work on arrays up to this size needs no loop."""
        return min(self.budget // 16 // self.safety, 16 * MIB)

    @property
    def buffer(self) -> int:
        """What waits beside a step: the carries of a loop, or the block that a copy holds."""
        return self.budget // 16

    @property
    def row(self) -> int:
        """The longest row that an external operation handles whole, and the window that stages a file."""
        return self.budget // 32

    @property
    def untiled(self) -> int:
        """The largest array that a rewrite may hand whole to every tile."""
        return self.budget // 64

    def seconds(self, *, read: float = 0, written: float = 0, operations: float = 0) -> float:
        """Return the time to move these bytes of plain files and to do these operations."""
        return read * self.rates.read + written * self.rates.write + operations * self.rates.operation
