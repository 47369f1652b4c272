"""Callbacks into Python."""

import math

from jax import Array

from outsize.ir import compat
from outsize.ir.graph import Node
from outsize.tiling.rules import TRANSCENDENTAL, TileContext, Tiling, parallel, rule


@rule("pure_callback")
def mapped_callback(node: Node) -> Tiling | None:
    """Parallel along the axes of a `vmap` around it; otherwise whole."""
    if not (node.eqn and node.outputs and node.params["vmap_method"] in ("expand_dims", "broadcast_all")):
        return None
    shape = node.outputs[0].shape[: compat.mapped_axes(node.eqn)]
    if not shape:
        return None
    operands, results = (
        [[a if a < len(shape) and n == shape[a] else None for a, n in enumerate(v.shape)] for v in values]
        for values in (node.inputs, node.outputs)
    )

    def emit(tile: TileContext, *tiles: Array) -> list[Array]:
        lanes = tile.shape[: len(shape)]
        types = [aval.update(shape=lanes + aval.shape[len(shape) :]) for aval in node.params["result_avals"]]
        return tile.bind(*tiles, result_avals=tuple(types))

    lane = max(value.size for value in (*node.inputs, *node.outputs)) / max(math.prod(shape), 1)
    return Tiling(parallel(shape), operands, results, emit, cost=4 * TRANSCENDENTAL * lane, workspace=2)
