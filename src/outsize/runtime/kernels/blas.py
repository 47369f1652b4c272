"""The kernel of a pass that only multiplies two matrices, which BLAS does faster than XLA on a CPU.

Each tile gets one thread of BLAS, since those of the tile loop already fill the cores.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from outsize.ir.primitives import result_p, store_p
from outsize.planner.bounds import Access, KernelBody
from outsize.planner.cost import LoopIndices
from outsize.planner.plan import Pass
from outsize.rewrites.gram import bands, upper_bands_p
from outsize.runtime import devices
from outsize.runtime.grid import Point
from outsize.runtime.kernels.base import Kernel, KernelSet, Tile, kernel_builder
from outsize.tiling.rules import State

_THINNEST, _LEAST_WORK = 8, 2**22  # of a tile's product; below these XLA is as fast


class _Matrix(NamedTuple):
    """One of a kernel's tiles, or its transpose."""

    read: int
    is_transposed: bool

    def of(self, tiles: Sequence[Tile]) -> np.ndarray:
        tile = np.asarray(tiles[self.read])
        return tile.T if self.is_transposed else tile


class _OneThread:
    """Holds BLAS to one thread for as long as any pass needs that. The setting is the whole process's."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._libraries.limit(limits=1, user_api="blas"))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


_one_thread = _OneThread()


@dataclass
class _Products(Kernel, KernelSet):
    left: _Matrix
    right: _Matrix
    is_in_bands: bool  # only the upper half is wanted
    is_summed: bool  # over several tiles
    is_wide: bool = False

    def __getitem__(self, sizes: Point) -> Kernel:
        return self

    def running(self) -> contextlib.AbstractContextManager[None]:
        return _one_thread()

    def __call__(
        self, positions: Sequence[int], carries: list[State] | None, *tiles: Tile
    ) -> tuple[list[Tile], list[State], list[State]]:
        with np.errstate(all="ignore"):
            product = self.left.of(tiles) @ self.right.of(tiles)  # NumPy calls syrk for a tile with itself
        parts: list[Any] = [product]
        if self.is_in_bands:
            parts = [product[first:last, first:].copy() for first, last in bands(len(product))]
        return ([], [parts], []) if self.is_summed else (parts, [], [])

    def merge(self, loops: LoopIndices, earlier: list[State], later: list[State]) -> list[State]:
        with np.errstate(all="ignore"):
            return [[a + b for a, b in zip(earlier[0], later[0])]]


def _origin(body: KernelBody, access: Access, is_transposed: bool = False) -> tuple[Access, bool]:
    """Follow a box back through what only copies or transposes it."""
    for op in body.ops:
        node = op.node
        if access.value in node.outputs and op.box(access.value) == access.box and op.sources == op.boxes:
            is_plain_slice = node.name == "slice" and set(node.params["strides"] or [1]) == {1}
            if is_plain_slice or node.name == "transpose" or node.primitive in (result_p, store_p):
                turns = node.name == "transpose" and tuple(node.params["permutation"]) == (1, 0)
                return _origin(body, Access(op.inputs[0], op.boxes[0]), is_transposed != turns)
    return access, is_transposed


@kernel_builder
def products(step: Pass) -> KernelSet | None:
    nest, body = step.nest, step.nest.body
    computing = [op for op in body.ops if op.tiling.computes]
    if len(computing) != 1 or step.tiles.workers < 2 or devices.is_accelerator(devices.current()):
        return None
    (op,), node = computing, computing[0].node
    values, is_in_bands = (*op.inputs, *node.outputs), node.primitive is upper_bands_p
    if not (is_in_bands or node.name == "dot_general") or op.sources != op.boxes:
        return None
    if any(value.ndim != 2 or value.dtype != values[0].dtype for value in values):
        return None
    is_exact = not isinstance(node.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if values[0].dtype.char not in "fdFD" or not is_exact:
        return None
    summed, batch = ([[node.params["axis"]]] * 2, []) if is_in_bands else node.params["dimension_numbers"]
    if any(batch) or len(summed[0]) != 1:
        return None
    sides = [Access(op.inputs[i], op.boxes[i]) for i in (0, -1)]
    (left, turn_left), (right, turn_right) = (_origin(body, side) for side in sides)
    lengths = [[span.size(step.tiles.tile) for span in side.box] for side in sides]
    work = math.prod(lengths[0]) * lengths[1][1 - summed[1][0]]
    if not {left, right} <= set(body.reads) or min(map(min, lengths)) < _THINNEST or work < _LEAST_WORK:
        return None
    if op.is_reduced:
        is_all = not nest.stores and len(nest.accumulators) == 1
    else:
        made = [(Access(value, op.box(value)), False) for value in node.outputs]
        is_all = not nest.accumulators and [_origin(body, store) for store in nest.stores] == made
    if not is_all:
        return None
    return _Products(
        _Matrix(body.reads.index(left), turn_left != (summed[0][0] == 0)),
        _Matrix(body.reads.index(right), turn_right != (summed[1][0] == 1)),
        is_in_bands,
        op.is_reduced,
        is_wide=values[0].dtype.char in "dD",
    )
