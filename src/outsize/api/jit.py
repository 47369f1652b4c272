"""`jax.jit` within a memory budget."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from outsize.api import wrapped
from outsize.disk import settings
from outsize.disk.array import DiskArray
from outsize.disk.execution import Executable
from outsize.disk.lazy import absorb
from outsize.disk.means import Options
from outsize.disk.mode import is_staging
from outsize.disk.settings import Size, parse_size
from outsize.planning.plan import Plan
from outsize.program.arguments import split_static
from outsize.program.functions import ArgumentError
from outsize.program.pruning import dce
from outsize.program.tracing import Program, trace

_executables: weakref.WeakKeyDictionary[Program, Executable] = weakref.WeakKeyDictionary()


def executable(program: Program) -> Executable:
    if program not in _executables:
        _executables[program] = Executable(dce(program, [True] * program.out_tree.num_leaves).jaxpr)
    return _executables[program]


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and not isinstance(leaf, DiskArray)


def _is_ordinary(leaf: Any) -> bool:
    """Whether ``jax.jit`` takes this as we would: it loads a whole map, and wraps wide integers."""
    if isinstance(leaf, np.ndarray | np.generic):
        is_wide = leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8 and not jax.config.jax_enable_x64
        return not (is_wide or isinstance(leaf, np.memmap)) and leaf.dtype.isnative
    return not isinstance(leaf, DiskArray)


class Jitted:
    """A function that runs within a budget. See `jit`."""

    def __init__(self, f: Callable[..., Any], ours: dict[str, Any], plain: dict[str, Any]) -> None:
        if not callable(f):
            raise ArgumentError(
                f"oz.jit takes a function, not {f!r}. Give options by name: oz.jit(f, budget=...)."
            )
        functools.update_wrapper(self, f, updated=())
        self._f, self._out_spaces = f, ours.pop("out_spaces")
        self._budget, self._device_budget = (
            None if (size := ours.pop(name)) is None else parse_size(size, name)
            for name in ("budget", "device_budget")
        )
        self._running = ours
        self._static = plain["static_argnums"], plain["static_argnames"]
        self._donates = plain["donate_argnums"] is not None or plain["donate_argnames"] is not None
        self._plain = jax.jit(f, **plain)
        self._may_run_whole = self._out_spaces is None and ours["resume"] is None and ours["cluster"] is None
        # For each program and budget: one plain `jax.jit` of it if that fits, and otherwise None.
        self._whole: weakref.WeakKeyDictionary[Program, dict[int, Any]] = weakref.WeakKeyDictionary()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _options(self) -> Options:
        return Options.within(self._budget, device_budget=self._device_budget, **self._running)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f, dynamic_args, dynamic_kwargs = split_static(self._f, args, kwargs, *self._static)
        leaves = jax.tree.leaves((dynamic_args, dynamic_kwargs))
        if is_staging() or any(map(_is_traced, leaves)):
            return self._plain(*args, **kwargs)
        program = trace(f, *dynamic_args, **dynamic_kwargs)
        if self._may_run_whole and all(map(_is_ordinary, leaves)):
            known, budget = self._whole.setdefault(program, {}), self._budget or settings.current().budget
            if budget not in known:
                known[budget] = self._as_one_call(program, leaves, args, kwargs)
            if known[budget]:
                return program.out_tree.unflatten(known[budget](*leaves))
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            raise ArgumentError(
                "A ShapeDtypeStruct holds no data. Pass arrays, or ask for the plan with .explain."
            )
        program, spaces, finish = wrapped.prepare(self._out_spaces, program)
        work, operands, spaces = absorb(executable(program), program.jaxpr, leaves, spaces)
        return finish(work(operands, spaces, self._options()))

    def _as_one_call(self, program: Program, leaves: list[Any], args: Any, kwargs: Any) -> Any:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves) or executable(program).closed_over:
            return None
        if (
            not executable(program)
            .explain(leaves, [None] * program.out_tree.num_leaves, self._options())
            .is_one_call
        ):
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
        f, args, kwargs = split_static(self._f, args, kwargs, *self._static)
        program = trace(f, *args, **kwargs)
        program, spaces, _ = wrapped.prepare(self._out_spaces, program)
        work, operands, spaces = absorb(
            executable(program), program.jaxpr, jax.tree.leaves((args, kwargs)), spaces
        )
        return work.explain(operands, spaces, self._options())


def _evaluate(jaxpr: Any, *leaves: Any) -> Any:
    return jaxpr_as_fun(jaxpr)(*leaves)


class _Method(functools.partial[Any]):
    """A jitted method, bound to its instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Plan:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


def jit(
    f: Callable[..., Any] | None = None,
    *,
    budget: Size | None = None,
    device_budget: Size | None = None,
    out_spaces: Any = None,
    progress: bool | None = None,
    resume: str | os.PathLike[str] | None = None,
    cluster: Any = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
) -> Any:
    """``jax.jit`` within a memory budget, on arrays of any size. Also a decorator.

    The function runs when it is called; under an outer JAX transformation it acts as ``jax.jit(f)``.
    Its ``explain(*args)`` gives the plan without running it.

    Args:
        f: An ordinary JAX function. Its arguments may be `DiskArray`s, NumPy arrays or ``jax.Array``s.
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
        donate_argnums: As for ``jax.jit``. Only work that runs as one call reuses donated buffers.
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
