"""Ranges of indices that move with the loops of a pass."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from outsize.ir.graph import Value

Scale = int | Fraction


class UnrelatedLoops(Exception):
    """The loops cannot serve a node: one axis would have to follow two of them, say."""


def ratio(top: Scale, bottom: Scale) -> Scale:
    """An exact quotient, as an int where it can be, since fractions are slow."""
    if bottom == 1:
        return top
    quotient = Fraction(top, bottom)
    return quotient.numerator if quotient.denominator == 1 else quotient


class Wrap(NamedTuple):
    """Makes an axis periodic, from ``before`` indices below zero to ``after`` indices beyond ``period``."""

    period: int
    before: int
    after: int


class Span(NamedTuple):
    """The range of indices that a tile needs along one axis, as an affine function of one loop.

    With its loop at offset ``o`` and a tile of size ``t``, it starts at ``scale * o + shift`` and has the
    size ``scale * t + extra``. A negative scale runs backwards. With no loop it has ``extra`` indices
    from ``shift``.

        y = x               Span(shift=0, extra=0,  loop=0, scale=1)
        y = x[2:] - x[:-2]  Span(shift=0, extra=2,  loop=0, scale=1)   # a halo of 2
        y = x[::2]          Span(shift=0, extra=-1, loop=0, scale=2)

    Both ``o`` and ``t`` are multiples of the scale's denominator. Each of ``terms`` moves the span further,
    by a multiple of a scalar that is known only at run time.

    A span may reach outside its array. The elements there are arbitrary, and whoever asks masks them.
    With a ``wrap``, those nearby are the elements at the other end: see `outsize.tiling.periodic`.
    """

    shift: int
    extra: int
    loop: int | None = None
    scale: Scale = 0
    terms: tuple[tuple[Value, int], ...] = ()
    wrap: Wrap | None = None

    @property
    def is_fixed(self) -> bool:
        return self.loop is None and not self.terms

    @property
    def motion(self) -> tuple[int | None, Scale, tuple[tuple[Value, int], ...]]:
        """Spans of equal motion keep their distance."""
        return self.loop, self.scale, self.terms

    @property
    def stride(self) -> Scale:
        """Its indices for each of the loop's."""
        return -self.scale if self.scale < 0 else self.scale

    def size(self, tile: Sequence[int]) -> int:
        return self.extra if self.loop is None else int(self.stride * tile[self.loop]) + self.extra

    def start(self, offsets: Sequence[Any], tile: Sequence[int], scalars: Mapping[Value, Any]) -> Any:
        """The first index; offsets and scalars are integers, traced or not."""
        start: Any = self.shift
        if self.loop is not None:
            edge = offsets[self.loop] + tile[self.loop] if self.scale < 0 else offsets[self.loop]
            if self.scale.denominator != 1:
                edge = edge // self.scale.denominator
            start = start + edge * self.scale.numerator
        for scalar, factor in self.terms:
            start = start + scalars[scalar] * factor
        return start

    def wrapped(self, period: int, before: int, after: int) -> "Span":
        """The same range on a periodic axis, with no ``wrap`` unless that is needed."""
        if self.is_fixed:
            before, after = -self.shift, self.shift + self.extra - period
        is_needed = before > 0 or after > 0
        return self._replace(wrap=Wrap(period, max(before, 0), max(after, 0)) if is_needed else None)

    def moved(self, distance: int) -> "Span":
        return self.windows(1, distance) if distance else self

    def windows(self, stride: int, offset: int = 0, width: int = 1) -> "Span":
        """What is needed if index ``i`` needs ``width`` indices from ``i * stride + offset``."""
        if stride == 1:
            span = Span(self.shift + offset, self.extra - 1 + width, *self.motion)
            if self.wrap is None:
                return span
            return span.wrapped(
                self.wrap.period, self.wrap.before - offset, self.wrap.after + offset + width - 1
            )
        scale = self.scale * stride
        return Span(
            self.shift * stride + offset,
            (self.extra - 1) * stride + width,
            self.loop,
            scale.numerator if scale.denominator == 1 else scale,
            tuple((scalar, factor * stride) for scalar, factor in self.terms),
        )

    def divided(self, divisor: int, length: int) -> "Span":
        """What is needed of an axis of ``length`` if index ``i`` needs ``i // divisor``."""
        if divisor == 1:
            return self
        if any(factor % divisor for _, factor in self.terms):
            return whole(length)
        first, end = self.shift // divisor, -(-(self.shift + self.extra) // divisor)
        terms = tuple((scalar, factor // divisor) for scalar, factor in self.terms)
        return Span(first, end - first, self.loop, ratio(self.scale, divisor), terms)

    def mirrored(self, length: int) -> "Span":
        """The same elements, counted from the other end of an axis."""
        terms = tuple((scalar, -factor) for scalar, factor in self.terms)
        return Span(length - self.shift - self.extra, self.extra, self.loop, -self.scale, terms)

    def clipped(self, length: int) -> "Span":
        """A fixed span cut to its axis, keeping at least one index; any other span as it is."""
        if self.wrap or not self.is_fixed or 0 <= self.shift <= length - self.extra:
            return self
        first = max(min(self.shift, length - 1), 0)
        return Span(first, min(max(self.shift + self.extra, first + 1), length) - first)

    def moves_with(self, other: "Span") -> bool:
        """Whether two spans have a `hull`."""
        has_two_periods = self.wrap and other.wrap and self.wrap.period != other.wrap.period
        return self.motion == other.motion and not has_two_periods

    def hull(self, other: "Span") -> "Span":
        """The least span that holds two of equal motion."""
        first = min(self.shift, other.shift)
        end = max(self.shift + self.extra, other.shift + other.extra)
        wrap = Wrap(*map(max, self.wrap, other.wrap)) if self.wrap and other.wrap else self.wrap or other.wrap
        return Span(first, end - first, *self.motion, wrap)

    def holds(self, other: "Span") -> bool:
        if other.wrap:
            return self.moves_with(other) and self.hull(other) == self
        return self.motion == other.motion and 0 <= other.shift - self.shift <= self.extra - other.extra


Box = tuple[Span, ...]


def loops_of(box: Box) -> frozenset[int]:
    return frozenset(span.loop for span in box if span.loop is not None)


def whole(length: int) -> Span:
    return Span(0, length)


def looped(loop: int, scale: Scale = 1) -> Span:
    """The span whose tiles cover an axis once."""
    return Span(0, 0, loop, scale)
