"""Finding the array of which a value is an elementwise multiple, through transposes and masks."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.ir.folding import known_value
from outsize.ir.graph import Node, Value

FLOATS = ("bfloat16", "float16", "float32", "float64")
_LONGEST_CHAIN = 10
_LINEAR_OPERANDS = {"convert_element_type": [0], "div": [0], "mul": [0, 1], "neg": [0]}

Arrays = Mapping[Value, Array]


def _moves_axes(node: Node) -> bool:
    """Return True for a transpose, and for a node that only adds or drops axes of length 1."""
    if node.name not in ("broadcast_in_dim", "reshape", "squeeze"):
        return node.name == "transpose"
    before, after = ([n for n in value.shape if n != 1] for value in (node.inputs[0], node.outputs[0]))
    return before == after and (node.name != "reshape" or node.params["dimensions"] is None)


class Term(NamedTuple):
    """A value, and for each of its axes the axis of the whole expression that it runs along."""

    value: Value
    axes: tuple[int | None, ...]  # an axis of length 1 may have none

    def operand(self, index: int) -> "Term":
        """Return an operand of the node that makes it, which is elementwise or only moves axes."""
        node = self.value.node
        assert node
        value = node.inputs[index]
        if node.name == "transpose":
            return Term(value, tuple(self.axes[axis] for axis in np.argsort(node.params["permutation"])))
        if node.name in ("reshape", "squeeze"):
            long = iter(axis for axis, n in zip(self.axes, self.value.shape) if n != 1)
            return Term(value, tuple(None if n == 1 else next(long) for n in value.shape))
        kept = node.params["broadcast_dimensions"] if node.name == "broadcast_in_dim" else range(value.ndim)
        return Term(value, tuple(self.axes[axis] for axis in kept))

    def constant_along(self, axes: Collection[int]) -> "Term | None":
        """Return it as it was before it was broadcast along some axes, or None if it varies along them."""
        if not any(n > 1 and axis in axes for axis, n in zip(self.axes, self.value.shape)):
            return self
        node = self.value.node
        is_moved = node and (node.name == "broadcast_in_dim" or _moves_axes(node))
        return self.operand(0).constant_along(axes) if is_moved else None

    def array(self, arrays: Arrays, ndim: int) -> Array:
        """Return it with the ``ndim`` axes of the expression, of length 1 where it does not vary."""
        x = arrays[self.value].squeeze([i for i, axis in enumerate(self.axes) if axis is None])
        x = x.transpose(np.argsort([axis for axis in self.axes if axis is not None]))
        return jnp.expand_dims(x, [axis for axis in range(ndim) if axis not in self.axes])


class Link(NamedTuple):
    """A step that is linear in an array."""

    name: str  # "neg", "mul", "div", or for a mask "keep" or "drop"
    other: Term | None  # the factor, the divisor or the mask

    @property
    def is_mask(self) -> bool:
        return self.name in ("keep", "drop")

    def constant_along(self, axes: Collection[int]) -> "Link | None":
        """Return it in a form that can be applied after a sum along some axes, or None if it has none."""
        if self.other is None:
            return self
        other = None if self.is_mask else self.other.constant_along(axes)
        return Link(self.name, other) if other else None

    def kept(self, arrays: Arrays, ndim: int) -> Array:
        """Return which elements a mask keeps."""
        assert self.other
        return self.other.array(arrays, ndim) if self.name == "keep" else ~self.other.array(arrays, ndim)

    def apply(self, x: Array, arrays: Arrays) -> Array:
        if self.other is None:
            return -x
        if self.is_mask:
            return jnp.where(self.kept(arrays, x.ndim), x, 0)
        other = self.other.array(arrays, x.ndim).astype(x.dtype)
        return x * other if self.name == "mul" else x / other


class Multiple(NamedTuple):
    """The result of a node, and the links that lead from there to the value that was asked about."""

    node: Node
    start: Term
    links: list[Link]


def _is_zero(value: Value) -> bool:
    while value.node and value.node.name == "broadcast_in_dim":
        value = value.node.inputs[0]
    known = known_value(value, {})
    return known is not None and not known.any()


def multiple_of(term: Term, name: str, depth: int = 0) -> Multiple | None:
    """Return how a term is a multiple of a result of the primitive ``name``, or None if it is not one."""
    node = term.value.node
    if node is None or term.value.dtype.name not in FLOATS or depth > _LONGEST_CHAIN:
        return None
    if node.name == name:
        return Multiple(node, term, [])
    linear = [0] if _moves_axes(node) else _LINEAR_OPERANDS.get(node.name, [])
    if node.name == "select_n" and node.inputs[0].dtype == np.bool_:
        linear = [i for i in (1, 2) if _is_zero(node.inputs[3 - i])]
    for i in linear:
        if node.inputs[i].size == term.value.size and (
            found := multiple_of(term.operand(i), name, depth + 1)
        ):
            if node.name == "select_n":
                found.links.append(Link("keep" if i == 2 else "drop", term.operand(0)))
            elif node.name in ("mul", "div", "neg"):
                found.links.append(Link(node.name, None if node.name == "neg" else term.operand(1 - i)))
            return found
    return None
