"""How many steps of a stencil loop one pass should take.

More steps mean fewer passes, but a wider rim, which each tile must read and compute besides its own part.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax import lax

from outsize.ir.control_flow import loop_signature
from outsize.ir.evaluation import dependents
from outsize.ir.graph import Builder, Graph, Node, Value, flatten, rebuild, same_type
from outsize.machine import MIB, SEEK, Machine
from outsize.rewrites.accesses import with_sparse_sums
from outsize.rewrites.registry import Declined, RewriteContext, apply_rewrites
from outsize.tiling.reach import rim
from outsize.tiling.rules import summed, tiling_of

SCOPE = "outsize_strips"  # marks the loops over strips, which are not cut again
_MOST_STEPS, _MOST_NODES = 40, 1200  # of a strip, since each has to be compiled
_UPDATES = "dynamic_update_slice", "scatter"


@dataclass(frozen=True)
class StepCosts:
    """The costs of one step of a loop. Sizes are in bytes."""

    machine: Machine
    grid: Value  # the largest part of the carry
    rims: Sequence[float]  # along each of its axes
    read: int  # by each pass, however many steps it takes
    written: int
    scanned: int  # by each step
    stacked: int
    work: float
    nodes: int

    def seconds(self, steps: int) -> float:
        """Return the time of a pass that takes some steps, in tiles of the best shape."""
        machine, shape, itemsize = self.machine, self.grid.shape, self.grid.dtype.itemsize
        read, written = self.read + steps * self.scanned, self.written + steps * self.stacked
        share = min(machine.working / machine.cores, 64 * MIB) / (read + written + self.grid.nbytes / 2)
        best = math.inf
        for last in (axis for axis, width in enumerate(self.rims) if width < math.inf):
            outer = [axis for axis in range(last) if self.rims[axis] < math.inf and shape[axis] > 1]
            volume = share * math.prod(shape[axis] for axis in (*outer, last))
            for stretch in (1, 3, 9) if outer else (1,):  # long rows make long runs in a file
                sides = {last: stretch * volume ** (1 / (len(outer) + 1))}
                sides |= dict.fromkeys(outer, (volume / sides[last]) ** (1 / max(len(outer), 1)))
                inner = {axis: side - steps * self.rims[axis] for axis, side in sides.items()}
                if min(inner.values()) < 1:
                    continue
                growth = math.prod(sides.values()) / math.prod(inner.values())
                run = inner[last] * math.prod(shape[last + 1 :]) * itemsize
                seeking = min(SEEK, machine.untiled / 8) / run * (math.prod(shape[:last]) > 1)
                moving = machine.seconds(read=read * (growth + seeking), written=written * (1 + seeking))
                best = min(best, moving + machine.seconds(operations=steps * self.work * (1 + growth) / 2))
        return best

    def times(self, length: int, most: int = _MOST_STEPS) -> dict[int, float]:
        """Return the time of ``length`` steps, for each number of them that a pass may take."""
        most = min(length, most, max(_MOST_NODES // max(self.nodes, 1), 1))
        return {steps: -(-length // steps) * self.seconds(steps) for steps in range(1, most + 1)}


def best_strip(times: dict[int, float]) -> int:
    """Return the fewest steps that are about as fast as any, since those compile soonest."""
    enough = 1.05 * min(times.values())
    return min(steps for steps, seconds in times.items() if seconds <= enough)


def is_like(value: Value, grid: Value) -> bool:
    """Return True for a value that is about as large as the grid, unlike a counter or a row."""
    return 64 * value.size > grid.size


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in set(values))


def stored_bytes(values: Iterable[Value]) -> int:
    """Count the bytes that a pass reads to get some values. It makes the zeros that a loop starts from."""
    return total_bytes(v for v in values if not (v.node and v.node.name == "broadcast_in_dim"))


def step_of(node: Node, context: RewriteContext) -> StepCosts | Declined | None:
    """Return the costs of a loop's step, if that is local and its carry is large."""
    loop = loop_signature(node.name, node.params)._replace(condition_constants=0)
    carry, machine = node.outputs[: loop.carried], context.machine
    if node.has_effects or not context.is_large(total_bytes(carry)):
        return None
    if node.eqn and SCOPE in str(node.eqn.source_info.name_stack):
        return None
    body, grid = flatten(loop.body), max(carry, key=lambda value: value.size)
    if 2 * len(body.nodes) > _MOST_NODES:
        return Declined("its body is too long to be repeated")
    _, constants, old, rows = loop.split(body.inputs)
    large = [i for i, value in enumerate(carry) if is_like(value, grid)]
    sparse = with_sparse_sums(body, machine.large)
    steps = [(sparse.outputs[i], loop.split(sparse.inputs)[2][i]) for i in large]
    if any(after is not before and _is_patched(after, before) for after, before in steps):
        return Declined("it updates its carry in place")
    body = apply_rewrites(_on_computed(body, old), RewriteContext(machine, constants=body.constants))
    sources, results = [old[i] for i in large], [body.outputs[i] for i in large]
    varying = dependents(body, sources)
    totals = [value for i, value in enumerate(old) if i not in large and body.outputs[i] in varying]
    if not dependents(body, totals).isdisjoint(results):
        return Declined("each step needs a total from the step before")
    rims = [rim(body, results, sources, axis) for axis in range(-grid.ndim, 0)]
    if min(rims, default=math.inf) == math.inf:
        return Declined("its body is not local along any axis")
    sizes = map(total_bytes, (constants + sources, sources, rows, body.outputs[loop.carried :]))
    read, written, scanned, stacked = sizes
    if not any(0 < rim < math.inf for rim in rims) and (stacked or any(summed(n) > 1 for n in body.nodes)):
        return None  # it is no stencil, nor a few steps on each element
    work = sum(tiling_of(inner).work for inner in body.nodes)
    return StepCosts(machine, grid, rims, read, written, scanned, stacked, work, len(body.nodes))


def _is_patched(new: Value, old: Value) -> bool:
    """Return True if a step only changes small parts of an array, which is better done in place."""
    while new.node and new.node.name.startswith(_UPDATES):
        if any(2 * value.size > old.size for value in new.node.inputs[1:]):
            return False
        new = new.node.inputs[0]
    return new is old


def _on_computed(body: Graph, carry: Sequence[Value]) -> Graph:
    """Return a body as the later steps of a strip are rewritten, whose carry is not a stored array."""

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        if node.name.startswith(_UPDATES) and operands[0] in carry:
            operands[:1] = builder.copy(same_type(lax.neg_p, operands[0], None), operands[:1])
        return builder.copy(node, operands)

    return rebuild(body, visit)
