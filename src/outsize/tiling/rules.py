"""The description of how a node splits into tiles, and the registry of the rules that give one."""

import contextlib
import enum
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike

from outsize.ir.graph import Node, Value, inner_bytes
from outsize.tiling.coords import TileCoords
from outsize.tiling.spans import Box, Span, whole

# The work for one element, in additions.
ARITHMETIC, TRANSCENDENTAL, MULTIPLY_ADD, INDEXING = 1, 5, 0.4, 10
LONGEST_RECOMPUTED_SUM = 256  # a longer one is stored


class Flow(enum.Enum):
    """What becomes of a difference in the last bit of an operand. See `outsize.planner.rounding`."""

    COPIES = "copies"  # results are operands' elements, perhaps negated or converted
    SELECTS = "selects"  # the same, but chosen from many by their values or by indices
    ROUNDS = "rounds"  # one operation of basic arithmetic, which every kernel rounds alike
    SUMS = "sums"  # it is lost in the rounding of a long sum
    JUMPS = "jumps"  # it may change the result altogether, as in a comparison
    BRANCHES = "branches"  # the same, and the results are computed floats, as in a loop that tests them
    SMOOTH = "smooth"  # it stays small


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


Domain = tuple[Span, ...]  # the part of a node's iterations that a tile covers: a span for each factor
# An operand's axis follows a factor, is needed whole, or is a window that depends on the domain.
Axis = int | Callable[[Domain], Span] | None


Emit = Callable[..., list[Array]]
State = list[Array]  # what a reduction or a carry holds between tiles


@dataclass(frozen=True)
class TileContext:
    """One node at one coords: what a rule needs to emit its part of a kernel."""

    coords: TileCoords
    node: Node
    tiling: "Tiling"
    domain: Domain
    boxes: Sequence[Box]

    def bind(self, *operands: ArrayLike, **changes: Any) -> list[Array]:
        """Apply the node's primitive to tiles."""
        node = self.node
        with node.eqn.ctx.manager if node.eqn else contextlib.nullcontext():
            params = node.primitive.get_bind_params({**node.params, **changes})
            results = node.primitive.bind(*operands, **params)
        return list(results) if node.primitive.multiple_results else [results]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result's tile."""
        return self.coords.shape(self.tiling.result_box(self.node.outputs[0], self.domain))

    @property
    def is_first(self) -> ArrayLike:
        """Whether this is the tile that takes a reduction's initial value."""
        reduced = [
            span for span, factor in zip(self.domain, self.tiling.factors) if factor.kind is Kind.REDUCED
        ]
        return functools.reduce(operator.and_, [self.coords.start(span) == 0 for span in reduced], True)

    def bounds(self, operand: int, axes: Sequence[int]) -> list[tuple[int, Span, int]]:
        return [(axis, self.boxes[operand][axis], self.node.inputs[operand].shape[axis]) for axis in axes]

    def masked(self, tile: Array, operand: int, axes: Sequence[int], fill: ArrayLike) -> Array:
        """An operand's tile with ``fill`` wherever it is outside the operand along ``axes``."""
        return self.coords.masked(tile, self.bounds(operand, axes), fill)


class Reduction(NamedTuple):
    """How tiles combine along reduced factors. A state is a list of arrays, the results first."""

    partial: Callable[..., list[Array]]  # (tile, *operands) to a state
    merge: Callable[[State, State], State]  # the states of lower and of higher indices to one
    state_size: float = 1  # relative to the results


class Carry(NamedTuple):
    """How tiles follow each other along a carried factor."""

    initial: Callable[..., list[Array]]  # (tile, *operands) to the carry before the first tile
    step: Callable[..., tuple[list[Array], list[Array]]]  # (tile, carry, *operands) to carry and results
    reverse: bool


