"""Computing only a part of a node's results, and showing that part as the whole."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from jax import Array
from jax.extend.core import Primitive

from outsize.ir.graph import Node, Value
from outsize.tiling.rules import Axis, Domain, Flow, TileContext, Tiling, parallel, rule, tiling_of, windowed
from outsize.tiling.spans import Span

T = TypeVar("T")
# Its operands are those of the node ``of``, and then the scalars that ``corner`` names.
part_p = Primitive("part")
# ``result[corner + i] = x[i]``. The other elements are arbitrary, since nothing needs them.
part_in_place_p = Primitive("part_in_place")


class Start(NamedTuple):
    """Where a part begins along one axis: at ``shift``, plus multiples of some of the node's operands."""

    shift: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # each an operand's position, and its multiple

    def added_to(self, span: Span, operands: Sequence[Value], sign: int = 1) -> Span:
        terms = Counter[Value]()
        for scalar, factor in (*span.terms, *((operands[i], sign * factor) for i, factor in self.terms)):
            terms[scalar] += factor
        moved = span.moved(sign * self.shift)
        return moved._replace(terms=tuple(term for term in terms.items() if term[1]))


@dataclasses.dataclass(frozen=True)
class Original:
    """A node without its operands. Two are equal if they compute the same, and may share a kernel."""

    node: Node = dataclasses.field(compare=False)
    signature: object

    @classmethod
    def of(cls, node: Node) -> "Original":
        return cls(node, (node.signature(), repr(node.outputs)))

    def on(self, operands: Sequence[Value]) -> Node:
        node = dataclasses.replace(self.node, inputs=list(operands[: len(self.node.inputs)]))
        node.outputs = [Value(v.shape, v.dtype, node, v.index) for v in self.node.outputs]
        return node


@rule("part")
def part(node: Node) -> Tiling:
    original = node.params["of"].on(node.inputs)
    own, count = tiling_of(original), len(original.inputs)

    def moved(domain: Domain) -> Domain:
        return tuple(start.added_to(span, node.inputs) for start, span in zip(node.params["corner"], domain))

    def follow(axis: Axis) -> Axis:
        if axis is None:
            return None
        return lambda domain: moved(domain)[axis] if isinstance(axis, int) else axis(moved(domain))

    def there(function: Callable[..., T]) -> Callable[..., T]:
        def call(tile: TileContext, *arguments: Array) -> T:
            inner = {
                "node": original,
                "tiling": own,
                "domain": moved(tile.domain),
                "boxes": tile.boxes[:count],
            }
            scalars = len(node.inputs) - count
            return function(dataclasses.replace(tile, **inner), *arguments[: len(arguments) - scalars])

        return call

    return dataclasses.replace(
        own,
        factors=[factor._replace(size=size) for factor, size in zip(own.factors, node.params["sizes"])],
        operands=[*(list(map(follow, axes)) for axes in own.operands), *[[]] * (len(node.inputs) - count)],
        emit=there(own.emit),
        reduction=own.reduction and own.reduction._replace(partial=there(own.reduction.partial)),
        carry=own.carry and own.carry._replace(initial=there(own.carry.initial), step=there(own.carry.step)),
    )


@rule("part_in_place")
def part_in_place(node: Node) -> Tiling:
    def back(start: Start) -> Callable[[Span], Span]:
        return lambda span: start.added_to(span, node.inputs, -1)

    shape, axes = node.outputs[0].shape, windowed(node, dict(enumerate(map(back, node.params["corner"]))))
    operands = [axes, *[[]] * (len(node.inputs) - 1)]
    return Tiling(
        parallel(shape), operands, [range(len(shape))], lambda tile, x, *_: [x], cost=0, flow=Flow.COPIES
    )
