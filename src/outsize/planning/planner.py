"""From a graph to a plan."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from outsize.errors import BudgetError, OutsizeError, UnsupportedError, format_bytes
from outsize.planning import control, regions, residency
from outsize.planning.agenda import Agenda
from outsize.planning.costs import Model
from outsize.planning.places import IN_MEMORY, Place, Resources, Space
from outsize.planning.plan import Pass, Plan, Routine, Step
from outsize.planning.scheduling import Draft, Scheduler, TooLarge, Underestimated
from outsize.planning.tiles import Search
from outsize.program.graph import Graph, Node, Value, derived, peak_bytes, rewrite
from outsize.tiling.moments import merge_moments
from outsize.tiling.rules import Kind, Scope, expand, tiling_of
from outsize.tiling.stored import ROUTINES, VIEWS, result_p, traffic

_SMALLEST_BUDGET = 1024


def plan(graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place], resources: Resources) -> Plan:
    """The plan for a graph, in which each result is an array of its own.

    Work that cannot fit is refused, with a budget that would do.
    """
    try:
        return _plan(graph, inputs, outputs, resources, may_alias=False)
    except TooLarge as error:
        raise _refusal(error, graph, inputs, outputs, resources) from None


def _plan(
    graph: Graph,
    inputs: Sequence[Place],
    outputs: Sequence[Place],
    resources: Resources,
    may_alias: bool = True,
) -> Plan:
    if resources.budget < _SMALLEST_BUDGET and not may_alias:
        raise TooLarge(None, _SMALLEST_BUDGET)
    used = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
    loaded = sum(value.nbytes for value in (*graph.inputs, *graph.constants) if value in used)

    def attempt(whole: bool, caution: int) -> Plan:
        means = dataclasses.replace(resources, caution=caution)
        return _fused(functools.partial(_Planning, graph, inputs, outputs, means, may_alias, whole))

    if loaded <= resources.budget and loaded + peak_bytes(graph) <= resources.budget:
        with contextlib.suppress(TooLarge):
            return attempt(True, 1)
    for caution in (1, 3):
        with contextlib.suppress(Underestimated):
            return attempt(False, caution)
    return attempt(False, 9)


def _fused(attempt: Callable[[set[float]], "_Planning"]) -> Plan:
    """A plan that recomputes whatever a fused region would otherwise spill."""
    recomputed: set[float] = set()  # nodes by their order, which every attempt gives them alike
    spilled: list[tuple[Node, str]] = []
    while True:
        try:
            made = attempt(recomputed).plan()
        except TooLarge:
            if not spilled:
                raise
            raise regions.refusal(*spilled[0]) from None
        spilled = list(regions.spills(made))
        if not spilled:
            return made
        for node, region in spilled:
            if node.order in recomputed or node.has_effects or tiling_of(node).is_opaque:
                raise regions.refusal(node, region)
        recomputed.update(node.order for node, _ in spilled)


class _Planning:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        resources: Resources,
        may_alias: bool,
        whole: bool,
        recomputed: set[float],
    ) -> None:
        self.resources, self.whole = resources, whole
        self.places = dict(zip(graph.inputs, inputs, strict=True))
        files = frozenset(value for value, place in self.places.items() if place.space is not Space.MEMORY)
        self.graph = rewrite(graph, functools.partial(expand, scope=Scope(resources.budget, files, whole)))
        if not whole:
            merge_moments(self.graph)
        self.places.update(dict.fromkeys(self.graph.constants, IN_MEMORY))
        self._give_results(outputs, may_alias)
        for (value,) in (boundary.outputs for boundary in regions.exits(self.graph)):
            if place := regions.named_place(value):
                self.places.setdefault(value, place)
        light = {node for node in self.graph.nodes if node.order in recomputed}
        self.agenda = Agenda(self.graph, self.places, resources, self._is_driven, light, whole)

    def _is_driven(self, node: Node) -> bool:
        return not self.whole and control.is_driven(node, self.resources.budget)

    def _give_results(self, wanted: Sequence[Place], may_alias: bool) -> None:
        """Give each result its place, through a copy unless its own node can put it there."""
        graph = self.graph
        used = {value for node in graph.nodes for value in node.inputs}
        for i, (value, place) in enumerate(zip(graph.outputs, wanted, strict=True)):
            node = value.node
            if (
                may_alias
                and value in self.places
                and place.space is self.places[value].space is not Space.GIVEN
            ):
                continue
            is_own = node is not None and value not in self.places and node.primitive not in VIEWS
            if node and is_own and (node.primitive in ROUTINES or self._is_driven(node)):
                is_own = place.space is not Space.GIVEN
            elif node and is_own:  # a light node is pulled through, so its copy is free
                tiling = tiling_of(node)
                is_light = not (tiling.is_opaque or regions.named_place(value)) and all(
                    f.kind is Kind.PARALLEL for f in tiling.factors
                )
                is_own = not is_light and not (
                    place.space is Space.GIVEN and (value in used or graph.outputs.count(value) > 1)
                )
            if not is_own:
                value = graph.outputs[i] = derived(result_p, value, node, node.order + 0.5 if node else -1)
                assert value.node
                graph.nodes.append(value.node)
            self.places[value] = place
        graph.nodes.sort()

    def plan(self) -> Plan:
        budget = self.resources.budget
        steps = [self._step(item) for item in Scheduler(self.agenda, whole=self.whole)]
        places = dict(self.places)
        scratch = residency.settle(self.graph, steps, places, budget)
        for step in steps:
            if isinstance(step, Pass):
                self._fit(step, places)
            elif isinstance(step, Routine) and step.nodes[0].primitive in ROUTINES:
                self._count(step, places)
            if step.memory + step.resident > budget:
                raise TooLarge(step.nodes[0], step.memory + step.resident)
        return Plan(self.graph, steps, places, budget, scratch, self.whole)

    def _step(self, item: Draft | Node) -> Step:
        if isinstance(item, Draft):
            inputs, outputs = (
                list(dict.fromkeys(p.value for p in ps)) for ps in (item.body.region.reads, item.body.results)
            )
            return Pass(
                nodes=item.members, inputs=inputs, outputs=outputs,
                memory=item.tiles.memory, body=item.body, tiles=item.tiles,
            )  # fmt: skip
        if item.primitive not in VIEWS | ROUTINES:
            places = [self.agenda.place(value) for value in item.inputs]
            return control.Driver(item, places, self.resources, _plan).step()
        step = Routine(nodes=[item], inputs=item.inputs, outputs=item.outputs)
        if item.primitive in ROUTINES:
            step.memory = self.resources.working
            step.scratch_bytes = traffic(item, step.memory).scratch_peak
        return step

    @staticmethod
    def _count(step: Routine, places: dict[Value, Place]) -> None:
        def on_disk(value: Value) -> bool:
            return places.get(value, IN_MEMORY).space is not Space.MEMORY

        moved = traffic(step.nodes[0], step.memory)
        step.bytes_read = moved.scratch + sum(
            n for n, value in zip(moved.operands, step.inputs) if on_disk(value)
        )
        step.bytes_written = moved.scratch + sum(value.nbytes for value in step.outputs if on_disk(value))

    def _fit(self, step: Pass, places: dict[Value, Place]) -> None:
        """Choose a pass's tiles for the memory that is left, shrinking them until its kernel fits."""
        room = self.resources.budget - step.resident
        model = Model(step.body, places.__getitem__, self.resources.budget)
        search, inflation = Search(model, self.resources), 1.0
        while tiles := search.final(room, inflation):
            step.tiles, step.memory = tiles, tiles.memory
            estimate = model.temporary_bytes(tiles.block, tiles.tile)
            if (
                model.memory(tiles.tile, tiles.block, tiles.workers, model.most_temporary_bytes(tiles.tile))
                > room
            ):
                measured = self.resources.measure(step)
                step.memory = model.memory(tiles.tile, tiles.block, tiles.workers, measured)
                inflation = max(inflation * 1.25, 1.1 * measured / max(estimate, 1))
            if step.memory <= room:
                step.bytes_read = model.disk_bytes(model.reads, tiles.tile)
                step.bytes_written = model.disk_bytes(model.writes, tiles.tile)
                return
            if tiles.tile == search.smallest().tile and tiles.workers == 1:
                break
        raise Underestimated(
            step.nodes[0], step.resident + max(step.memory, search.smallest(inflation).memory)
        )


