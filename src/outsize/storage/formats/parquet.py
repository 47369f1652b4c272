"""The columns of a Parquet file, through pyarrow."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, cf
from outsize.storage.base import Index, Source
from outsize.storage.boxes import Shape, Slices
from outsize.storage.chunked import CELL, Decoder
from outsize.storage.contents import Contents, NotNumeric, Options, describe, optional, parsing
from outsize.storage.files import File
from outsize.storage.unpacked import StreamableSource

_PAGE = 2**20  # what pyarrow holds of a column, twice, whatever is asked of it


def _arrow() -> Any:
    optional("pyarrow.parquet", "Parquet")
    return optional("pyarrow", "Parquet")


def read_contents(file: File, options: Options) -> Contents:
    with parsing(file.path), _arrow().parquet.ParquetFile(file.path) as table:
        metadata, columns = table.metadata, list(_leaves(table.schema_arrow))
    return Contents(
        {"/".join(path): functools.partial(_open, file, metadata, path, kind) for path, kind in columns}
    )


def _leaves(fields: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for field in fields:
        if _arrow().types.is_struct(field.type):
            yield from _leaves(field.type, (*path, field.name))
        else:
            yield (*path, field.name), field.type


def _is_list(kind: Any) -> bool:
    types = _arrow().types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _open(file: File, metadata: Any, path: tuple[str, ...], kind: Any) -> Source:
    name, types, dotted = describe(file.path, "/".join(path)), _arrow().types, ".".join(path)
    number = kind.value_type if _is_list(kind) or types.is_dictionary(kind) else kind
    if not (types.is_integer(number) or types.is_floating(number) or types.is_boolean(number)):
        raise NotNumeric(f"{name} holds {kind}, which JAX cannot compute on. Store it as numbers.")
    with parsing(name):
        stored = [column.path for column in map(metadata.schema.column, range(metadata.num_columns))]
        place = next(
            k
            for k, own in enumerate(stored)
            if own == dotted or (_is_list(kind) and own.startswith(f"{dotted}."))
        )
        groups = [metadata.row_group(k) for k in range(metadata.num_row_groups)]
        parts = [group.column(place) for group in groups]
        has_nulls = any(part.statistics and part.statistics.null_count for part in parts)
    dtype, shape = _arrow().array([], number).to_numpy(zero_copy_only=False).dtype, [metadata.num_rows]
    if _is_list(kind):
        width, rest = divmod(sum(part.num_values for part in parts), max(metadata.num_rows, 1))
        if rest and not types.is_fixed_size_list(kind):
            raise NotNumeric(f"{name} holds lists of different lengths. Pad them to one.")
        shape.append(getattr(kind, "list_size", width))
    dtype = cf.with_nan(dtype) if has_nulls and dtype.kind != "f" else dtype
    return _Column(file, metadata, dotted, [group.num_rows for group in groups], shape, dtype, name)


class _Column(StreamableSource):
    """A row group is the unit of decoding, and they need not be of one length."""

    def __init__(
        self,
        file: File,
        metadata: Any,
        column: str,
        lengths: list[int],
        shape: Index,
        dtype: np.dtype,
        name: str,
    ) -> None:
        super().__init__(shape, dtype, [max(1, *lengths, 1), *(max(n, 1) for n in shape[1:])], name, 0)
        self.file, self.path, self.footer, self.column = file, file.path, metadata, column
        self.edges = np.array([0, *itertools.accumulate(lengths)])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        options = {
            "metadata": self.footer,
            "pre_buffer": False,
            "buffer_size": _PAGE,
            "page_checksum_verification": True,
        }
        with (
            self.file.opened(),
            parsing(self.name),
            _arrow().parquet.ParquetFile(self.path, **options) as table,
        ):
            yield table

    def _batches(self, table: Any, groups: range) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a few rows at a time, since pyarrow's copies of a row group would take several times more."""
        first, rows = (
            int(self.edges[groups.start]),
            max(1, CELL // boxes.count_bytes(self.cell[1:], self.dtype)),
        )
        for batch in table.iter_batches(rows, groups, [self.column], use_threads=False):
            yield first, self._numbers(batch.column(0))
            first += len(batch)

    def _numbers(self, values: Any) -> np.ndarray:
        arrow, rows = _arrow(), len(values)
        while arrow.types.is_struct(values.type):
            values = values.flatten()[0]
        if _is_list(values.type):
            lengths = values.value_lengths()
            if values.null_count or (np.asarray(lengths) != self.shape[1]).any():
                raise StorageError(
                    f"{self.name} holds lists of different lengths, or null ones. Pad them to one."
                )
            values = values.flatten()
        if values.null_count and self.dtype.kind != "f":
            raise StorageError(
                f"{self.name} has nulls that its statistics do not tell of. Store it as floats."
            )
        try:
            values = values.cast(arrow.from_numpy_dtype(self.dtype))
        except arrow.ArrowInvalid:
            raise StorageError(
                f"{self.name} has nulls, and integers that no float holds. Fill the nulls."
            ) from None
        return values.to_numpy(zero_copy_only=False).reshape(rows, *self.shape[1:])

    def pieces(self) -> Iterator[tuple[Shape, np.ndarray]]:
        with self._opened() as table:
            for first, values in self._batches(table, range(len(self.edges) - 1)):
                yield (first, *[0] * (values.ndim - 1)), values

    def _cells(self, start: Index, size: Index) -> Iterator[tuple[Shape, Slices]]:
        cuts = np.unique(self.edges.clip(start[0], start[0] + size[0])).tolist()
        for low, high in itertools.pairwise(cuts if all(size) else []):
            yield (
                (low, *start[1:]),
                boxes.slices([low - start[0], *[0] * len(size[1:])], [high - low, *size[1:]]),
            )

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        with self._opened() as table:
            yield functools.partial(self._decode, table)

    def _decode(self, table: Any, start: Shape, size: Shape) -> np.ndarray:
        low, high, out = start[0], start[0] + size[0], np.empty(size, self.dtype)
        groups = range(np.searchsorted(self.edges, low, "right") - 1, np.searchsorted(self.edges, high))
        for first, values in self._batches(table, groups):
            part = values[max(low - first, 0) : high - first]
            out[max(first - low, 0) :][: len(part)] = part[(slice(None), *boxes.slices(start[1:], size[1:]))]
            if first + len(values) >= high:
                break
        return out

    def check(self) -> None:
        self.file.check()

    def identity(self) -> Hashable:
        return self.name, self.file.stamp
