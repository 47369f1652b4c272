"""Telling the user why a program does not fit, and what to do about it."""

import math

from outsize.errors import BudgetError, OutsizeError, UnsupportedError, format_bytes
from outsize.external.base import ExternalOp, operation_of
from outsize.ir.graph import Graph, Node, Value
from outsize.planner.locations import Location, Medium
from outsize.planner.problem import Problem, TooLarge
from outsize.tiling.rules import Kind, tiling_of


def refusal(error: TooLarge, graph: Graph, problem: Problem, advice: str) -> OutsizeError:
    """Return the error for a program that does not fit. ``advice`` names a budget that would do."""
    budget, node = format_bytes(problem.machine.budget), error.node
    kept = sum(
        value.nbytes for value, at in zip(graph.outputs, problem.outputs) if at.medium is Medium.MEMORY
    )
    if kept > problem.machine.results and kept > error.needed / 2:
        return BudgetError(
            f"The results that out_spaces keeps in memory take {format_bytes(kept)}, and the budget is "
            f'{budget}. Send them to "disk". {advice}'
        )
    if node is None:
        return BudgetError(f"The budget of {budget} is too small for any work. {advice}")
    if isinstance(op := operation_of(node), ExternalOp) and op.least_memory() is not None:
        return BudgetError(
            f"The budget of {budget} is too small for {op.label}: with the memory that it "
            f"declares, its step needs {format_bytes(error.needed)}. {advice}"
        )
    if error.chunked:
        return BudgetError(f"The budget of {budget} is too small for {_file_needs(*error.chunked)} {advice}")
    largest = max((*node.inputs, *node.outputs), key=lambda value: value.nbytes)
    what = (
        f"`{node.name}` at {node.source or 'an unknown line'}, on {largest} ({format_bytes(largest.nbytes)}),"
    )
    tiling = tiling_of(node)
    has_whole_axes = any(None in axes for axes in tiling.results) and not (tiling.reduction or tiling.carry)
    if tiling.is_opaque or has_whole_axes or any(factor.kind is Kind.WHOLE for factor in tiling.factors):
        return UnsupportedError(
            f"{what} cannot be cut into tiles that fit in {budget}. {_way_round(node)} {advice}"
        )
    return BudgetError(f"The budget of {budget} is too small: {what} does not fit. {advice}")


def _file_needs(value: Value, location: Location) -> str:
    chunks = location.chunks or ()
    nbytes = math.prod(chunks) * value.dtype.itemsize
    if 16 * nbytes < location.workspace:  # so smaller chunks would not help
        return f"the file that holds {value}: its format's library needs {format_bytes(location.workspace)}."
    return (
        f"the chunks of the file that holds {value}: each has the shape {chunks} ({format_bytes(nbytes)}), "
        "and is decoded or encoded whole. Store the array in smaller chunks, or raise the budget."
    )


def _way_round(node: Node) -> str:
    if node.name in ("eig", "schur", "hessenberg"):
        return (
            "For a symmetric matrix, use eigh. For a few eigenvalues of any other, iterate with products of "
            "matrix and vector, as the power and Arnoldi methods do."
        )
    if node.name == "geqp3" or node.params.get("pivoting"):
        return "Use pivoting=False, or the SVD to find the rank."
    if node.name.startswith(("random_", "rng_")):
        return "Use the default generator, jax.random.key(seed), with jax_threefry_partitionable on."
    if node.name.endswith("callback") or node.name == "debug_print":
        return "Hand it a summary or a slice, or apply a pure_callback to each row with jax.vmap."
    own = ", or give it a rule with outsize.extend.register_tiling_rule" * tiling_of(node).is_opaque
    return f"Apply it to smaller parts with jax.lax.map{own}."
