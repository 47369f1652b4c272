"""A counting sort on disk, shared among tasks.

Each task counts the buckets of its own range of records. One then turns those counts into cursors, from which
each task writes its records. So a bucket keeps the order of the records, however many tasks there are.
"""

from collections.abc import Iterator

import numpy as np

from outsize.external.lanes import read_rows, write_rows
from outsize.storage import Sink, Source

MOST_PARTS = 1024  # of one stage on a cluster; each has a row of counts


def count_parts(wanted: int, length: int, batch: int) -> int:
    return max(min(wanted, -(-length // batch)), 1)


def share_of(task: int, parts: int, length: int, batch: int = 1) -> range:
    """Return where each of a task's batches starts.

    >>> [list(share_of(task, 2, 45, 10)) for task in range(2)]
    [[0, 10], [20, 30, 40]]
    """
    batches = -(-length // batch)
    return range(task * batches // parts * batch, (task + 1) * batches // parts * batch, batch)


def rows_of(table: Source) -> Iterator[np.ndarray]:
    return (read_rows(table, (), part, 1)[0] for part in range(table.shape[0]))


def write_cursors(counts: Source, cursors: Sink) -> np.ndarray:
    """Write where each task's records of each bucket go, and return the sum of the tasks' counts.

    ``counts`` may have further columns, beyond those of the buckets.
    """
    totals, buckets = sum(rows_of(counts), np.zeros(counts.shape[1], np.int64)), cursors.shape[1]
    starts = totals[:buckets].cumsum() - totals[:buckets]
    for part, row in enumerate(rows_of(counts)):
        write_rows(cursors, (), part, starts[None])
        starts += row[:buckets]
    return totals
