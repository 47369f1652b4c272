"""Reshapes and slices of a large product, moved to its operands and to the sums that follow it.

``(h @ w + b)[:, :-1].reshape(-1, v)`` becomes ``h[:, :-1].reshape(-1, d) @ w + b``. The gradient's reshape
and padding move the other way, past the sums that use them. What is left can be computed block by block.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.ir.graph import ArrayFunction, Graph, Node, Replacement, Value, rebuild
from outsize.ir.primitives import ELEMENTWISE

NodeTest = Callable[[Node], bool]


class AxisChange(NamedTuple):
    """A reshape of some neighbouring axes or, with an ``offset``, a slice or a padding with zeros of one."""

    start: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    offset: int | None = None  # where the old first element is on the new axis

    @classmethod
    def of(cls, node: Node | None) -> Self | None:
        """Return what a node does, if it is one of these."""
        if node is None or node.name not in ("reshape", "slice", "pad"):
            return None
        before, after, start = node.inputs[0].shape, node.outputs[0].shape, 0
        while before and after and before[0] == after[0]:
            before, after, start = before[1:], after[1:], start + 1
        while before and after and before[-1] == after[-1]:
            before, after = before[:-1], after[:-1]
        if not (before and after and all(after) and all(before)):
            return None
        if node.name == "reshape":
            return cls(start, before, after) if node.params["dimensions"] is None else None
        if len(before) > 1:
            return None
        if node.name == "slice":
            is_dense = all(stride == 1 for stride in node.params["strides"] or ())
            return cls(start, before, after, -node.params["start_indices"][start]) if is_dense else None
        config = node.params["padding_config"]
        is_plain = all(min(low, high) >= 0 == between for low, high, between in config)
        return cls(start, before, after, config[start][0]) if is_plain and _is_zero(node.inputs[1]) else None

    @property
    def axes(self) -> list[int]:
        return list(range(self.start, self.start + len(self.before)))

    @property
    def inverse(self) -> "AxisChange":
        return AxisChange(self.start, self.after, self.before, self.offset and -self.offset)

    def at(self, start: int) -> Self:
        return self._replace(start=start)

    def shape(self, old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...]:
        return (*old[: self.start], *new, *old[self.start + len(self.before) :])

    def is_padding(self, ndim: int) -> Array:
        assert self.offset is not None
        places = jnp.arange(self.after[0]).reshape(self.shape((1,) * ndim, self.after))
        return (places < self.offset) | (places >= self.offset + self.before[0])

    def __call__(self, x: Array) -> Array:
        """Change an array, which may be a scalar or have a length of 1 where it is broadcast."""
        if self.before != (1,) and all(x.shape[axis] == 1 for axis in self.axes if x.ndim):
            return x.reshape(self.shape(x.shape, (1,) * len(self.after))) if x.ndim else x
        x = jnp.broadcast_to(x, self.shape(x.shape, self.before))
        if self.offset is None:
            return x.reshape(self.shape(x.shape, self.after))
        if self.after < self.before:
            return lax.slice_in_dim(x, -self.offset, self.after[0] - self.offset, axis=self.start)
        edges = self.offset, self.after[0] - self.before[0] - self.offset, 0
        config = [edges if axis == self.start else (0, 0, 0) for axis in range(x.ndim)]
        return lax.pad(x, np.zeros((), x.dtype), config)


def _is_zero(value: Value) -> bool:
    return value.literal is not None and not value.literal.any()


def _free_axes(product: Node, side: int) -> tuple[list[int], int]:
    """Return the axes of an operand that the result has too, other than batches, and where they start."""
    summed, batch = product.params["dimension_numbers"]
    free = [a for a in range(product.inputs[side].ndim) if a not in (*summed[side], *batch[side])]
    return free, product.outputs[0].ndim - len(free) if side else len(batch[0])


def _dot(product: Node, operands: Sequence[Array], changes: dict[int, AxisChange]) -> Array:
    """Multiply operands of which some have been changed. Changed axes are all free, or all summed."""

    def renumbered(side: int, axes: Sequence[int]) -> tuple[int, ...]:
        if not (change := changes.get(side)):
            return tuple(axes)
        growth, new = len(change.after) - len(change.before), change.inverse.axes
        found: list[int] = []
        for axis in axes:
            if axis in change.axes:
                found += new * (axis == change.start)
            else:
                found.append(axis if axis < change.start else axis + growth)
        return tuple(found)

    numbers = tuple(
        tuple(renumbered(side, axes) for side, axes in enumerate(pair))
        for pair in product.params["dimension_numbers"]
    )
    return product.primitive.bind(*operands, **{**product.params, "dimension_numbers": numbers})


def _in_operand(product: Node, change: AxisChange) -> tuple[int, AxisChange] | None:
    """Return the side that a change of a product's result falls on, and the same change of that operand."""
    for side in (0, 1):
        free, first = _free_axes(product, side)
        axes = [free[a - first] for a in change.axes if 0 <= a - first < len(free)]
        if axes and axes == change.at(axes[0]).axes:
            return side, change.at(axes[0])
    return None


