"""Rebuilds a ``while`` whose test ``vmap`` has batched, which ``lax.while_loop`` cannot take."""

from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from outsize.program.interpreter import Interpreter


def while_in_lanes(interpreter: Interpreter, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """A rule for ``while``. The test's axes lead every carry, and a lane that has ended keeps its values."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    if not test.out_avals[0].shape:
        return interpreter.default(eqn, list(operands))
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]

    def tested(carry: list[Any]) -> tuple[Any, list[Any]]:
        return interpreter.run(test, *operands[:body_start], *carry)[0], carry

    def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        going, old = state
        new = interpreter.run(body, *operands[body_start:carry_start], *old)
        masks = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in old]
        return tested(list(map(lax.select, masks, new, old)))

    return lax.while_loop(lambda state: state[0].any(), step, tested(list(operands[carry_start:])))[1]
