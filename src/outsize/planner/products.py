"""Products that are far larger than their operands, such as the scores of attention, and are never stored.

Such a product and what follows it elementwise form an *expanse*, which ends in reductions. Those that wait
for no other become one `Sweep`, those that wait only for the first become a second, and so on. Each sweep
computes the product again, a block at a time. Attention takes one sweep, and its gradient one or two more.
"""

import contextlib
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from outsize.ir.editing import Users, users_of
from outsize.ir.graph import Builder, Graph, Node, Policy, Value, rebuild, with_policies
from outsize.ir.primitives import ELEMENTWISE
from outsize.machine import Machine
from outsize.planner.locations import Medium
from outsize.planner.materialize import must_materialize
from outsize.planner.plan import Plan
from outsize.planner.rounding import deciding_floats
from outsize.rewrites.rearranged_products import without_rearranging
from outsize.rewrites.registry import RewriteContext
from outsize.rewrites.softmax import without_waiting
from outsize.tiling.blocks import RELABELLING, BlockOp, Part
from outsize.tiling.elementwise import BOUNDARY
from outsize.tiling.intervals import can_bound
from outsize.tiling.rules import Kind, tiling_of
from outsize.tiling.spans import Box, UnrelatedLoops, looped, whole
from outsize.tiling.sweeps import LONGEST_SWEEP, Gate, Sweep, block_bytes, sweep_p

logger = logging.getLogger("outsize")
_LEAST_GROWTH = 2  # the elements of such a product, for each of its operands'
_LONGEST_SUM = 256  # that a block computes for itself, other than such a product
_MOST_GATES, _MOST_OPS = 2, 200
_MOST_REPEATS = 4  # the passes that may each compute one, where no sweep can
_SHORTEST_SIDE = 8  # of a block


def _expands(node: Node, machine: Machine) -> bool:
    """Return True for a large product that has several times the elements of its operands."""
    if node.name != "dot_general" or node.outputs[0].nbytes <= machine.large:
        return False
    return node.outputs[0].size >= _LEAST_GROWTH * sum(value.size for value in node.inputs)


def _has_short_rows(product: Node, machine: Machine) -> bool:
    """Return True if a pass can hold one operand, and its gradient, while it runs along the other."""
    return 16 * min(value.nbytes for value in product.inputs) <= machine.working


def _has_softmax(values: Collection[Value]) -> bool:
    return any(value.node and value.node.name == "exp" for value in values)


