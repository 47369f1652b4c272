"""Runs a program of one element over a named axis, in as few chunked passes as its collectives allow.

A value is the same for all elements, stored for all of them (`Stacked`), or derivable: each pass that
needs it computes it again, a chunk at a time. A collective ends a pass, and its users start the next.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun, mapped_aval

from outsize.errors import UnsupportedError
from outsize.ir import compat
from outsize.ir.control_flow import CONTROL_FLOW
from outsize.ir.interpreter import Interpreter, bind, source_line
from outsize.ir.staging import trace_flat
from outsize.named.chunks import NamedAxis, run_pass
from outsize.named.reductions import REDUCTIONS
from outsize.named.ties import compared_with_their_extreme
from outsize.named.variation import couples_elements, names_of, variables, varying_results, with_axes


class Stacked(NamedTuple):
    """A value for every element, along the leading axis."""

    array: Any


def loop_map(
    f: Callable[..., Sequence[Any]],
    axis: NamedAxis,
    args: Sequence[Any],
    in_axes: Sequence[int | None],
    out_axes: Sequence[int | None],
) -> list[Any]:
    """What ``vmap(f, in_axes, out_axes, axis.name)(*args)`` gives, computed in chunks."""
    values = [x if at is None else Stacked(jnp.moveaxis(x, at, 0)) for x, at in zip(args, in_axes)]
    avals = [mapped_aval(axis.size, at, jax.typeof(x)) for x, at in zip(args, in_axes)]

    def stage() -> ClosedJaxpr:
        jaxpr = trace_flat(f, avals)
        index = jax.typeof(jnp.int32(0))
        return trace_flat(lambda i, *xs: _Inliner(axis, i).run(jaxpr, *xs), [index, *avals])

    jaxpr = with_axes({axis.name: axis.size}, stage)
    indices = Stacked(lax.iota(jnp.int32, axis.size))
    results = _run(axis, jaxpr, [indices, *values], [at is not None for at in out_axes])
    return [x if at is None else jnp.moveaxis(x.array, 0, at) for x, at in zip(results, out_axes)]


class _Inliner(Interpreter):
    """Brings collectives out of calls, and turns ``axis_index`` into an input."""

    def __init__(self, axis: NamedAxis, index: Any) -> None:
        self.axis, self.index = axis, index

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "axis_index" and names_of(eqn) == (self.axis.name,):
            return [self.index]
        is_custom = name.startswith("custom_")
        if name == "jit" or (not is_custom and couples_elements(eqn, self.axis.name, self.axis.size)):
            return super().apply(eqn, operands)
        return bind(eqn, operands)


def _run(axis: NamedAxis, jaxpr: Any, args: Sequence[Any], stacked: Sequence[bool]) -> list[Any]:
    """The results of ``jaxpr``, which are `Stacked` where ``stacked`` says so."""
    results = _Schedule(axis, compat.closed(jaxpr), args).results()
    return [_conform(axis, x, flag) for x, flag in zip(results, stacked, strict=True)]


def _conform(axis: NamedAxis, value: Any, stacked: bool) -> Any:
    if isinstance(value, Stacked) == stacked:
        return value
    # A schedule stacks all results of an equation if any varies, even those that vmap knows to be uniform.
    return Stacked(lax.broadcast(value, [axis.size])) if stacked else value.array[0]


class _Schedule:
    """Evaluates one jaxpr, by turns running what needs no pass and one pass for all that waits on it."""

    def __init__(self, axis: NamedAxis, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> None:
        self.axis, self.jaxpr = axis, jaxpr
        self.values = dict(
            zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args], strict=True)
        )
        self.derivable: dict[Any, JaxprEqn] = {}
        self.kept = {*variables(jaxpr.jaxpr.outvars), *compared_with_their_extreme(jaxpr.eqns, axis.name)}

    def results(self) -> list[Any]:
        waiting = [(eqn, couples_elements(eqn, self.axis.name, self.axis.size)) for eqn in self.jaxpr.eqns]
        while waiting:
            waiting = self._advance(waiting)
        return [_read(self.values, atom) for atom in self.jaxpr.jaxpr.outvars]

    def _advance(self, equations: list[tuple[JaxprEqn, bool]]) -> list[tuple[JaxprEqn, bool]]:
        """Do all that one more pass allows, and return the equations that still wait."""
        waiting, store, reductions, effectful = [], [], [], []
        for eqn, coupled in equations:
            _check_holds_only_arrays(eqn, self.axis)
            missing = [var for var in variables(eqn.invars) if var not in self.values]
            varies = missing or any(isinstance(_read(self.values, atom), Stacked) for atom in eqn.invars)
            if any(var not in self.derivable for var in missing):
                waiting.append((eqn, coupled))
            elif varies and not coupled:
                self.derivable.update(dict.fromkeys(eqn.outvars, eqn))
                # An effect must happen once, so its results are never derived again.
                effectful += [eqn] * _has_effects(eqn)
                store += [var for var in eqn.outvars if var in self.kept or _has_effects(eqn)]
            elif not missing:
                _evaluate(self.values, eqn, functools.partial(_apply_coupled, self.axis) if coupled else bind)
            elif eqn.primitive.name in REDUCTIONS and eqn.params["axes"] == (self.axis.name,):
                reductions.append(eqn)
            else:
                store += missing
                waiting.append((eqn, coupled))
        if store or reductions or effectful:
            self._run_pass(list(dict.fromkeys(store)), reductions, effectful)
        return waiting

    def _run_pass(self, store: list[Any], reductions: list[JaxprEqn], effectful: list[JaxprEqn]) -> None:
        terms = [eqn.invars[0] for eqn in reductions]
        needed, equations, roots = dict.fromkeys(store + terms), [], set(map(id, effectful))
        for eqn in reversed(self.jaxpr.eqns):
            if id(eqn) in roots or any(var in needed and var not in self.values for var in eqn.outvars):
                equations.append(eqn)
                needed.update(dict.fromkeys(variables(eqn.invars)))
        inputs = [var for var in needed if isinstance(self.values.get(var), Stacked)]
        uniform = [var for var in needed if var in self.values and var not in inputs]

        def element(shared: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            values = dict(zip(uniform + inputs, shared + rows))
            for eqn in reversed(equations):
                _evaluate(values, eqn, bind)
            return [values[var] for var in store], [values[var] for var in terms]

        kinds = [(REDUCTIONS[eqn.primitive.name], eqn.outvars[0].aval) for eqn in reductions]
        shared, arrays = [self.values[var] for var in uniform], [self.values[var].array for var in inputs]
        stacked, reduced = run_pass(self.axis, element, shared, arrays, kinds)
        self.values.update(zip(store, map(Stacked, stacked)))
        self.values.update(zip([eqn.outvars[0] for eqn in reductions], reduced))


def _apply_coupled(axis: NamedAxis, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The results of an equation that joins the elements, from operands that are stored for all of them."""
    varying = [isinstance(x, Stacked) for x in operands]
    avals = [atom.aval for atom in eqn.invars]
    stacked = varying_results(lambda *xs: bind(eqn, xs), avals, varying, axis.name, axis.size)
    if eqn.primitive.name in CONTROL_FLOW:
        return _apply_control_flow(axis, eqn, operands, stacked)
    in_axes, out_axes = ([0 if flag else None for flag in flags] for flags in (varying, stacked))
    mapped = jax.vmap(lambda *xs: bind(eqn, xs), in_axes, out_axes, axis.name, axis.size)
    results = mapped(*[x.array if flag else x for x, flag in zip(operands, varying)])
    return [Stacked(x) if flag else x for x, flag in zip(results, stacked)]


