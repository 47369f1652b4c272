"""Small values of a graph that are known before the program runs."""

from collections.abc import Mapping

import jax
import numpy as np

from outsize.ir.graph import Value
from outsize.ir.interpreter import bind
from outsize.ir.primitives import ELEMENTWISE

_MOST_ELEMENTS, _DEEPEST = 64, 24
_FOLDED = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "iota", "reshape", "slice", "squeeze"}


def known_value(
    value: Value, constants: Mapping[Value, jax.Array | np.ndarray], most: int = _MOST_ELEMENTS
) -> np.ndarray | None:
    """Return the elements of a small value that depends on literals and ``constants`` alone, or else None."""
    memo: dict[Value, np.ndarray | None] = {}

    def evaluate(value: Value, depth: int) -> np.ndarray | None:
        node = value.node
        if value.literal is not None or value in memo:
            return memo.get(value, value.literal)
        if value.size > most or depth > _DEEPEST or not isinstance(value.dtype, np.dtype):
            return None
        if value in constants:
            return np.asarray(constants[value], value.dtype)
        if not (node and node.eqn and node.name in _FOLDED):
            return None
        operands = [evaluate(operand, depth + 1) for operand in node.inputs]
        memo[value] = None
        if all(operand is not None for operand in operands):
            with jax.core.eval_context(), jax.enable_x64(True):
                memo[value] = np.asarray(bind(node.eqn, operands)[value.index])
        return memo[value]

    return evaluate(value, 0)
