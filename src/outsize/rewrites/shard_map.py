"""`shard_map` on arrays that do not fit: its devices become the leading axis of ordinary arrays."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec

from outsize.ir import compat
from outsize.ir.control_flow import CONTROL_FLOW
from outsize.ir.graph import Node, inner_bytes
from outsize.ir.interpreter import Interpreter
from outsize.rewrites.registry import Declined, Proposal, RewriteContext, rewrite

MeshShape = dict[str, int]


def _names(axes: object) -> list[str]:
    return [name for name in (axes if isinstance(axes, tuple) else [axes]) if isinstance(name, str)]


def _names_in(eqn: JaxprEqn) -> list[str]:
    return _names(eqn.params.get("axis_name", eqn.params.get("axes")))


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _split_axes(mesh: MeshShape, spec: PartitionSpec, ndim: int) -> list[str | int]:
    """Return an array's axes with those of the mesh in front of the ones that they split."""
    parts = [*spec, *[None] * (ndim - len(spec))]
    return [axis for i, part in enumerate(parts) for axis in (*(n for n in _names(part) if n in mesh), i)]


def _to_shards(mesh: MeshShape, spec: PartitionSpec, local: Sequence[int], x: Array) -> Array:
    lengths: dict[str | int, int] = {**dict(enumerate(local)), **mesh}
    have, want = _split_axes(mesh, spec, x.ndim), [*mesh, *range(x.ndim)]
    x = x.reshape([lengths[axis] for axis in have]).transpose([have.index(a) for a in want if a in have])
    x = lax.broadcast_in_dim(x, [lengths[a] for a in want], [i for i, a in enumerate(want) if a in have])
    return x.reshape(math.prod(mesh.values()), *local)


def _from_shards(mesh: MeshShape, spec: PartitionSpec, shape: Sequence[int], x: Array) -> Array:
    want = _split_axes(mesh, spec, len(shape))
    have = [*(name for name in mesh if name in want), *range(len(shape))]
    x = x.reshape(*mesh.values(), *x.shape[1:])[tuple(slice(None) if name in want else 0 for name in mesh)]
    return x.transpose([have.index(axis) for axis in want]).reshape(shape)


