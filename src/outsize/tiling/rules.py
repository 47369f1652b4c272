"""How a primitive splits into tiles, and the registries that hold such descriptions."""

import contextlib
import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from outsize.program.graph import Node, Value, inner_bytes
from outsize.tiling.site import Site
from outsize.tiling.spans import Box, Span, whole

# Seconds for one element, on one core. Only the ratios to each other and to I/O matter.
ARITHMETIC, TRANSCENDENTAL, MULTIPLY_ADD, INDEXING = 1e-10, 5e-10, 4e-11, 1e-9


class Kind(enum.Enum):
    """What cutting a factor takes."""

    PARALLEL = "parallel"
    REDUCED = "reduced"
    CARRIED = "carried"
    WHOLE = "whole"


class Factor(NamedTuple):
    """One axis of a primitive's space of iterations."""

    size: int
    kind: Kind = Kind.PARALLEL
    least: int = 1  # the smallest tile


Cell = tuple[Span, ...]  # a span for each factor
# An operand's axis follows a factor, is needed whole, or is a window that depends on the cell.
Axis = int | Callable[[Cell], Span] | None


@dataclass(frozen=True)
class Tile:
    """One node at one site: what a rule needs to emit its part of a kernel."""

    site: Site
    node: Node
    tiling: "Tiling"
    cell: Cell
    boxes: Sequence[Box]

    def bind(self, *operands: Any, **changes: Any) -> list[Array]:
        """Apply the node's primitive to tiles."""
        node = self.node
        with node.eqn.ctx.manager if node.eqn else contextlib.nullcontext():
            params = node.primitive.get_bind_params({**node.params, **changes})
            results = node.primitive.bind(*operands, **params)
        return list(results) if node.primitive.multiple_results else [results]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result's tile."""
        return self.site.shape(self.tiling.result_box(self.node.outputs[0], self.cell))

    @property
    def is_first(self) -> Any:
        """Whether this is the tile that takes a reduction's initial value."""
        reduced = [
            span for span, factor in zip(self.cell, self.tiling.factors) if factor.kind is Kind.REDUCED
        ]
        return functools.reduce(operator.and_, [self.site.start(span) == 0 for span in reduced], True)

    def bounds(self, operand: int, axes: Sequence[int]) -> list[tuple[int, Span, int]]:
        return [(axis, self.boxes[operand][axis], self.node.inputs[operand].shape[axis]) for axis in axes]

    def masked(self, tile: Array, operand: int, axes: Sequence[int], fill: Any) -> Array:
        """An operand's tile with ``fill`` wherever it is outside the operand along ``axes``."""
        return self.site.masked(tile, self.bounds(operand, axes), fill)


class Reduction(NamedTuple):
    """How tiles combine along reduced factors. A state is a list of arrays, the results first."""

    partial: Callable[..., list[Array]]  # (tile, *operands) to a state
    merge: Callable[[Any, Any], list[Array]]  # the states of lower and of higher indices to one
    state_size: float = 1  # relative to the results


class Carry(NamedTuple):
    """How tiles follow each other along a carried factor."""

    initial: Callable[..., list[Array]]  # (tile, *operands) to the carry before the first tile
    step: Callable[..., tuple[list[Array], list[Array]]]  # (tile, carry, *operands) to carry and results
    reverse: bool


@dataclass
class Tiling:
    """A node's factors, and how its operands and results follow them."""

    factors: Sequence[Factor]
    operands: Sequence[Sequence[Axis]]
    results: Sequence[Sequence[int | None]]
    emit: Callable[..., list[Array]] = Tile.bind  # (tile, *operands) to results, if nothing is combined
    reduction: Reduction | None = None
    carry: Carry | None = None
    cost: float = ARITHMETIC  # seconds for each point of the factors
    sparse: Sequence[int] = ()  # factors whose length adds no work
    workspace: float = 0  # memory that XLA does not report, relative to operands and results
    held: int = 0  # bytes that the node needs at any tile size
    reach: int = 0  # the largest position that it computes, if that exceeds its axes
    moves: bool = False  # results are copies of operands' elements
    selects: bool = False  # ... chosen by their values or by indices
    compares: bool = False
    contrasts: bool = False  # equal operands give exactly 0 or 1, which a comparison may look for
    is_opaque: bool = False  # it has no rule
    maskable: bool = True  # whether a tile may run past the end of a reduced or carried factor
    view: Callable[..., Any] | None = None  # the same as a function that only relabels stored arrays

    def boxes(self, node: Node, cell: Cell) -> list[Box]:
        """What ``cell`` needs of each operand."""
        return [
            tuple(
                whole(length) if axis is None else cell[axis] if isinstance(axis, int) else axis(cell)
                for axis, length in zip(axes, value.shape, strict=True)
            )
            for axes, value in zip(self.operands, node.inputs, strict=True)
        ]

    def result_box(self, value: Value, cell: Cell) -> Box:
        axes = self.results[value.index]
        return tuple(whole(length) if axis is None else cell[axis] for axis, length in zip(axes, value.shape))

    def whole_cell(self) -> Cell:
        return tuple(whole(factor.size) for factor in self.factors)

    def cell_for(self, value: Value, box: Box) -> Cell:
        """The least cell that gives ``box`` of a result, with nothing to combine or carry."""
        cell = list(self.whole_cell())
        for axis, span in zip(self.results[value.index], box):
            if axis is not None and self.factors[axis].kind is Kind.PARALLEL:
                cell[axis] = span.clipped(self.factors[axis].size)
        return tuple(cell)

    def is_cut(self, cell: Cell, kind: Kind) -> bool:
        return any(s.loop is not None and f.kind is kind for s, f in zip(cell, self.factors))

    def work_at(self, cell: Cell) -> float:
        """The seconds for a cell that has no loops."""
        return self.cost * math.prod(span.extra for i, span in enumerate(cell) if i not in self.sparse)

    @functools.cached_property
    def work(self) -> float:
        return self.work_at(self.whole_cell())


