"""Planning and running expressions, all as one program."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outsize.disk.array import DiskArray
from outsize.disk.calls import BoundCall
from outsize.engine.executable import Executable, Operand
from outsize.engine.options import CallOptions
from outsize.engine.placement import MemorySpace, ResultRequest, Target
from outsize.labelled import blocks, leaves
from outsize.labelled.expression import Expression, Require, carrier, in_order
from outsize.planner.plan import Pass, Plan
from outsize.storage import MemorySink, Sink, Source
from outsize.storage.boxes import Shape


def _argument(x: Expression) -> Operand:
    if isinstance(x.operation, leaves.OnDisk):
        return x.operation.source
    assert isinstance(x.operation, leaves.InMemory)
    return x.operation.array


def _call(results: Sequence[Expression], targets: Sequence[Target | None]) -> tuple[BoundCall, list[Require]]:
    """Return the call that gives the results, and then whether each of the requirements holds."""
    steps = in_order(results)
    inputs = [x for x in steps if isinstance(x.operation, leaves.Input) and x.size]
    required = {x: x.operation for x in steps if isinstance(x.operation, Require)}

    def program(*arguments: Array) -> list[Array]:
        values = dict(zip(inputs, arguments))
        for x in steps:
            if not (x.size or isinstance(x.operation, blocks.Blockwise)):
                values[x] = jnp.zeros(x.shape, carrier(x.dtype))
            elif x not in values:
                values[x] = x.operation.lower(x.shape, *(values[operand] for operand in x.operands))
        return [*(values[x] for x in results), *(values[x.operands[1]].all() for x in required)]

    types = [jax.ShapeDtypeStruct(x.shape, carrier(x.dtype)) for x in inputs]
    with jax.core.eval_context(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        jaxpr = jax.make_jaxpr(program)(*types)
    for x, found in zip(results, jaxpr.out_avals):
        assert (found.shape, found.dtype) == (x.shape, carrier(x.dtype)), (x.operation, found)
    request = ResultRequest([*targets, *[MemorySpace.HOST] * len(required)])
    return BoundCall(Executable(jaxpr), list(map(_argument, inputs)), request), list(required.values())


def run(results: Sequence[Expression], targets: Sequence[Target]) -> list[jax.Array | np.ndarray]:
    with jax.enable_x64(True), blocks.own_errors():
        call, requirements = _call(results, targets)
        given = call.run(CallOptions.within())
    for requirement, holds in zip(requirements, given[len(results) :]):
        if not holds:
            raise requirement.error(requirement.message)
    return given[: len(results)]


def explain(results: Sequence[Expression], targets: Sequence[Target | None]) -> Plan:
    with jax.enable_x64(True), blocks.own_errors():
        return _call(results, targets)[0].explain(CallOptions.within())


def paths(results: Sequence[Expression]) -> set[Path | None]:
    """Return the files and stores that are read."""
    return {x.operation.source.path for x in in_order(results) if isinstance(x.operation, leaves.OnDisk)}


def tile_of(x: Expression, sink: Sink) -> Shape | None:
    """Return the shape of the tiles in which ``x`` would be written, if a pass writes it."""
    plan = explain([x], [sink])
    for step in (step for step in plan.steps if isinstance(step, Pass)):
        for value, box in step.nest.results:
            if value is plan.graph.outputs[0]:
                return tuple(min(span.size(step.tiles.tile), n) for span, n in zip(box, x.shape))
    return None


def store(results: Sequence[Expression], sinks: Sequence[Sink]) -> None:
    if wanted := [(x, sink) for x, sink in zip(results, sinks, strict=True) if x.size]:
        run(*zip(*wanted))


def compute(results: Sequence[Expression]) -> list[np.ndarray]:
    """Return NumPy arrays. They were asked for, so they are outside the budget."""
    known = [leaves.held(x) for x in results]
    sinks = {k: MemorySink(x.shape, carrier(x.dtype)) for k, x in enumerate(results) if known[k] is None}
    store([results[k] for k in sinks], list(sinks.values()))
    return [
        sinks[k].array.view(x.dtype) if array is None else array.copy()
        for k, (x, array) in enumerate(zip(results, known))
    ]


def sources(results: Sequence[Expression]) -> list[Source]:
    """Return stored arrays: the file itself for a variable as it was opened, and scratch for any other."""
    pending = list(dict.fromkeys(x for x in results if not leaves.is_stored(x)))
    made = dict(zip(pending, run(pending, [MemorySpace.DISK] * len(pending)))) if pending else {}
    return [
        x.operation.source if isinstance(x.operation, leaves.OnDisk) else _stored(made[x]) for x in results
    ]


def _stored(array: object) -> Source:
    assert isinstance(array, DiskArray)
    return array._stored()
