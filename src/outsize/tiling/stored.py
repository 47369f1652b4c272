"""Primitives that work on stored arrays rather than on tiles. Only expansions produce them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax.core import ShapedArray
from jax.extend.core import Primitive

from outsize.program.graph import Node


def primitive(name: str, result_types: Callable[..., Any], *, several: bool = False) -> Primitive:
    """A primitive that is traced but never lowered."""
    made = Primitive(name)
    made.multiple_results = several
    made.def_abstract_eval(result_types)
    return made


class Traffic(NamedTuple):
    """The I/O of a routine, in bytes."""

    operands: list[int]  # read from each
    scratch: int = 0  # written to temporary files and read back
    scratch_peak: int = 0


def _joined_type(*parts: Any, axis: int) -> ShapedArray:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return ShapedArray(tuple(shape), parts[0].dtype)


def _taken_type(table: Any, *coordinates: Any, lengths: tuple[int, ...]) -> ShapedArray:
    return ShapedArray((*coordinates[0].shape, *table.shape[1:]), table.dtype)


# A copy that is always stored, so that its users run in later passes.
store_p = primitive("store", lambda x: x)
# A copy that gives a result of the program an array of its own.
result_p = primitive("result", lambda x: x)
reshaped_p = primitive("reshaped", lambda x, *, shape: ShapedArray(shape, x.dtype))
joined_p = primitive("joined", _joined_type)
# Rows are named by coordinates in a grid of ``lengths``, since their flat number may overflow.
take_rows_p = primitive("take_rows", _taken_type)
put_rows_p = primitive("put_rows", lambda table, *_, **params: table)
sort_rows_p = primitive("sort_rows", lambda *operands, keys: operands, several=True)

VIEWS = frozenset({reshaped_p, joined_p})
ROUTINES = frozenset({take_rows_p, put_rows_p, sort_rows_p})
MERGE_WAYS = 32


def sort_batch(node: Node, memory: int) -> int:
    """How many records an external sort handles at once."""
    record = sum(value.dtype.itemsize for value in node.inputs)
    return max(min(memory // (3 * record + 8 * node.params["keys"] + 32), 2**22), 2 * MERGE_WAYS)


def row_batch(node: Node, memory: int) -> int:
    """How many rows a lookup or an update handles at once."""
    table = node.inputs[0]
    row = table.size // table.shape[0] * max(table.dtype.itemsize, 4)
    return max(min(memory // (4 * row + 96), 2**26 // row), 1)


def traffic(node: Node, memory: int) -> Traffic:
    """What a routine reads and writes besides its results, at most."""
    sizes = [value.nbytes for value in node.inputs]
    if node.primitive is sort_rows_p:
        length = node.inputs[0].shape[-1]
        runs, merges = -(-length // sort_batch(node, memory)), 0
        while runs > 1:
            runs, merges = -(-runs // MERGE_WAYS), merges + 1
        lane = length * sum(value.dtype.itemsize for value in node.inputs)
        return Traffic(sizes, merges * sum(sizes), min(merges, 2) * lane)
    count = node.inputs[1].shape[0]
    if node.primitive is put_rows_p:
        scratch = sizes[1] + 8 * count
        return Traffic([*sizes[:2], *(2 * size for size in sizes[2:])], scratch, scratch)
    taken = node.outputs[0].nbytes
    if count <= row_batch(node, memory):
        return Traffic([min(sizes[0], taken), *sizes[1:]])
    scratch = taken + 24 * count
    return Traffic([min(sizes[0], taken), *(2 * size for size in sizes[1:])], scratch, scratch)