def _apply_control_flow(
    axis: NamedAxis, eqn: JaxprEqn, operands: list[Any], stacked: list[bool]
) -> list[Any]:
    """A loop or branch that all elements take together, with the passes inside its body."""
    name, predicate = eqn.primitive.name, eqn.params.get("cond_jaxpr")
    if name == "scan":
        start, carried = compat.scan_counts(eqn.params)
    else:
        carried = len(stacked) if name == "while" else 0
        start = len(operands) - carried
    carry = [_conform(axis, x, flag) for x, flag in zip(operands[start : start + carried], stacked)]
    operands = [*operands[:start], *carry, *map(_swap_leading_axes, operands[start + carried :])]

    diverges = name == "cond" and isinstance(operands[0], Stacked)
    if predicate is not None:
        varying = [isinstance(x, Stacked) for x in operands[: eqn.params["cond_nconsts"]] + carry]
        (diverges,) = varying_results(
            jaxpr_as_fun(predicate), predicate.in_avals, varying, axis.name, axis.size
        )
    if diverges:
        raise UnsupportedError(
            f"xmap: the {name} at {source_line(eqn)} has a collective over the axis {axis.name!r} under a "
            "condition that varies along that axis, so it cannot run in a SerialLoop. Move the collective "
            "out of it, or give the axis no SerialLoop."
        )

    def run(body: Any, *args: Any) -> list[Any]:
        return _run(axis, body, args, [False] if body is predicate else stacked)

    results = CONTROL_FLOW[name](run, eqn, operands)
    return results[:carried] + list(map(_swap_leading_axes, results[carried:])) if name == "scan" else results


def _swap_leading_axes(rows: Any) -> Any:
    """A scan wants its own axis first, and `Stacked` the named one."""
    return Stacked(jnp.swapaxes(rows.array, 0, 1)) if isinstance(rows, Stacked) else rows


def _check_holds_only_arrays(eqn: JaxprEqn, axis: NamedAxis) -> None:
    if not all(isinstance(atom.aval, jax.core.ShapedArray) for atom in eqn.invars):
        raise UnsupportedError(
            f"xmap: {source_line(eqn)} uses a mutable array or a token, whose order a SerialLoop over the "
            f"axis {axis.name!r} would not keep. Use plain arrays, or give the axis no SerialLoop."
        )


def _has_effects(eqn: JaxprEqn) -> bool:
    # JAX records the use of an outer name as an effect too, in a class that it does not export.
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _read(values: dict[Any, Any], atom: Any) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def _evaluate(values: dict[Any, Any], eqn: JaxprEqn, apply: Callable[..., list[Any]]) -> None:
    with source_info_util.user_context(eqn.source_info.traceback):
        values.update(zip(eqn.outvars, apply(eqn, [_read(values, atom) for atom in eqn.invars]), strict=True))
