"""Loops and branches. They stay loops and branches, over padded data in fixed layouts."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from outsize.bounded.checks import Fault
from outsize.bounded.interpreter import Padding, PerStep, Postponed
from outsize.bounded.layout import Layouts, Padded, SlotLayout, common, data_in, with_layouts
from outsize.bounded.primitives import define_size_p, equations, own_dims
from outsize.bounded.rules.selection import introduce
from outsize.bounded.symbols import shape_of, symbols_in
from outsize.ir import compat
from outsize.ir.control_flow import checkpointed, in_lanes, switch
from outsize.ir.tracing import trace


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
        elif eqn.primitive.name in compat.CALLS:
            yield from _definitions(compat.call_body(eqn), inputs)


def _hoist(padding: Padding, jaxpr: Any, operands: Sequence[Any]) -> None:
    """Define out here the sizes whose masks are from out here, so that they outlive the body."""
    for eqn, selector in _definitions(jaxpr, operands):
        if selector is not None and not isinstance(selector, Postponed):
            introduce(padding, eqn, Padded.of(selector).plain())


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
            scope.homes[name] = SlotLayout.packed(new[name].params["size"], scope.bounds[name], count)
            scope.definitions[name] = None, new[name]

    outer_homes = dict(padding.homes)

    def layouts(scope: Padding) -> Layouts:
        shapes = (shape_of(var) for var in eqn.outvars)
        return [tuple(outer_homes.get(str(dim)) or scope.packed(dim) for dim in shape) for shape in shapes]

    def rewritten(branch: Any, own: list[JaxprEqn]) -> Any:
        def run() -> tuple[list[Any], dict[str, Any], Fault]:
            inner = padding.nested(padding.fault)
            absent = set(new) - {str(each.params["size"]) for each in own}
            receive(inner, dict.fromkeys(absent, jnp.zeros((), int)))
            results = inner.evaluate(branch, *operands)
            return (
                data_in(layouts(inner), results),
                {name: inner.homes[name].count for name in new},
                inner.fault,
            )

        return run

    data, counts, padding.fault = switch(eqn, index.data, list(map(rewritten, branches, made)))
    receive(padding, counts)
    return with_layouts(layouts(padding), data)


@Padding.rule("while")
def _while(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    test_constants, body_constants, initial = operands[:first], operands[first:second], operands[second:]
    # Under an inner vmap the test has leading axes, which every carried value shares.
    lanes = padding.layouts(eqn.params["cond_jaxpr"].out_avals[0].shape)
    layouts = [lanes + x.layouts[len(lanes) :] for x in initial]

    def tested(data: list[Any], fault: Fault) -> tuple[Any, list[Any], Fault]:
        inner = padding.nested(fault)
        (again,) = inner.evaluate(eqn.params["cond_jaxpr"], *test_constants, *with_layouts(layouts, data))
        # After a fault the values mean nothing, and might never end the loop.
        return (
            jnp.logical_and(again.arranged(lanes).masked().data, inner.fault.number == 0),
            data,
            inner.fault,
        )

    def step(state: tuple[Any, list[Any], Fault]) -> tuple[Any, list[Any], Fault]:
        again, old, fault = state
        inner = padding.nested(fault)
        new = data_in(
            layouts, inner.evaluate(eqn.params["body_jaxpr"], *body_constants, *with_layouts(layouts, old))
        )
        return tested(in_lanes(again, new, old) if lanes else new, inner.fault)

    start = tested(data_in(layouts, initial), padding.fault)
    _, data, padding.fault = lax.while_loop(lambda state: state[0].any(), step, start)
    return with_layouts(layouts, data)


def _sizes_by_step(padding: Padding, body: Any) -> dict[str, tuple[SlotLayout, SlotLayout]]:
    """The sizes that a body takes from the steps of an earlier scan, as the scan of a gradient does."""
    used = symbols_in([[aval.shape for aval in body.in_avals], *map(own_dims, equations(body))])
    own = {str(each.params["size"]) for each, _ in _definitions(body, ())}
    return {name: padding.per_step[name] for name in used if name in padding.per_step and name not in own}


@Padding.rule("scan")
def _scan(padding: Padding, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    body, (constant_count, carried) = eqn.params["jaxpr"], compat.scan_counts(eqn.params)
    constants, rest = operands[:constant_count], operands[constant_count:]
    _hoist(padding, body, constants)
    earlier = _sizes_by_step(padding, body)
    initial = [Padded.of(padding.resolve(x)) for x in rest[:carried]]
    scanned = [
        x if isinstance(x, PerStep) and x.symbol in earlier else Padded.of(padding.resolve(x))
        for x in rest[carried:]
    ]
    leading = [x.layouts[0] for x in scanned if isinstance(x, Padded)]
    steps = common(
        [each for each, _ in earlier.values()] or leading or padding.layouts([eqn.params["length"]])
    )
    if steps.dim != eqn.params["length"] or any(each != steps for each, _ in earlier.values()):
        padding.refuse(eqn, "uses a size that differs at each step of another loop")

    # Layouts that hold at every step stay out of the loop's operands. The others travel with their rows.
    carry_layouts = [x.layouts for x in initial]
    row_layouts = [None if isinstance(x, PerStep) else x.layouts[1:] for x in scanned]
    shapes = [aval.shape for aval in body.out_avals[carried:]]
    varying = [[name for name in symbols_in(shape) if name not in padding.homes] for shape in shapes]
    output_layouts = [None if names else padding.layouts(shape) for shape, names in zip(shapes, varying)]

    def work(state: tuple[list[Any], Fault], rows: list[Any], homes: dict[str, SlotLayout]) -> Any:
        carry, fault = state
        inner = padding.nested(fault)
        inner.homes.update(homes)
        rows = [row if each is None else Padded(row, each) for row, each in zip(rows, row_layouts)]
        results = inner.evaluate(body, *constants, *with_layouts(carry_layouts, carry), *rows)
        outputs = [
            x if each is None else x.arranged(each).data for x, each in zip(results[carried:], output_layouts)
        ]
        made = {name: inner.homes[name] for name in inner.definitions if name not in padding.homes}
        padding.bounds.update(inner.bounds)
        return (data_in(carry_layouts, results[:carried]), inner.fault), (outputs, made)

    def step(state: Any, inputs: Any) -> Any:
        valid, *rows = inputs
        if valid is None:
            return work(state, *rows)
        program = trace(work, state, *rows)
        _, blank = program.out_tree.unflatten(jnp.zeros(a.shape, a.dtype) for a in program.jaxpr.out_avals)
        return lax.cond(valid, program, lambda state, *_: (state, blank), state, *rows)

    (carry, padding.fault), (stacked, made) = lax.scan(
        step,
        ([x.data for x in initial], jax.tree.map(jnp.asarray, padding.fault)),
        (
            steps.valid() if steps.is_dynamic else None,
            [x.rows if isinstance(x, PerStep) else x.moved(0, steps).data for x in scanned],
            {name: layouts for name, (_, layouts) in earlier.items()},
        ),
        length=steps.slots,
        reverse=eqn.params["reverse"],
        unroll=1 if steps.is_dynamic else eqn.params["unroll"],
    )
    padding.per_step.update({name: (steps, layouts) for name, layouts in made.items()})
    return with_layouts(carry_layouts, carry) + [
        PerStep(rows, names[0]) if each is None else Padded(rows, (steps, *each))
        for rows, each, names in zip(stacked, output_layouts, varying)
    ]


@Padding.rule("remat2")
def _remat(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Any]:
    body = eqn.params["jaxpr"]
    _hoist(padding, body, operands)
    inner = padding.nested(padding.fault)

    def run() -> tuple[list[Padded], dict[str, SlotLayout], Fault]:
        results = inner.evaluate(body, *operands)
        return (
            results,
            {dim: home for dim, home in inner.homes.items() if dim not in padding.homes},
            inner.fault,
        )

    results, homes, padding.fault = checkpointed(eqn, run)()
    padding.homes.update(homes)
    padding.bounds = inner.bounds
    for name, (_, definition) in inner.definitions.items():
        padding.definitions.setdefault(name, (None, definition))
    return results