def _makers(value: Value, change: AxisChange, expands: NodeTest) -> list[Node] | None:
    """Return the products and the elementwise work that give a value, if a change can pass them all."""
    nodes: set[Node] = set()
    waiting, size = [value], value.size
    while waiting:
        value = waiting.pop()
        if (maker := value.node) in nodes or value.size < size:  # such as a bias, which is changed by itself
            continue
        if maker and maker.name in ELEMENTWISE and len(maker.outputs) == 1:
            waiting += maker.inputs
        elif not (
            maker and (maker.name == "broadcast_in_dim" or (expands(maker) and _in_operand(maker, change)))
        ):
            return None
        nodes.add(maker)
    others = [v for n in nodes for v in n.inputs if n.name not in ELEMENTWISE or v.node not in nodes]
    return sorted(nodes) if any(map(expands, nodes)) and not _depends(others, nodes) else None


def _depends(values: Iterable[Value], nodes: set[Node]) -> bool:
    """Return True if a value comes from one of these nodes, as a softmax's sums do from its scores."""
    first, seen, waiting = min(nodes), set(), list(values)
    while waiting:
        if (node := waiting.pop().node) and not (node < first or node in seen):
            seen.add(node)
            waiting += node.inputs
    return not nodes.isdisjoint(seen)


def _raised(node: Node, expands: NodeTest) -> Replacement | None:
    """Move a reshape or a slice to the operands of the products behind it."""
    change = AxisChange.of(node)
    if not (change and node.name != "pad" and (nodes := _makers(node.inputs[0], change, expands))):
        return None
    leaves = list(dict.fromkeys(v for maker in nodes for v in maker.inputs if v.node not in nodes))

    def changed(*arrays: Array) -> Array:
        old, new = dict(zip(leaves, arrays)), dict[Value, Array]()
        for maker in nodes:
            (result,) = maker.outputs
            if maker.name in ELEMENTWISE:
                operands = [new[v] if v in new else change(old[v]) for v in maker.inputs]
                new[result] = maker.primitive.bind(*operands, **maker.params)
            elif maker.name == "broadcast_in_dim":
                added = [a for a in range(result.ndim) if a not in maker.params["broadcast_dimensions"]]
                thin = change(lax.expand_dims(old[maker.inputs[0]], added))
                new[result] = jnp.broadcast_to(thin, change.shape(result.shape, change.after))
            elif found := _in_operand(maker, change):
                side, moved = found
                operands = [moved(old[v]) if i == side else old[v] for i, v in enumerate(maker.inputs)]
                new[result] = _dot(maker, operands, {side: moved})
        return new[node.inputs[0]]

    return Replacement(changed, leaves)


