"""Making sure that every use of a float that decides something sees the same bits.

XLA fuses a product with a sum in one kernel and not in another, and sums a product of matrices in an order
that depends on the tile. So a value that is recomputed may differ in its last bit. Mostly that is only
rounding. But if one kernel takes ``floor(c)`` as an index and another ``c - floor(c)`` as a weight, the
result is wrong altogether. Such a value is *pinned*: it is computed once, and stored if another pass needs
it.
"""

import functools
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from outsize.ir.control_flow import loop_signature
from outsize.ir.folding import known_value
from outsize.ir.graph import Graph, Node, Policy, Value, bodies, flatten, with_policies
from outsize.ir.primitives import rounded_p
from outsize.planner.narrowing import later_form
from outsize.planner.schedule import Candidate, Schedule
from outsize.tiling.rules import Flow, tiling_of

logger = logging.getLogger("outsize")
_DIRECT = frozenset({Flow.COPIES, Flow.ROUNDS})
_EXACT = _DIRECT | {Flow.SELECTS}  # these can hand on a last bit as it is
_UNSUMMED = frozenset(Flow) - {Flow.SUMS}


def pin_rounding(schedule: Schedule) -> Graph | None:
    """Return a graph in which the values that a schedule might round in two ways are pinned, or None."""
    graph = schedule.estimator.graph
    deciding = _feeding(graph.nodes, (), _EXACT)
    passes = [step.nest for step in schedule.steps if isinstance(step, Candidate)]
    repeats = Counter(op.node for nest in passes for op in nest.body.ops)
    suspects = [node for node in graph.nodes if repeats[node] > 1 and not deciding.isdisjoint(node.outputs)]
    if not suspects:
        return None
    # Count the evaluations that reach a discontinuity, and those that reach anything but a long sum.
    decides, shows, is_selected = Counter[Node](), Counter[Node](), set()
    for nest in passes:
        nodes, results = [op.node for op in nest.body.ops], {access.value for access in nest.results}
        for counter, marked in (
            (decides, _feeding(nodes, results & deciding, _EXACT)),
            (shows, _feeding(nodes, results, _UNSUMMED)),
        ):
            counter.update(node for node in nodes if not marked.isdisjoint(node.outputs))
        is_selected |= _feeding(nodes, results & deciding, _EXACT) - _feeding(nodes, (), _DIRECT)
    direct, policies = _feeding(graph.nodes, (), _DIRECT), {}
    covered: set[Value] = set()  # by a pin further on, which may be enough
    for node in reversed(suspects):
        is_split = decides[node] > 1 or (shows[node] > 1 and not direct.isdisjoint(node.outputs))
        if not (is_split and covered.isdisjoint(node.outputs) and is_unsteady(node, graph)):
            continue
        # A fused region was asked to store nothing. It is overruled only where a maximum would equal no
        # element.
        is_in_region = node.policy is Policy.RECOMPUTE
        pinned = node if is_in_region else _smallest_pin(node, graph)
        if pinned.policy is Policy.RECOMPUTE and is_selected.isdisjoint(node.outputs):
            continue
        logger.debug("pinned %r: %r decides something, and is computed %d times", pinned, node, repeats[node])
        policies[pinned] = Policy.MATERIALIZE if pinned.policy is Policy.AUTO else Policy.STORE
        covered |= _upstream(node)
    return with_policies(graph, policies, is_pinned=True) if policies else None


def deciding_floats(graph: Graph) -> list[Value]:
    """Return the values that feed a discontinuity, and that two kernels may round differently."""
    deciding = _feeding(graph.nodes, (), _EXACT)
    return [v for node in graph.nodes for v in node.outputs if v in deciding and is_unsteady(node, graph)]


def _feeding(nodes: Sequence[Node], ends: Iterable[Value], flows: Collection[Flow]) -> set[Value]:
    """Return the floats that reach ``ends`` or a discontinuity through nodes of these flows alone."""
    marked = set(ends)
    for node in reversed(nodes):
        flow = tiling_of(node).flow
        if flow in (Flow.JUMPS, Flow.BRANCHES) or (flow in flows and not marked.isdisjoint(node.outputs)):
            marked.update(filter(_is_float, node.inputs))
        elif node.name in ("scan", "while", "cond"):
            marked.update(_tested_inside(node))
    return marked


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _tested_inside(node: Node) -> list[Value]:
    """Return the operands of a loop or a conditional that feed a discontinuity inside it."""
    calls = [(body, node.inputs) for body in bodies(node)]
    if node.name == "while":
        loop = loop_signature(node.name, node.params)
        tested, _, carry, _ = loop.split(node.inputs)
        assert loop.condition
        calls = [(loop.body, node.inputs), (loop.condition, tested + carry)]
    return [operands[i] for body, operands in calls for i in _deciding_inputs(body)]


