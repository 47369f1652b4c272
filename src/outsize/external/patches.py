"""Updates of parts of a large array, as a view that lays the new parts over the old array.

A chain of ``x = x.at[i].add(...)`` then costs a small step for each update, and one read of ``x`` in all.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.core import ShapedArray

from outsize.external.base import View, is_view
from outsize.ir.graph import DType, Node, Replacement
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.rewrites.windows import known_corner, masked_updates, stays_in_tiles
from outsize.storage import Layout, Loan, Source
from outsize.storage.base import Index
from outsize.storage.blocks import host_dtype, read_block
from outsize.storage.boxes import slices
from outsize.tiling.edges import is_thin

_MOST_EDGES = 8  # that are masked in a row


class _Overlay(Source):
    """A source with other sources laid over it at given corners, the later over the earlier."""

    def __init__(self, base: Source, patches: Sequence[tuple[Source, Index]], dtype: np.dtype) -> None:
        self.base, self.patches = base, patches
        self.shape, self.dtype, self.name = base.shape, dtype, base.name
        self.layout = Layout(base.layout.order, base.layout.chunks, base.layout.workspace)
        self._firsts = np.array([corner for _, corner in patches])
        self._ends = self._firsts + [part.shape for part, _ in patches]

    def _met(self, start: Index, size: Index) -> list[tuple[Source, Index, Index, Index]]:
        """Return each patch that a box meets, with the overlap's start in it, start in the box, and size."""
        low, high = np.maximum(self._firsts, start), np.minimum(self._ends, np.add(start, size))
        in_patch, in_box, shared = low - self._firsts, low - start, high - low
        return [
            (self.patches[i][0], in_patch[i].tolist(), in_box[i].tolist(), shared[i].tolist())
            for i in np.flatnonzero((low < high).all(1)).tolist()
        ]

    def read(self, start: Index, out: np.ndarray) -> None:
        self.base.read(start, out)
        for part, in_part, in_box, size in self._met(start, out.shape):
            part.read(in_part, out[slices(in_box, size)])

    def lend(self, start: Index, size: Index) -> Loan | None:
        return (
            None if self._met(start, size) or self.base.dtype != self.dtype else self.base.lend(start, size)
        )

    def prefetch(self, start: Index, size: Index) -> None:
        self.base.prefetch(start, size)

    def check(self) -> None:
        self.base.check()
        for part, _ in self.patches:
            part.check()

    def identity(self) -> Hashable:
        return self.base.identity(), tuple((part.identity(), tuple(corner)) for part, corner in self.patches)


@dataclass(frozen=True)
class Patched(View):
    """The operands are those of ``lax.dynamic_update_slice``."""

    name = "patched"

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray(operands[0].shape, operands[0].dtype)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        base, part, *starts = sources
        corner = [
            min(max(int(read_block(at, (), ())), 0), n - m)
            for at, n, m in zip(starts, base.shape, part.shape)
        ]
        if isinstance(base, _Overlay):
            return _Overlay(base.base, [*base.patches, (part, corner)], base.dtype)
        return _Overlay(base, [(part, corner)], host_dtype(dtype))


@rewrite("dynamic_update_slice")
def overlay(node: Node, context: RewriteContext) -> Proposal:
    (array, part, *starts), machine = node.inputs, context.machine
    if not (context.is_large(array.nbytes) and 0 < part.size < array.size) or stays_in_tiles(
        array, part, context
    ):
        return None
    earlier = masked_updates(array)
    if part.nbytes > machine.small and not earlier:
        return Declined("the new part would have to be written to disk")
    is_stored = array.node is None or is_view(array.node)
    is_edge = all(is_thin(min(m, n - m), n) for m, n in zip(part.shape, array.shape))
    if is_edge and not is_stored and earlier < _MOST_EDGES and known_corner(array, part, starts, context):
        return Declined("an edge, or all but the edges, is cheap to mask, and stencils fuse through it")
    # A masked update touches every element, and may double the boxes in which earlier ones are needed.
    masking = machine.seconds(operations=3 * array.size * (earlier + 1) * 2**earlier)
    copied = array.nbytes * (not is_stored) + part.nbytes * (part.nbytes > machine.small)
    return Replacement(Patched(), saving=masking - machine.seconds(read=copied, written=copied))
