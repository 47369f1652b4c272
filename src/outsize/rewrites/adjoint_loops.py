"""The gradient of a stencil loop, in strips that compute their forward steps again.

The forward scan stacks a large array or more at every step, only for the backward scan to read them. Here it
keeps just the carry from which each strip starts. A tile of a backward strip takes the forward steps from
there, and then the backward ones. A short loop is a single strip, and stores nothing.
"""

import logging
import operator
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array

from outsize.ir.control_flow import LoopSignature, loop_signature
from outsize.ir.editing import Users, users_of
from outsize.ir.graph import ArrayFunction, Builder, Graph, Node, Replacement, Value, rebuild
from outsize.rewrites.registry import RewriteContext, graph_rewrite
from outsize.rewrites.strip_mining import StepNumber, in_strips, row_of, scan_times, strip
from outsize.rewrites.strips import StepCosts, best_strip, is_like, step_of, stored_bytes, total_bytes

logger = logging.getLogger("outsize")


def _signature(node: Node) -> LoopSignature:
    return loop_signature(node.name, node.params)


@dataclass(frozen=True)
class _Pair:
    """Two scans, of which the second alone uses some ``residuals`` of the first, one row at each step."""

    forward: Node
    backward: Node
    residuals: list[Value]
    steps: int

    def _rows(
        self, operands: list[Array], carry: list[Array], first: StepNumber
    ) -> tuple[list[Array], list[list[Array]]]:
        _, constants, _, scanned = _signature(self.forward).split(operands)
        return strip(
            self.forward,
            self.steps,
            first,
            constants,
            carry,
            lambda i: [row_of(x, first + i) for x in scanned],
        )

    @cached_property
    def _sweep(self) -> ArrayFunction:
        """The forward strips. Traced once, they become one node for both of the functions below."""
        loop = _signature(self.forward)
        is_wanted = [value not in self.residuals for value in self.forward.outputs[loop.carried :]]

        def sweep(*operands: Array) -> list[Array]:
            def run(carry: list[Array], first: StepNumber) -> tuple[list[Array], list[list[Array]]]:
                end, rows = self._rows(list(operands), carry, first)
                return end, [[x for x, wanted in zip(row, is_wanted) if wanted] for row in rows]

            end, stacks, kept = in_strips(self.forward, self.steps, loop.split(operands)[2], run, keep=True)
            results = end + stacks
            for value in self.residuals:  # nothing uses these any more
                results.insert(value.index, jnp.zeros(value.shape, value.dtype))
            return results + kept

        return jax.jit(sweep)

    def run_forward(self, *operands: Array) -> list[Array]:
        return list(self._sweep(*operands))[: len(self.forward.outputs)]

    def run_backward(self, *operands: Array) -> list[Array]:
        """Takes the operands of both scans."""
        earlier, ahead, loop = (
            list(operands[: len(self.forward.inputs)]),
            _signature(self.forward),
            _signature(self.backward),
        )
        _, constants, start, scanned = loop.split(operands[len(earlier) :])
        kept = list(self._sweep(*earlier))[len(self.forward.outputs) :]
        sources = list(zip(loop.split(self.backward.inputs)[3], scanned))

        def run(carry: list[Array], first: StepNumber) -> tuple[list[Array], list[list[Array]]]:
            origin = [row_of(x, first // self.steps) for x in kept] or ahead.split(earlier)[2]
            made = self._rows(earlier, origin, first)[1]

            def rows(i: int) -> list[Array]:
                return [
                    made[i][value.index - ahead.carried] if value in self.residuals else row_of(x, first + i)
                    for value, x in sources
                ]

            return strip(self.backward, self.steps, first, constants, carry, rows)

        return operator.add(*in_strips(self.backward, self.steps, start, run)[:2])


def _pair(forward: Node, users: Users, context: RewriteContext) -> _Pair | None:
    carried, length = _signature(forward).carried, forward.params["length"]
    stacks = [value for value in forward.outputs[carried:] if context.is_large(value.nbytes)]
    residuals = [v for v in stacks if [user and user.name for user in users[v]] == ["scan"]]
    backward = users[residuals[0]][0] if residuals else None
    if backward is None or any(users[value][0] is not backward for value in residuals):
        return None
    _, constants, start, _ = _signature(backward).split(backward.inputs)
    if not set(residuals).isdisjoint(constants + start):
        return None
    out, back = step_of(forward, context), step_of(backward, context)
    if not (isinstance(out, StepCosts) and isinstance(back, StepCosts) and out.grid.shape == back.grid.shape):
        return None
    row = total_bytes(residuals) // length
    sweep = replace(out, stacked=out.stacked - row, written=2 * out.written)
    both = replace(
        back,
        rims=list(map(operator.add, out.rims, back.rims)),
        read=out.read + back.read,
        scanned=max(out.scanned + back.scanned - row, 0),
        work=out.work + back.work,
        nodes=out.nodes + back.nodes,
    )
    times = {
        steps: seconds + -(-length // steps) * sweep.seconds(steps)
        for steps, seconds in both.times(length).items()
    }
    if length in times:
        read = stored_bytes(v for v in (*forward.inputs, *constants, *start) if is_like(v, out.grid))
        written = total_bytes(v for v in (*forward.outputs[:carried], *backward.outputs) if users[v])
        times[length] = replace(both, read=read, written=written).seconds(length)
    steps = best_strip(times)
    saving = (
        sum(min(scan_times(*pair).values()) for pair in ((forward, out), (backward, back))) - times[steps]
    )
    logger.debug("%r and %r in strips of %d would save %.3g s", forward, backward, steps, saving)
    return _Pair(forward, backward, residuals, steps) if saving > 0 else None


@graph_rewrite
def recompute_in_strips(graph: Graph, context: RewriteContext) -> Graph:
    scans = [node for node in graph.nodes if node.name == "scan"]
    if len(scans) < 2:
        return graph
    users = users_of(graph)
    pairs: dict[Node, _Pair] = {}
    for node in scans:
        if node not in pairs and (pair := _pair(node, users, context)) and pair.backward not in pairs:
            pairs[node] = pairs[pair.backward] = pair
    earlier: dict[Node, list[Value]] = {}
    upcoming: list[Replacement] = []

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        if (pair := pairs.get(node)) and node is pair.forward:
            earlier[node] = operands
            upcoming.append(Replacement(pair.run_forward))
        elif pair:
            upcoming.append(Replacement(pair.run_backward, earlier[pair.forward] + operands))
        return builder.copy(node, operands)

    return rebuild(graph, visit, replace=lambda _: upcoming.pop() if upcoming else None) if pairs else graph
