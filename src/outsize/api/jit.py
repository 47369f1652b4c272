"""`jax.jit` within a memory budget."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import api_util
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from outsize.api import wrapped
from outsize.disk.array import DiskArray, from_reader
from outsize.disk.calls import BoundCall
from outsize.disk.closures import with_stand_ins
from outsize.disk.donation import donating
from outsize.disk.lazy import bind_call
from outsize.disk.mode import is_staging
from outsize.engine import settings
from outsize.engine.options import CallOptions
from outsize.engine.profile import Profile, profiled
from outsize.engine.settings import Size, parse_budget, parse_size
from outsize.ir.arguments import chosen_arguments, split_static
from outsize.ir.epoch import pins_results
from outsize.ir.functions import ArgumentError, transformation
from outsize.ir.spaces import is_about_spaces, unpinned
from outsize.ir.tracing import Program, trace
from outsize.planner.plan import Plan
from outsize.runtime.monitors import Monitor
from outsize.storage import is_reader

if TYPE_CHECKING:
    from distributed import Client


def _opened(leaf: object) -> object:
    """Return an argument, with another library's array as a `DiskArray` that leaves results in memory."""
    if not is_reader(leaf):
        return leaf
    array = from_reader(leaf)
    array._attracts_results = False
    return array


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and not isinstance(leaf, DiskArray)


def _is_ordinary(leaf: object) -> bool:
    """Whether ``jax.jit`` takes this as we would: it loads a whole map, and wraps wide integers."""
    if isinstance(leaf, np.ndarray | np.generic):
        is_wide = leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8 and not jax.config.jax_enable_x64
        return not (is_wide or isinstance(leaf, np.memmap)) and leaf.dtype.isnative
    return not isinstance(leaf, DiskArray)


def _types_of(leaves: Sequence[object]) -> Hashable:
    return tuple(map(api_util.shaped_abstractify, leaves))


