"""`xmap`: traces a function on one element, then maps it over one name after another."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation, jaxpr_as_fun, mapped_aval
from jax.sharding import AxisType, PartitionSpec

from outsize.errors import UnsupportedError
from outsize.ir.arguments import describe_call
from outsize.ir.functions import function_name, transformation
from outsize.ir.staging import trace_flat
from outsize.ir.tracing import Program, trace
from outsize.named.axes import AxesTree, AxisError, AxisPositions, agreed_sizes
from outsize.named.chunks import NamedAxis
from outsize.named.collectives import Simplifier
from outsize.named.looping import loop_map
from outsize.named.resources import Resources, check_no_clash, typed_sharding
from outsize.named.variation import is_bound, varying_results, with_axes

_jitted: weakref.WeakKeyDictionary[Program, Callable[..., Any]] = weakref.WeakKeyDictionary()


def xmap(
    f: Callable[..., Any],
    in_axes: Any,
    out_axes: Any,
    *,
    axis_sizes: Mapping[str, int] | None = None,
    axis_resources: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Map ``f`` over named axes, at once, in sequential chunks, or across devices.

    ``f`` sees its arguments without their named axes. Arguments broadcast by name, and ``lax.psum`` and the
    other collectives work over a name.

    Calls nest. ``pmax`` and ``pmin`` can be differentiated from outside, and ``axis_index_groups`` is
    refused.

    In a loop, a reduction over the name ends a pass over the axis, and later passes recompute what they need.
    These are held whole: the operands of ``all_gather``, ``ppermute``, ``all_to_all`` and ``psum_scatter``;
    the operands of a loop, a branch or a custom derivative with a collective inside; and a float that is
    compared with its own ``pmax``. A collective under a condition that varies along the name is refused, as
    is a mutable array.

    A mesh axis that does not divide the size is left out with a warning, since XLA has given wrong gradients
    on uneven shards. An array of an explicit mesh that ``f`` closes over makes every device do all the work.
    A name of symbolic size runs at once, and has no ``pmean`` or ``axis_size``.

    Args:
        f: A function of positional arguments.
        in_axes: A pytree prefix of the arguments. An entry is ``{0: "i"}`` or ``["i", ...]``; a list
            without the ellipsis also asserts the rank.
        out_axes: The same for the result. It must place every name along which the result varies.
        axis_sizes: The sizes of names that no argument has.
        axis_resources: For a name, an axis of the current mesh, a `SerialLoop`, or a tuple of them.
            Resources do not change the answer.

    >>> import jax.numpy as jnp
    >>> matmul = xmap(lambda a, b: jax.lax.psum(a * b, "k"), (["i", "k"], ["k", "j"]), ["i", "j"])
    >>> matmul(jnp.ones((2, 3)), jnp.ones((3, 1))).tolist()
    [[3.0], [3.0]]
    """
    request = _Request(
        AxesTree.parse("in_axes", in_axes),
        AxesTree.parse("out_axes", out_axes),
        tuple((name, _checked_size(name, size)) for name, size in (axis_sizes or {}).items()),
        tuple((name, Resources.parse(name, given)) for name, given in (axis_resources or {}).items()),
    )
    mapped = _mapped(f, request)

    # Copying the attributes of a jitted f would offer its unmapped `lower` and `trace`.
    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise AxisError(f"xmap: in_axes describes positional arguments, so pass {[*kwargs]} by position.")
        program = trace(mapped, *args)
        if program not in _jitted:
            _jitted[program] = _jit(program)
        return program.out_tree.unflatten(_jitted[program](*jax.tree.leaves(args)))

    return call


@dataclass(frozen=True)
class _Request:
    in_axes: AxesTree
    out_axes: AxesTree
    sizes: tuple[tuple[str, Any], ...]
    resources: tuple[tuple[str, Resources], ...]


