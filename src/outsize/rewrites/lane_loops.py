"""Loops that each row or element runs for itself. The tiles go outside such a loop, so it takes one pass."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from outsize.ir.control_flow import in_lanes, loop_signature
from outsize.ir.graph import (
    Builder,
    Graph,
    Node,
    Replacement,
    Value,
    inner_bytes,
    needed,
    peak_bytes,
    rebuild,
)
from outsize.ir.primitives import internal_primitive
from outsize.ir.references import without_references
from outsize.machine import Machine
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, apply_rewrites, rewrite
from outsize.tiling.lanes import Lanes, find_lanes, run_in_lanes
from outsize.tiling.rules import Carry, Factor, Flow, Kind, TileContext, Tiling, rule, tiling_of

_LIKELY_ITERATIONS = 20  # of a while loop
_SHORTEST_RUN = 1024  # bytes; reading a file in shorter pieces costs more than a pass for each iteration


@dataclass(frozen=True, eq=False)
class _LaneLoop:
    """A loop or a conditional as graphs, all of whose inputs are stand-ins for the node's operands."""

    node: Node
    inputs: dict[int, Value]  # by position; for an array that is scanned over, one row
    bodies: list[Graph]  # a loop has one
    condition: Graph | None
    given: list[int]  # the node's results that the bodies give: first the wanted ones
    wanted: int
    carried: range  # the positions of the operands that start the carry

    @property
    def graphs(self) -> list[Graph]:
        return [*self.bodies, *filter(None, [self.condition])]

    @property
    def carries(self) -> dict[int, Value]:
        """The stand-in for each part of the carry, by its position among a body's results."""
        return {i: self.inputs[self.carried[j]] for i, j in enumerate(self.given) if j < len(self.carried)}

    def is_scanned(self, position: int) -> bool:
        return self.node.name == "scan" and position >= self.carried.stop

    def is_stacked(self, result: int) -> bool:
        return self.node.name == "scan" and self.given[result] >= len(self.carried)

    @functools.cached_property
    def all_lanes(self) -> Lanes:
        first = self.bodies[0].outputs
        ties = [pair for body in self.bodies for pair in zip(first, body.outputs)]
        ties += [(first[i], value) for i, value in self.carries.items()]
        if self.condition:
            ties += [(self.condition.outputs[0], value) for value in self.carries.values()]
        return find_lanes(self.graphs, ties)

    def lanes_of(self, result: int) -> list[int]:
        value = self.bodies[0].outputs[result]
        found = [self.all_lanes.get((value, axis)) for axis, n in enumerate(value.shape) if n > 1]
        return [lane for lane in found if lane is not None]

    @functools.cached_property
    def lanes(self) -> Lanes:
        """Those that all the wanted results have, numbered in the order of the first one's axes."""
        shared = [n for n in self.lanes_of(0) if all(n in self.lanes_of(i) for i in range(self.wanted))]
        return {place: shared.index(lane) for place, lane in self.all_lanes.items() if lane in shared}

    def axes(self, value: Value) -> list[int | None]:
        return [self.lanes.get((value, axis)) for axis in range(value.ndim)]

    @functools.cached_property
    def lengths(self) -> list[int]:
        first = self.bodies[0].outputs[0]
        return [n for n, lane in zip(first.shape, self.axes(first)) if lane is not None]

    def lane_bytes(self, values: Iterable[Value]) -> int:
        """Return the size of some values if every lane axis had the length 1."""
        return sum(
            v.dtype.itemsize * math.prod(n for n, lane in zip(v.shape, self.axes(v)) if lane is None)
            for v in values
        )

    def held(self, *, in_lanes: bool) -> int:
        """Return what one lane holds, or else what all of them share. The largest few temporaries count."""
        inputs, made = self.inputs.values(), [v for g in self.graphs for n in g.nodes for v in n.outputs]
        sizes = [
            [self.lane_bytes([v]) for v in values if in_lanes == any(a is not None for a in self.axes(v))]
            for values in (inputs, made)
        ]
        return sum(sizes[0]) + sum(sorted(sizes[1])[-4:])

    def pruned(self, wanted: Collection[int]) -> "_LaneLoop":
        """Return what it takes to give some of the results."""
        given = list(wanted)
        while True:
            bodies = [_giving(body, [body.outputs[j] for j in given]) for body in self.bodies]
            graphs = [*bodies, *filter(None, [self.condition])]
            used = {v for g in graphs for values in (g.outputs, *(n.inputs for n in g.nodes)) for v in values}
            more = [j for j, i in enumerate(self.carried) if self.inputs[i] in used and j not in given]
            if not more:
                break
            given += more
        kept = {self.carried[j] for j in given if j < len(self.carried)} | {
            0 if self.node.name == "cond" else -1
        }
        inputs = {i: value for i, value in self.inputs.items() if value in used or i in kept}
        return replace(self, inputs=inputs, bodies=bodies, given=given, wanted=len(wanted))