@transformation
def _with_unpinned_arguments(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = jax.tree.map(unpinned, (args, kwargs))
    return f(*args, **kwargs)


class Jitted:
    """A function that runs within a budget. See `jit`."""

    def __init__(self, f: Callable[..., Any], ours: dict[str, Any], plain: dict[str, Any]) -> None:
        if not callable(f):
            raise ArgumentError(
                f"oz.jit takes a function, not {f!r}. Give options by name: oz.jit(f, budget=...)."
            )
        functools.update_wrapper(self, f, updated=())
        self._f, self._out_spaces = f, ours.pop("out_spaces")
        budget, device_budget = ours.pop("budget"), ours.pop("device_budget")
        self._budget = (
            None if budget is None else (parse_budget if ours["cluster"] is None else parse_size)(budget)
        )
        ours["device_budget"] = None if device_budget is None else parse_size(device_budget, "device_budget")
        self._running = ours
        self._static = plain["static_argnums"], plain["static_argnames"]
        self._donations = plain["donate_argnums"], plain["donate_argnames"]
        self._donates = self._donations != (None, None)
        self._plain = jax.jit(f, **plain)
        self._may_run_whole = self._out_spaces is None and ours["resume"] is None and ours["cluster"] is None
        self._mixing: set[Hashable] = set()  # the types of arguments whose memory spaces the function mixes
        # For each program and budget: one plain `jax.jit` of it if that fits, and otherwise None.
        self._whole: weakref.WeakKeyDictionary[Program, dict[int, Callable[..., Any] | None]] = (
            weakref.WeakKeyDictionary()
        )

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _options(self) -> CallOptions:
        return dataclasses.replace(CallOptions.within(self._budget), **self._running)

    def _split(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], Any, list[Any]]:
        """Return the function with its static arguments filled in, its other arguments, and their leaves."""
        f, args, kwargs = split_static(self._f, args, kwargs, *self._static)
        leaves = jax.tree.leaves(arguments := (args, kwargs))
        if any(map(is_reader, leaves)):
            leaves = jax.tree.leaves(arguments := jax.tree.map(_opened, arguments))
        return with_stand_ins(f), arguments, leaves

    def _trace(self, f: Callable[..., Any], arguments: Any, leaves: list[Any]) -> Program:
        """Trace as ``jax.jit`` does, or if that refuses to mix memory spaces, with all arrays in one."""
        args, kwargs = arguments
        if not (self._mixing and _types_of(leaves) in self._mixing):
            try:
                return trace(f, *args, **kwargs)
            except (TypeError, ValueError) as error:
                if not is_about_spaces(error):
                    raise
        with pins_results(False):
            program = trace(_with_unpinned_arguments(f), *args, **kwargs)
        self._mixing.add(_types_of(leaves))
        return program

    def _bind(self, program: Program, leaves: list[Any]) -> tuple[BoundCall, Callable[[Sequence[Any]], Any]]:
        """Return the call for the engine, and what makes the function's result from that call's."""
        program, asked, finish = wrapped.prepare(self._out_spaces, program)
        return bind_call(program, leaves, asked), finish

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f, arguments, leaves = self._split(args, kwargs)
        if is_staging() or any(map(_is_traced, leaves)):
            return self._plain(*args, **kwargs)
        program = self._trace(f, arguments, leaves)
        if self._may_run_whole and all(map(_is_ordinary, leaves)):
            known, budget = self._whole.setdefault(program, {}), self._budget or settings.current().budget
            if budget not in known:
                known[budget] = self._as_one_call(program, leaves, args, kwargs)
            if one_call := known[budget]:
                return program.out_tree.unflatten(one_call(*leaves))
        return self._run(program, leaves, self._donated(args, kwargs))

    def _donated(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[DiskArray]:
        given = chosen_arguments(self._f, args, kwargs, *self._donations) if self._donates else []
        return [leaf for leaf in jax.tree.leaves(given) if isinstance(leaf, DiskArray)]

    def _run(
        self,
        program: Program,
        leaves: list[Any],
        donated: list[DiskArray],
        watch: Callable[[Plan], Monitor] | None = None,
    ) -> Any:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            raise ArgumentError(
                "A ShapeDtypeStruct holds no data. Pass arrays, or ask for the plan with .explain."
            )
        (call, finish), options = self._bind(program, leaves), self._options()
        return finish(donating(call, donated, options).run(options, watch))

    def _as_one_call(
        self, program: Program, leaves: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Callable[..., Any] | None:
        call, _ = self._bind(program, leaves)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves) or call.executable.closed_over:
            return None
        if not call.explain(self._options()).is_one_call:
            return None
        donated = []
        if self._donates:
            described = jax.tree.leaves(self._plain.trace(*args, **kwargs).args_info)
            donated = [i for i, argument in enumerate(described) if argument.donated]
        return jax.jit(functools.partial(_evaluate, program.jaxpr), donate_argnums=donated)

    def explain(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, without running it. A ``ShapeDtypeStruct`` stands for a file.

        >>> import jax, outsize as oz
        >>> x = jax.ShapeDtypeStruct((10**9, 100), "float32")
        >>> plan = oz.jit(lambda x: x.sum(0), budget="1GiB").explain(x)
        >>> len(plan.passes), plan.bytes_read
        (1, 400000000000)
        """
        f, arguments, leaves = self._split(args, kwargs)
        call, options = self._bind(self._trace(f, arguments, leaves), leaves)[0], self._options()
        return donating(call, self._donated(args, kwargs), options).explain(options)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Run the call once, and return its ``result`` with what it read, wrote and took.

        >>> import numpy as np, outsize as oz
        >>> x = oz.DiskArray.from_numpy(np.ones((100_000, 8), np.float32))
        >>> profile = oz.jit(lambda x: x.sum(), budget="1MiB").profile(x)
        >>> float(profile.result), profile.bytes_read, profile.bytes_written
        (800000.0, 3200000, 0)
        """
        f, arguments, leaves = self._split(args, kwargs)
        if is_staging() or any(map(_is_traced, leaves)):
            raise ArgumentError(
                "profile runs the call, so it cannot be used while JAX is tracing a function."
            )
        program = self._trace(f, arguments, leaves)
        return profiled(lambda watch: self._run(program, leaves, self._donated(args, kwargs), watch))


def _evaluate(jaxpr: ClosedJaxpr, *leaves: jax.Array) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*leaves)


class _Method(functools.partial[Any]):
    """A jitted method, bound to its instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Plan:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return self.func.profile(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


def jit(
    f: Callable[..., Any] | None = None,
    *,
    budget: Size | None = None,
    device_budget: Size | None = None,
    out_spaces: Any = None,
    progress: bool | None = None,
    resume: str | os.PathLike[str] | None = None,
    cluster: "Client | None" = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
) -> Any:
    """``jax.jit`` within a memory budget, on arrays of any size. Also a decorator.

    The function runs when it is called; under an outer JAX transformation it acts as ``jax.jit(f)``.
    Its ``explain(*args)`` gives the plan without running it, and ``profile(*args)`` measures a run.

    An array that ``f`` closes over works like an argument, except a float64 NumPy array inside an inner
    ``jax.jit``, which JAX converts whole. While a large matrix product runs, NumPy's BLAS is held to one
    thread in the whole process. Below a budget of 32 MiB, each thread may take another MiB for its reads and
    writes. A donated `DiskArray` keeps its values, and is copied rather than updated if it is mapped, under
    ``resume`` or on a cluster.

    A ``resume`` folder holds ``outsize-resume.json`` (format version 2, with a checksum), a lock, and the
    ``outsize-resume-*.bin`` arrays that it names. They go when the run ends, and other files are left alone.

    Args:
        f: An ordinary JAX function. Its arguments may be `DiskArray`s, NumPy arrays, ``jax.Array``s, or any
            object with ``shape``, ``dtype`` and slicing.
        budget: How much resident memory may grow, in bytes or as text such as ``"2GiB"``.
            By default, what `set_memory_budget` set, or half of the available memory.
        device_budget: The same for an accelerator's memory. By default, most of what is free there.
        out_spaces: A pytree prefix of the result, of ``"device"``, ``"host"``, ``"disk"``, a
            ``pathlib.Path`` to write to, or None to choose by size.
        progress: Whether to show a progress bar. By default, for long runs on a terminal or in a notebook.
        resume: A folder in which to save progress, so that a run that was killed can continue.
        cluster: A ``dask.distributed.Client`` whose workers run the passes, each within ``budget``.
        static_argnums: As for ``jax.jit``.
        static_argnames: As for ``jax.jit``.
        donate_argnums: As for ``jax.jit``. Work that runs as one call reuses donated buffers, and a
            `DiskArray` in scratch space of which the function updates a few parts is updated in place.
        donate_argnames: As for ``jax.jit``.

    >>> import numpy as np, outsize as oz
    >>> x = oz.DiskArray.from_numpy(np.ones((100_000, 8), np.float32))
    >>> float(oz.jit(lambda x: (x * x).sum(), budget="1MiB")(x))
    800000.0
    """
    ours: dict[str, Any] = {"budget": budget, "device_budget": device_budget, "out_spaces": out_spaces}
    ours |= {"progress": progress, "resume": resume, "cluster": cluster}
    plain: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    plain |= {"donate_argnums": donate_argnums, "donate_argnames": donate_argnames}
    return functools.partial(jit, **ours, **plain) if f is None else Jitted(f, ours, plain)
