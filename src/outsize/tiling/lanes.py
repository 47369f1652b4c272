"""The axes along which whole graphs are parallel, and running a graph on one tile of those.

In ``y = tanh(x @ w)``, the rows of ``x`` and ``y`` are one *lane axis*: no row depends on another.
"""

from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from outsize.ir.graph import Graph, Node, Value
from outsize.tiling.coords import TileCoords
from outsize.tiling.rules import Kind, TileContext, tiling_of
from outsize.tiling.spans import Box, Span, looped, whole

Place = tuple[Value | Node | None, int]  # an axis of a value, or a factor of a node
Lanes = Mapping[Place, int]  # the lane axis that each place runs along, if any
_WHOLE: Place = None, 0  # is linked to every place that cannot be cut


def find_lanes(graphs: Iterable[Graph], ties: Iterable[tuple[Value, Value]]) -> Lanes:
    """Number the lane axes of some graphs. In each of the ``ties``, two values share their leading axes."""
    pairs: list[tuple[Place, Place]] = [
        ((a, axis), (b, axis)) for a, b in ties for axis in range(min(a.ndim, b.ndim))
    ]
    for graph in graphs:
        pairs += [((value, axis), _WHOLE) for value in graph.constants for axis in range(value.ndim)]
        pairs += [((v, axis), (v, axis)) for v in graph.outputs for axis in range(v.ndim)]
        for node in graph.nodes:
            pairs += _links(node)
    # One that meets an array twice, as in `x + x.T`, cannot be cut.
    parallel = [
        places
        for places in _connected(pairs)
        if _WHOLE not in places and len({owner for owner, _ in places}) == len(places)
    ]
    return {place: lane for lane, places in enumerate(parallel) for place in places}


def _connected(pairs: Iterable[tuple[Place, Place]]) -> list[set[Place]]:
    groups: dict[Place, set[Place]] = {}
    for pair in pairs:
        smaller, larger = sorted((groups.setdefault(place, {place}) for place in pair), key=len)
        if smaller is not larger:
            larger |= smaller
            groups |= dict.fromkeys(smaller, larger)
    return list({id(group): group for group in groups.values()}.values())


def _links(node: Node) -> list[tuple[Place, Place]]:
    """Pair each axis around a node with the factor that it follows index by index, or else with `_WHOLE`."""
    tiling, full = tiling_of(node), tiling_of(node).full_domain()
    links: dict[Place, Place] = {}
    followed: dict[tuple[int, int], Place] = {}  # by position, since one value may be two operands
    for i, factor in enumerate(tiling.factors):
        boxes = tiling.boxes(node, (*full[:i], looped(0), *full[i + 1 :]))
        moved = [(j, axis) for j, box in enumerate(boxes) for axis, s in enumerate(box) if s.loop is not None]
        is_plain = all(boxes[j][a] == looped(0) and node.inputs[j].shape[a] == factor.size for j, a in moved)
        is_everywhere = all(i in axes for axes in tiling.results)
        if factor.kind is Kind.PARALLEL and factor.least == 1 < factor.size and is_plain and is_everywhere:
            followed |= dict.fromkeys(moved, (node, i))
        else:
            links[node, i] = _WHOLE
    for value, axes in zip(node.outputs, tiling.results):
        links |= {(value, axis): _WHOLE if i is None else (node, i) for axis, i in enumerate(axes)}
    return [
        *links.items(),
        *(((v, a), followed.get((j, a), _WHOLE)) for j, v in enumerate(node.inputs) for a in range(v.ndim)),
    ]


def run_in_lanes(
    graph: Graph, lanes: Lanes, spans: Sequence[Span], coords: TileCoords, given: Mapping[Value, Array]
) -> list[Array]:
    """Return the results of a graph from tiles of its inputs, which cover a span of each lane axis."""

    def box(owner: Value | Node, lengths: Iterable[int]) -> Box:
        return tuple(
            spans[lanes[owner, i]] if (owner, i) in lanes else whole(n) for i, n in enumerate(lengths)
        )

    def tile(value: Value) -> Array:
        return tiles[value] if value.literal is None else jnp.asarray(value.literal)

    tiles = {**given, **{value: jnp.asarray(array) for value, array in graph.constants.items()}}
    for node in graph.nodes:
        tiling = tiling_of(node)
        domain = box(node, (factor.size for factor in tiling.factors))
        boxes = tiling.boxes(node, domain)
        operands = [coords.crop(tile(v), box(v, v.shape), wanted) for v, wanted in zip(node.inputs, boxes)]
        results = tiling.emit(TileContext(coords, node, tiling, domain, boxes), *operands)
        tiles.update(zip(node.outputs, results, strict=True))
    return list(map(tile, graph.outputs))
