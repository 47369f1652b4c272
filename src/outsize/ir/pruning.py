"""Dead-code elimination and partial evaluation of a `Program`."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import partial_eval as pe

from outsize.ir.functions import ArgumentError
from outsize.ir.staging import renamed, trace_flat
from outsize.ir.tracing import Program


class Split(NamedTuple):
    """A program in two halves, with flat arguments and a flat list of results each.

    ``known(*known_inputs)`` gives the known outputs, then the residuals, whose types are ``residuals``.
    ``unknown(*residuals, *unknown_inputs)`` gives the outputs that ``unknown_outputs`` marks.
    """

    known: Program
    unknown: Program
    residuals: tuple[Any, ...]
    unknown_outputs: tuple[bool, ...]


def dce(program: Program, used_outputs: Any) -> Program:
    """``program`` without the work that only its unused outputs need, in nested programs too.

    ``used_outputs`` has a boolean for each leaf of the result. The new program takes the same arguments,
    and returns a list of the used leaves. Equations with effects stay.

    >>> from outsize.extend import trace
    >>> program = trace(lambda x: (jax.numpy.sin(x), jax.numpy.cos(x)), 0.0)
    >>> [eqn.primitive.name for eqn in dce(program, [False, True]).jaxpr.eqns]
    ['cos']
    """
    info, closed = program.debug_info, program.jaxpr
    used = _flags("used_outputs", used_outputs, program, info.safe_result_paths(len(closed.out_avals)))
    kept_inputs = [False] * len(closed.consts) + [True] * len(closed.in_avals)
    jaxpr, used_consts, _ = pe.dce_jaxpr_consts(closed.jaxpr, used, kept_inputs)
    pruned = ClosedJaxpr(jaxpr, list(compress(closed.consts, used_consts)))
    info = info._replace(result_paths=info.filter_result_paths(used))
    return Program(renamed(pruned, info), program.in_tree, jax.tree.structure([0] * sum(used)))


def partial_eval(program: Program, unknown_inputs: Any) -> Split:
    """Split ``program`` into what can run without some of its inputs, and the rest.

    ``unknown_inputs`` has a boolean for each leaf of the arguments. Calls, ``cond`` and loops are split
    too: a carry is known if no number of iterations lets an unknown value reach it.

    >>> from outsize.extend import trace
    >>> split = partial_eval(trace(lambda w, x: jax.numpy.exp(w) * x, 0.0, 0.0), [False, True])
    >>> residuals = split.known(0.0)
    >>> float(split.unknown(*residuals, 3.0)[0])
    3.0
    """
    info, closed = program.debug_info, program.jaxpr
    names = info.safe_arg_names(len(closed.in_avals))
    paths = info.safe_result_paths(len(closed.out_avals))
    unknown = _flags("unknown_inputs", unknown_inputs, program, names)
    known = [not flag for flag in unknown]
    staged: list[Any] = []

    def known_half(*known_inputs: Any) -> list[Any]:
        values = iter(known_inputs)
        inputs = [
            pe.PartialVal.unknown(aval) if flag else pe.PartialVal.known(next(values))
            for aval, flag in zip(closed.in_avals, unknown)
        ]
        whole = linear_util.wrap_init(jaxpr_as_fun(closed), debug_info=info.with_unknown_names())
        rest, outputs, residuals = pe.trace_to_jaxpr_nounits(whole, inputs)
        staged.extend([rest, tuple(not output.is_known() for output in outputs), len(residuals)])
        return [output.get_known() for output in outputs if output.is_known()] + list(residuals)

    first = trace_flat(known_half, list(compress(closed.in_avals, known)), info.with_unknown_names())
    rest, unknown_outputs, count = staged
    inputs = [*rest.constvars, *rest.invars]
    second = ClosedJaxpr(rest.replace(constvars=[], invars=inputs, debug_info=info.with_unknown_names()), ())
    residuals = [f"residuals[{i}]" for i in range(count)]
    known_paths = [path for path, flag in zip(paths, unknown_outputs) if not flag]
    return Split(
        _flat_program(first, [*compress(names, known)], known_paths + residuals),
        _flat_program(second, [*residuals, *compress(names, unknown)], [*compress(paths, unknown_outputs)]),
        tuple(second.in_avals[:count]),
        unknown_outputs,
    )


def _flat_program(jaxpr: ClosedJaxpr, names: Sequence[str], paths: Sequence[str]) -> Program:
    info = jaxpr.jaxpr.debug_info._replace(arg_names=tuple(names), result_paths=tuple(paths))
    in_tree = jax.tree.structure(((0,) * len(names), {}))
    return Program(renamed(jaxpr, info), in_tree, jax.tree.structure([0] * len(paths)))


def _flags(argument: str, given: Any, program: Program, leaves: Sequence[str]) -> list[bool]:
    flags = [bool(flag) for flag in jax.tree.leaves(given)]
    if len(flags) != len(leaves):
        raise ArgumentError(
            f"{argument} has {len(flags)} entries, but {program.debug_info.func_name} needs {len(leaves)}. "
            f"Give one boolean for each of {', '.join(leaves)}."
        )
    return flags
