"""Reshapes, concatenations and rows of stored arrays, which need no copy."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jax.core import ShapedArray

from outsize.external.base import View
from outsize.ir.graph import DType, Node
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.storage import Layout, Source, views
from outsize.storage.base import Index
from outsize.storage.blocks import host_dtype, read_block
from outsize.tiling.shapes import axis_groups

_MOST_FUSED_PARTS = 8


@dataclass(frozen=True)
class Reshaped(View):
    name = "reshaped"
    needs_c_order = True
    shape: tuple[int, ...]

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray(self.shape, operands[0].dtype)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return views.reshaped(sources[0], self.shape)

    @classmethod
    def instead_of(cls, node: Node) -> Self | None:
        if node.name != "reshape":
            return None
        shape = node.outputs[0].shape
        regroups = any(len(old) > 1 or len(new) > 1 for old, new in axis_groups(node.inputs[0].shape, shape))
        return cls(shape) if regroups else None


@dataclass(frozen=True)
class Sliced(View):
    """A range along the first axis, so that part of a stored array can be reshaped without a copy."""

    name = "sliced"
    first: int
    count: int

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray((self.count, *operands[0].shape[1:]), operands[0].dtype)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return views.sliced(sources[0], self.first, self.count)

    @classmethod
    def of(cls, node: Node) -> Self | None:
        """Return the view that equals a node, if that takes a range of its operand's first axis."""
        shape = node.outputs[0].shape
        if node.name != "slice" or not shape or shape[1:] != node.inputs[0].shape[1:]:
            return None
        is_dense = set(node.params["strides"] or [1]) == {1}
        return cls(int(node.params["start_indices"][0]), shape[0]) if is_dense else None


@dataclass(frozen=True)
class Joined(View):
    name = "joined"
    axis: int

    def result_types(self, *parts: ShapedArray) -> list[ShapedArray]:
        shape = list(parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in parts)
        return [ShapedArray(tuple(shape), parts[0].dtype)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return views.Concatenation(sources, self.axis, host_dtype(dtype))

    @classmethod
    def instead_of(cls, node: Node) -> Self | None:
        return cls(node.params["dimension"]) if node.name == "concatenate" else None


@dataclass(frozen=True)
class RowOf(View):
    """One index along the first axis, as a step of a scan sees its operand."""

    name = "row_of"
    index: int

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray(operands[0].shape[1:], operands[0].dtype)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return views.Row(sources[0], self.index)


@dataclass(frozen=True)
class Repeated(View):
    """A scalar in every place of a shape."""

    name = "repeated"
    shape: tuple[int, ...]

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return [ShapedArray(self.shape, operands[0].dtype)]

    def open(self, sources: Sequence[Source], dtype: DType) -> Source:
        return _Repeated(read_block(sources[0], (), (), dtype), self.shape)


class _Repeated(Source):
    def __init__(self, element: np.ndarray, shape: tuple[int, ...]) -> None:
        self.element, self.shape, self.dtype, self.name = element, shape, element.dtype, "A constant"
        self.layout = Layout(tuple(range(len(shape))))

    def read(self, start: Index, out: np.ndarray) -> None:
        out[...] = self.element

    def check(self) -> None:
        """It has no file that could change."""

    def identity(self) -> Hashable:
        return self.shape, self.element.tobytes().hex()


@rewrite("concatenate")
def join_stored(node: Node, context: RewriteContext) -> Proposal:
    axis, result = node.params["dimension"], node.outputs[0]
    if not (context.is_large(result.nbytes) and all(value.size for value in node.inputs)):
        return None
    # A kernel would load a tile of every part, to use one of them.
    are_many = _MOST_FUSED_PARTS < len(node.inputs) < result.shape[axis]
    return Joined(axis) if are_many or (axis == 0 and context.files.issuperset(node.inputs)) else None
