"""Sums over a softmax in the same pass as its maximum.

``sum(exp(x - max(x)) * w)`` must wait for the maximum. `exp_sum` takes each tile's own maximum instead, and
rescales as tiles are merged. What is constant along the sum, such as the softmax's divisor, is applied
afterwards. So ``softmax(scores) @ values`` needs each score once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.graph import Node, Replacement, Value
from outsize.rewrites.multiples import FLOATS, Arrays, Link, Multiple, Term, multiple_of
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite
from outsize.tiling.exponentials import Pairing, exp_sum_p, with_axes
from outsize.tiling.reductions import accumulator_dtype

_SHORTEST_RUN = 4096  # bytes that a tile should take from each row of a file


class _Sum(NamedTuple):
    """The sum of multiples of ``exp(rate * (x - shift))`` along ``axes``."""

    axes: tuple[int, ...]
    ndim: int  # of its terms
    x: Term
    shift: Term
    extreme: Node  # what the shift waits for
    rate: list[Link]  # applied to 1
    constant: list[Link]  # the multiples that can be applied to the sum instead
    varying: list[Link]

    def waits(self, *others: Value) -> bool:
        """Return True if more than its shift and its constant multiples depend on the extreme."""
        waiting = [self.x.value, *others, *(k.other.value for k in (*self.rate, *self.varying) if k.other)]
        seen = set()
        while waiting:
            node = waiting.pop().node
            if node and node not in seen and node.id >= self.extreme.id:
                seen.add(node)
                waiting += node.inputs
        return self.extreme in seen

    def total(
        self, arrays: Arrays, values: Array | None, pairing: Pairing | None, precision: lax.PrecisionLike
    ) -> Array:
        """Compute it, with each term times ``values``, whose free axes come last."""
        axes, ndim, dtype = self.axes, self.ndim, accumulator_dtype(self.x.value.dtype)
        x, shift = self.x.array(arrays, ndim), self.shift.array(arrays, ndim).astype(dtype)

        def applied(links: Sequence[Link], start: Array) -> Array:
            return functools.reduce(lambda y, link: link.apply(y, arrays), links, start)

        rate = jnp.ones((), dtype)
        if self.rate:
            rate = applied(self.rate, jnp.ones([1] * ndim, dtype)).reshape(())
            x, shift = x * jnp.sign(rate).astype(x.dtype), shift * jnp.sign(rate)
            rate = jnp.where(rate == 0, 1, abs(rate))
        masks = [link.kept(arrays, ndim) for link in self.varying if link.is_mask]
        for mask in masks:
            x = jnp.where(mask, x, -np.inf)
        is_weighted = len(masks) < len(self.varying)
        others = [applied(self.varying, jnp.ones(x.shape, dtype))] if is_weighted else []
        others += [] if values is None else [values]
        total, peak = exp_sum_p.bind(
            x, rate, *others, axes=axes, is_weighted=is_weighted, pairing=pairing, precision=precision
        )
        # Like the terms, this is NaN where an infinite maximum is taken from itself.
        factor = applied(self.constant, jnp.exp(rate * (jnp.expand_dims(peak, axes) - shift))).squeeze(axes)
        if masks:  # but it applies to no term of a row that is masked throughout
            factor = jnp.where(functools.reduce(jnp.logical_and, masks).any(axes), factor, 1)
        return total * with_axes(factor, total.ndim)


class _Match(NamedTuple):
    sum: _Sum
    others: list[Value]  # the operands that it needs besides those of the sum
    compute: Callable[[Arrays], Array]

    def replacement(self, node: Node, context: RewriteContext) -> Replacement:
        links = *self.sum.rate, *self.sum.constant, *self.sum.varying
        terms = self.sum.x, self.sum.shift, *(link.other for link in links if link.other)
        operands = list(dict.fromkeys([*(term.value for term in terms), *self.others]))
        return Replacement(
            lambda *arrays: self.compute(dict(zip(operands, arrays))).astype(node.outputs[0].dtype),
            operands,
            context.machine.seconds(read=self.sum.x.value.nbytes),
        )


def _extreme_behind(shift: Value, x: Value) -> Node | None:
    """Return the maximum or minimum, of an array like ``x``, from which a shift is computed."""
    waiting, seen = [shift], set()
    while waiting:
        node = (value := waiting.pop()).node
        if node and node not in seen and value.size < x.size:
            if node.name in ("reduce_max", "reduce_min") and node.inputs[0].size == x.size:
                return node
            seen.add(node)
            waiting += node.inputs
    return None


def _exponentials(value: Value) -> Multiple | None:
    return multiple_of(Term(value, tuple(range(value.ndim))), "exp") if value.size else None


def _sum_of(terms: Multiple, summed: Sequence[int], ndim: int) -> _Sum | None:
    axes, whole = tuple(sorted(map(int, summed))), terms.start.value
    if not (axes and (difference := multiple_of(terms.start.operand(0), "sub"))):
        return None
    rate = [scalar for link in difference.links if (scalar := link.constant_along(range(ndim)))]
    if len(rate) < len(difference.links):
        return None
    constant = [outer for link in terms.links if (outer := link.constant_along(axes))]
    varying = [link for link in terms.links if not link.constant_along(axes)]
    for side in (0, 1):
        x, shift = difference.start.operand(side), difference.start.operand(1 - side).constant_along(axes)
        if x.value.size == whole.size and shift and (extreme := _extreme_behind(shift.value, x.value)):
            return _Sum(axes, ndim, x, shift, extreme, rate + [Link("neg", None)] * side, constant, varying)
    return None


def _is_narrow(values: Value, pairing: Pairing, context: RewriteContext) -> bool:
    """Return True if a tile can take all the free axes of ``values``."""
    free = math.prod(n for n, axis in zip(values.shape, pairing) if axis is None)
    return values.dtype.name in FLOATS and 0 < 16 * free <= context.machine.untiled


def _as_sum(node: Node, context: RewriteContext) -> _Match | None:
    terms = _exponentials(node.inputs[0])
    if not (terms and (found := _sum_of(terms, node.params["axes"], node.inputs[0].ndim))):
        return None
    if found.waits():
        return _as_sum_of_products(terms, found.axes, found.ndim, context)
    return _Match(found, [], lambda arrays: found.total(arrays, None, None, None))


def _as_product(node: Node, side: int, context: RewriteContext) -> _Match | None:
    (summed, batch), values = node.params["dimension_numbers"], node.inputs[1 - side]
    terms = _exponentials(node.inputs[side])
    if not (terms and (found := _sum_of(terms, summed[side], node.inputs[side].ndim))):
        return None
    partners = dict(zip((*summed[1 - side], *batch[1 - side]), map(int, (*summed[side], *batch[side]))))
    pairing = tuple(partners.get(axis) for axis in range(values.ndim))
    if (
        found.waits(values)
        or values.dtype != node.inputs[side].dtype
        or not _is_narrow(values, pairing, context)
    ):
        return None
    kept = [axis for axis in range(node.inputs[side].ndim) if axis not in summed[side]]
    own = [i for i, axis in enumerate(kept) if axis not in batch[side]]
    free = list(range(len(kept), node.outputs[0].ndim))
    order = [*map(kept.index, batch[side]), *(free + own if side else own + free)]

    def product(arrays: Arrays) -> Array:
        return found.total(arrays, arrays[values], pairing, node.params["precision"]).transpose(order)

    return _Match(found, [values], product)


def _pairings(product: Multiple) -> list[Pairing]:
    """Return the axes of the expression that each operand of a product runs along."""
    (summed, batch), axes = product.node.params["dimension_numbers"], product.start.axes
    free = iter(axes[len(batch[0]) :])
    shared = [dict(zip(batch[side], axes)) | dict.fromkeys(summed[side]) for side in (0, 1)]
    return [
        tuple(own[axis] if axis in own else next(free) for axis in range(operand.ndim))
        for own, operand in zip(shared, product.node.inputs)
    ]


def _as_sum_of_products(
    terms: Multiple, axes: tuple[int, ...], ndim: int, context: RewriteContext
) -> _Match | None:
    """Take ``sum(p * (g @ v.T), 1)``, of attention's gradient, as ``sum(g * (p @ v), 1)``.

    The forward pass has ``p @ v`` already, so this spares a pass over the scores.
    """
    for link in terms.links:
        if not (link.name == "mul" and link.other and link.other.value.size == terms.start.value.size):
            continue
        if not (product := multiple_of(link.other, "dot_general")) or None in product.start.axes:
            continue
        links = [*(other for other in terms.links if other is not link), *product.links]
        found, pairings = _sum_of(terms._replace(links=links), axes, ndim), _pairings(product)
        for side, values in enumerate(product.node.inputs):
            if not found or found.varying or found.waits(values) or pairings[side].count(None) != 1:
                continue
            is_alone = set(axes) <= set(pairings[side]) - set(pairings[1 - side])
            if is_alone and _is_narrow(values, pairings[side], context):
                return _reassociated(found, product, side)
    return None


def _reassociated(found: _Sum, product: Multiple, side: int) -> _Match:
    operands, pairings = product.node.inputs, _pairings(product)
    kept = [axis for axis in range(found.ndim) if axis not in found.axes]
    places = tuple(len(kept) if axis is None else kept.index(axis) for axis in pairings[1 - side])

    def total(arrays: Arrays) -> Array:
        inner = found.total(arrays, arrays[operands[side]], pairings[side], product.node.params["precision"])
        outer = Term(operands[1 - side], places).array(arrays, inner.ndim).astype(inner.dtype)
        # As written, an infinity meets values of both signs, or a weight of zero.
        return (inner * jnp.where(jnp.isfinite(outer), outer, np.nan)).sum(-1)

    return _Match(found, operands, total)


def _match(node: Node, context: RewriteContext) -> _Match | None:
    if node.name == "dot_general":
        return _as_product(node, 0, context) or _as_product(node, 1, context)
    return _as_sum(node, context) if node.name == "reduce_sum" else None


def without_waiting(node: Node, context: RewriteContext) -> Replacement | None:
    """Return a sum over a softmax in a form that does not wait for the maximum, or None for other nodes."""
    match = _match(node, context)
    return match.replacement(node, context) if match else None


@rewrite("reduce_sum", "dot_general")
def softmax(node: Node, context: RewriteContext) -> Proposal:
    if context.fits or not (match := _match(node, context)):
        return None
    x = match.sum.x.value
    summed = [axis for axis in range(x.ndim) if match.sum.x.axes[axis] in match.sum.axes]
    run = min(math.prod(x.shape[max(summed, default=0) + 1 :]) * x.dtype.itemsize, _SHORTEST_RUN)
    if math.prod(x.shape[axis] for axis in summed) * run <= context.machine.small // 4:
        return Declined("a tile holds whole rows, so the sum waits for nothing")
    return match.replacement(node, context)