def _jit(program: Program) -> Callable[..., Any]:
    run = jaxpr_as_fun(program.jaxpr)

    def xmap(*leaves: Any) -> Any:
        return run(*leaves)

    return jax.jit(xmap)


def _checked_size(name: Any, size: Any) -> Any:
    if isinstance(name, str) and jax.export.is_symbolic_dim(size):
        return size
    if not isinstance(name, str) or not isinstance(size, Integral) or int(size) < 0:
        raise AxisError(f"xmap: axis_sizes has {name!r}: {size!r}. Map a string to a whole number.")
    return int(size)


@transformation
def _mapped(f: Callable[..., Any], request: _Request, *args: Any) -> Any:
    for name, resources in request.resources:
        resources.check_mesh(name)
    mesh = jax.sharding.get_abstract_mesh()
    if not request.resources or not mesh.explicit_axes:
        return _Call(f, request, args).result()

    # Sharding in types refuses operations that the compiler can shard, so resources would limit f.
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    try:
        with jax.sharding.use_abstract_mesh(automatic):
            call = _Call(f, request, jax.sharding.reshard(args, PartitionSpec()))
    except ValueError:
        # JAX cannot change the mesh of what f closes over. Any other error comes again from this trace.
        call = _Call(f, request, jax.sharding.reshard(args, PartitionSpec()))
        _warn_of_replication(f, request, mesh)
        automatic = mesh
    with jax.sharding.use_abstract_mesh(automatic):
        leaves, tree = jax.tree.flatten(call.result())
    specs = [typed_sharding(call.resources, named, x.ndim) for named, x in zip(call.outputs, leaves)]
    return jax.tree.unflatten(tree, jax.sharding.reshard(leaves, specs))


def _warn_of_replication(f: Callable[..., Any], request: _Request, mesh: Any) -> None:
    if names := [name for name, used in request.resources if set(used.mesh_axes) & set(mesh.explicit_axes)]:
        warnings.warn(
            f"xmap: {function_name(f)} closes over arrays of an explicit mesh, or uses its axes, so every "
            f"device computes all of {names}. Pass those arrays as arguments, or use AxisType.Auto.",
            stacklevel=2,
        )


