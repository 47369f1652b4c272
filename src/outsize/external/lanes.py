"""Reading and writing along one axis of a stored array ``[*lanes, length, *row]``."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from outsize.external.views import Reshaped
from outsize.ir.graph import DType
from outsize.storage import Sink, Source
from outsize.storage.blocks import read_block

Lane = tuple[int, ...]  # an index along each of the leading axes


def lane_at(number: int, lanes: Sequence[int]) -> Lane:
    return tuple(map(int, np.unravel_index(number, lanes)))


def read_rows(source: Source, lane: Lane, first: int, count: int, dtype: DType | None = None) -> np.ndarray:
    """Read ``count`` rows of a lane, or as many as there are."""
    length, *row = source.shape[len(lane) :]
    shape = (max(min(count, length - first), 0), *row)
    return read_block(source, (*lane, first, *[0] * len(row)), (*[1] * len(lane), *shape), dtype).reshape(
        shape
    )


def write_rows(sink: Sink, lane: Lane, first: int, rows: np.ndarray) -> None:
    if len(rows):
        sink.write((*lane, first, *[0] * (rows.ndim - 1)), rows.reshape(*[1] * len(lane), *rows.shape))


def viewed(x: Array, shape: Sequence[int]) -> Array:
    """Reshape the operand of an external operation, with no copy if it is stored already."""
    return x if x.shape == tuple(shape) else Reshaped(tuple(shape))(x)[0]