@dataclass
class Tiling:
    """A node's factors, and how its operands and results follow them.

    For ``x.sum(0)`` of a matrix, ``factors`` is ``[Factor(rows, Kind.REDUCED), Factor(columns)]``,
    ``operands`` is ``[[0, 1]]`` and ``results`` is ``[[1]]``.
    """

    factors: Sequence[Factor]
    operands: Sequence[Sequence[Axis]]
    results: Sequence[Sequence[int | None]]
    emit: Emit = TileContext.bind  # (tile, *operands) to results, if nothing is combined
    reduction: Reduction | None = None
    carry: Carry | None = None
    cost: float = ARITHMETIC  # the operations for each point of the factors
    free_factors: Sequence[int] = ()  # those whose length adds no work
    workspace: float = 0  # memory that XLA does not report, relative to operands and results
    fixed_bytes: int = 0  # what the node needs at any size of tile
    max_index: int = 0  # the largest position that it computes, if that exceeds its axes
    flow: Flow = Flow.SMOOTH
    is_opaque: bool = False  # it has no rule
    maskable: bool = True  # whether a tile may run past the end of a reduced or carried factor
    wraps: Callable[[int, int], bool] | None = None  # whether a factor's span may wrap, with a given period
    # For each thin operand, the indices of each factor at which it shows. See `outsize.tiling.edges`.
    places: Mapping[int, Mapping[int, range]] = field(default_factory=dict)
    steps_through: bool = False  # whether XLA runs it one index at a time, which blocks would only slow
    overlaps: bool = False  # whether neighbouring results share elements of an operand

    @property
    def computes(self) -> bool:
        """Whether the node does any work, rather than only relabelling elements."""
        return self.cost > 0

    def boxes(self, node: Node, domain: Domain) -> list[Box]:
        """What ``domain`` needs of each operand."""
        return [
            tuple(
                whole(length) if axis is None else domain[axis] if isinstance(axis, int) else axis(domain)
                for axis, length in zip(axes, value.shape, strict=True)
            )
            for axes, value in zip(self.operands, node.inputs, strict=True)
        ]

    def result_box(self, value: Value, domain: Domain) -> Box:
        axes = self.results[value.index]
        return tuple(
            whole(length) if axis is None else domain[axis] for axis, length in zip(axes, value.shape)
        )

    def full_domain(self) -> Domain:
        return tuple(whole(factor.size) for factor in self.factors)

    def domain_for(self, value: Value, box: Box) -> Domain:
        """The least domain that gives ``box`` of a result, with nothing to combine or carry."""
        domain = list(self.full_domain())
        for axis, span in zip(self.results[value.index], box):
            if axis is not None and self.factors[axis].kind is Kind.PARALLEL:
                domain[axis] = span.clipped(self.factors[axis].size)
        return tuple(domain)

    def is_cut(self, domain: Domain, kind: Kind) -> bool:
        return any(s.loop is not None and f.kind is kind for s, f in zip(domain, self.factors))

    def work_at(self, domain: Domain) -> float:
        """Count the operations for a domain that has no loops."""
        return self.cost * math.prod(
            span.extra for i, span in enumerate(domain) if i not in self.free_factors
        )

    @functools.cached_property
    def work(self) -> float:
        return self.work_at(self.full_domain())


TilingRule = Callable[[Node], Tiling | None]
RULES: dict[str, TilingRule] = {}


def rule(*names: str) -> Callable[[TilingRule], TilingRule]:
    """Register how primitives tile."""

    def register(function: TilingRule) -> TilingRule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def tiling_of(node: Node) -> Tiling:
    """Return the tiling of a node. One without a rule has no factors, and runs whole if it fits."""
    tiling = node.tiling
    if not isinstance(tiling, Tiling):
        tiling = node.tiling = (node.name in RULES and RULES[node.name](node)) or _opaque(node)
    return tiling


def summed(node: Node) -> int:
    """Count the terms that each result of a node is reduced from."""
    return math.prod(factor.size for factor in tiling_of(node).factors if factor.kind is Kind.REDUCED)


def _opaque(node: Node) -> Tiling:
    operands, results = ([[None] * v.ndim for v in values] for values in (node.inputs, node.outputs))
    cost = TRANSCENDENTAL * sum(value.size for value in node.outputs)
    return Tiling(
        [], operands, results, cost=cost, workspace=1, fixed_bytes=inner_bytes(node), is_opaque=True
    )


def parallel(shape: Sequence[int]) -> list[Factor]:
    return [Factor(length) for length in shape]


def along(node: Node, kinds: dict[int, Kind], **options: Any) -> Tiling:
    """The tiling of a node whose operands and results share their axes; the rest are parallel."""
    factors = [Factor(n, kinds.get(axis, Kind.PARALLEL)) for axis, n in enumerate(node.inputs[0].shape)]
    axes = range(len(factors))
    return Tiling(factors, [axes] * len(node.inputs), [axes] * len(node.outputs), **options)


def windowed(node: Node, windows: dict[int, Callable[[Span], Span]]) -> list[Axis]:
    """The axes of an operand that follows the result, along some axes through a window."""

    def through(axis: int) -> Callable[[Domain], Span]:
        return lambda domain: windows[axis](domain[axis])

    return [through(axis) if axis in windows else axis for axis in range(node.outputs[0].ndim)]


def batched(node: Node, count: int, **options: Any) -> Tiling:
    """The tiling of a node that is parallel over ``count`` leading axes and whole in the rest."""
    operands, results = (
        [[*range(count), *[None] * (v.ndim - count)] for v in values]
        for values in (node.inputs, node.outputs)
    )
    return Tiling(parallel(node.outputs[0].shape[:count]), operands, results, **options)
