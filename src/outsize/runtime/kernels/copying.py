"""The kernel of a pass that only copies, as in `oz.save`. It needs no compiler and no second buffer."""

from collections.abc import Sequence

from outsize.ir.primitives import result_p, store_p
from outsize.planner.bounds import Access
from outsize.planner.plan import Pass
from outsize.runtime.grid import Point
from outsize.runtime.kernels.base import Kernel, KernelSet, Tile, kernel_builder
from outsize.tiling.rules import State


class _Copies(Kernel, KernelSet):
    def __init__(self, reads: Sequence[int]) -> None:
        self.reads = reads  # the tile that each store is a copy of

    def __getitem__(self, sizes: Point) -> Kernel:
        return self

    def __call__(
        self, positions: Sequence[int], carries: list[State] | None, *tiles: Tile
    ) -> tuple[list[Tile], list[State], list[State]]:
        return [tiles[i] for i in self.reads], [], []


@kernel_builder
def copies(step: Pass) -> KernelSet | None:
    nest = step.nest
    if not nest.extents or any(op.node.primitive not in (result_p, store_p) for op in nest.body.ops):
        return None
    wanted = [Access(value.node.inputs[0], box) for value, box in nest.stores if value.node]
    return _Copies(list(map(nest.body.reads.index, wanted))) if set(wanted) <= set(nest.body.reads) else None
