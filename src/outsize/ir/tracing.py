"""From a Python function to a `Program`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax import api_util
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state, jaxpr_as_fun, valid_jaxtype

from outsize.ir.arguments import describe_call
from outsize.ir.functions import ArgumentError, Transformed, as_transformed, seal_stores, steps_of
from outsize.ir.misses import explain_miss
from outsize.ir.staging import expanded, renamed, trace_flat

source_info_util.register_exclusion(__file__)

TreeDef: TypeAlias = Any  # `jax.tree_util.PyTreeDef`, which is not declared as a type


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function: its jaxpr, and the pytrees of its ``(args, kwargs)`` and of its result.

    Call it as you would the function, with arguments of the shapes and dtypes that it was traced on.

    >>> program = trace(lambda x: {"twice": 2 * x}, 1.0)
    >>> float(program(4.0)["twice"])
    8.0
    """

    jaxpr: ClosedJaxpr
    in_tree: TreeDef
    out_tree: TreeDef

    @property
    def debug_info(self) -> Any:
        """Has ``func_name``, ``func_filename``, ``func_lineno``, ``arg_names`` and ``result_paths``."""
        return self.jaxpr.jaxpr.debug_info

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.out_tree.unflatten(jaxpr_as_fun(self.jaxpr)(*self.flatten(*args, **kwargs)))

    def __str__(self) -> str:
        return str(self.jaxpr)

    def flatten(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """The leaves of the arguments, checked against those that the program was traced on."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        info = self.debug_info
        if tree != self.in_tree:
            raise ArgumentError(
                f"{info.func_name} was traced on (args, kwargs) of the structure {self.in_tree}, "
                f"but was given {tree}. Trace it again on these arguments."
            )
        for name, leaf, expected in zip(info.safe_arg_names(len(leaves)), leaves, self.jaxpr.in_avals):
            given = api_util.shaped_abstractify(leaf)
            if (given.shape, given.dtype) != (expected.shape, expected.dtype):
                raise ArgumentError(
                    f"{info.func_name} was traced with {name or 'an argument'} as {expected.str_short()}, "
                    f"but was given {given.str_short()}. Trace it again on these arguments."
                )
        return leaves


def trace(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Trace ``f`` on the shapes and dtypes of its arguments, or find that trace in the cache.

    Arguments are pytrees of arrays, scalars, tracers and ``jax.ShapeDtypeStruct``. What ``f`` closes
    over, tracers included, is in ``program.jaxpr.consts``.

    The cache holds ``f`` weakly, and ``jax.clear_caches()`` empties it. With ``jax_explain_cache_misses`` on,
    the logger ``outsize`` says what changed.

    >>> def predict(params, x):
    ...     return x * params["w"]
    >>> program = trace(predict, {"w": 2.0}, jax.ShapeDtypeStruct((3,), "float32"))
    >>> program.debug_info.arg_names
    ("params['w']", 'x')
    """
    function = as_transformed(f)
    leaves, in_tree = jax.tree.flatten((args, kwargs))
    try:
        avals = tuple(map(api_util.shaped_abstractify, leaves))
    except (TypeError, OverflowError):
        _name_bad_argument(function, args, kwargs)
        raise
    program, scope = _trace(function.wrap(), in_tree, avals)
    if scope is not None and scope != get_opaque_trace_state():
        # The program closes over tracers, which may have ended with the trace that was current then.
        _trace.evict_function(function.function)
        program, _ = _trace(function.wrap(), in_tree, avals)
    return program


def _trace_anew(
    wrapped: linear_util.WrappedFun, in_tree: TreeDef, avals: Sequence[Any]
) -> tuple[Program, Any]:
    """The program and, if it closes over tracers, the trace under which they are known to be alive."""
    info = describe_call(wrapped.f, steps_of(wrapped.transforms), *in_tree.unflatten(avals))
    out_tree = None

    def flat_function(*leaves: Any) -> list[Any]:
        nonlocal out_tree, info
        args, kwargs = in_tree.unflatten(leaves)
        results, out_tree = jax.tree.flatten_with_path(wrapped.f_transformed(*args, **kwargs))
        paths = tuple(f"result{jax.tree_util.keystr(path)}" for path, _ in results)
        for path, (_, result) in zip(paths, results):
            if not valid_jaxtype(result):
                raise ArgumentError(
                    f"{info.func_src_info} returned a {type(result).__name__} at {path}. "
                    "Return only arrays, scalars and pytrees of them."
                )
        info = info._replace(result_paths=paths)
        return [result for _, result in results]

    jaxpr = expanded(trace_flat(flat_function, avals, info))
    seal_stores(wrapped)
    holds_tracers = any(isinstance(const, jax.core.Tracer) for const in jaxpr.consts)
    return Program(
        renamed(jaxpr, info), in_tree, out_tree
    ), get_opaque_trace_state() if holds_tracers else None


_trace = linear_util.cache(_trace_anew, explain=explain_miss)


def _name_bad_argument(function: Transformed, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    info = describe_call(function, (), args, kwargs)
    leaves = jax.tree.leaves((args, kwargs))
    for name, leaf in zip(info.safe_arg_names(len(leaves)), leaves):
        try:
            api_util.shaped_abstractify(leaf)
        except (TypeError, OverflowError) as error:
            raise ArgumentError(
                f"The argument {name} of {info.func_name} is a {type(leaf).__name__} that JAX cannot take "
                f"as an array ({error}). Make it static, or close over it."
            ) from None