class _OneDevice(Interpreter):
    """Runs the body under `jax.vmap`, for the device whose number it is given."""

    def __init__(self, mesh: MeshShape, device: Array) -> None:
        self.mesh, self.device = mesh, device

    def default(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name in CONTROL_FLOW:
            return super().default(eqn, operands)
        params = {name: None if isinstance(p, NamedSharding) else p for name, p in eqn.params.items()}
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
        return list(results) if eqn.primitive.multiple_results else [results]

    def across(self, eqn: JaxprEqn, exchange: Callable[[Array], Array], x: Array) -> Array:
        """Apply a function from the values of a group of devices, stacked, to their results."""
        result = eqn.outvars[0].aval
        axes, sizes = [list(self.mesh).index(name) for name in _names_in(eqn)], list(self.mesh.values())
        front = range(len(axes))

        @jax.custom_batching.custom_vmap
        def collective(device: Array, x: Array) -> Array:
            return jnp.zeros(result.shape, result.dtype)  # type: ignore[attr-defined]

        @collective.def_vmap
        def on_all(count: int, is_mapped: list[bool], device: Array, x: Array) -> tuple[Array, bool]:
            x = x if is_mapped[1] else lax.broadcast(x, [count])
            grid = jnp.moveaxis(x.reshape(*sizes, *x.shape[1:]), axes, front)
            groups = grid.reshape(math.prod(sizes[axis] for axis in axes), -1, *x.shape[1:])
            y = jax.vmap(exchange, 1, 1)(groups)
            y = jnp.broadcast_to(y, (len(groups), *y.shape[1:])).reshape(
                *grid.shape[: len(sizes)], *y.shape[2:]
            )
            return jnp.moveaxis(y, front, axes).reshape(count, *result.shape), True  # type: ignore[attr-defined]

        return collective(self.device, jnp.asarray(x))


@_OneDevice.rule("pvary", "sharding_constraint", "reshard")
def _unchanged(self: _OneDevice, eqn: JaxprEqn, x: Array) -> Array:
    return x


@_OneDevice.rule("axis_index")
def _axis_index(self: _OneDevice, eqn: JaxprEqn) -> Array:
    numbers = dict(zip(self.mesh, jnp.unravel_index(self.device, tuple(self.mesh.values()))))
    return functools.reduce(lambda i, name: i * self.mesh[name] + numbers[name], _names_in(eqn), jnp.int32(0))


@_OneDevice.rule("psum", "psum_invariant", "pmax", "pmin")
def _reduce(self: _OneDevice, eqn: JaxprEqn, x: Array) -> Array:
    reduce = {"pmax": lax.reduce_max, "pmin": lax.reduce_min}.get(eqn.primitive.name, lax.reduce_sum)
    axes = [0, *(axis + 1 for axis in eqn.params["axes"] if isinstance(axis, int))]
    return self.across(eqn, lambda xs: reduce(xs, axes)[None], x)


@_OneDevice.rule("all_gather", "all_gather_invariant")
def _all_gather(self: _OneDevice, eqn: JaxprEqn, x: Array) -> Array:
    return self.across(eqn, lambda xs: jnp.moveaxis(xs, 0, eqn.params["all_gather_dimension"])[None], x)


def _dealt(x: Array, axis: int, count: int) -> Array:
    """Cut an axis into a part for each device, and stack those."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis, 0)


@_OneDevice.rule("reduce_scatter")
def _reduce_scatter(self: _OneDevice, eqn: JaxprEqn, x: Array) -> Array:
    axis = eqn.params["scatter_dimension"]
    return self.across(eqn, lambda xs: _dealt(lax.reduce_sum(xs, [0]), axis, len(xs)), x)


@_OneDevice.rule("all_to_all")
def _all_to_all(self: _OneDevice, eqn: JaxprEqn, x: Array) -> Array:
    split, joined = eqn.params["split_axis"], eqn.params["concat_axis"]
    return self.across(eqn, lambda xs: jnp.moveaxis(_dealt(xs, split + 1, len(xs)), 1, joined + 1), x)


@_OneDevice.rule("ppermute")
def _ppermute(self: _OneDevice, eqn: JaxprEqn, x: Array) -> Array:
    sources = {target: source for source, target in eqn.params["perm"]}

    def send(xs: Array) -> Array:
        return jnp.stack([xs[sources[i]] if i in sources else jnp.zeros_like(xs[0]) for i in range(len(xs))])

    return self.across(eqn, send, x)


@rewrite("shard_map")
def devices_as_an_axis(node: Node, context: RewriteContext) -> Proposal:
    """The devices become an axis of its arrays, and collectives ordinary operations along that."""
    params, body = node.params, compat.closed(node.params["jaxpr"])
    if not context.is_large(sum(value.nbytes for value in (*node.inputs, *node.outputs)) + inner_bytes(node)):
        return None
    for eqn in _equations(body.jaxpr):
        is_unknown = eqn.primitive.name == "shard_map" or (
            _names_in(eqn) and eqn.primitive.name not in _OneDevice.rules
        )
        if is_unknown or eqn.params.get("axis_index_groups") is not None:
            return Declined(f"this `{eqn.primitive.name}` has no counterpart")
    mesh = {name: size for name, size in params["mesh"].shape.items() if name in params["newly_manual_axes"]}

    def mapped(*operands: Array) -> list[Array]:
        split = {
            i: _to_shards(mesh, spec, aval.shape, x)
            for i, (x, spec, aval) in enumerate(zip(operands, params["in_specs"], body.in_avals))
            if x.shape != aval.shape
        }

        def one(device: Array, shards: dict[int, Array]) -> list[Array]:
            return _OneDevice(mesh, device).run(body, *(shards.get(i, x) for i, x in enumerate(operands)))

        results = jax.vmap(one)(jnp.arange(math.prod(mesh.values()), dtype=np.int32), split)
        return [
            _from_shards(mesh, spec, value.shape, x)
            for x, spec, value in zip(results, params["out_specs"], node.outputs)
        ]

    return mapped