def _refusal(
    error: TooLarge, graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place], resources: Resources
) -> OutsizeError:
    budget, node, latest = resources.budget, error.node, error
    enough, is_found = budget, False
    for _ in range(16):  # every choice depends on the budget, so only planning again can vouch for one
        enough = _rounded_up(max(latest.needed * 1.06, enough * 1.3))
        try:
            _plan(graph, inputs, outputs, dataclasses.replace(resources, budget=enough), may_alias=False)
            is_found = True
            break
        except TooLarge as again:
            latest = again
    advice = f"A budget of {format_bytes(enough)} would {'do' if is_found else 'not do either'}."
    kept = sum(value.nbytes for value, place in zip(graph.outputs, outputs) if place.space is Space.MEMORY)
    if kept > budget / 4 and kept > error.needed / 2:
        return BudgetError(
            f"The results that out_spaces keeps in memory take {format_bytes(kept)}, and the budget is "
            f'{format_bytes(budget)}. Send them to "disk". {advice}'
        )
    if node is None:
        return BudgetError(f"The budget of {format_bytes(budget)} is too small for any work. {advice}")
    largest = max((*node.inputs, *node.outputs), key=lambda value: value.nbytes)
    what = (
        f"`{node.name}` at {node.source or 'an unknown line'}, on {largest} ({format_bytes(largest.nbytes)}),"
    )
    tiling = tiling_of(node)
    has_whole_axes = any(None in axes for axes in tiling.results) and not (tiling.reduction or tiling.carry)
    if tiling.is_opaque or has_whole_axes or any(factor.kind is Kind.WHOLE for factor in tiling.factors):
        return UnsupportedError(
            f"{what} cannot be cut into tiles that fit in {format_bytes(budget)}. {advice}"
        )
    return BudgetError(f"The budget of {format_bytes(budget)} is too small: {what} does not fit. {advice}")


def _rounded_up(nbytes: float) -> int:
    """A size that prints exactly: at most two digits, and a binary unit."""
    unit = 1024 ** int(math.log(nbytes, 1024))
    step = unit * (10 if nbytes >= 100 * unit else 1)
    return math.ceil(nbytes / step) * step
