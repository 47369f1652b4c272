"""The interpreter that replaces arrays of symbolic size by padded ones."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from outsize.bounded import symbols
from outsize.bounded.checks import Complaint, Fault, SizeError
from outsize.bounded.layout import Padded, SlotLayout
from outsize.bounded.numbering import Numbering
from outsize.bounded.primitives import is_dynamic, own_dims
from outsize.bounded.symbols import Dim, symbols_in
from outsize.bounded.tracing import SymbolicSizes
from outsize.errors import UnsupportedError
from outsize.ir import compat
from outsize.ir.interpreter import Interpreter, bind, source_line
from outsize.ir.primitives import ELEMENTWISE

# What builds the indices of x[:, 0]. Evaluated at once, they let that gather become a slice.
_INDEX_ARITHMETIC = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "reshape", "squeeze", "stack"}


@dataclass(frozen=True)
class Postponed:
    """A result that needs a size not yet defined.

    Differentiation hoists what has no varying operand, such as ``ones(n)``, out of a scan, although
    ``n`` may vary. It is evaluated where the body uses it.
    """

    eqn: JaxprEqn
    operands: list[Any]
    index: int


@dataclass(frozen=True)
class PerStep:
    """A stacked result of a scan whose rows differ in size. Only another scan can read it."""

    rows: Padded  # Every leaf has a leading axis of steps.
    symbol: str


class Padding(Interpreter):
    """Rules take every operand as a `Padded`, and see only equations that involve a dynamic size."""

    def __init__(self, sizes: SymbolicSizes) -> None:
        self.sizes = sizes
        self.fault = Fault()
        self.complaints: list[Complaint] = []
        self._stack: tuple[JaxprEqn, ...] = ()  # The equations being evaluated, innermost first.
        self.consumers: dict[Var, list[JaxprEqn]] = {}
        self.bounds: dict[str, int] = {}
        # By printed dimension, the layout for a new array of that size: that of the first one.
        self.homes: dict[str, SlotLayout] = {}
        self.definitions: dict[str, tuple[Any, JaxprEqn]] = {}  # The selector and equation of each symbol.
        self.per_step: dict[
            str, tuple[SlotLayout, SlotLayout]
        ] = {}  # A scan's steps, and a size's stacked layouts.
        self.numbering = Numbering()
        # The dimensions behind each product that may be negative for an empty selection: see `count`.
        self._factors: dict[Dim, tuple[Dim, ...]] = {}

    def nested(self, fault: Fault) -> "Padding":
        """An interpreter for a body that JAX traces apart, whose values must not leak into this one."""
        inner = copy.copy(self)
        inner.fault, inner.homes, inner.bounds = fault, dict(self.homes), dict(self.bounds)
        inner.definitions, inner.numbering = dict(self.definitions), self.numbering.nested()
        inner.per_step = dict(self.per_step)
        return inner

    def detached(self) -> "Padding":
        """An interpreter that knows the same sizes, but holds no value of the current trace."""
        other = Padding(self.sizes)
        other.bounds, other._factors, other._stack = dict(self.bounds), self._factors, self._stack
        other.definitions = {name: (None, eqn) for name, (_, eqn) in self.definitions.items()}
        return other

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        """Evaluate a jaxpr; arguments and results of dynamic size are `Padded`."""
        consumers = defaultdict(list)
        for eqn in jaxpr.eqns:
            for atom in eqn.invars:
                if isinstance(atom, Var):
                    consumers[atom].append(eqn)
        self.consumers.update(consumers)
        return super().run(jaxpr, *(arg.plain() if isinstance(arg, Padded) else arg for arg in args))

    def evaluate(self, jaxpr: Any, *args: Any) -> list[Padded]:
        """Like `run`, for results that are needed now."""
        return [Padded.of(self.resolve(result)) for result in self.run(jaxpr, *args)]

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """The results of one equation."""
        outer, self._stack = self._stack, (eqn, *self._stack)
        results = self._apply(eqn, operands)
        self._stack = outer
        return results

    def _apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "jit" or (name in compat.CALLS and name not in self.rules and is_dynamic(eqn)):
            return self.run(compat.call_body(eqn), *operands)
        if name == "scan" and (is_dynamic(eqn) or any(isinstance(x, Postponed) for x in operands)):
            # It alone takes operands that are Postponed or PerStep.
            return [self._adopt(each) for each in self.rules[name](self, eqn, *operands)]
        if self._must_wait(eqn, operands):
            return [Postponed(eqn, operands, index) for index in range(len(eqn.outvars))]
        operands = [self.resolve(x) for x in operands]
        if not is_dynamic(eqn):
            results = _apply_static(eqn, operands)
        elif name in self.rules:
            padded = self.rules[name](self, eqn, *map(Padded.of, operands))
            results = [self._adopt(each) for each in (padded if isinstance(padded, list) else [padded])]
        else:
            self.refuse(eqn)
        if _is_plain(eqn):
            self.numbering.record(eqn, operands, results)
        return results

    def _must_wait(self, eqn: JaxprEqn, operands: list[Any]) -> bool:
        def is_blocked(eqn: JaxprEqn, operands: list[Any]) -> bool:
            return any(name not in self.homes for name in symbols_in(own_dims(eqn))) or any(
                is_blocked(x.eqn, x.operands) for x in operands if isinstance(x, Postponed)
            )

        return _is_plain(eqn) and is_blocked(eqn, operands)

    def resolve(self, value: Any) -> Any:
        """An array or a `Padded`; an error for a value that has a meaning only within a loop."""
        if isinstance(value, PerStep):
            self._refuse_outside(value.symbol)
        if not isinstance(value, Postponed):
            return value
        operands = [self.resolve(x) for x in value.operands]
        for name in symbols_in(own_dims(value.eqn)):
            self._home(name)
        return self.apply(value.eqn, operands)[value.index]

    @property
    def line(self) -> str:
        """The user's line that led to the current equation, which has none if it is deep in JAX."""
        return next(filter(None, map(source_line, self._stack)), "an unknown line")

    def is_within(self, names: Collection[str]) -> bool:
        """Whether a jitted function with one of these names is being evaluated."""
        return any(call.params.get("name") in names for call in self._stack)

    def refuse(self, eqn: JaxprEqn, reason: str = "has no rule for an axis of dynamic size") -> NoReturn:
        """Raise for an equation that cannot be rewritten."""
        types = ", ".join(atom.aval.str_short() for atom in eqn.invars)
        raise UnsupportedError(
            f"{eqn.primitive.name}({types}) at {self.line} {reason}. Apply it before filtering, "
            "or return the array from oz.dynamic and go on with its to_array()."
        )

    def check(self, ok: Any, message: str, size: Any = 0, error: type[SizeError] = SizeError) -> None:
        """Raise when the program runs unless the scalar ``ok`` holds. ``message`` may quote ``{size}``."""
        if ok is not True:
            self.complaints.append((error, message))
            self.fault = self.fault.unless(ok, len(self.complaints), size)

    def value(self, dim: Dim, dtype: Any = int) -> Any:
        """The value of an expression in sizes, which may be negative."""
        return symbols.evaluate(dim, {name: self._home(name).count.astype(dtype) for name in symbols_in(dim)})

    def count(self, dim: Dim, dtype: Any = int) -> Any:
        """The value of ``dim`` as it appears in shapes.

        JAX takes every size to be at least 1, so it gives ``x[1:]`` the size ``n - 1``, which for an
        empty ``x`` must count as 0.
        """
        if dim not in self._factors:
            return self.value(dim, dtype)
        return math.prod(jnp.maximum(self.value(each, dtype), 0) for each in self._factors[dim])

    def extent(self, dim: Dim) -> tuple[int, int]:
        """Limits below and above the value of ``dim``."""
        return symbols.extent(dim, {name: self.bounds[str(self._home(name).dim)] for name in symbols_in(dim)})

    def packed(self, dim: Dim) -> SlotLayout:
        """The packed layout for a dimension."""
        if not is_symbolic_dim(dim):
            return SlotLayout.static(dim)
        least, most = self.extent(dim)
        count = self.count(dim)
        return SlotLayout.packed(dim, max(most, 0), jnp.maximum(count, 0) if least < 0 else count)

    def layouts(self, shape: Sequence[Dim]) -> tuple[SlotLayout, ...]:
        """The layouts for a new array."""
        return tuple(self.homes.get(str(dim)) or self.packed(dim) for dim in shape)

    def _home(self, name: str) -> SlotLayout:
        if name not in self.homes:
            self._refuse_outside(name)
        return self.homes[name]

    def _refuse_outside(self, name: str) -> NoReturn:
        raise UnsupportedError(
            f"The size from {self.sizes.origins.get(name, 'another call')} differs at each step of a loop, "
            "but is used outside it. Reduce the array to a static shape inside the loop; or loop over a "
            "function wrapped in oz.dynamic, from outside any other."
        )

    def _adopt(self, result: Any) -> Any:
        """Note the sizes that a rule's result brings, and unwrap it if it has none."""
        if not isinstance(result, Padded):
            return result
        dynamic = [result.layouts[axis] for axis in result.dynamic_axes]
        for layout in dynamic:
            self.homes.setdefault(str(layout.dim), layout)
        if any(self.extent(layout.dim)[0] < 0 for layout in dynamic):
            dims = [layout.dim for layout in result.layouts]
            for rank in range(len(dims)):
                for factors in itertools.combinations(dims, rank + 1):
                    if is_symbolic_dim(product := math.prod(factors)):
                        self._factors.setdefault(product, factors)
        return result.plain()


def _is_plain(eqn: JaxprEqn) -> bool:
    """Whether an equation is a function of its operands, with no body and no effect."""
    return not (eqn.effects or eqn.primitive.name == "rng_uniform" or list(jaxprs_in_params(eqn.params)))


def _apply_static(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if eqn.primitive.name in _INDEX_ARITHMETIC and not any(isinstance(x, jax.core.Tracer) for x in operands):
        aval: Any = eqn.outvars[0].aval
        if aval.size <= 8 and (aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer)):
            with jax.ensure_compile_time_eval():
                return bind(eqn, operands)
    return bind(eqn, operands)