def _giving(graph: Graph, outputs: list[Value]) -> Graph:
    return Graph(graph.inputs, needed(graph.nodes, outputs), outputs, graph.constants)


def _as_graphs(node: Node, machine: Machine) -> _LaneLoop:
    inputs = [Value(value.shape, value.dtype) for value in node.inputs]

    def graph(body: ClosedJaxpr, operands: Sequence[Value]) -> Graph:
        builder = Builder()
        flat = builder.finish(inputs, builder.inline(without_references(body), operands, node.origin))
        flat = apply_rewrites(flat, RewriteContext(machine, constants=flat.constants, fits=True))
        return rebuild(flat, replace=lambda inner: _nested(inner, machine))

    condition, carried = None, range(0)
    if node.name == "cond":
        bodies = [graph(branch, inputs[1:]) for branch in node.params["branches"]]
    else:
        loop = loop_signature(node.name, node.params)
        tested, constants, carry, scanned = loop.split(inputs)
        carried = range(len(tested) + len(constants), len(inputs) - len(scanned))
        inputs[carried.stop :] = [Value(value.shape[1:], value.dtype) for value in scanned]
        bodies = [graph(loop.body, inputs[len(tested) :])]
        condition = graph(loop.condition, tested + carry) if loop.condition else None
    results = list(range(len(node.outputs)))
    return _LaneLoop(node, dict(enumerate(inputs)), bodies, condition, results, len(results), carried)


def _parts(loop: _LaneLoop) -> list[_LaneLoop]:
    """Split a loop into one for each kind of result, so that a counter does not wait for any tile."""
    groups = defaultdict(list)
    for result in loop.given:
        groups[frozenset(loop.lanes_of(result))].append(result)
    return [loop.pruned(results) for results in groups.values()]


def _result_types(*operands: ShapedArray, loop: _LaneLoop) -> list[ShapedArray]:
    return [
        ShapedArray(v.shape, v.dtype) for v in map(loop.node.outputs.__getitem__, loop.given[: loop.wanted])
    ]


lane_loop_p = internal_primitive("lane_loop", _result_types, several=True)


def _together(parts: Sequence[_LaneLoop], *operands: Array) -> list[Array]:
    results: dict[int, Array] = {}
    for part in parts:
        results.update(zip(part.given, lane_loop_p.bind(*(operands[i] for i in part.inputs), loop=part)))
    return [results[i] for i in sorted(results)]


def _nested(node: Node, machine: Machine) -> Replacement | None:
    if node.name not in ("scan", "while", "cond") or node.params.get("branches_platforms"):
        return None
    return Replacement(functools.partial(_together, _parts(_as_graphs(node, machine))))


@rewrite("scan", "while")
def tiles_outside(node: Node, context: RewriteContext) -> Proposal:
    """Parallel along the axes that its body is parallel along, so that the whole loop takes one pass."""
    machine, loop = context.machine, loop_signature(node.name, node.params)
    step = sum(a.size * a.dtype.itemsize for a in (*loop.body.in_avals, *loop.body.out_avals))
    if context.fits or node.has_effects or step + inner_bytes(node) <= machine.branch:
        return None
    parts = _parts(_as_graphs(node, machine))
    for part in parts:
        lanes_in_a_tile = machine.working // 4 // max(part.held(in_lanes=True), 1)
        if part.held(in_lanes=False) > machine.large or lanes_in_a_tile < 2:
            return Declined("its body needs too much of its arrays at once")
        if any(_is_scattered(part, value, lanes_in_a_tile, machine) for value in part.inputs.values()):
            return Declined("its lanes are too scattered in their files")
    if not any(part.lengths for part in parts):
        return Declined("its body is parallel along no axis")
    spared = max(node.params.get("length", _LIKELY_ITERATIONS) - 1, 0) * sum(
        value.nbytes for value in node.outputs[: loop.carried]
    )
    return Replacement(
        functools.partial(_together, parts), saving=machine.seconds(read=spared, written=spared)
    )


