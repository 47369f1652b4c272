"""Integer arrays that are known from their positions: affine in iotas, or so piece by piece.

In ``x[clip(arange(100)[:, None] + arange(-2, 3), 0, 99)]`` the index at ``[i, j]`` depends on ``t = i + j``
alone. It is 0 up to ``t = 2``, then ``t - 2``, and from ``t = 102`` on it is 99: three pieces.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from outsize.ir.folding import known_value
from outsize.ir.graph import Node, Value

_MOST_PIECES, _DEEPEST = 7, 100
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


class Piece(NamedTuple):
    """The numbers ``start``, ``start + slope``... for ``length`` consecutive values of ``t``."""

    length: int
    start: int
    slope: int = 0

    @property
    def last(self) -> int:
        return self.start + self.slope * (self.length - 1)

    def part(self, first: int, end: int) -> "Piece":
        return Piece(end - first, self.start + self.slope * first, self.slope * (end - first > 1))

    def cut_at(self, *levels: int) -> Iterator["Piece"]:
        """Yield parts that each lie altogether below each level, or not at all."""
        cuts = {0, self.length}
        for level in levels:
            if (self.start < level) != (self.last < level):
                distance = level - 1 - self.start if self.slope > 0 else self.start - level
                cuts.add(distance // abs(self.slope) + 1)
        return itertools.starmap(self.part, itertools.pairwise(sorted(cuts)))


class Affine(NamedTuple):
    """An array whose element at ``i`` is ``pieces`` at ``t = dot(strides, i)``, counted from the least t."""

    strides: tuple[int, ...]  # with no common factor, and 0 along the axes where nothing changes
    pieces: tuple[Piece, ...]

    def clamped(self, most: int) -> "Affine":
        """Return it limited to ``[0, most]``."""
        return self._replace(pieces=_joined([_clamped(p, most) for p in self.cut_at(0, most + 1)]))

    def cut_at(self, *levels: int) -> list[Piece]:
        return [part for piece in self.pieces for part in piece.cut_at(*levels)]


def _clamped(piece: Piece, most: int) -> Piece:
    return piece if 0 <= piece.start <= most else Piece(piece.length, min(max(piece.start, 0), most))


def least(strides: Sequence[int], shape: Sequence[int]) -> int:
    """Return the least ``dot(strides, i)`` in an array."""
    return sum(min(stride, 0) * (n - 1) for stride, n in zip(strides, shape))


def _ascending(strides: Sequence[int], pieces: Sequence[Piece]) -> Affine:
    """Return a form whose first stride is positive, so that equal arrays have equal forms."""
    if next(filter(None, strides), 0) >= 0:
        return Affine(tuple(strides), tuple(pieces))
    return Affine(tuple(-s for s in strides), tuple(Piece(p.length, p.last, -p.slope) for p in pieces[::-1]))


def _linear(first: int, strides: Sequence[int], shape: Sequence[int]) -> Affine:
    """Return the array ``first + dot(strides, i)``."""
    strides = [stride * (n > 1) for stride, n in zip(strides, shape)]
    slope = math.gcd(*strides)
    reduced = tuple(stride // (slope or 1) for stride in strides)
    count = 1 + sum(abs(stride) * (n - 1) for stride, n in zip(reduced, shape))
    return _ascending(reduced, [Piece(count, first + slope * least(reduced, shape), slope)])


def _coefficients(form: Affine, shape: Sequence[int]) -> tuple[int, list[int]]:
    """Return the arguments of `_linear` for an array of one piece."""
    ((_, start, slope),) = form.pieces
    return start - slope * least(form.strides, shape), [slope * stride for stride in form.strides]


def _joined(pieces: Sequence[Piece]) -> tuple[Piece, ...]:
    joined = [pieces[0]]
    for piece in pieces[1:]:
        before = joined[-1]
        slope = piece.start - before.last
        if all(p.length == 1 or p.slope == slope for p in (before, piece)):
            joined[-1] = Piece(before.length + piece.length, before.start, slope)
        else:
            joined.append(piece)
    return tuple(joined)


def _aligned(forms: Sequence[Affine]) -> Iterator[list[Piece]]:
    """Yield a piece of each form, for each range of ``t`` in which none of them breaks."""
    ends = [list(itertools.accumulate(piece.length for piece in form.pieces)) for form in forms]

    def within(form: Affine, own: list[int], first: int, end: int) -> Piece:
        if not any(form.strides):
            return Piece(end - first, form.pieces[0].start)
        piece, stop = next(pair for pair in zip(form.pieces, own) if pair[1] >= end)
        return piece.part(first - stop + piece.length, end - stop + piece.length)

    cuts = {end for form, own in zip(forms, ends) if any(form.strides) for end in own} or {1}
    for first, end in itertools.pairwise([0, *sorted(cuts)]):
        yield [within(form, own, first, end) for form, own in zip(forms, ends)]


def _sum(a: Piece, b: Piece, sign: int = 1) -> Piece:
    return Piece(a.length, a.start + sign * b.start, a.slope + sign * b.slope)


def _by_sign(a: Piece, b: Piece, choose: Callable[[Piece, Piece], Piece]) -> list[Piece]:
    """Apply ``choose`` to each part of two pieces in which they compare alike."""
    ends = itertools.accumulate((part.length for part in _sum(a, b, -1).cut_at(0, 1)), initial=0)
    return [choose(a.part(*pair), b.part(*pair)) for pair in itertools.pairwise(ends)]


def _remainders(a: Piece, divisor: int) -> list[Piece] | None:
    low, high = sorted((a.start, a.last))
    if divisor <= 0 or high - low > _MOST_PIECES * divisor:
        return None
    multiples = range(low // divisor * divisor, high + divisor, divisor)
    parts = a.cut_at(*(m + (m < 0) for m in multiples if m))  # the remainder has the sign of the dividend
    return [p._replace(start=abs(p.start) % divisor * (-1 if p.start < 0 else 1)) for p in parts]


def _apply(name: str, pieces: list[Piece]) -> list[Piece] | None:
    """Return the pieces of an elementwise primitive's result, or None if it is not affine."""
    match name, pieces:
        case "convert_element_type" | "copy" | "stop_gradient", [a]:
            return [a]
        case "add" | "sub", [a, b]:
            return [_sum(a, b, 1 if name == "add" else -1)]
        case "neg", [a]:
            return [Piece(a.length, -a.start, -a.slope)]
        case "abs", [a]:
            return _apply("max", [a, Piece(a.length, -a.start, -a.slope)])
        case "mul", [a, b] if not (a.slope and b.slope):
            return [Piece(a.length, a.start * b.start, a.slope * b.start + b.slope * a.start)]
        case "rem", [a, b] if not b.slope:
            return _remainders(a, b.start)
        case "and" | "or", [a, b] if not (a.slope or b.slope):
            return [Piece(a.length, a.start & b.start if name == "and" else a.start | b.start)]
        case "min" | "max", [a, b]:
            return _by_sign(a, b, min if name == "min" else max)
        case "select_n", [which, *cases] if not which.slope and 0 <= which.start < len(cases):
            return [cases[which.start]]
        case _, [a, b] if name in _COMPARISONS:
            return _by_sign(a, b, lambda p, q: Piece(p.length, int(_COMPARISONS[name](p.start, q.start))))
    return None


