"""The steps that move stored arrays without a kernel. What describes one can be pickled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outsize.planning.plan import Step
from outsize.running import arrays
from outsize.running.rows import Rows
from outsize.running.sorting import sort_rows
from outsize.storage import Sink, Source
from outsize.tiling import stored

Scratcher = Callable[[Sequence[int], Any], Any]  # from a shape and a dtype to a temporary array
Job = Callable[[Sequence[Source], Sequence[Sink], Scratcher], None]


def job_of(step: Step) -> Job:
    (node,) = step.nodes
    params = node.params
    if node.primitive is stored.sort_rows_p:
        return functools.partial(_sort, params["keys"], stored.sort_batch(node, step.memory))
    scatter = params["scatter"] if node.primitive is stored.put_rows_p else None
    return functools.partial(_move_rows, params["lengths"], stored.row_batch(node, step.memory), scatter)


def copying(nbytes: int, start: Sequence[int] | None) -> Job:
    return functools.partial(_copy, nbytes, start)


def perform(
    job: Job,
    sources: Sequence[Source],
    sinks: Sequence[Sink],
    scratch: Scratcher,
    on_write: Callable[[int], None],
) -> None:
    """Do a job, telling ``on_write`` the bytes of each write."""
    watched: list[Any] = [_Watched(sink, on_write) for sink in sinks]
    job(sources, watched, lambda shape, dtype: _Watched(scratch(shape, dtype), on_write))


def _sort(
    keys: int, batch: int, sources: Sequence[Source], sinks: Sequence[Sink], scratch: Scratcher
) -> None:
    sort_rows(sources, sinks, keys, batch, scratch)


def _move_rows(
    lengths: Sequence[int],
    batch: int,
    scatter: str | None,
    sources: Sequence[Source],
    sinks: Sequence[Sink],
    scratch: Scratcher,
) -> None:
    rows = Rows(sources[0], sources[-len(lengths) :], lengths, batch, scratch)
    if scatter:
        rows.put(sources[1], scatter, sinks[0])
    else:
        rows.take(sinks[0])


def _copy(nbytes: int, start: Any, sources: Sequence[Source], sinks: Sequence[Sink], _: Scratcher) -> None:
    arrays.copy(sources[0], sinks[0], nbytes, start)


class _Watched:
    def __init__(self, array: Any, on_write: Callable[[int], None]) -> None:
        self._array, self._on_write = array, on_write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)

    def write(self, start: Sequence[int], block: np.ndarray) -> None:
        self._array.write(start, block)
        self._on_write(block.nbytes)