class _Expanse:
    """A product, with a loop for each of its axes, and the nodes that can follow it block by block."""

    def __init__(self, product: Node, machine: Machine) -> None:
        self.product, self.machine = product, machine
        shape = product.outputs[0].shape
        self.extents = [n for n in shape if n > 1]
        loops = iter(range(len(shape)))
        box = tuple(looped(next(loops)) if n > 1 else whole(n) for n in shape)
        left, right = (part.loops for part in self._making(Part(product.outputs[0], box)).operands)
        self.sides, self.batch = (left - right, right - left), left & right
        self.depth = product.inputs[0].size // math.prod(self.extents[loop] for loop in left)
        self.boxes: dict[Value, Box] = {product.outputs[0]: box}  # of the values that follow from it
        self.reductions: dict[Node, BlockOp] = {}

    def _making(self, part: Part) -> BlockOp:
        assert part.value.node
        return BlockOp(part.value.node, tiling_of(part.value.node).domain_for(*part))

    def _is_plain(self, op: BlockOp) -> bool:
        """Return True if a node needs just its own block of each operand."""
        tiling = op.tiling
        if tiling.is_opaque or op.node.has_effects or op.node.name == BOUNDARY or tiling.carry:
            return False
        return all(
            span == whole(n)
            if span.loop is None
            else span == looped(span.loop) and n == self.extents[span.loop]
            for value, box in (*op.operands, *op.results)
            for span, n in zip(box, value.shape)
        )

    def _following(self, node: Node, value: Value) -> BlockOp | None:
        """Return a node at the domain at which it uses a block of ``value``."""
        tiling, operand = tiling_of(node), node.inputs.index(value)
        domain = list(tiling.full_domain())
        for i, factor in enumerate(tiling.factors):
            if factor.size > 1 and factor.kind is not Kind.WHOLE:
                probe = tiling.boxes(
                    node, (*tiling.full_domain()[:i], looped(0), *tiling.full_domain()[i + 1 :])
                )
                for asked, span in zip(probe[operand], self.boxes[value]):
                    if asked.loop is not None:
                        domain[i] = span
        op = BlockOp(node, tuple(domain))
        agrees = all(self.boxes.get(other, box) == box for other, box in op.operands)
        return op if agrees and self._is_plain(op) else None

    def explore(self, users: Users, kept: Collection[Value]) -> str | None:
        """Find the reductions in which it ends. If it has other uses, say which."""
        waiting, every = list(self.boxes), frozenset(range(len(self.extents)))
        while waiting:
            value = waiting.pop()
            if value in kept:
                return f"{value.node!r} is a result"
            for node in filter(None, users[value]):
                op = None
                with contextlib.suppress(UnrelatedLoops):
                    op = self._following(node, value)
                if not op:
                    return f"{node!r} cannot follow it block by block"
                result = op.results[0]
                if result.loops != every and op.tiling.reduction:
                    self.reductions[node] = op
                elif len(op.results) > 1 or result.value.size != value.size or result.loops != every:
                    return f"{node!r} cannot follow it block by block"
                elif result.value not in self.boxes:
                    self.boxes[result.value] = result.box
                    waiting.append(result.value)
        return None

    def _is_computed(self, part: Part, deciding: Collection[Value]) -> bool:
        """Return True if a block should compute a part for itself, as it does a mask of iotas."""
        node = part.value.node
        if part.value in self.boxes:
            return True
        if node is None or len(node.outputs) > 1 or part.value in deciding:
            return False
        if not all(side & part.loops for side in self.sides):
            return False
        summed = math.prod(f.size for f in tiling_of(node).factors if f.kind is not Kind.PARALLEL)
        is_cheap = summed <= _LONGEST_SUM or _expands(node, self.machine)
        if not is_cheap and node.name.startswith("scatter"):  # the gradient of picking one element a row
            is_cheap = summed <= max(self.extents) and node.inputs[2].nbytes <= self.machine.untiled
        op = self._making(part)
        return is_cheap and node not in self.reductions and op.results == [part] and self._is_plain(op)

    def sweep(self, nodes: Sequence[Node], deciding: Collection[Value]) -> Sweep | None:
        """Return the sweep for some of its reductions, or None if no block of it fits."""
        reductions = [self.reductions[node] for node in nodes]
        inputs: dict[Part, None] = {}
        makers: dict[Part, BlockOp] = {}
        waiting = [part for op in reductions for part in op.operands]
        while waiting:
            part = waiting.pop()
            if part in makers or part.value.literal is not None:
                continue
            if self._is_computed(part, deciding):
                makers[part] = self._making(part)
                waiting += makers[part].operands
            else:
                inputs[part] = None
        ops = sorted(makers.values(), key=lambda op: op.node.id)
        if len(ops) > _MOST_OPS or not (block := self._block(list(inputs), ops + reductions)):
            return None
        return Sweep(self.extents, list(inputs), ops, reductions, self._gates(makers, reductions), block)

    def _block(self, inputs: Sequence[Part], ops: Sequence[BlockOp]) -> list[int] | None:
        """Return a near-square block that stays in the cache. Batches come last, since they reuse nothing."""
        machine, block = self.machine, [1] * len(self.extents)
        room = machine.working // (4 if machine.is_accelerator else 2 * machine.cores + 2)
        most = math.inf if machine.is_accelerator else machine.cache // (16 if self.depth < 512 else 4)
        while 2 * math.prod(block) <= most:
            sides = sorted(self.sides, key=lambda side: math.prod(block[loop] for loop in side))
            order = [
                loop
                for loops in (*sides, self.batch)
                for loop in sorted(loops, key=lambda i: -self.extents[i])
            ]
            loop = next((loop for loop in order if block[loop] < self.extents[loop]), None)
            if loop is None:
                break
            larger = [*block[:loop], min(2 * block[loop], self.extents[loop]), *block[loop + 1 :]]
            if block_bytes(inputs, ops, larger) > room:
                break
            block = larger
        return block if math.prod(block) >= _SHORTEST_SIDE**2 else None

    def _gates(self, makers: Mapping[Part, BlockOp], reductions: Sequence[BlockOp]) -> list[Gate]:
        """Return the masks that can make the product needless in a block."""

        def needs_product(gate: Gate) -> bool:
            waiting, seen = [part for op in reductions for part in op.operands], set()
            while waiting:
                if (part := waiting.pop()) in makers and part not in seen:
                    seen.add(part)
                    parts = makers[part].operands
                    is_gated = makers[part].node.name == "select_n" and parts[0] == gate.mask
                    waiting += [parts[1 + gate.closed]] if is_gated else parts
            return any(part.value.node is self.product for part in seen)

        masks = dict.fromkeys(op.operands[0] for op in makers.values() if op.node.name == "select_n")
        gates = [
            Gate(mask, closed) for mask in masks if mask.value.dtype.kind == "b" for closed in (False, True)
        ]
        return [g for g in gates if not needs_product(g) and can_bound(g.mask, makers)][:_MOST_GATES]

    def holds_a_batch(self, sweep: Sweep) -> bool:
        """Return True if each of enough threads can hold all that one index of the batch reads and gives."""
        outer = frozenset.intersection(*(part.loops for part in sweep.results))
        sizes = [1 if loop in outer else extent for loop, extent in enumerate(self.extents)]
        held = sum(
            math.prod(span.size(sizes) for span in box) * max(value.dtype.itemsize, 4)
            for value, box in (*sweep.inputs, *sweep.results)
        )
        threads = max(self.machine.cores // 2, 1)
        return (
            math.prod(self.extents[loop] for loop in outer) >= threads
            and 3 * held * threads <= self.machine.working
            and 2 * self.machine.seconds(operations=sweep.cost * math.prod(sizes)) <= LONGEST_SWEEP
        )

    def obstacle(self, graph: Graph, deciding: Collection[Value]) -> str | None:
        """Say why it is better left to ordinary passes, if it is."""
        if not set(self.boxes).isdisjoint(deciding):
            return "it decides something, so all its uses must see the same bits"
        if not (self.reductions and (sweep := self.sweep(list(self.reductions), deciding))):
            return "no block of it fits"
        matrix = math.prod(self.extents[loop] for side in self.sides for loop in side)
        if 4 * matrix <= min(self.machine.cache, self.machine.working // 16):
            return "a tile holds several whole matrices of it"
        if sweep.gates:
            return None
        if _has_short_rows(self.product, self.machine):
            return "a tile holds whole rows of it"
        if max(_depths(graph, self.reductions).values()) < 2:
            return "its reductions can share a pass"
        if self.depth > _LONGEST_SUM and not _has_softmax(self.boxes):
            return "computing it again costs more than storing it"
        return None


def _depths(graph: Graph, reductions: Collection[Node]) -> dict[Node, int]:
    """Return, for each node, the length of the longest chain of ``reductions`` that ends in it."""
    depths: dict[Node, int] = {}
    after_effects = 0
    for node in graph.nodes:
        depth = max((depths[value.node] for value in node.inputs if value.node), default=0)
        depths[node] = depth + (node in reductions)
        if node.has_effects:
            depths[node] = after_effects = max(depths[node], after_effects)
    return depths


def _expanses(graph: Graph, products: Sequence[Node], machine: Machine) -> Iterator[_Expanse]:
    users, kept = users_of(graph), set(graph.outputs)
    for product in products:
        expanse = _Expanse(product, machine)
        if reason := expanse.explore(users, kept):
            logger.debug("sweeps over %r refused: %s", product, reason)
        else:
            yield expanse


def _deciding(graph: Graph) -> set[Value]:
    # The position of a maximum is taken once, and no other use of the array can contradict it.
    nodes = [node for node in graph.nodes if node.name not in ("argmax", "argmin")]
    return set(deciding_floats(replace(graph, nodes=nodes)))


def _worth_sweeping(graph: Graph, machine: Machine) -> tuple[set[Node], set[Node]]:
    """Return the products for which sweeps pay, and the reductions in which they end."""
    products = [node for node in graph.nodes if _expands(node, machine)]
    deciding, chosen, reductions = _deciding(graph), set(), set[Node]()
    for expanse in _expanses(graph, products, machine):
        if not reductions.isdisjoint(expanse.reductions):  # as for the gradient of the scores
            continue
        if reason := expanse.obstacle(graph, deciding):
            logger.debug("sweeps over %r refused: %s", expanse.product, reason)
        else:
            chosen.add(expanse.product)
            reductions.update(expanse.reductions)
    return chosen, reductions


def sweep_products(graph: Graph, context: RewriteContext) -> Graph:
    """Return a graph in which sweeps stand for the reductions of such products, where that pays."""
    expands = functools.partial(_expands, machine=context.machine)
    if context.fits or not any(map(expands, graph.nodes)):
        return graph
    chosen, reductions = _worth_sweeping(graph, context.machine)
    if (plainer := without_rearranging(graph, expands)) is not graph:
        found = _worth_sweeping(plainer, context.machine)
        if len(found[0]) > len(chosen):
            graph, (chosen, reductions) = plainer, found
    if not chosen:
        return graph
    products: list[Node] = []

    def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value]:
        builder.replace = functools.partial(without_waiting, context=context) if node in reductions else None
        results = builder.copy(node, operands)
        if node in chosen and results[0].node:
            products.append(results[0].node)
        return results

    graph = rebuild(graph, visit)
    return _with_sweeps(graph, list(_expanses(graph, products, context.machine)), context.machine)


def _with_sweeps(graph: Graph, expanses: Sequence[_Expanse], machine: Machine) -> Graph:
    deciding = _deciding(graph)
    depths = _depths(graph, {node for expanse in expanses for node in expanse.reductions})
    replaced: set[Node] = set()
    made = []
    for expanse in expanses:
        for sweep in _sweeps(expanse, [n for n in expanse.reductions if n not in replaced], depths, deciding):
            first = min(op.node for op in sweep.reductions)
            node = Node(sweep_p, {"sweep": sweep}, [value for value, _ in sweep.inputs], first.origin)
            node.id, node.outputs, depths[node] = (
                first.id,
                [value for value, _ in sweep.results],
                depths[first],
            )
            logger.debug("sweep over %r taken for %r", expanse.product, [op.node for op in sweep.reductions])
            replaced.update(op.node for op in sweep.reductions)
            made.append(node)
    nodes = made + [node for node in graph.nodes if node not in replaced]
    nodes.sort(key=lambda node: (depths[node], node.primitive is not sweep_p, node.id))
    graph = rebuild(replace(graph, nodes=nodes))
    return with_policies(graph, dict.fromkeys(_between_sweeps(graph, machine), Policy.MATERIALIZE))


def _between_sweeps(graph: Graph, machine: Machine) -> Iterator[Node]:
    """Yield the large operands that sweeps get from earlier ones, which each tile would compute again."""
    sweeps = [node for node in graph.nodes if node.primitive is sweep_p]
    depths = _depths(graph, set(sweeps))
    for value in (value for sweep in sweeps for value in sweep.inputs):
        while value.node and value.node.name in RELABELLING:
            value = value.node.inputs[0]
        if (
            value.node
            and value.node.name in ELEMENTWISE
            and depths[value.node]
            and value.nbytes > machine.large
        ):
            yield value.node


def _sweeps(
    expanse: _Expanse, nodes: Sequence[Node], depths: Mapping[Node, int], deciding: Collection[Value]
) -> Iterator[Sweep]:
    """Yield a sweep for the reductions of each depth. Those along different loops need a batch to fit."""
    for depth in sorted({depths[node] for node in nodes}):
        stage = sorted(node for node in nodes if depths[node] == depth)
        alike = defaultdict(list)
        for node in stage:
            alike[expanse.reductions[node].results[0].loops].append(node)
        if len(alike) > 1 and (sweep := expanse.sweep(stage, deciding)) and expanse.holds_a_batch(sweep):
            yield sweep
        else:
            yield from filter(None, (expanse.sweep(group, deciding) for group in alike.values()))


def recompute_scores(plan: Plan) -> Graph | None:
    """Return a graph that recomputes the operand of a softmax which a plan spills, or None if it spills none.

    This serves the products that no sweep can follow, such as logits that are strided or joined.
    """
    graph, spilled = plan.graph, []
    products = [n for n in graph.nodes if _expands(n, plan.machine) and not _has_short_rows(n, plan.machine)]
    if not (plan.scratch_bytes and products):
        return None
    users = users_of(graph)
    for product in products:
        values = set(product.outputs)
        for later in graph.nodes[product.id :]:
            if not (
                values.isdisjoint(later.inputs) or must_materialize(later) or later.policy is Policy.STEP
            ):
                values.update(later.outputs)
        for value in values if _has_softmax(values) else ():
            node, location = value.node, plan.locations.get(value)
            if not (node and location and location.medium is Medium.DISK) or value in graph.outputs:
                continue
            is_free = node.policy is Policy.MATERIALIZE and not (node.is_pinned or node.name == BOUNDARY)
            is_tiled = all(user and user.policy is not Policy.STEP for user in users[value])
            if is_free and is_tiled and sum(value in step.inputs for step in plan.steps) <= _MOST_REPEATS:
                logger.debug("recomputing %r: it is far larger than what it is made from", node)
                spilled.append(node)
    return with_policies(graph, dict.fromkeys(spilled, Policy.AUTO)) if spilled else None
