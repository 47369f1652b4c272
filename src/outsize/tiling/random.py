"""Random numbers, with the bits that `jax.random` gives in memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from outsize.ir.graph import Node
from outsize.tiling.elementwise import elementwise
from outsize.tiling.rules import INDEXING, TileContext, Tiling, batched, parallel, rule


@rule("random_bits", "random_split")
def counted(node: Node) -> Tiling:
    """Parallel along every axis with the default generator, which hashes each position; others are whole."""
    (key,), (result,) = node.inputs, node.outputs
    shape, cost = result.shape[key.ndim :], 3 * INDEXING
    if key.dtype.name != "key<fry>" or not jax.config.jax_threefry_partitionable:
        # Some other generators draw a whole batch from its first key.
        return batched(node, key.ndim if key.dtype.name == "key<fry>" else 0, cost=cost * math.prod(shape))

    def emit(tile: TileContext, keys: Array) -> list[Array]:
        coords = tile.coords
        unsigned = np.dtype(f"uint{8 * coords.index_dtype.itemsize}")
        flat = jnp.zeros(tile.shape, unsigned)
        for axis, length in enumerate(shape, key.ndim):
            flat = flat * unsigned.type(length) + coords.positions(
                tile.domain[axis], tile.shape, axis
            ).astype(unsigned)
        high = (flat >> 32).astype(np.uint32) if unsigned.itemsize == 8 else jnp.zeros_like(flat)
        data = jax.random.key_data(keys)
        words = [lax.broadcast_in_dim(data[..., i], tile.shape, range(key.ndim)) for i in range(2)]
        first, second = threefry2x32_p.bind(*words, high, flat.astype(np.uint32))
        if node.name == "random_split":
            return [jax.random.wrap_key_data(jnp.stack([first, second], -1), impl="threefry2x32")]
        if result.dtype.itemsize == 8:
            return [(first.astype(result.dtype) << 32) | second.astype(result.dtype)]
        return [(first ^ second).astype(result.dtype)]

    axes = range(result.ndim)
    return Tiling(
        parallel(result.shape), [axes[: key.ndim]], [axes], emit, cost=cost, max_index=math.prod(shape)
    )


@rule("random_wrap", "random_unwrap", "random_seed")
def keys(node: Node) -> Tiling:
    """Parallel along the axes of the keys."""
    return batched(node, min(node.inputs[0].ndim, node.outputs[0].ndim))


@rule("random_fold_in", "random_gamma")
def per_key(node: Node) -> Tiling | None:
    """Parallel along every axis with the default generator."""
    if node.inputs[0].dtype.name != "key<fry>":
        return None
    tiling = elementwise(node)
    assert tiling is not None
    tiling.cost = 30 * INDEXING
    return tiling