@functools.lru_cache(maxsize=128)
def _deciding_inputs(body: ClosedJaxpr) -> list[int]:
    """Return their positions from the end, where those of a body line up with those of its node."""
    graph = flatten(body)
    marked = _feeding(graph.nodes, (), _EXACT)
    return [i for i, value in enumerate(graph.inputs, -len(graph.inputs)) if value in marked]


def _upstream(node: Node) -> set[Value]:
    """Return the values that reach a node through exact steps."""
    found, waiting = set(), list(node.inputs)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.node.inputs if value.node and tiling_of(value.node).flow in _EXACT else ()
    return found


def is_unsteady(node: Node, graph: Graph) -> bool:
    """Return True if two kernels may give different bits for a node, from the same stored values."""
    flow = tiling_of(node).flow
    if not _is_float(node.outputs[0]) or _is_neutral(node, graph):
        return False
    is_narrow = node.outputs[0].dtype.itemsize < 4  # XLA may or may not skip the rounding to such a type
    if flow in (Flow.COPIES, Flow.SELECTS, Flow.JUMPS):
        return is_narrow and any(
            _is_float(value) and value.dtype.itemsize > node.outputs[0].dtype.itemsize
            for value in node.inputs
        )
    if flow is not Flow.ROUNDS or is_narrow or jnp.issubdtype(node.outputs[0].dtype, jnp.complexfloating):
        return True
    # XLA may merge two operations, and may multiply by the reciprocal of a divisor that is broadcast.
    divides = node.name == "div" and node.inputs[1].literal is None
    return divides or any(_is_freshly_rounded(value, graph) for value in node.inputs)


def _is_freshly_rounded(value: Value, graph: Graph) -> bool:
    """Return True if a value may come from other arithmetic in the same kernel."""
    seen, waiting = set(), [value]
    while waiting:
        node = (value := waiting.pop()).node
        if node is None or node in seen or not _is_float(value) or _constant(value, graph) is not None:
            continue
        seen.add(node)
        flow = tiling_of(node).flow
        if node.is_pinned or node.policy in (Policy.STORE, Policy.STEP) or node.primitive is rounded_p:
            continue
        if flow in (Flow.COPIES, Flow.SELECTS) or _is_neutral(node, graph):
            waiting += node.inputs
        elif flow in (Flow.ROUNDS, Flow.SMOOTH):
            return True
    return False


def _constant(value: Value, graph: Graph) -> complex | None:
    known = known_value(value, graph.constants) if value.size == 1 else None
    return None if known is None else known.item()


def _is_neutral(node: Node, graph: Graph) -> bool:
    """Return True for adding 0 or multiplying by 1, as `jax.random.uniform` does, or for interleaving."""
    if node.name == "add" and _interleaves(node, graph):
        return True
    neutral = {"add": 0, "mul": 1}.get(node.name)
    return neutral is not None and any(_constant(value, graph) == neutral for value in node.inputs)


def _interleaves(node: Node, graph: Graph) -> bool:
    """Return True for a sum of two arrays that are padded with zeros in turn, as in an associative scan."""
    pads = [value.node for value in node.inputs if value.node and value.node.name == "pad"]
    if len(pads) != 2 or any(_constant(pad.inputs[1], graph) != 0 for pad in pads):
        return False
    axes = zip(*(pad.params["padding_config"] for pad in pads))
    return any(a[2] == b[2] == 1 and (a[0] + b[0]) % 2 for a, b in axes)


def _smallest_pin(node: Node, graph: Graph) -> Node:
    """Return the discontinuity that is a node's only use, at its narrowest, if that is no larger."""
    last = node
    while not node.is_materialized and tiling_of(last).flow is not Flow.JUMPS:
        users = [user for user in graph.nodes[last.id :] if any(value.node is last for value in user.inputs)]
        if (
            len(users) != 1
            or users[0].is_materialized
            or tiling_of(users[0]).flow not in {*_DIRECT, Flow.JUMPS}
        ):
            return node
        last = users[0]
    if not last.is_materialized:
        last = (
            later_form(last, graph, {other for other in graph.nodes if other.policy is not Policy.AUTO})
            or last
        )
    return last if sum(v.nbytes for v in last.outputs) <= sum(v.nbytes for v in node.outputs) else node