@dataclass(frozen=True)
class Scope:
    """What an expansion may know of the plan."""

    budget: int
    files: frozenset[Value]  # the inputs that are on disk
    fits: bool = False  # the program may run whole, so only what spares reading is worth expanding

    def is_large(self, nbytes: float) -> bool:
        return not self.fits and nbytes > self.budget / 8

    def spares_reading(self, operand: Value, result: Value) -> bool:
        """Whether ``result`` is a small enough part of a file to be fetched by itself."""
        return operand in self.files and operand.nbytes > max(4 * result.nbytes, min(self.budget / 16, 2**20))


Rule = Callable[[Node], Tiling | None]
Expansion = Callable[[Node, Scope], Callable[..., Any] | None]
RULES: dict[str, Rule] = {}
EXPANSIONS: dict[str, Expansion] = {}


def _registrar(table: dict[str, Any], names: Sequence[str]) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register how primitives tile. The docstring's first line goes into the manual."""
    return _registrar(RULES, names)


def expansion(*names: str) -> Callable[[Expansion], Expansion]:
    """Register what may replace primitives: a JAX function of their operands, or None."""
    return _registrar(EXPANSIONS, names)


def tiling_of(node: Node) -> Tiling:
    """The tiling of a node. One without a rule has no factors, and runs whole if it fits."""
    if node.name in RULES and (tiling := RULES[node.name](node)):
        return tiling
    operands, results = ([[None] * v.ndim for v in values] for values in (node.inputs, node.outputs))
    cost = TRANSCENDENTAL * sum(value.size for value in node.outputs)
    return Tiling([], operands, results, cost=cost, workspace=1, held=inner_bytes(node), is_opaque=True)


def expand(node: Node, scope: Scope) -> Callable[..., Any] | None:
    """What replaces a node, if anything."""
    is_empty = node.outputs and not any(value.size for value in node.outputs)
    if is_empty and any(value.shape for value in node.inputs) and not node.has_effects:
        return lambda *operands: [jnp.zeros(value.shape, value.dtype) for value in node.outputs]
    return EXPANSIONS[node.name](node, scope) if node.name in EXPANSIONS else None


def parallel(shape: Sequence[int]) -> list[Factor]:
    return [Factor(length) for length in shape]


def along(node: Node, kinds: dict[int, Kind], **options: Any) -> Tiling:
    """The tiling of a node whose operands and results share their axes; the rest are parallel."""
    factors = [Factor(n, kinds.get(axis, Kind.PARALLEL)) for axis, n in enumerate(node.inputs[0].shape)]
    axes = range(len(factors))
    return Tiling(factors, [axes] * len(node.inputs), [axes] * len(node.outputs), **options)


def windowed(node: Node, windows: dict[int, Callable[[Span], Span]]) -> list[Axis]:
    """The axes of an operand that follows the result, along some axes through a window."""

    def through(axis: int) -> Callable[[Cell], Span]:
        return lambda cell: windows[axis](cell[axis])

    return [through(axis) if axis in windows else axis for axis in range(node.outputs[0].ndim)]


def batched(node: Node, count: int, **options: Any) -> Tiling:
    """The tiling of a node that is parallel over ``count`` leading axes and whole in the rest."""
    operands, results = (
        [[*range(count), *[None] * (v.ndim - count)] for v in values]
        for values in (node.inputs, node.outputs)
    )
    return Tiling(parallel(node.outputs[0].shape[:count]), operands, results, **options)
