"""Tracing with symbolic sizes: naming them, and explaining what JAX cannot decide about them."""

import bisect
import contextlib
import dis
import itertools
import operator
import re
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.export import SymbolicScope, symbolic_shape
from jax.extend import source_info_util

from outsize.bounded.checks import SizeError
from outsize.bounded.primitives import define_size_p
from outsize.bounded.symbols import Dim, choices_in, evaluate_at, extent, symbols_in
from outsize.errors import OutsizeError, UnsupportedError
from outsize.ir.epoch import epoch
from outsize.ir.tracing import Program, trace

# The epoch changes with each definition, so a jitted helper is traced again at each call, and cannot
# return one symbol for two masks.
_epochs = itertools.count(1)

_active: ContextVar["SymbolicSizes | None"] = ContextVar("sizes", default=None)

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_HUGE = 2**30

SAME_MASK_ADVICE = "Sizes agree only if they come from one mask or count: filter both arrays by the same one."


@dataclass(frozen=True)
class Minimum:
    """A least size that JAX needed in order to trace the operation at ``line``."""

    count: int
    line: str


class SymbolicSizes:
    """The symbolic sizes of one program.

    JAX rejects a program that mixes two symbols, or that needs one to be large enough. Tracing then
    starts again with that as an assumption, which the rewrite must prove or check at run time.
    """

    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        self.minimums: dict[str, Minimum] = {}
        self.identities: dict[str, str] = {}
        self._contexts = contextlib.ExitStack()
        self._start_again()

    def _start_again(self) -> None:
        self.scope = SymbolicScope(
            [f"{name} >= {least.count}" for name, least in self.minimums.items()]
            + [f"{term} == {value}" for term, value in self.identities.items()]
        )
        self.origins: dict[str, str] = {}
        self.bounds: dict[str, int] = {}
        self._interned: dict[Hashable, str] = {}

    @staticmethod
    def active() -> "SymbolicSizes | None":
        """Those of the function that `dynamic` is tracing, if there is one."""
        return _active.get()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Let the operations called within define sizes here."""
        with contextlib.ExitStack() as contexts:
            contexts.callback(setattr, self, "_contexts", self._contexts)
            contexts.callback(_active.reset, _active.set(self))
            self._contexts = contexts
            self._next_epoch()
            yield

    def _next_epoch(self) -> None:
        self._contexts.enter_context(epoch(next(_epochs)))

    def define(self, source: Any, selector: Any, bound: Dim, argument: str | None = None) -> Dim:
        """The number of entries that ``selector`` keeps: one symbol for each ``source`` object."""
        origin = argument or source_info_util.summarize(source_info_util.current())
        name = self._name(source)
        self.origins.setdefault(name, origin)
        while name in self.aliases:
            name = self.aliases[name]
        bound = max(0, extent(bound, self.bounds)[1])
        self.bounds.setdefault(name, bound)
        (size,) = symbolic_shape(name, scope=self.scope)
        define_size_p.bind(selector, size=size, bound=bound, origin=origin, from_argument=bool(argument))
        self._next_epoch()
        return size

    def _name(self, source: Any) -> str:
        fresh = f"size{len(self.origins) + 1}"
        if isinstance(source, np.ndarray):  # It may have been changed since it was last seen.
            return self._interned.setdefault((source.shape, source.astype(bool).tobytes()), fresh)
        if id(source) not in self._interned:
            weakref.finalize(source, self._interned.pop, id(source), None)
        return self._interned.setdefault(id(source), fresh)

    def trace(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
        """Trace ``f`` with as few assumptions as JAX needs."""
        while True:
            try:
                with self.activate():
                    return trace(f, *args, **kwargs)
            except OutsizeError:
                raise
            except Exception as error:
                if not (self._assume_equal(error) or self._respell(error) or self._assume_large(error)):
                    self._explain(error)
                    raise
            self._start_again()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """For tracing more of the program later, when it is too late to start again."""
        try:
            with self.activate():
                yield
        except (
            TypeError,
            ValueError,
            NotImplementedError,
            jax.errors.InconclusiveDimensionOperation,
        ) as error:
            self._explain(error)
            raise

    def _mentioned(self, error: Exception) -> list[str]:
        return [name for name in self.origins if name in symbols_in(_reason(error))]

    def _assume_equal(self, error: Exception) -> bool:
        if isinstance(error, jax.errors.InconclusiveDimensionOperation):
            return False
        names = self._mentioned(error)
        if len(names) > 2:  # Look for the axis on which two shapes differ.
            shapes = [
                shape.split(",")[::-1]
                for shape in re.findall(r"[(\[]([^()\[\]]*size\d[^()\[\]]*)", str(error))
            ]
            axes = (symbols_in(dims) for dims in zip(*shapes))
            names = next(([name for name in names if name in axis] for axis in axes if len(axis) > 1), names)
        if len(names) < 2 or names[1] in self.aliases:
            return False
        self.aliases[names[1]] = names[0]
        return True

    def _respell(self, error: Exception) -> bool:
        """JAX gives ``x[2:]`` the size ``n - min(n, 2)``, and ``x[:-2]`` the equal ``max(0, n - 2)``."""
        if isinstance(error, jax.errors.InconclusiveDimensionOperation):
            return False
        known = len(self.identities)
        for function, left, right in choices_in(_reason(error)):
            if function == "min":
                size, limit = symbolic_shape(f"{left}, {right}" if symbols_in(left) else f"{right}, {left}")
                self.identities.setdefault(f"min({left}, {right})", f"{size} - max(0, {size - limit})")
        return len(self.identities) > known

    def _assume_large(self, error: Exception) -> bool:
        """Take the comparisons that JAX could not decide to come out as they do for large sizes."""
        line, is_users_comparison = _culprit(error)
        reason = _reason(error)
        if len(names := symbols_in(reason)) != 1 or is_users_comparison:
            return False
        (name,) = names
        comparisons = re.findall(r"comparison '(.+?)' ([<>]=?) '(.+?)' is inconclusive", reason)
        known = self.minimums[name].count if name in self.minimums else 1
        least = max((_settles_at(name, *each) for each in comparisons), default=0)
        if least <= known:
            least = max((_settles_at(name, a, ">=", b) for _, a, b in choices_in(reason)), default=0)
        if not known < least <= self.bounds.get(name, 0):
            return False
        self.minimums[name] = Minimum(least, line)
        self.identities.clear()  # Their terms may no longer exist.
        return True

    def _explain(self, error: Exception) -> None:
        if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
            raise UnsupportedError(
                f"JAX cannot trace x[mask], at {_culprit(error)[0]}. Write oz.compress(mask, x) in its place."
            ) from error
        names = self._mentioned(error)
        if isinstance(error, OutsizeError) or not (names or "_DimExpr" in str(error)):
            return
        reason = _reason(error)
        legend = "".join(f"\n  {name} comes from {self.origins[name]}" for name in names or self.origins)
        where = _culprit(error)[0]
        if names and re.search(r"shape|type", reason) and type(error) in (TypeError, ValueError):
            raise SizeError(f"Sizes do not agree at {where}: {reason}{legend}\n{SAME_MASK_ADVICE}") from error
        raise UnsupportedError(
            f"The code at {where} needs to know a size that depends on the data: {reason}{legend}\n"
            "In place of len(x) use x.shape[0], which jnp.asarray turns into a value for jnp.where or "
            "lax.cond. Otherwise return the array from oz.dynamic, and go on with its to_array()."
        ) from error


def _reason(error: Exception) -> str:
    return re.split(r"\n(?:Using symbolic scope|This error arises)", str(error))[0]


def _settles_at(symbol: str, left: str, relation: str, right: str) -> int:
    """The size from which a comparison no longer changes."""

    def holds(count: int) -> bool | None:
        try:
            return _COMPARISONS[relation](evaluate_at(left, symbol, count), evaluate_at(right, symbol, count))
        except ZeroDivisionError:  # as in the shift of a roll, modulo the length of x[1:]
            return None

    return bisect.bisect_left(range(_HUGE), True, lo=1, key=lambda count: holds(count) == holds(_HUGE))


def _culprit(error: Exception) -> tuple[str, bool]:
    """The innermost line of the user's code in a traceback, and whether it was comparing."""
    libraries = [Path(jax.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__)]
    line, comparing = "an unknown line", False
    step = error.__traceback__
    while step:
        code = step.tb_frame.f_code
        if not any(map(Path(code.co_filename).is_relative_to, libraries)):
            line = f"{code.co_filename}:{step.tb_lineno} ({code.co_name})"
            comparing = dis.opname[code.co_code[step.tb_lasti]] == "COMPARE_OP"
        step = step.tb_next
    return line, comparing
