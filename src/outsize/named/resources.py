"""What a named axis runs on: devices of the current mesh, and sequential chunks."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from outsize.named.axes import AxisError, AxisPositions


@dataclass(frozen=True)
class SerialLoop:
    """A resource for `xmap` that runs a named axis in ``chunks`` parts, one after another.

    It divides the memory of the intermediate values by about ``chunks``, which need not divide the axis.

    >>> import outsize as oz
    >>> total = oz.xmap(lambda x: jax.lax.psum(x * x, "i"), ["i"], [], axis_resources={"i": oz.SerialLoop(2)})
    >>> float(total(jnp.arange(5.0)))
    30.0
    """

    chunks: int

    def __post_init__(self) -> None:
        if isinstance(self.chunks, bool) or not isinstance(self.chunks, Integral) or self.chunks < 1:
            raise AxisError(
                f"SerialLoop takes the number of chunks, a positive integer, not {self.chunks!r}."
            )


@dataclass(frozen=True)
class Resources:
    """All the resources of one name."""

    chunks: int = 1
    mesh_axes: tuple[str, ...] = ()
    devices: int = 1  # Known once the resources are fitted to an axis.

    @classmethod
    def parse(cls, name: str, given: Any) -> "Resources":
        entries = given if isinstance(given, tuple | list) else [given]
        for entry in entries:
            if not isinstance(entry, SerialLoop | str):
                raise AxisError(
                    f"xmap: axis_resources gives the axis {name!r} the unknown resource {entry!r}. "
                    "Use the name of a mesh axis, a SerialLoop, or a tuple of them."
                )
        mesh_axes = tuple(entry for entry in entries if isinstance(entry, str))
        if len(set(mesh_axes)) < len(mesh_axes):
            raise AxisError(f"xmap: the resources of the axis {name!r} repeat a mesh axis: {mesh_axes}.")
        return cls(math.prod(int(e.chunks) for e in entries if isinstance(e, SerialLoop)), mesh_axes)

    def check_mesh(self, name: str) -> None:
        """Raise unless the current mesh can shard along each of the mesh axes."""
        mesh = jax.sharding.get_abstract_mesh()
        free = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
        for axis in self.mesh_axes:
            if axis not in free and not (mesh.empty and _mesh_axis_size(axis)):
                found = "no mesh is set" if mesh.empty else f"the current mesh offers {free}"
                raise AxisError(
                    f"xmap: axis_resources gives the axis {name!r} the unknown resource {axis!r}: {found}. "
                    f"Call it under jax.set_mesh(mesh), with a mesh that has an axis {axis!r}."
                )

    def fitted(self, name: str, size: Any) -> "Resources":
        """Only the mesh axes that divide ``size``: XLA has given wrong gradients on uneven shards."""
        axes: list[str] = []
        devices = 1
        for axis in self.mesh_axes:
            if size % (more := devices * _mesh_axis_size(axis)) == 0:
                axes, devices = [*axes, axis], more
            else:
                warnings.warn(
                    f"xmap: the axis {name!r} has size {size}, which {more} devices do not divide, so it is "
                    f"not spread over the mesh axis {axis!r}. Pad it to a multiple of {more}.",
                    stacklevel=2,
                )
        return Resources(self.chunks, tuple(axes), devices)

    def shard(self, array: Any, position: int | None) -> Any:
        """``array``, with the axis at ``position`` spread over the mesh axes."""
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        axes = tuple(axis for axis in self.mesh_axes if axis not in explicit)
        if not axes or position is None:
            return array
        spec = [axes if i == position else PartitionSpec.UNCONSTRAINED for i in range(array.ndim)]
        return jax.lax.with_sharding_constraint(array, PartitionSpec(*spec))


def check_no_clash(
    resources: dict[str, Resources], positions: Sequence[AxisPositions], labels: Sequence[str]
) -> None:
    """Raise if two axes of one array are to be spread over the same mesh axis."""
    for named, label in zip(positions, labels):
        users: dict[str, str] = {}
        for name in named:
            for axis in resources[name].mesh_axes:
                if users.setdefault(axis, name) != name:
                    raise AxisError(
                        f"xmap: the axes {users[axis]!r} and {name!r} of {label} both use the mesh axis "
                        f"{axis!r}. Give them different resources."
                    )


def typed_sharding(resources: dict[str, Resources], named: AxisPositions, rank: int) -> PartitionSpec:
    """The sharding in a result's type, which has only explicit mesh axes."""
    mesh = jax.sharding.get_abstract_mesh()
    spec: list[Any] = [None] * rank
    for name, position in named.items():
        axes = tuple(axis for axis in resources[name].mesh_axes if axis in mesh.explicit_axes)
        spec[position] = axes or None
    return PartitionSpec(*spec)


def _mesh_axis_size(axis: str) -> int:
    """The size of an axis of the current mesh, or 0 if there is no such axis."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty:
        return mesh.shape.get(axis, 0)
    # JAX does not show a mesh entered by `with mesh:`, but shards by it.
    try:
        jaxpr = jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, PartitionSpec(axis)))(
            jnp.zeros(0)
        )
    except (RuntimeError, ValueError):
        return 0
    return jaxpr.eqns[-1].params["sharding"].mesh.shape[axis]