def _elementwise(name: str, forms: Sequence[Affine], shape: Sequence[int]) -> Affine | None:
    if name == "clamp":
        raised = _elementwise("max", forms[:2], shape)
        return raised and _elementwise("min", [raised, forms[2]], shape)
    moving = {form.strides for form in forms if any(form.strides)}
    if len(moving) > 1:
        if name not in ("add", "sub") or any(len(form.pieces) > 1 for form in forms):
            return None
        (a, along_a), (b, along_b) = (_coefficients(form, shape) for form in forms)
        combine = getattr(operator, name)
        return _linear(combine(a, b), list(map(combine, along_a, along_b)), shape)
    pieces: list[Piece] = []
    for operands in _aligned(forms):
        if (made := _apply(name, operands)) is None:
            return None
        pieces += made
    # Truth values must stay constant in each piece, so only equal ones are joined.
    if name in _COMPARISONS or name in ("and", "or"):
        runs = itertools.groupby(pieces, lambda piece: piece.start)
        joined = tuple(Piece(sum(piece.length for piece in run), start) for start, run in runs)
    else:
        joined = _joined(pieces)
    form = Affine(moving.pop() if moving else (0,) * len(shape), joined)
    return _linear(*_coefficients(form, shape), shape) if len(joined) == 1 else form


