"""What can be proved about an array of indices, beneath the wrapping and clamping that `jax.numpy` adds."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from outsize.ir.graph import DType, Node, Value

_DEEPEST = 64


class Clipped(NamedTuple):
    """Integers that equal ``clip(source + shift, low, high)`` in C order. They are constant if the ends meet.

    If ``i`` lies in [0, 9], then ``maximum(i, 1) - 1`` is ``Clipped(i, -1, 0, 8)``.
    """

    source: Value
    shift: int
    low: int
    high: int

    @property
    def constant(self) -> int | None:
        return self.low if self.low == self.high else None

    def within(self, low: int, high: int) -> "Clipped":
        return self._replace(low=min(max(self.low, low), high), high=min(max(self.high, low), high))


def keeps_order(node: Node) -> bool:
    """Return True if a node's result has the elements of its one operand, in the same C order."""
    if len(node.inputs) != 1 or len(node.outputs) != 1 or node.inputs[0].size != node.outputs[0].size:
        return False
    shape, params = node.inputs[0].shape, node.params
    if node.name == "rev":
        return all(shape[axis] == 1 for axis in params["dimensions"])
    if node.name == "broadcast_in_dim":
        axes = [axis for axis, n in zip(params["broadcast_dimensions"], shape) if n > 1]
    elif node.name in ("transpose", "reshape"):
        axes = [
            axis for axis in params.get("permutation") or params.get("dimensions") or () if shape[axis] > 1
        ]
    else:
        return node.name in ("copy", "slice", "squeeze", "stop_gradient", "unstack")
    return axes == sorted(axes)


def unshaped(value: Value) -> Value:
    """Return the earliest value that has the same elements in the same C order."""
    while value.node and keeps_order(value.node):
        value = value.node.inputs[0]
    return value


def is_filled(value: Value, number: int) -> bool:
    """Return True if a value is a broadcast of this number."""
    while value.node and value.node.name in ("broadcast_in_dim", "convert_element_type", "copy", "reshape"):
        value = value.node.inputs[0]
    return value.literal is not None and bool(value.literal == number)


def _limits(dtype: DType) -> tuple[int, int] | None:
    if isinstance(dtype, np.dtype) and dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == np.bool_ else None


class IndexValues:
    """Describes integers and truth values, given the ranges that some of them are assumed to have."""

    def __init__(self, assumed: Mapping[Value, tuple[int, int]] | None = None) -> None:
        self._known = {value: Clipped(value, 0, *ends) for value, ends in (assumed or {}).items()}

    def plain(self, value: Value) -> Value:
        """Return the earliest value that is proved to have the same elements in the same C order."""
        found = self.describe(value)
        is_same = found and found.constant is None and found == self.describe(found.source)
        return found.source if found and is_same else value

    def describe(self, value: Value, depth: int = 0) -> Clipped | None:
        """Return what is known of a value, or None if it is neither an integer nor a truth value."""
        if value in self._known or not (limits := _limits(value.dtype)):
            return self._known.get(value)
        found = None
        if value.literal is not None:
            found = Clipped(value, 0, int(value.literal), int(value.literal))
        elif value.node and depth < _DEEPEST:
            found = self._derive(value, value.node, depth + 1)
        if found is None or found.low < limits[0] or found.high > limits[1]:  # it may have wrapped
            found = Clipped(value, 0, *limits)
        elif found.source.size != value.size:  # a broadcast keeps only the range
            found = Clipped(value, 0, found.low, found.high)
        return self._known.setdefault(value, found)

    def _derive(self, value: Value, node: Node, depth: int) -> Clipped | None:
        name = node.name
        if name == "iota":
            return Clipped(value, 0, 0, value.shape[node.params["dimension"]] - 1)
        if name == "select_n":
            which = self.describe(node.inputs[0], depth)
            is_known = which and which.constant in range(len(node.inputs) - 1)
            return self.describe(node.inputs[1 + which.low], depth) if which and is_known else None
        if keeps_order(node) or (name == "convert_element_type" and value.dtype != np.bool_):
            return self.describe(node.inputs[0], depth)
        if name in ("broadcast_in_dim", "rev", "slice", "sort", "transpose", "cumsum"):
            moved = self.describe(node.inputs[value.index], depth)
            count = value.shape[node.params["axis"]] if name == "cumsum" else 1
            if moved is None:
                return None
            return Clipped(value, 0, min(moved.low, count * moved.low), max(moved.high, count * moved.high))
        if name in ("add", "sub", "div", "rem", "min", "max", "and", "lt", "eq", "ne"):
            a, b = (self.describe(operand, depth) for operand in node.inputs)
            return _combined(value, name, a, b) if a and b else None
        return None


def _combined(value: Value, name: str, a: Clipped, b: Clipped) -> Clipped | None:
    def constant(number: int) -> Clipped:
        return Clipped(value, 0, int(number), int(number))

    if a.constant is not None and name in ("add", "min", "max"):
        a, b = b, a
    if name == "and":
        return constant(0) if 0 in (a.constant, b.constant) else None
    if (c := b.constant) is None:
        return None
    match name:
        case "add" | "sub":
            c = c if name == "add" else -c
            return Clipped(a.source, a.shift + c, a.low + c, a.high + c)
        case "min":
            return a.within(min(a.low, c), c)
        case "max":
            return a.within(c, max(a.high, c))
        case "div" if c == 1:
            return a
        case "rem" if c == 1 or a.constant == c > 0:
            return constant(0)
        case "rem" if a.low >= 0 and a.high < c:
            return a
        case "lt" if not a.low < c <= a.high:
            return constant(a.high < c)
        case "eq" | "ne" if a.constant is not None:
            return constant((a.constant == c) == (name == "eq"))
    return None
