"""What a host loop does to its arrays between two turns."""

import math

from outsize.external.lanes import read_rows
from outsize.external.shuffles import UFUNCS
from outsize.ir.graph import Value
from outsize.runtime import arrays
from outsize.runtime.arrays import Stored, as_source
from outsize.storage import MemorySource, Source, views
from outsize.storage.blocks import host_dtype, read_block
from outsize.storage.raw import RawSink
from outsize.storage.updating import update_windows

_BYTES_PER_RUN = 80  # of the offsets and lists that say where runs go


def patch(array: RawSink, primitive: str, parts: Stored, corners: Stored, nbytes: int) -> None:
    """Apply what `planner.patching` made of an update, holding about ``nbytes`` at a time."""
    places, values = as_source(corners), as_source(parts)
    if not primitive.startswith("scatter"):
        return arrays.copy(values, array, nbytes, read_block(places, [0], places.shape).tolist())
    each = 3 * values.nbytes // values.shape[0] + _BYTES_PER_RUN * math.prod(values.shape[1:-1])
    count = max(nbytes // each, 1)
    for first in range(0, values.shape[0], count):
        batch = read_rows(places, (), first, count), read_rows(values, (), first, count, array.dtype)
        update_windows(array, *batch, UFUNCS.get(primitive))


def with_rows_kept(source: Source, value: Value, count: int) -> Source:
    """Return a source with the same contents, whose first ``count`` rows are in memory."""
    head, rest = (
        MemorySource(read_rows(source, (), 0, count, value.dtype), source.name),
        source.shape[0] - count,
    )
    parts = [head, views.sliced(source, count, rest)]
    return views.Concatenation(parts, 0, host_dtype(value.dtype)) if rest else head