def _lowered(node: Node, expanded: Collection[Value], expands: NodeTest) -> Replacement | None:
    """Move a reshape or a padding of an ``expanded`` value past a node that uses it."""
    changed = [v for v in node.inputs if v in expanded and v.node and v.node.name in ("reshape", "pad")]
    if not (changed and (change := AxisChange.of(changed[0].node))):
        return None
    originals = {v: v.node.inputs[0] for v in changed if v.node and AxisChange.of(v.node) == change}
    others = [v for v in node.inputs if v in expanded and v not in originals]
    function: ArrayFunction | None = None
    if node.name == "reduce_sum":
        function = _past_sum(node, change)
    elif node.name == "dot_general" and sum(v in expanded for v in node.inputs) == 1:
        function = _past_product(node, node.inputs.index(changed[0]), change)
    elif node.name in ELEMENTWISE and all(_makers(v, change.inverse, expands) for v in others):
        function = _past_elementwise(node, originals, change)
    return Replacement(function, [originals.get(v, v) for v in node.inputs]) if function else None


def _past_sum(node: Node, change: AxisChange) -> ArrayFunction | None:
    summed, changed = node.params["axes"], change.inverse.axes
    if len({axis in summed for axis in changed}) > 1:
        return None
    growth = len(change.after) - len(change.before)
    axes = [a if a < change.start else a - growth for a in summed if a not in changed]
    if changed[0] in summed:
        return lambda x: lax.reduce_sum(x, sorted(axes + change.axes))
    return lambda x: change.at(change.start - sum(a < change.start for a in axes))(lax.reduce_sum(x, axes))


def _past_elementwise(node: Node, changed: Collection[Value], change: AxisChange) -> ArrayFunction | None:
    if change.offset is not None:  # zeros have to stay zeros
        factor = node.inputs[-1].literal
        is_scaling = node.name in ("mul", "div") and factor is not None and 0 < abs(factor) < np.inf
        if not (is_scaling or node.name in ("convert_element_type", "neg")):
            return None
    if len(node.outputs) > 1 or any(value.shape != node.outputs[0].shape for value in changed):
        return None

    def compute(*arrays: Array) -> Array:
        operands = (x if v in changed else change.inverse(x) for v, x in zip(node.inputs, arrays))
        return change(node.primitive.bind(*operands, **node.params))

    return compute


def _past_product(node: Node, side: int, change: AxisChange) -> ArrayFunction | None:
    (summed, _), back = node.params["dimension_numbers"], change.inverse
    free, first = _free_axes(node, side)
    partners = [summed[1 - side][summed[side].index(axis)] for axis in back.axes if axis in summed[side]]

    def times_zero(other: Array) -> Array:
        """Return what the padding gives, which is NaN where the other operand is not finite."""
        padded = node.inputs[side]
        zeros = jnp.zeros([1 if a in free else n for a, n in enumerate(padded.shape)], padded.dtype)
        return _dot(node, [other, zeros] if side else [zeros, other], {})

    def summing(*arrays: Array) -> Array:
        other, alike = arrays[1 - side], back.at(partners[0])
        operands = [x if i == side else alike(x) for i, x in enumerate(arrays)]
        total = _dot(node, operands, {side: back, 1 - side: alike})
        if change.offset is None:
            return total
        return total + times_zero(jnp.where(alike.inverse.is_padding(other.ndim), other, 0))

    def keeping(*arrays: Array) -> Array:
        moved = change.at(first + free.index(change.start))
        found = moved(_dot(node, arrays, {side: back}))
        if change.offset is None:
            return found
        return jnp.where(moved.is_padding(found.ndim), times_zero(arrays[1 - side]), found)

    if partners and partners == back.at(partners[0]).axes:
        return summing
    return keeping if set(back.axes) <= set(free) else None


def without_rearranging(graph: Graph, expands: NodeTest) -> Graph:
    """Return a graph with the rearranging moved off these products, or the same one if none can be."""
    expanded: set[Value] = set()
    is_changed = False

    def replace(node: Node) -> Replacement | None:
        nonlocal is_changed
        follows = not expanded.isdisjoint(node.inputs)
        if follows and (found := _raised(node, expands) or _lowered(node, expanded, expands)):
            is_changed = True
            return found
        if expands(node) or (follows and (node.name in ELEMENTWISE or AxisChange.of(node))):
            expanded.update(node.outputs)
        return None

    changed = rebuild(graph, replace=replace) if any(map(AxisChange.of, graph.nodes)) else graph
    return changed if is_changed else graph
