"""Loops and branches. They stay loops and branches, over padded data in fixed layouts."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from outsize.bounded.checks import Fault
from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Layout, Padded, common
from outsize.bounded.primitives import define_size_p
from outsize.bounded.rules.selection import introduce
from outsize.program import compat

Layouts = Sequence[tuple[Layout, ...]]


def data_in(layouts: Layouts, values: Sequence[Any]) -> list[Any]:
    """The padded data of each value, in the given layouts."""
    return [Padded.of(value).arranged(each).data for each, value in zip(layouts, values, strict=True)]


def with_layouts(layouts: Layouts, data: Sequence[Any]) -> list[Padded]:
    """The inverse of `data_in`."""
    return [Padded(array, each) for each, array in zip(layouts, data, strict=True)]


def _definitions(jaxpr: Any, operands: Sequence[Any]) -> Iterator[tuple[JaxprEqn, Any]]:
    """The sizes that a body defines once, each with its selector if that is one of ``operands``."""
    jaxpr = compat.closed(jaxpr).jaxpr
    outer = dict(zip(jaxpr.invars, operands))
    for eqn in jaxpr.eqns:
        inputs = [outer.get(atom) if isinstance(atom, Var) else None for atom in eqn.invars]
        if eqn.primitive is define_size_p:
            yield eqn, inputs[0]
        elif eqn.primitive.name == "cond":
            for branch in eqn.params["branches"]:
                yield from _definitions(branch, inputs[1:])
        elif eqn.primitive.name in compat.CALL_BODIES:
            yield from _definitions(eqn.params[compat.CALL_BODIES[eqn.primitive.name]], inputs)


def _hoist(padding: Padding, jaxpr: Any, operands: Sequence[Padded]) -> None:
    """Define out here the sizes whose masks are from out here, so that they outlive the body."""
    for eqn, selector in _definitions(jaxpr, operands):
        if selector is not None:
            introduce(padding, eqn, selector.plain())


@Padding.rule("cond")
def _cond(padding: Padding, eqn: JaxprEqn, index: Padded, *operands: Padded) -> list[Padded]:
    branches = eqn.params["branches"]
    for branch in branches:
        _hoist(padding, branch, operands)
    # A size made in a branch leaves as a count, which is 0 from the branches that do not make it.
    made = [[each for each, _ in _definitions(branch, ())] for branch in branches]
    new = {
        name: each for own in made for each in own if (name := str(each.params["size"])) not in padding.homes
    }
    for each in (each for own in made for each in own if str(each.params["size"]) in new):
        name = str(each.params["size"])
        padding.bounds[name] = max(each.params["bound"], padding.bounds.get(name, 0))

    def receive(scope: Padding, counts: dict[str, Any]) -> None:
        for name, count in counts.items():
            scope.homes[name] = Layout.packed(new[name].params["size"], scope.bounds[name], count)
            scope.definitions[name] = None, new[name]

    outer_homes = dict(padding.homes)

    def layouts(scope: Padding) -> Layouts:
        shapes = (var.aval.shape for var in eqn.outvars)
        return [tuple(outer_homes.get(str(dim)) or scope.packed(dim) for dim in shape) for shape in shapes]

    def rewritten(branch: Any, own: list[JaxprEqn]) -> Any:
        def run() -> tuple[list[Any], dict[str, Any], Fault]:
            inner = padding.nested(padding.fault)
            absent = set(new) - {str(each.params["size"]) for each in own}
            receive(inner, dict.fromkeys(absent, jnp.zeros((), int)))
            results = inner.run(branch, *operands)
            return (
                data_in(layouts(inner), results),
                {name: inner.homes[name].count for name in new},
                inner.fault,
            )

        return run

    if platforms := eqn.params.get("branches_platforms"):
        # The index is a platform's; only that platform's branch may be compiled.
        bodies = list(map(rewritten, branches, made))
        named = {name: body for names, body in zip(platforms, bodies) for name in names or ["default"]}
        data, counts, padding.fault = lax.platform_dependent(**named)
    else:
        data, counts, padding.fault = lax.switch(index.data, list(map(rewritten, branches, made)))
    receive(padding, counts)
    return with_layouts(layouts(padding), data)


@Padding.rule("while")
def _while(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    test_constants, body_constants, initial = operands[:first], operands[first:second], operands[second:]
    layouts = [x.layouts for x in initial]

    def tested(data: list[Any], fault: Fault) -> tuple[Any, list[Any], Fault]:
        inner = padding.nested(fault)
        (again,) = inner.run(eqn.params["cond_jaxpr"], *test_constants, *with_layouts(layouts, data))
        # After a fault the values mean nothing, and might never end the loop.
        return jnp.logical_and(again, inner.fault.number == 0), data, inner.fault

    def step(state: tuple[Any, list[Any], Fault]) -> tuple[Any, list[Any], Fault]:
        _, data, fault = state
        inner = padding.nested(fault)
        results = inner.run(eqn.params["body_jaxpr"], *body_constants, *with_layouts(layouts, data))
        return tested(data_in(layouts, results), inner.fault)

    if eqn.params["cond_jaxpr"].out_avals[0].shape:
        padding.refuse(eqn, "runs a different number of times for each example of a vmap inside oz.dynamic")
    start = tested([x.data for x in initial], padding.fault)
    _, data, padding.fault = lax.while_loop(lambda state: state[0], step, start)
    return with_layouts(layouts, data)


@Padding.rule("scan")
def _scan(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    body, (constant_count, carried) = eqn.params["jaxpr"], compat.scan_counts(eqn.params)
    constants, rest = operands[:constant_count], operands[constant_count:]
    initial, scanned = rest[:carried], rest[carried:]
    _hoist(padding, body, constants)
    steps = common([x.layouts[0] for x in scanned] or padding.layouts([eqn.params["length"]]))
    carry_layouts, row_layouts = [x.layouts for x in initial], [x.layouts[1:] for x in scanned]
    outputs = body.out_avals[carried:]
    output_layouts = [padding.layouts(aval.shape) for aval in outputs]

    def work(state: tuple[list[Any], Fault], rows: list[Any]) -> Any:
        carry, fault = state
        inner = padding.nested(fault)
        results = inner.run(
            body, *constants, *with_layouts(carry_layouts, carry), *with_layouts(row_layouts, rows)
        )
        return (data_in(carry_layouts, results[:carried]), inner.fault), data_in(
            output_layouts, results[carried:]
        )

    def skip(state: Any, _: Any) -> Any:
        return state, [Padded.zeros(each, aval.dtype).data for each, aval in zip(output_layouts, outputs)]

    def step(state: Any, inputs: tuple[Any, list[Any]]) -> Any:
        valid, rows = inputs
        return work(state, rows) if valid is None else lax.cond(valid, work, skip, state, rows)

    (carry, padding.fault), stacked = lax.scan(
        step,
        ([x.data for x in initial], padding.fault),
        (steps.valid() if steps.is_dynamic else None, [x.moved(0, steps).data for x in scanned]),
        length=steps.slots,
        reverse=eqn.params["reverse"],
        unroll=1 if steps.is_dynamic else eqn.params["unroll"],
    )
    return with_layouts(carry_layouts, carry) + with_layouts(
        [(steps, *each) for each in output_layouts], stacked
    )


@Padding.rule("remat2")
def _remat(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Any]:
    body = eqn.params["jaxpr"]
    _hoist(padding, body, operands)
    inner = padding.nested(padding.fault)

    def run() -> tuple[list[Any], dict[str, Layout], Fault]:
        results = inner.run(body, *operands)
        return (
            results,
            {dim: home for dim, home in inner.homes.items() if dim not in padding.homes},
            inner.fault,
        )

    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    results, homes, padding.fault = jax.checkpoint(
        run, prevent_cse=prevent_cse, policy=eqn.params["policy"]
    )()
    padding.homes.update(homes)
    padding.bounds = inner.bounds
    for name, (_, definition) in inner.definitions.items():
        padding.definitions.setdefault(name, (None, definition))
    return results


@Padding.rule("optimization_barrier")
def _optimization_barrier(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    return with_layouts([x.layouts for x in operands], lax.optimization_barrier([x.data for x in operands]))