def _is_scattered(loop: _LaneLoop, value: Value, count: int, machine: Machine) -> bool:
    """Return True if a tile of ``count`` lanes would take short pieces from all over a large array."""
    run, axes = value.dtype.itemsize, loop.axes(value)
    for axis in reversed(range(value.ndim)):
        if axes[axis] is not None and count < value.shape[axis]:
            is_strided = any(lane is None and n > 1 for lane, n in zip(axes[:axis], value.shape))
            is_short = run * count < min(_SHORTEST_RUN, machine.untiled // 16)
            return is_strided and is_short and value.nbytes > machine.large
        run, count = run * value.shape[axis], count // (1 if axes[axis] is None else value.shape[axis])
    return False


@rule("lane_loop")
def lane_loop(node: Node) -> Tiling:
    loop: _LaneLoop = node.params["loop"]
    factors, time = [Factor(length) for length in loop.lengths], len(loop.lengths)
    operands = [[time] * loop.is_scanned(i) + loop.axes(value) for i, value in loop.inputs.items()]
    results = [[time] * loop.is_stacked(i) + loop.axes(v) for i, v in enumerate(loop.bodies[0].outputs)]
    iterations = loop.node.params.get("length", _LIKELY_ITERATIONS if loop.condition else 1)
    carry = None
    if any(time in axes for axes in (*operands, *results)):
        factors.append(Factor(iterations, Kind.CARRIED))
        carry = Carry(
            functools.partial(_start, loop), functools.partial(_scan, loop), loop.node.params["reverse"]
        )
    inner = [(n, tiling_of(n)) for graph in loop.graphs for n in graph.nodes]
    one_step = sum(value.nbytes for value in (*loop.inputs.values(), *loop.bodies[0].outputs))
    temporaries = max(map(peak_bytes, loop.graphs)) + max(
        (t.workspace * sum(v.nbytes for v in (*n.inputs, *n.outputs)) for n, t in inner), default=0
    )
    decides = any(
        t.flow in (Flow.JUMPS, Flow.BRANCHES) and any(jnp.issubdtype(v.dtype, jnp.inexact) for v in n.inputs)
        for n, t in inner
    )
    return Tiling(
        factors,
        operands,
        results[: loop.wanted],
        functools.partial({"scan": _whole_scan, "while": _while, "cond": _cond}[loop.node.name], loop),
        carry=carry,
        cost=1 + iterations * sum(t.work for _, t in inner) / max(math.prod(f.size for f in factors), 1),
        workspace=temporaries / max(one_step, 1) if loop.lengths else 0,
        fixed_bytes=loop.held(in_lanes=False),
        max_index=max((max(t.max_index, *(f.size for f in t.factors), 0) for _, t in inner), default=0),
        flow=Flow.BRANCHES if decides else Flow.SMOOTH,
        maskable=carry is None,
    )


def _run(loop: _LaneLoop, graph: Graph, tile: TileContext, given: dict[Value, Array]) -> list[Array]:
    return run_in_lanes(graph, loop.lanes, tile.domain, tile.coords, given)


def _start(loop: _LaneLoop, tile: TileContext, *operands: Array) -> list[Array]:
    given = dict(zip(loop.inputs.values(), operands))
    return [given[value] for value in loop.carries.values()]


def _scan(
    loop: _LaneLoop, tile: TileContext, start: list[Array], *operands: Array
) -> tuple[list[Array], list[Array]]:
    given, carries, params = dict(zip(loop.inputs.values(), operands)), loop.carries, loop.node.params
    scanned = [value for i, value in loop.inputs.items() if loop.is_scanned(i)]

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], dict[int, Array]]:
        current = given | dict(zip([*carries.values(), *scanned], [*carry, *rows]))
        results = _run(loop, loop.bodies[0], tile, current)
        return [results[i] for i in carries], {i: x for i, x in enumerate(results) if i not in carries}

    length = tile.coords.size(tile.domain[-1]) if tile.tiling.carry else params["length"]
    end, stacks = lax.scan(
        step, start, [given[v] for v in scanned], length, params["reverse"], params["unroll"]
    )
    results = dict(zip(carries, end)) | stacks
    return end, [results[i] for i in range(loop.wanted)]


def _whole_scan(loop: _LaneLoop, tile: TileContext, *operands: Array) -> list[Array]:
    return _scan(loop, tile, _start(loop, tile, *operands), *operands)[1]


def _while(loop: _LaneLoop, tile: TileContext, *operands: Array) -> list[Array]:
    given, condition = dict(zip(loop.inputs.values(), operands)), loop.condition
    assert condition
    tested = condition.outputs[0]
    bounds = [(a, tile.domain[i], tested.shape[a]) for a, i in enumerate(loop.axes(tested)) if i is not None]

    def run(graph: Graph, carry: list[Array]) -> list[Array]:
        return _run(loop, graph, tile, given | dict(zip(loop.carries.values(), carry)))

    def test(carry: list[Array]) -> Array:
        # Whatever lies outside the array might never end.
        return tile.coords.masked(run(condition, carry)[0], bounds, False)

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        going, old = state
        new = in_lanes(going, run(loop.bodies[0], old), old) if going.ndim else run(loop.bodies[0], old)
        return test(new), new

    start = _start(loop, tile, *operands)
    return lax.while_loop(lambda state: state[0].any(), step, (test(start), start))[1][: loop.wanted]


def _cond(loop: _LaneLoop, tile: TileContext, *operands: Array) -> list[Array]:
    given = dict(zip(loop.inputs.values(), operands))
    return lax.switch(operands[0], [functools.partial(_run, loop, body, tile, given) for body in loop.bodies])
