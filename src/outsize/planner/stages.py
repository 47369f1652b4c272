"""The stages of a chain of stencils, each of which a kernel finishes before it starts the next.

Left to itself, XLA fuses a step into the next one, and so computes it, and its edges, again for each
neighbour that uses it. With a barrier after each stage, it makes one plain loop of each.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from outsize.ir.graph import Node, Value
from outsize.planner.bounds import Access, TileOp
from outsize.tiling.periodic import is_local
from outsize.tiling.rules import Flow, Kind
from outsize.tiling.spans import Box, Scale, Span


class Stages(NamedTuple):
    """How to emit the ops of a kernel. One that holds no chain of stencils has no ``ends``."""

    ops: Sequence[TileOp]  # in order
    ends: set[Node]  # those whose results are written out, for the next stage to read
    # The pads that end a stage, with the box of the operand that each holds. The next stage reads that too.
    pads: dict[Node, Access]
    rims: dict[tuple[int | None, Scale], int]  # the greatest `extra` of the spans of each loop and scale

    def is_fused(self, op: TileOp) -> bool:
        """Return True if an op's results take no memory."""
        is_parallel = op.tiling.overlaps or all(f.kind is Kind.PARALLEL for f in op.tiling.factors)
        return bool(self.ends) and op.node not in self.ends and is_parallel and is_local(op.node)

    def last_uses(self) -> dict[Value, int]:
        """Return the position of the op that last needs each value, directly or through fused ops."""
        last: dict[Value, int] = {}
        for i, op in reversed(list(enumerate(self.ops))):
            end = max(last.get(value, i) for value in op.node.outputs) if self.is_fused(op) else i
            last.update((value, max(end, last.get(value, i))) for value in op.inputs)
        return last

    def widest(self, box: Box) -> Box:
        """Return a box with the rim of the first stage, since the later ones take its place in memory."""
        if not self.ends:
            return box
        return tuple(s._replace(extra=self.rims.get((s.loop, s.scale), s.extra)) for s in box)


def find_stages(ops: Sequence[TileOp]) -> Stages:
    shared = _shared(ops)
    shifted, stencils = set(shared), set[Value]()
    for op in ops if shared else ():
        is_moved, is_after = (not values.isdisjoint(op.inputs) for values in (shifted, stencils))
        if is_moved and _only_moves(op):
            shifted.update(op.node.outputs)
        if is_after or (is_moved and not _only_moves(op)):
            stencils.update(op.node.outputs)
    ends = [op for op in ops if op.tiling.computes and (shared & stencils).intersection(op.node.outputs)]
    nodes, pads = {op.node for op in ends}, dict[Node, Access]()
    places: dict[Node, list[int]] = defaultdict(list)
    for i, op in enumerate(ops if ends else ()):
        places[op.node].append(i)
    order = list(map(float, range(len(ops))))
    for op in ends:
        maker, held = op.inputs[0].node, _operand_in(op)
        if not (held and maker in nodes and len(places[maker]) == len(places[op.node]) == 1):
            continue
        if all(map(Span.holds, held.box, ops[places[maker][0]].box(held.value))):
            nodes.remove(maker)
            pads[op.node], order[places[op.node][0]] = held, order[places[maker][0]] + 1e-3
    spans = (
        span for op in (ops if ends else ()) for box in op.sources for span in box if span.loop is not None
    )
    rims = {(span.loop, span.scale): span.extra for span in sorted(spans, key=lambda span: span.extra)}
    return Stages([ops[i] for i in sorted(range(len(ops)), key=order.__getitem__)], nodes, pads, rims)


def _only_moves(op: TileOp) -> bool:
    return op.tiling.flow is Flow.COPIES and (op.tiling.wraps is not None or not op.tiling.computes)


def _shared(ops: Sequence[TileOp]) -> set[Value]:
    """Return the values of which one element serves several places."""
    asked: dict[Value, dict[Box, None]] = defaultdict(dict)
    shared: set[Value] = set()
    for op in reversed(ops):
        for value, box in zip(op.inputs, op.sources):
            if value.shape and box not in asked[value]:
                if any(_is_shifted(box, other) for other in asked[value]):
                    shared.add(value)
                asked[value][box] = None
        if op.tiling.overlaps or (not op.tiling.computes and not shared.isdisjoint(op.node.outputs)):
            shared.update(op.inputs[:1])
    return shared


def _is_shifted(a: Box, b: Box) -> bool:
    """Return True if two boxes mostly overlap, and start at different indices."""
    return any(s.shift != t.shift for s, t in zip(a, b)) and all(
        s.motion == t.motion
        and 2 * abs(s.shift - t.shift) < (min(s.extra, t.extra) if s.is_fixed else math.inf)
        for s, t in zip(a, b)
    )


def _operand_in(op: TileOp) -> Access | None:
    """Return the box of its operand that the tile of a plain pad is."""
    if op.node.name != "pad" or op.inputs[1].literal is None:
        return None
    config = op.node.params["padding_config"]
    if any(min(low, high) < 0 or interior for low, high, interior in config):
        return None
    return Access(op.inputs[0], tuple(span.moved(-int(low)) for span, (low, _, _) in zip(op.domain, config)))
