"""Loops and branches over large values, which are driven from Python with their bodies planned once."""

import dataclasses
from collections.abc import Callable, Sequence

from outsize.planning.anchors import find_anchors
from outsize.planning.places import IN_MEMORY, ON_DISK, Place, Resources, Space, share_memory
from outsize.planning.plan import Branch, Loop, Plan, Step, Turn
from outsize.program import compat
from outsize.program.graph import Graph, Node, Value, flatten, inner_bytes, needed, rewrite
from outsize.tiling.lookups import as_dynamic_update
from outsize.tiling.rules import tiling_of

Planner = Callable[[Graph, Sequence[Place], Sequence[Place], Resources], Plan]


def is_driven(node: Node, budget: int) -> bool:
    """Whether a node is control flow of which not even one turn should be a single kernel."""
    if node.name not in ("scan", "while", "cond"):
        return False
    inputs, outputs = node.inputs, node.outputs
    if node.name == "scan":
        _, carried = compat.scan_counts(node.params)
        inputs, outputs = node.params["jaxpr"].in_avals, node.outputs[:carried] * 2
        return sum(a.size * a.dtype.itemsize for a in (*inputs, *outputs)) + inner_bytes(node) > budget / 3
    return sum(value.nbytes for value in (*inputs, *outputs)) + inner_bytes(node) > budget / 4


class Driver:
    """Plans one loop or branch."""

    def __init__(self, node: Node, places: list[Place], resources: Resources, planner: Planner) -> None:
        self.node, self.places, self.planner = node, places, planner
        self.resources = dataclasses.replace(resources, budget=resources.working)
        self.room = resources.budget // 16  # for each group of values that wait in memory

    def step(self) -> Step:
        node = self.node
        if node.name == "cond":
            results = self._homes(node.outputs)
            plans = [
                self.planner(flatten(b), self.places[1:], results, self.resources)
                for b in node.params["branches"]
            ]
            figures = {
                name: max(getattr(plan, name) for plan in plans)
                for name in ("bytes_read", "bytes_written", "scratch_bytes")
            }
            memory = max(plan.peak_memory for plan in plans)
            return Branch(
                nodes=[node],
                inputs=node.inputs,
                outputs=node.outputs,
                branches=plans,
                memory=memory,
                **figures,
            )
        return self._loop()

    def _homes(self, values: Sequence[Value]) -> list[Place]:
        return share_memory([value.nbytes for value in values], self.room)

    def _loop(self) -> Loop:
        node, params, places = self.node, self.node.params, self.places
        if node.name == "scan":
            constants, carried = compat.scan_counts(params)
            first, turns, body = 0, params["length"], flatten(params["jaxpr"])
        else:
            first, constants, carried = params["cond_nconsts"], params["body_nconsts"], len(node.outputs)
            turns, body = 1, flatten(params["body_jaxpr"])
        carries = self._homes(node.outputs[:carried])
        state = body.inputs[constants : constants + carried]
        unchanged = [new is old for new, old in zip(body.outputs, state)]
        body, patched = _patch_in_place(body, state, carries)
        slices = [_sliced(place) for place in places[first + constants + carried :]]
        results = [
            self.resources.likely_place(v.nbytes) if i in patched else carries[i]
            for i, v in enumerate(body.outputs[:carried])
        ]
        results += [Place(Space.GIVEN, workspace=ON_DISK.workspace)] * (len(node.outputs) - carried)
        results += [IN_MEMORY] * (len(body.outputs) - len(results))

        self.resources = dataclasses.replace(self.resources, budget=self.resources.budget - 2 * self.room)
        fixed = [True] * constants + unchanged + [False] * len(slices)
        turn = self._turn(body, [*places[first : first + constants], *carries, *slices], results, fixed)
        condition = None
        if node.name == "while":
            fixed = [True] * first + unchanged
            condition = self._turn(
                flatten(params["cond_jaxpr"]), [*places[:first], *carries], [IN_MEMORY], fixed
            )
        loop = Loop(
            nodes=[node], inputs=node.inputs, outputs=node.outputs, body=turn, condition=condition,
            constants=(first, constants), carried=carried, patched=patched,
        )  # fmt: skip
        waiting = list(zip(node.outputs, carries))
        for part in filter(None, (turn, condition)):
            for plan, times in ((part.plan, turns), (part.hoisted, 1)):
                loop.bytes_read += times * plan.bytes_read if plan else 0
                loop.bytes_written += times * plan.bytes_written if plan else 0
            if part.hoisted:
                waiting += [(value, part.hoisted.places[value]) for value in part.hoisted.graph.outputs]
        held = {
            space: sum(value.nbytes for value, place in waiting if place.space is space) for space in Space
        }
        loop.memory = held[Space.MEMORY] + max(plan.peak_memory for plan in loop.subplans)
        loop.scratch_bytes = held[Space.DISK] + max(plan.scratch_bytes for plan in loop.subplans)
        return loop

    def _turn(self, graph: Graph, inputs: list[Place], results: list[Place], fixed: list[bool]) -> Turn:
        """Plan a body, after hoisting the anchors that depend on fixed inputs alone."""
        varying = {value for value, is_fixed in zip(graph.inputs, fixed, strict=True) if not is_fixed}
        for node in graph.nodes:
            if node.has_effects or not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        anchors = find_anchors(graph, tiling_of)
        known = [
            value for node in graph.nodes if node in anchors for value in node.outputs if value not in varying
        ]
        trial = rewrite(graph, given=known)
        used = {*trial.outputs, *(value for node in trial.nodes for value in node.inputs)}
        hoisted = [value for value, stand_in in zip(known, trial.inputs[len(inputs) :]) if stand_in in used]
        if not hoisted:
            return Turn(self.planner(graph, inputs, results, self.resources), None)
        nodes = needed([node for node in graph.nodes if not node.has_effects], hoisted)
        homes = share_memory([value.nbytes for value in hoisted], self.room // 2)
        prelude = self.planner(
            Graph(graph.inputs, nodes, hoisted, graph.constants), inputs, homes, self.resources
        )
        return Turn(
            self.planner(rewrite(graph, given=hoisted), inputs + homes, results, self.resources), prelude
        )


def _sliced(place: Place) -> Place:
    """The place of one index along an array's first axis."""
    order = place.order and tuple(axis - 1 for axis in place.order if axis)
    return place._replace(order=order or None, chunks=(place.chunks and place.chunks[1:]) or None)


def _patch_in_place(body: Graph, state: list[Value], homes: list[Place]) -> tuple[Graph, list[int]]:
    """Have a body give just the new part of each large carry that it updates, and that part's start."""
    body = rewrite(body, as_dynamic_update)
    outputs, patched = list(body.outputs), []
    for i, (old, home) in enumerate(zip(state, homes)):
        node = outputs[i].node
        if (
            home.space is Space.DISK
            and node
            and node.name == "dynamic_update_slice"
            and node.inputs[0] is old
        ):
            outputs[i] = node.inputs[1]
            outputs += node.inputs[2:]
            patched.append(i)
    return Graph(body.inputs, needed(body.nodes, outputs), outputs, body.constants), patched
