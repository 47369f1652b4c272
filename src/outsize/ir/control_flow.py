"""The operands of loops, and the rebuilding of loops and branches around interpreted bodies."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from outsize.ir import compat

T = TypeVar("T")
Run = Callable[..., list[Any]]


class LoopSignature(NamedTuple):
    """The parts of a ``scan`` or a ``while``, whichever version of JAX made it.

    The operands are the condition's constants, the body's constants, the carry, and the arrays that are
    scanned over. The results are the carry and then the stacked outputs.
    """

    body: ClosedJaxpr
    condition: ClosedJaxpr | None  # None for a scan
    condition_constants: int
    constants: int
    carried: int

    def split(self, operands: Sequence[T]) -> list[list[T]]:
        """Return the four groups of a loop's operands, or of anything that there is one of for each."""
        edges = [0, *itertools.accumulate(self[2:]), len(operands)]
        return [list(operands[first:end]) for first, end in itertools.pairwise(edges)]


def loop_signature(name: str, params: Mapping[str, Any]) -> LoopSignature:
    if name == "scan":
        return LoopSignature(params["jaxpr"], None, 0, *compat.scan_counts(params))
    body = params["body_jaxpr"]
    counts = params["cond_nconsts"], params["body_nconsts"], len(body.out_avals)
    return LoopSignature(body, params["cond_jaxpr"], *counts)


def _scan(run: Run, eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    loop, params = loop_signature("scan", eqn.params), eqn.params
    _, constants, start, rows = loop.split(operands)

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(loop.body, *constants, *carry, *rows)
        return results[: loop.carried], results[loop.carried :]

    carry, stacked = lax.scan(step, start, rows, params["length"], params["reverse"], params["unroll"])
    return [*carry, *stacked]


def _while(run: Run, eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    return rebuild_while(run, loop_signature("while", eqn.params), *operands)


def rebuild_while(run: Run, loop: LoopSignature, *operands: Array) -> list[Array]:
    """Run a while loop with a scalar condition, which one under ``vmap`` need not have."""
    tested, constants, start, _ = loop.split(operands)
    assert loop.condition

    def test(carry: list[Array]) -> Array:
        return run(loop.condition, *tested, *carry)[0]

    def body(carry: list[Array]) -> list[Array]:
        return run(loop.body, *constants, *carry)

    if not loop.condition.out_avals[0].shape:
        return lax.while_loop(test, body, start)

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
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
