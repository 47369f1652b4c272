"""The interpreter that replaces arrays of symbolic size by padded ones."""

import copy
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from outsize.bounded.checks import Complaint, Fault, SizeError
from outsize.bounded.layout import Layout, Padded
from outsize.bounded.primitives import is_dynamic
from outsize.bounded.symbols import Dim, evaluate, extent, symbols_in
from outsize.bounded.tracing import Sizes
from outsize.errors import UnsupportedError
from outsize.program import compat
from outsize.program.interpreter import Interpreter, bind, source_line
from outsize.program.primitives import ELEMENTWISE

# What builds the indices of x[:, 0]. Evaluated at once, they let that gather become a slice.
_INDEX_ARITHMETIC = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "reshape", "squeeze", "stack"}


class Padding(Interpreter):
    """Rules take every operand as a `Padded`, and see only equations that involve a dynamic size."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.fault = Fault()
        self.complaints: list[Complaint] = []
        self.calls: tuple[str, ...] = ()  # The names of the jitted functions being evaluated.
        self.consumers: dict[Var, list[JaxprEqn]] = {}
        self.bounds: dict[str, int] = {}
        # By printed dimension, the layout for a new array of that size: that of the first one.
        self.homes: dict[str, Layout] = {}
        self.definitions: dict[str, tuple[Any, JaxprEqn]] = {}  # The selector and equation of each symbol.
        self._array_sizes: dict[Dim, tuple[Dim, ...]] = {}
        self._numbers: dict[int, tuple[Any, int]] = {}
        self._computations: dict[Any, int] = {}

    def nested(self, fault: Fault) -> "Padding":
        """An interpreter for a body that JAX traces apart, whose values must not leak into this one."""
        inner = copy.copy(self)
        inner.fault, inner.homes, inner.bounds = fault, dict(self.homes), dict(self.bounds)
        inner.definitions, inner._numbers = dict(self.definitions), dict(self._numbers)
        return inner

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        """Evaluate a jaxpr; arguments and results of dynamic size are `Padded`."""
        consumers = defaultdict(list)
        for eqn in jaxpr.eqns:
            for atom in eqn.invars:
                if isinstance(atom, Var):
                    consumers[atom].append(eqn)
        self.consumers.update(consumers)
        return super().run(jaxpr, *(arg.plain() if isinstance(arg, Padded) else arg for arg in args))

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """The results of one equation."""
        name = eqn.primitive.name
        if name == "jit" or (name in compat.CALL_BODIES and name not in self.rules and is_dynamic(eqn)):
            outer, self.calls = self.calls, (*self.calls, eqn.params.get("name", name))
            results = self.run(eqn.params[compat.CALL_BODIES[name]], *operands)
            self.calls = outer
            return results
        if not is_dynamic(eqn):
            results = _apply_static(eqn, operands)
        elif name in self.rules:
            results = [
                self._adopt(Padded.of(each)) for each in super().apply(eqn, list(map(Padded.of, operands)))
            ]
        else:
            self.refuse(eqn)
        self._number(eqn, operands, results)
        return results

    def refuse(self, eqn: JaxprEqn, reason: str = "has no rule for an axis of dynamic size") -> NoReturn:
        """Raise for an equation that cannot be rewritten."""
        types = ", ".join(atom.aval.str_short() for atom in eqn.invars)
        raise UnsupportedError(
            f"{eqn.primitive.name}({types}) at {source_line(eqn)} {reason}. Apply it before filtering, "
            "or return the array from oz.dynamic and go on with its to_array()."
        )

    def check(self, ok: Any, message: str, size: Any = 0, error: type[SizeError] = SizeError) -> None:
        """Raise when the program runs unless the scalar ``ok`` holds. ``message`` may quote ``{size}``."""
        if ok is not True:
            self.complaints.append((error, message))
            self.fault = self.fault.unless(ok, len(self.complaints), size)

    def value(self, dim: Dim, dtype: Any = int) -> Any:
        """The value of an expression in sizes, which may be negative."""
        return evaluate(dim, {name: self._home(name).count.astype(dtype) for name in symbols_in(dim)})

    def count(self, dim: Dim, dtype: Any = int) -> Any:
        """The value of ``dim`` as it appears in shapes.

        JAX takes every size to be at least 1, so it gives ``x[1:]`` the size ``n - 1``, which for an
        empty ``x`` must count as 0.
        """
        if dim not in self._array_sizes:
            return self.value(dim, dtype)
        return math.prod(jnp.maximum(self.value(each, dtype), 0) for each in self._array_sizes[dim])

    def extent(self, dim: Dim) -> tuple[int, int]:
        """Limits below and above the value of ``dim``."""
        return extent(dim, {name: self.bounds[str(self._home(name).dim)] for name in symbols_in(dim)})

    def packed(self, dim: Dim) -> Layout:
        """The packed layout for a dimension."""
        if not is_symbolic_dim(dim):
            return Layout.static(dim)
        least, most = self.extent(dim)
        count = self.value(dim)
        return Layout.packed(dim, max(most, 0), jnp.maximum(count, 0) if least < 0 else count)

    def layouts(self, shape: Sequence[Dim]) -> tuple[Layout, ...]:
        """The layouts for a new array."""
        return tuple(self.homes.get(str(dim)) or self.packed(dim) for dim in shape)

    def _home(self, name: str) -> Layout:
        if name not in self.homes:
            raise UnsupportedError(
                f"The size that comes from {self.sizes.origins.get(name, 'another call')} is used outside "
                "the loop body or function that made it. Reduce the array to a static shape there. To "
                "differentiate such a loop, apply jax.grad outside oz.dynamic."
            )
        return self.homes[name]

    def _adopt(self, result: Padded) -> Any:
        dynamic = [result.layouts[axis] for axis in result.dynamic_axes]
        for layout in dynamic:
            self.homes.setdefault(str(layout.dim), layout)
        if any(self.extent(layout.dim)[0] < 0 for layout in dynamic):
            dims = [layout.dim for layout in result.layouts]
            for rank in range(len(dims)):
                for factors in itertools.combinations(dims, rank + 1):
                    if is_symbolic_dim(product := math.prod(factors)):
                        self._array_sizes.setdefault(product, factors)
        return result.plain()

    def same(self, left: Any, right: Any) -> bool:
        """Whether two values are certainly equal, because they were computed alike."""
        return self._identify(left) == self._identify(right)

    def _identify(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return self._numbers[id(value)][1]
        if isinstance(value, Padded | jax.core.Tracer) or jnp.issubdtype(
            jax.typeof(value).dtype, jax.dtypes.extended
        ):
            key: Any = object()
        else:
            array = np.asarray(value)
            key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        self._numbers[id(value)] = value, self._computations.setdefault(key, len(self._computations))
        return self._numbers[id(value)][1]

    def _number(self, eqn: JaxprEqn, operands: list[Any], results: list[Any]) -> None:
        """Give results that are computed alike the same number, so that ``x > 0`` twice is one mask."""
        if (
            eqn.effects
            or eqn.primitive.name == "rng_uniform"
            or any(True for _ in jaxprs_in_params(eqn.params))
        ):
            return
        key = eqn.primitive, tuple(eqn.params.items()), tuple(map(self._identify, operands))
        for index, result in enumerate(results):
            number = self._computations.setdefault((key, index), len(self._computations))
            self._numbers.setdefault(id(result), (result, number))


def _apply_static(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if eqn.primitive.name in _INDEX_ARITHMETIC and not any(isinstance(x, jax.core.Tracer) for x in operands):
        aval = eqn.outvars[0].aval
        if aval.size <= 8 and (aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer)):
            with jax.ensure_compile_time_eval():
                return bind(eqn, operands)
    return bind(eqn, operands)