def _of_array(array: np.ndarray) -> Affine | None:
    first = int(array.flat[0])
    corners = np.eye(array.ndim, dtype=int)
    strides = [int(array[tuple(corner)]) - first if n > 1 else 0 for corner, n in zip(corners, array.shape)]
    if int(array.flat[-1]) != first + sum(stride * (n - 1) for stride, n in zip(strides, array.shape)):
        return None
    for start in range(0, array.size, 2**14):  # in blocks, since planning has no memory to spare
        flat = np.arange(start, min(start + 2**14, array.size))
        index = np.unravel_index(flat, array.shape or (1,))
        expected = first + sum(i * stride for i, stride in zip(index, strides))
        if (np.atleast_1d(array)[index] != expected).any():
            return None
    return _linear(first, strides, array.shape)


def _reshaped(strides: Sequence[int], old: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """Return the strides after a reshape, or None if it merges axes that do not continue each other."""
    waiting = [(n, stride) for n, stride in zip(old, strides) if n > 1]
    found, left, step = [], 1, 0
    for length in reversed(new):
        while left % length:
            n, stride = waiting.pop()
            if left > 1 and stride != step * left:
                return None
            left, step = left * n, step if left > 1 else stride
        found.append(step * (length > 1))
        left, step = left // length, step * length
    return found[::-1]


def _rearranged(node: Node, form: Affine) -> Affine | None:
    """Return the result of a primitive that only moves elements."""
    old, new, params = node.inputs[0].shape, node.outputs[0].shape, node.params
    strides: Sequence[int] | None = None
    if node.name == "broadcast_in_dim":
        given = dict(zip(params["broadcast_dimensions"], form.strides))
        strides = [given.get(axis, 0) for axis in range(len(new))]
    elif node.name == "transpose":
        strides = [form.strides[axis] for axis in params["permutation"]]
    elif node.name == "rev":
        strides = [-s if axis in params["dimensions"] else s for axis, s in enumerate(form.strides)]
    elif node.name == "slice" and len(form.pieces) == 1:
        first, along = _coefficients(form, old)
        first += sum(int(start) * stride for start, stride in zip(params["start_indices"], along))
        return _linear(first, [a * int(b) for a, b in zip(along, params["strides"] or [1] * len(new))], new)
    elif node.name != "slice" and (node.name == "squeeze" or params["dimensions"] is None):
        strides = _reshaped(form.strides, old, new)
    return None if strides is None else _ascending(strides, form.pieces)


def _fits(form: Affine, dtype: np.dtype) -> bool:
    """Return True unless the program's own arithmetic would wrap."""
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return all(low <= end <= high for piece in form.pieces for end in (piece.start, piece.last))


def affine_columns(
    indices: Value, constants: Mapping[Value, jax.Array | np.ndarray]
) -> Sequence[Affine | None]:
    """Return the form of each ``indices[..., i]``, or None for those that have none."""
    memo: dict[Value, Affine | None] = {}

    def form_of(value: Value, depth: int) -> Affine | None:
        if value not in memo:
            is_integer = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biu"
            form = derived(value, depth) if is_integer and value.size and depth < _DEEPEST else None
            is_valid = form and len(form.pieces) <= _MOST_PIECES and _fits(form, value.dtype)
            memo[value] = form if is_valid else None
        return memo[value]

    def derived(value: Value, depth: int) -> Affine | None:
        node = value.node
        if node is None:
            known = constants.get(value, value.literal)
            return None if known is None else _of_array(np.asarray(known, value.dtype))
        if node.name == "iota":
            return _linear(0, [axis == node.params["dimension"] for axis in range(value.ndim)], value.shape)
        forms = [form for operand in node.inputs if (form := form_of(operand, depth + 1))]
        if not forms or len(forms) < len(node.inputs):
            known = known_value(value, constants) if value.size == 1 else None
            return None if known is None else _of_array(known)
        if node.name in ("broadcast_in_dim", "transpose", "rev", "slice", "squeeze", "reshape"):
            return _rearranged(node, forms[0])
        if (value.dtype == np.bool_ and node.name in ("add", "mul")) or len(node.outputs) > 1:
            return None
        if any(v.shape and v.ndim != value.ndim for v in node.inputs):
            return None
        forms = [f if f.strides else f._replace(strides=(0,) * value.ndim) for f in forms]
        return _elementwise(node.name, forms, value.shape)

    def columns(value: Value) -> list[Affine | None]:
        node, count = value.node, value.shape[-1]
        if node and node.name == "concatenate" and node.params["dimension"] == value.ndim - 1:
            return [column for part in node.inputs for column in columns(part)]
        if value in constants and value.size:
            return [_of_array(np.asarray(constants[value], value.dtype)[..., i]) for i in range(count)]
        form = form_of(value, 0)
        return [Affine(form.strides[:-1], form.pieces) if form and not form.strides[-1] else None] * count

    return columns(indices)
