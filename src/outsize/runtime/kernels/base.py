"""What the tile loop asks of a kernel, and the registry of those that are not XLA's."""

import abc
import contextlib
from collections.abc import Callable, Sequence

import jax
import numpy as np

from outsize.planner.cost import LoopIndices
from outsize.planner.plan import Pass
from outsize.runtime.grid import Point
from outsize.tiling.rules import State

Tile = jax.Array | np.ndarray


class Kernel(abc.ABC):
    """Computes tiles of one size. Any thread may call it, and it gives the same bits every time."""

    temporary_bytes: int = 0  # what a call holds besides its tiles and results
    has_carries: bool = False

    @abc.abstractmethod
    def __call__(
        self, positions: Sequence[int], carries: list[State] | None, *tiles: Tile
    ) -> tuple[Sequence[Tile], list[State], list[State]]:
        """Return an array for each of the nest's stores, a state for each accumulator, and the new carries.

        ``positions`` has the loops' offsets and then the scalars that move boxes. ``tiles`` follow the reads
        of the nest's body, and must not be changed. The first tile of a carried loop gets no ``carries``.
        """


class KernelSet(abc.ABC):
    """The kernels of one pass. One that is not XLA's must be picklable, to run on a cluster."""

    is_wide: bool = False  # whether they need JAX's 64-bit types
    runs_on_device: bool = False  # if not, tiles stay in the host's memory

    @abc.abstractmethod
    def __getitem__(self, sizes: Point) -> Kernel:
        """Return the kernel for a size of tile. The last tile along each loop may be shorter."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Return what must hold while a pass calls its kernels."""
        return contextlib.nullcontext()

    def merge(self, loops: LoopIndices, earlier: list[State], later: list[State]) -> list[State]:
        """Combine the states of the accumulators over ``loops``, from two consecutive ranges of tiles."""
        raise NotImplementedError


KernelBuilder = Callable[[Pass], KernelSet | None]
KERNEL_BUILDERS: list[KernelBuilder] = []


def kernel_builder(build: KernelBuilder) -> KernelBuilder:
    """Register a function that gives the kernels for a pass, or None to leave it to others."""
    KERNEL_BUILDERS.append(build)
    return build
