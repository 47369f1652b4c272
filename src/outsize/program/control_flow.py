"""Rebuilds loops, branches and checkpoints around bodies that an interpreter evaluates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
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

    def test(carry: list[Any]) -> Any:
        return run(params["cond_jaxpr"], *operands[:body_start], *carry)[0]

    def body(carry: list[Any]) -> list[Any]:
        return run(params["body_jaxpr"], *operands[body_start:carry_start], *carry)

    start = list(operands[carry_start:])
    if not params["cond_jaxpr"].out_avals[0].shape:
        return lax.while_loop(test, body, start)

    def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        going, old = state
        new = in_lanes(going, body(old), old)
        return test(new), new

    return lax.while_loop(lambda state: state[0].any(), step, (test(start), start))[1]


def in_lanes(going: Any, new: list[Any], old: list[Any]) -> list[Any]:
    """Under ``vmap`` the test's axes lead every carry, and a lane that has ended keeps its values."""
    masks = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in old]
    return list(map(lax.select, masks, new, old))


def checkpointed(eqn: JaxprEqn, body: Callable[..., Any]) -> Callable[..., Any]:
    """``jax.checkpoint`` of a new body, with the settings of a ``remat2`` equation."""
    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])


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
