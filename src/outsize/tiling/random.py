"""Random numbers, with the bits that `jax.random` gives in memory."""

import functools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl, threefry2x32_p

from outsize.ir.graph import Node
from outsize.tiling.elementwise import elementwise
from outsize.tiling.rules import INDEXING, Flow, TileContext, Tiling, batched, parallel, rule

_THREEFRY = "threefry2x32"


def _corner(tile: TileContext, leading: int) -> Array:
    """Return the position of a tile's first element in the flattened axes that follow the keys' own."""
    unsigned = np.dtype(f"uint{8 * tile.coords.index_dtype.itemsize}")
    flat = jnp.zeros((), unsigned)
    for span, length in zip(tile.domain[leading:], tile.node.outputs[0].shape[leading:]):
        start = jnp.asarray(tile.coords.start(span), tile.coords.index_dtype)
        flat = flat * unsigned.type(length) + start.astype(unsigned)
    return flat


def _hashed(words: Array, corner: Array, whole: Sequence[int], shape: Sequence[int]) -> list[Array]:
    """Return Threefry's two words for each element of a tile of ``shape``, whose first axes are the keys'."""
    leading, flat = words.ndim - 1, jnp.zeros(shape, corner.dtype)
    for axis, length in enumerate(whole, leading):
        flat = flat * corner.dtype.type(length) + lax.broadcasted_iota(corner.dtype, shape, axis)
    flat += corner
    high = (flat >> 32).astype(np.uint32) if flat.dtype.itemsize == 8 else jnp.zeros_like(flat)
    keys = [lax.broadcast_in_dim(words[..., i], shape, range(leading)) for i in range(2)]
    return threefry2x32_p.bind(*keys, high, flat.astype(np.uint32))


def _joined(first: Array, second: Array, dtype: np.dtype) -> Array:
    if dtype.itemsize == 8:
        return (first.astype(dtype) << 32) | second.astype(dtype)
    return (first ^ second).astype(dtype)


@rule("random_bits", "random_split")
def counted(node: Node) -> Tiling:
    """Parallel along every axis with the default generator, which hashes each position; others are whole."""
    (key,), (result,) = node.inputs, node.outputs
    shape, cost = result.shape[key.ndim :], 3 * INDEXING
    if key.dtype.name != "key<fry>" or not jax.config.jax_threefry_partitionable:
        # Some other generators draw a whole batch from its first key.
        return batched(node, key.ndim if key.dtype.name == "key<fry>" else 0, cost=cost * math.prod(shape))

    def emit(tile: TileContext, keys: Array) -> list[Array]:
        corner = _corner(tile, key.ndim)
        first, second = _hashed(jax.random.key_data(keys), corner, shape, tile.shape)
        if node.name == "random_split":
            return [jax.random.wrap_key_data(jnp.stack([first, second], -1), impl=_THREEFRY)]
        return [_joined(first, second, result.dtype)]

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
    if node.name == "random_gamma" and node.inputs[0].shape != node.inputs[1].shape:
        return _gamma_from_one_key(node)
    tiling = elementwise(node)
    assert tiling is not None
    tiling.cost = 30 * INDEXING
    return tiling


@functools.cache
def _generator_split_already() -> Hashable:
    """Return Threefry, but for this: split into one, a key stays as it is."""

    def split(key: Array, shape: tuple[int, ...]) -> Array:
        if shape == (1,):
            return key[None]
        return jax.random.key_data(jax.random.split(jax.random.wrap_key_data(key, impl=_THREEFRY), shape))

    def bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
        return jax.random.bits(jax.random.wrap_key_data(key, impl=_THREEFRY), shape, np.dtype(f"uint{width}"))

    return define_prng_impl(key_shape=(2,), seed=_unused, split=split, random_bits=bits, fold_in=_unused)


def _unused(*arguments: object) -> Array:
    raise NotImplementedError


def _gamma_from_one_key(node: Node) -> Tiling | None:
    """Newer versions of JAX split the key inside the primitive, into one for each position."""
    key, shapes = node.inputs
    whole, axes = shapes.shape[key.ndim :], range(shapes.ndim)
    if not jax.config.jax_threefry_partitionable:
        return None

    def emit(tile: TileContext, keys: Array, x: Array) -> list[Array]:
        words = _hashed(jax.random.key_data(keys), _corner(tile, key.ndim), whole, x.shape)
        keys = jax.random.wrap_key_data(jnp.stack(words, -1), impl=_generator_split_already())
        return tile.bind(keys, tile.masked(x, 1, axes, 1))

    return Tiling(
        parallel(shapes.shape), [axes[: key.ndim], axes], [axes], emit, cost=30 * INDEXING, workspace=4,
        max_index=math.prod(whole), flow=Flow.JUMPS,
    )  # fmt: skip


@functools.lru_cache
def _generator_for_tiles(whole: tuple[int, ...], index: np.dtype) -> Hashable:
    """Return a generator that gives a tile of Threefry's draws. Its keys also hold that tile's corner."""
    spare = index.itemsize // 4

    def split(key: Array, shape: tuple[int, ...]) -> Array:
        words = jax.random.key_data(
            jax.random.split(jax.random.wrap_key_data(key[:2], impl=_THREEFRY), shape)
        )
        return jnp.concatenate([words, jnp.broadcast_to(key[2:], (*shape, spare))], -1)

    def bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
        corner = lax.bitcast_convert_type(key[2:], index).reshape(())
        first, second = _hashed(key[:2], corner, whole, shape)
        return _joined(first, second, np.dtype(f"uint{width}"))

    return define_prng_impl(
        key_shape=(2 + spare,), seed=_unused, split=split, random_bits=bits, fold_in=_unused
    )


@rule("random_poisson")
def poisson(node: Node) -> Tiling | None:
    """Parallel along every axis with the default generator."""
    key, rates = node.inputs
    if key.dtype.name != "key<fry>" or not jax.config.jax_threefry_partitionable:
        return None

    # JAX's own sampler runs on each tile. It leaves a finished element alone, so a tile can stop early.
    def emit(tile: TileContext, keys: Array, x: Array) -> list[Array]:
        corner = _corner(tile, key.ndim)
        words = lax.bitcast_convert_type(corner, np.uint32).reshape(-1)
        data = jnp.concatenate([jax.random.key_data(keys), lax.broadcast(words, keys.shape)], -1)
        keys = jax.random.wrap_key_data(
            data, impl=_generator_for_tiles(rates.shape[key.ndim :], corner.dtype)
        )
        return tile.bind(keys, tile.masked(x, 1, range(x.ndim), 0))

    axes = range(rates.ndim)
    return Tiling(
        parallel(rates.shape), [axes[: key.ndim], axes], [axes], emit, cost=200 * INDEXING, workspace=4,
        max_index=math.prod(rates.shape[key.ndim :]), flow=Flow.JUMPS,
    )  # fmt: skip
