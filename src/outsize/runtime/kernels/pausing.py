"""Kernels that pause for lookups in stored tables.

The kernel of the pass is traced as usual, and its jaxpr is cut into *legs* at the lookups. A leg hands on
whatever later ones need of it, so nothing is computed twice, and an index agrees with its weight.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from outsize.external.lookups import is_paged
from outsize.ir import compat
from outsize.ir.interpreter import bind
from outsize.planner.plan import Pass
from outsize.runtime.grid import Point
from outsize.runtime.kernels.base import Kernel, KernelSet, Tile, kernel_builder
from outsize.runtime.kernels.xla import CompiledKernel, Traceable, TracedKernels
from outsize.tiling.lookups import fetch_p
from outsize.tiling.rules import State


class Fetch(NamedTuple):
    table: int  # its position among the tiles
    row: Point
    memory: int
    nbytes: int  # of the rows


class Leg(NamedTuple):
    """A part of a kernel. It takes the kernel's arguments and then all that earlier legs gave and fetched.

    It gives the numbers of the rows for each of ``fetches``, and its own values. The last gives the results.
    """

    code: Any  # a `Traceable`, or whatever is made of that
    fetches: Sequence[Fetch] = ()
    nbytes: int = 0  # of what it gives


class PausingKernel(Kernel):
    def __init__(self, legs: Iterable[Leg]) -> None:
        self._legs = [leg._replace(code=CompiledKernel(*leg.code)) for leg in legs]
        self.has_carries = self._legs[0].code.has_carries
        self._tables = {fetch.table for leg in self._legs for fetch in leg.fetches}
        self._memory = max(fetch.memory for leg in self._legs for fetch in leg.fetches)

    @property
    def temporary_bytes(self) -> int:  # type: ignore[override]
        handed_on = sum(leg.nbytes + sum(fetch.nbytes for fetch in leg.fetches) for leg in self._legs)
        return self._memory + handed_on + max(leg.code.temporary_bytes for leg in self._legs)

    def __call__(
        self, positions: Sequence[int], carries: list[State] | None, *tiles: Any
    ) -> tuple[Sequence[Tile], list[State], list[State]]:
        known = [tile for i, tile in enumerate(tiles) if i not in self._tables]
        for code, fetches, _ in self._legs[:-1]:
            numbers, values = code(positions, carries, *known)
            rows: dict[int, np.ndarray] = {}
            for table in sorted({fetch.table for fetch in fetches}):
                own = [i for i, fetch in enumerate(fetches) if fetch.table == table]
                requests = [np.asarray(numbers[i]) for i in own]
                rows.update(zip(own, tiles[table].take(requests, self._memory // len(self._tables))))
            known += [*values, *(rows[i].reshape(numbers[i].shape + f.row) for i, f in enumerate(fetches))]
        return self._legs[-1].code(positions, carries, *known)


def _needs(eqn: JaxprEqn) -> list[Var]:
    return [atom for atom in eqn.invars[eqn.primitive is fetch_p :] if not isinstance(atom, Literal)]


def _by_leg(
    eqns: Sequence[JaxprEqn], results: Iterable[Any]
) -> tuple[dict[int, list[JaxprEqn]], dict[Var, int]]:
    """Return the equations of each leg, each as late as can be, and the last leg that uses each value."""
    earliest: dict[Var, int] = defaultdict(int)
    for eqn in eqns:
        after = max((earliest[var] for var in _needs(eqn)), default=0)
        earliest.update(dict.fromkeys(eqn.outvars, after + (eqn.primitive is fetch_p)))
    final = max(earliest.values())
    first_use = {var: final for var in results if not isinstance(var, Literal)}
    last_use = dict(first_use)
    legs: dict[int, list[JaxprEqn]] = {leg: [] for leg in range(final + 1)}
    for eqn in reversed(eqns):
        uses = [first_use[var] for var in eqn.outvars if var in first_use] + [final] * bool(eqn.effects)
        if eqn.primitive is fetch_p:
            uses = [earliest[eqn.outvars[0]] - 1]
        if uses:
            legs[min(uses)].insert(0, eqn)
            for var in _needs(eqn):
                first_use[var] = min(*uses, first_use.get(var, final))
                last_use[var] = max(min(uses), last_use.get(var, 0))
    return legs, last_use


def _type(var: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)


def _nbytes(variables: Iterable[Any]) -> int:
    return sum(math.prod(var.aval.shape) * var.aval.dtype.itemsize for var in variables)


def _leg_function(jaxpr: ClosedJaxpr, known: list[Var], eqns: list[JaxprEqn], results: Any) -> Any:
    def leg(*arguments: Any) -> Any:
        values = dict(zip([*jaxpr.jaxpr.constvars, *known], [*jaxpr.consts, *jax.tree.leaves(arguments)]))
        given = set(jax.tree.leaves(jax.tree.map(id, results)))

        def read(atom: Any) -> Any:
            return np.asarray(atom.val, _type(atom).dtype) if isinstance(atom, Literal) else values[atom]

        for eqn in eqns:
            for var, array in zip(eqn.outvars, bind(eqn, list(map(read, eqn.invars)))):
                # XLA would compute a float anew for each use, and might round it differently.
                is_shared = id(var) in given and _type(var).dtype.kind in "fV"
                values[var] = lax.optimization_barrier(array) if is_shared else array
        return jax.tree.map(read, results)

    return leg


def cut(function: Callable[..., object], types: Sequence[Any]) -> list[Leg]:
    """Return the legs of a kernel that takes positions, carries and tiles of these types."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    jaxpr, structure = compat.closed(traced), jax.tree.structure(shapes)
    eqns, arguments = jaxpr.jaxpr.eqns, jaxpr.jaxpr.invars
    tiles = arguments[len(arguments) - len(types[2:]) :]
    # The tile that a table's stand-in was cropped from.
    origins: dict[Var | Literal, int] = {var: i for i, var in enumerate(tiles)}
    for eqn in eqns:
        if eqn.invars and not isinstance(eqn.invars[0], Literal) and eqn.invars[0] in origins:
            origins.update(dict.fromkeys(eqn.outvars, origins[eqn.invars[0]]))
    tables = {tiles[origins[eqn.invars[0]]] for eqn in eqns if eqn.primitive is fetch_p}
    by_leg, last_use = _by_leg(eqns, jaxpr.jaxpr.outvars)
    known, legs = [var for var in arguments if var not in tables], []
    for number, own in by_leg.items():
        fetching = [eqn for eqn in own if eqn.primitive is fetch_p]
        own = [eqn for eqn in own if eqn.primitive is not fetch_p]
        kept = [var for eqn in own for var in eqn.outvars if last_use.get(var, 0) > number]
        numbers = [eqn.invars[1] for eqn in fetching]
        results = (numbers, kept) if fetching else jax.tree.unflatten(structure, jaxpr.jaxpr.outvars)
        taken = [*types[:2], *map(_type, known[len(arguments) - len(tiles) :])]
        fetches = [
            Fetch(origins[eqn.invars[0]], eqn.params["row"], eqn.params["memory"], _nbytes(eqn.outvars))
            for eqn in fetching
        ]
        code: Traceable = _leg_function(jaxpr, known, own, results), taken
        legs.append(Leg(code, fetches, _nbytes([*numbers, *kept]) if fetching else 0))
        known = [*known, *kept, *(eqn.outvars[0] for eqn in fetching)]
    return legs


class PausingKernels(TracedKernels):
    def legs(self, sizes: Point) -> list[Leg]:
        return cut(*self.function(sizes))

    def __getitem__(self, sizes: Point) -> Kernel:
        with self._compiling:
            if sizes not in self._compiled:
                with jax.enable_x64(self.is_wide):
                    self._compiled[sizes] = PausingKernel(self.legs(sizes))
            return self._compiled[sizes]


@kernel_builder
def pausing(step: Pass) -> KernelSet | None:
    has_lookups = any(is_paged(read.value) for read in step.nest.body.reads)
    return PausingKernels(step.nest, step.tiles.tile) if has_lookups else None
