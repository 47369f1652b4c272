"""The stages of an algorithm on matrices, and their cost, from one description."""

import abc
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from outsize.external.base import ExternalOp, Repeat, Stage, Traffic
from outsize.external.linalg.matrix import Matrix, count_blocks
from outsize.ir.graph import Value
from outsize.machine import SEEK
from outsize.storage import Sink, Source


class Use(NamedTuple):
    """A matrix that the tasks of a stage are given, and how many times over they read and write it in all."""

    matrix: Matrix
    reads: float = 0
    writes: float = 0
    width: int | None = None  # of the tiles, along the array's last axis, if they do not span it


class Algorithm:
    """Collects the stages for one matrix of a batch. The operands and the results take the first slots."""

    def __init__(self, values: Sequence[Value], batch: tuple[int, ...], memory: int) -> None:
        self.values, self.memory = list(values), memory
        self.stages: list[Stage] = []
        self.read: Counter[int] = Counter()  # bytes, by slot
        self.written: Counter[int] = Counter()
        self.arrays: list[Matrix] = []
        for slot, value in enumerate(values):
            rows, columns = (1, *value.shape[len(batch) :])[-2:]
            self.arrays.append(Matrix(slot, value.dtype, range(rows), range(columns), batch))

    def temporary(self, rows: int, columns: int, dtype: np.dtype, height: int) -> Matrix:
        height = max(min(height, rows), 1)
        self.values.append(Value([count_blocks(rows, height), columns, height], dtype))
        return Matrix(len(self.values) - 1, dtype, range(rows), range(columns), height=height)

    def add(self, task: Callable[..., None], count: int, *uses: Use, **parameters: object) -> None:
        """Add a stage of the calls ``task(number, *matrices, **parameters)``."""
        if not count:
            return
        for use in uses:
            nbytes = use.matrix.size * use.matrix.dtype.itemsize
            self.read[use.matrix.slot] += int(use.reads * nbytes * self.waste(use))
            self.written[use.matrix.slot] += int(use.writes * nbytes)
        reads = sorted({use.matrix.slot for use in uses if use.reads})
        writes = sorted({use.matrix.slot for use in uses if use.writes})
        matrices = [use.matrix for use in uses]
        run = functools.partial(_run, functools.partial(task, **parameters), matrices, reads, writes)
        sources, sinks = ([self.values[i] for i in slots] for slots in (reads, writes))
        self.stages.append(Stage(run, count, sources, sinks))

    def waste(self, use: Use) -> float:
        """Return the bytes read for each that is wanted. Short gaps between a tile's rows go with them."""
        row = self.values[use.matrix.slot].shape[-1]
        if use.matrix.height or not use.width or (row - use.width) * use.matrix.dtype.itemsize > SEEK:
            return 1
        return count_blocks(row, use.width)

    def iterate(
        self,
        body: Callable[..., Sequence[Matrix]],
        start: Sequence[Matrix],
        test: Callable[[Matrix], bool],
        expected: int,
    ) -> Sequence[Matrix]:
        """Repeat the stages that ``body(*start)`` adds, on the temporary matrices that it returns.

        The last of them is all that the last stage writes, and the iteration goes on while it passes
        ``test``. The forecast is for ``expected`` iterations.
        """
        first, before = len(self.stages), (self.read.copy(), self.written.copy())
        ends = body(*start)
        for moved, earlier in zip((self.read, self.written), before):
            moved.update({slot: (expected - 1) * nbytes for slot, nbytes in (moved - earlier).items()})
        carried = [
            (self.values[new.slot], self.values[old.slot]) for new, old in zip(ends, start, strict=True)
        ]
        repeat = Repeat(
            len(self.stages) - first, lambda done: test(replace(ends[-1], source=done[0])), carried
        )
        self.stages[-1] = self.stages[-1]._replace(repeat=repeat)
        return ends

    def scratch_peak(self) -> int:
        change, temporaries = [0] * (len(self.stages) + 1), set(self.values[len(self.arrays) :])
        uses = [(v, i) for i, stage in enumerate(self.stages) for v in (*stage.reads, *stage.writes)]
        firsts, lasts = dict(reversed(uses)), dict(uses)
        for value in temporaries.intersection(firsts):
            change[firsts[value]] += value.nbytes
            change[lasts[value] + 1] -= value.nbytes
        return int(np.cumsum(change).max())


def _run(
    task: Callable[..., None],
    matrices: Sequence[Matrix],
    reads: Sequence[int],
    writes: Sequence[int],
    number: int,
    sources: Sequence[Source],
    sinks: Sequence[Sink],
) -> None:
    readable, writable = dict(zip(reads, sources)), dict(zip(writes, sinks))
    with np.errstate(all="ignore"):  # as in JAX, infinities and NaNs are values like any other
        task(number, *(replace(x, source=readable.get(x.slot), sink=writable.get(x.slot)) for x in matrices))


class MatrixOp(ExternalOp):
    """An external operation on each matrix of a batch in turn."""

    def batch_shape(self, operands: Sequence[Value]) -> tuple[int, ...]:
        return operands[0].shape[:-2]

    @abc.abstractmethod
    def describe(self, algorithm: Algorithm) -> None:
        """Add the stages that compute the results. ``algorithm.arrays`` has the operands and then those."""

    def _algorithm(self, values: Sequence[Value], batch: tuple[int, ...], memory: int) -> Algorithm:
        algorithm = Algorithm(values, batch, memory)
        self.describe(algorithm)
        return algorithm

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        shape = self.batch_shape(operands)
        one, count = self._algorithm([*operands, *results], (0,) * len(shape), memory), math.prod(shape)
        temporaries = range(len(one.arrays), len(one.values))
        read, written = (count * sum(moved[i] for i in temporaries) for moved in (one.read, one.written))
        reads = [count * one.read[i] for i in range(len(operands))]
        return Traffic(reads, written, one.scratch_peak(), read - written)

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        batches = np.ndindex(self.batch_shape(operands))
        return [s for batch in batches for s in self._algorithm([*operands, *results], batch, memory).stages]
