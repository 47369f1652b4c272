"""Rebuilds ``scan``, ``while`` and ``cond`` around bodies that an interpreter evaluates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from outsize.program import compat

Run = Callable[..., list[Any]]


def _scan(run: Run, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    params = eqn.params
    constants, carried = compat.scan_counts(params)

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(params["jaxpr"], *operands[:constants], *carry, *rows)
        return results[:carried], results[carried:]

    start, rows = list(operands[constants : constants + carried]), list(operands[constants + carried :])
    carry, stacked = lax.scan(step, start, rows, params["length"], params["reverse"], params["unroll"])
    return [*carry, *stacked]


def _while(run: Run, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    params = eqn.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: run(params["cond_jaxpr"], *operands[:body_start], *carry)[0],
        lambda carry: run(params["body_jaxpr"], *operands[body_start:carry_start], *carry),
        list(operands[carry_start:]),
    )


def _cond(run: Run, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    branches = [functools.partial(run, branch) for branch in eqn.params["branches"]]
    return switch(eqn, operands[0], branches, *operands[1:])


def switch(eqn: JaxprEqn, index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """Choose among new branches as the ``cond`` equation chose among its own."""
    if platforms := eqn.params.get("branches_platforms"):
        # Each branch may compile only for its own platforms.
        choices = {name: f for names, f in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(*operands, **choices)
    return lax.switch(index, branches, *operands)


CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond}