class _Call:
    """One call of a mapped function, traced on an element and checked."""

    def __init__(self, f: Callable[..., Any], request: _Request, args: tuple[Any, ...]) -> None:
        self.leaves, tree = jax.tree.flatten(args)
        self.avals = [jax.typeof(leaf) for leaf in self.leaves]
        labels = describe_call(f, (), args, {}).safe_arg_names(len(self.leaves))
        self.inputs = [
            axes.positions(aval.ndim, f"argument {label}")
            for axes, aval, label in zip(request.in_axes.for_each_leaf(args, labels), self.avals, labels)
        ]
        self.sizes = agreed_sizes(dict(request.sizes), self.avals, self.inputs, labels)
        self.resources = dict.fromkeys(self.sizes, Resources()) | dict(request.resources)
        self._check_names(labels)

        elements = [self._element(aval, named) for aval, named in zip(self.avals, self.inputs)]
        self.program = self._trace(f, jax.tree.unflatten(tree, elements))
        self.body = functools.partial(Simplifier(self.sizes).run, self.program.jaxpr)

        paths, results = self.program.debug_info.result_paths, self.program.jaxpr.out_avals
        out_axes = request.out_axes.for_each_leaf(self.program.out_tree.unflatten(results), paths)
        self.outputs = [
            axes.positions(aval.ndim + len(axes.named), path)
            for axes, aval, path in zip(out_axes, results, paths)
        ]
        self._check_results(paths)
        check_no_clash(self.resources, self.inputs + self.outputs, [*labels, *paths])
        self.resources = {name: used.fitted(name, self.sizes[name]) for name, used in self.resources.items()}

    def result(self) -> Any:
        axes = [NamedAxis(name, size, self.resources[name]) for name, size in self.sizes.items()]
        mapped = trace_flat(_map_axes(self.body, axes, self.inputs, self.outputs), self.avals)
        return self.program.out_tree.unflatten(Simplifier(self.sizes).run(mapped, *self.leaves))

    def _trace(self, f: Callable[..., Any], elements: tuple[Any, ...]) -> Program:
        try:
            return with_axes(self.sizes, lambda: trace(f, *elements))
        except InconclusiveDimensionOperation as error:
            if names := [name for name, size in self.sizes.items() if not isinstance(size, int)]:
                raise UnsupportedError(
                    f"xmap: {function_name(f)} needs as a constant the size of {names}, which is symbolic. "
                    "lax.pmean and lax.axis_size do: divide psum(x, name) by psum(jnp.ones_like(x), name)."
                ) from error
            raise

    def _element(self, aval: Any, named: AxisPositions) -> Any:
        for position in sorted(named.values(), reverse=True):
            aval = mapped_aval(aval.shape[position], position, aval)
        return aval

    def _check_names(self, labels: Sequence[str]) -> None:
        for name in self.resources:
            if name not in self.sizes:
                raise AxisError(
                    f"xmap: axis_resources has the axis {name!r}, which is in neither in_axes nor "
                    f"axis_sizes. Choose from {[*self.sizes]}."
                )
            if is_bound(name):
                users = [f"argument {label}" for label, named in zip(labels, self.inputs) if name in named]
                raise AxisError(
                    f"xmap: {[*users, 'axis_sizes'][0]} repeats the name {name!r} of an enclosing map. "
                    "Give the inner axis another name."
                )

    def _check_results(self, paths: Sequence[str]) -> None:
        for path, named in zip(paths, self.outputs):
            if unknown := [name for name in named if name not in self.sizes]:
                raise AxisError(
                    f"xmap: out_axes gives {path} the axis {unknown[0]!r}, whose size is unknown. "
                    "Name it in in_axes or in axis_sizes."
                )
        for name, size in self.sizes.items():
            if all(name in named for named in self.outputs):
                continue
            flags = [name in named for named in self.inputs]
            probe = functools.partial(
                varying_results, self.body, self.program.jaxpr.in_avals, flags, name, size
            )
            varying = with_axes({other: n for other, n in self.sizes.items() if other != name}, probe)
            for path, named, varies in zip(paths, self.outputs, varying):
                if varies and name not in named:
                    raise AxisError(
                        f"xmap: {path} of {self.program.debug_info.func_src_info} varies along the axis "
                        f"{name!r}, which its out_axes leave out. Place {name!r} there, or reduce over it, "
                        f"as with lax.psum(..., {name!r})."
                    )


def _map_axes(
    f: Callable[..., Any],
    axes: Sequence[NamedAxis],
    inputs: Sequence[AxisPositions],
    outputs: Sequence[AxisPositions],
) -> Callable[..., Any]:
    """``f`` mapped over ``axes``, the outermost first, with flat arguments and results."""
    if not axes:
        return f
    axis = axes[0]
    in_axes, out_axes = ([named.get(axis.name) for named in side] for side in (inputs, outputs))
    inner = _map_axes(
        f, axes[1:], *([_without(named, axis.name) for named in side] for side in (inputs, outputs))
    )

    def mapped(*args: Any) -> list[Any]:
        arrays = list(map(axis.resources.shard, args, in_axes))
        if axis.is_looped:
            results = loop_map(inner, axis, arrays, in_axes, out_axes)
        else:
            results = jax.vmap(inner, in_axes, out_axes, axis.name, axis.size)(*arrays)
        return list(map(axis.resources.shard, results, out_axes))

    return mapped


def _without(named: AxisPositions, name: str) -> AxisPositions:
    """The positions of the other names, once the axis ``name`` is gone."""
    return {other: at - (at > named.get(name, at)) for other, at in named.items() if other != name}
