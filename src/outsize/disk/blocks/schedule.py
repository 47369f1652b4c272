"""Cutting the arrays of a block operation into blocks, and sorting its work into loops."""

import array
import collections
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outsize.errors import OutsizeError
from outsize.storage.boxes import Shape


class BlockError(OutsizeError, ValueError):
    """A method of a user's operation returned or wrote something that does not fit."""


class Group(NamedTuple):
    """Applications of an operation to blocks of the same shapes, which one loop can run."""

    is_first: bool  # whether each starts its output block, rather than being combined into it
    shapes: tuple[Shape, ...]  # of the output block, and then of the input blocks
    table: np.ndarray  # a row for each application: the indices of those blocks, side by side

    def starts(self, row: Any, edge: int) -> list[list[Any]]:
        """The corner of each block of one row."""
        columns = iter(range(self.table.shape[1]))
        return [[row[next(columns)].astype(int) * edge for _ in shape] for shape in self.shapes]


def choose_edge(shapes: Sequence[Shape], elements: int) -> int:
    """The blocks' length, which is the same along every axis so that any two axes can be paired."""
    edge, longest = 1, max((n for shape in shapes for n in shape), default=1)
    while edge < longest and all(math.prod(min(2 * edge, n) for n in s) <= elements for s in shapes):
        edge *= 2
    return edge


def grid(shape: Shape, edge: int) -> Shape:
    return tuple(-(-n // edge) for n in shape)


def groups(index_map: Callable[[Shape], Any], name: str, shapes: Sequence[Shape], edge: int) -> list[Group]:
    """All the work, in an order that combines each output block's parts as ``index_map`` lists them.

    ``shapes`` has the output's first. The last block along an axis may be short, and has a group of its own.
    """
    grids = [grid(shape, edge) for shape in shapes]
    rows: dict[tuple[int, tuple[Shape, ...]], array.array[int]]
    rows = collections.defaultdict(lambda: array.array("i"))
    counts: collections.Counter[Any] = collections.Counter()
    for out_idx in itertools.product(*map(range, grids[0])):
        phase, previous = -1, None
        for entry in _entries(index_map(out_idx), f"{name}.index_map({out_idx})", grids[1:]):
            indices = [out_idx, *entry]
            blocks = tuple(
                tuple(min(edge, n - i * edge) for i, n in zip(index, shape))
                for index, shape in zip(indices, shapes)
            )
            phase += phase < 1 or blocks != previous
            previous = blocks
            rows[phase, blocks].extend(itertools.chain(*indices))
            counts[phase, blocks] += 1
    return [
        Group(key[0] == 0, key[1], np.array(rows[key], np.int32).reshape(counts[key], sum(map(len, shapes))))
        for key in sorted(rows)
    ]


def is_reused(groups: Sequence[Group], position: int) -> bool:
    """Whether an array has a block in several applications. The output is at ``position`` 0."""
    if not groups:
        return False
    ranks = [len(shape) for shape in groups[0].shapes]
    columns = slice(sum(ranks[:position]), sum(ranks[: position + 1]))
    indices = np.concatenate([group.table[:, columns] for group in groups])
    return len(np.unique(indices, axis=0)) < len(indices)


def _entries(returned: Any, call: str, grids: Sequence[Shape]) -> list[list[Shape]]:
    try:
        entries = [[tuple(map(operator.index, index)) for index in entry] for entry in returned]
    except TypeError:
        entries = None
    if entries is None or any(len(entry) != len(grids) for entry in entries):
        example = [tuple((0,) * len(counts) for counts in grids)]
        raise BlockError(
            f"{call} returned {returned!r}. Return a list of tuples, each with one block index for each of "
            f"the {len(grids)} inputs, such as {example}."
        )
    for entry in entries:
        for position, (index, counts) in enumerate(zip(entry, grids)):
            if len(index) != len(counts) or not all(0 <= i < n for i, n in zip(index, counts)):
                raise BlockError(
                    f"{call} names the block {index} of input {position}, whose grid of blocks is {counts}. "
                    f"Keep within self.grids[{position}]."
                )
    return entries
