"""Reading HDF5 and NetCDF-4."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from outsize.storage import boxes, cf
from outsize.storage.base import Source
from outsize.storage.boxes import Shape
from outsize.storage.chunked import ChunkedSource, Decoder
from outsize.storage.contents import (
    MAX_DEPTH,
    MAX_MEMBERS,
    Contents,
    NotNumeric,
    Options,
    damaged,
    describe,
    optional,
    require_numeric,
    text_items,
)
from outsize.storage.files import File, resolve
from outsize.storage.formats.hdf5.backing import backing_files
from outsize.storage.formats.hdf5.library import OPEN_FILE, load_h5py, opened
from outsize.storage.raw import Placement, RawSource

_DEFLATE, _SHUFFLE, _FLETCHER32 = 1, 2, 3
_SMALL_CHUNK = 16 * 1024  # below this, Python's time for each chunk outweighs inflating in parallel
_PIECE = 32 * 1024
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"  # NetCDF-4's prefix for a variable that shares its name with a dimension


def read_contents(file: File, options: Options) -> Contents:
    with opened(file, file.path) as root:
        key = options.key or ""
        direct = key and isinstance(root.get(key), load_h5py().Dataset) and not _is_dimension(root[key])
        paths = {key: key} if direct else dict(list_datasets(root, file.path))
        metadata = text_items({name: _attribute(root, name) for name in root.attrs})

    def open_member(key: str) -> Source:
        with opened(file, describe(file.path, key)) as root:
            dataset = root[paths[key]]
            linked = dataset.file != root
            holder = File.snapshot(resolve(dataset.file.filename)) if linked else file
            return open_dataset(holder, dataset, describe(file.path, key), options)

    return Contents({key: functools.partial(open_member, key) for key in paths}, metadata)


def _attribute(node: Any, name: str) -> Any:
    with contextlib.suppress(OSError, TypeError):  # a type that NumPy lacks
        return node.attrs.get(name)


def _is_dimension(dataset: Any) -> bool:
    label = _attribute(dataset, "NAME")
    return isinstance(label, bytes) and label.startswith(_BARE_DIMENSION)


def list_datasets(root: Any, name: object) -> Iterator[tuple[str, str]]:
    """The key and the path of each dataset under a group. Links are followed, but not in circles."""
    h5py, count = load_h5py(), 0
    pending: list[tuple[str, tuple[Any, ...]]] = [("", (root,))]
    while pending:
        prefix, lineage = pending.pop()
        for member in lineage[-1]:
            count += 1
            if len(lineage) > MAX_DEPTH or count > MAX_MEMBERS:
                raise damaged(name, f"it has over {MAX_MEMBERS} members or {MAX_DEPTH} levels of groups")
            hard = isinstance(lineage[-1].get(member, getlink=True), h5py.HardLink)
            node = lineage[-1][member] if hard else lineage[-1].get(member)  # other links may dangle
            if isinstance(node, h5py.Dataset) and not _is_dimension(node):
                yield prefix + member.removeprefix(_RENAMED), prefix + member
            elif isinstance(node, h5py.Group) and node not in lineage:
                pending.append((f"{prefix}{member}/", (*lineage, node)))


def open_dataset(file: File, dataset: Any, name: str, options: Options) -> Source:
    dtype = numeric_dtype(dataset, name)
    # A type with unusual padding or precision shows in NumPy as the nearest usual one.
    plain = dataset.id.get_type() == load_h5py().h5t.py_create(dataset.dtype, logical=True)
    offset = dataset.id.get_offset()
    stored: Source
    if plain and offset is not None and 0 < dataset.id.get_storage_size() == dataset.nbytes:
        stored = RawSource(file, Placement.dense(offset, dataset.shape, dtype), name)
    else:
        stored = _Dataset(file, dataset, dtype, name, plain)
    return decode(stored, dataset, options)


def numeric_dtype(dataset: Any, name: str) -> np.dtype:
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise NotNumeric(f"{name} has a type that NumPy lacks. Store it as numbers.") from error
    require_numeric(dtype, name)
    if dataset.shape is None:
        raise NotNumeric(f"{name} has a null dataspace, and so no values. Open another dataset.")
    return np.dtype(dtype.str)  # without the names of an enumeration


def decode(stored: Source, dataset: Any, options: Options) -> Source:
    if not options.decode:
        return stored
    return cf.decode(stored, {key: dataset.attrs[key] for key in cf.ATTRIBUTES if key in dataset.attrs})


class _Dataset(ChunkedSource):
    def __init__(self, file: File, dataset: Any, dtype: np.dtype, name: str, plain: bool) -> None:
        super().__init__(dataset.shape, dtype, dataset.chunks, name)
        self.file, self.path, self.inner_path = file, file.path, dataset.name
        self.chunks, self.stored_dtype = dataset.chunks, dtype
        properties = dataset.id.get_create_plist()
        self.filters = [properties.get_filter(k)[0] for k in range(properties.get_nfilters())]
        self.inflates = (
            plain
            and [code for code in self.filters if code != _FLETCHER32] in ([_DEFLATE], [_SHUFFLE, _DEFLATE])
            and boxes.count_bytes(self.chunks, dtype) >= _SMALL_CHUNK
        )
        cells = 2 * boxes.count_bytes(self.cell, dtype) if self.inflates else self.layout.workspace
        self.layout = dataclasses.replace(self.layout, workspace=cells + OPEN_FILE)
        self.others = backing_files(dataset, file.path, name)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        with opened(self.file, self.name) as root:
            for code in self.filters:
                if not load_h5py().h5z.filter_avail(code):
                    optional("hdf5plugin", f"{self.name}, with its HDF5 filter {code},")
            yield functools.partial(self._decode, root[self.inner_path])
        for other in self.others:
            other.check()

    def _decode(self, dataset: Any, start: Shape, size: Shape) -> np.ndarray:
        if not self.inflates:
            return np.asarray(dataset[boxes.slices(start, size)])
        values = np.empty(size, self.stored_dtype)
        for corner, place in boxes.cut(start, size, self.chunks):
            inside = [first % chunk for first, chunk in zip(corner, self.chunks)]
            planes = self._inflate(dataset, tuple(first - skip for first, skip in zip(corner, inside)))
            part = values[place]
            if planes is None:  # absent, unfiltered or corrupt: the library knows which
                part[...] = dataset[boxes.slices(corner, part.shape)]
            elif _SHUFFLE in self.filters:
                for k, plane in enumerate(planes.reshape(len(planes), *self.chunks)):
                    part[..., None].view(np.uint8)[..., k] = plane[boxes.slices(inside, part.shape)]
            else:
                part[...] = planes.view(part.dtype).reshape(self.chunks)[boxes.slices(inside, part.shape)]
        return values

    def _inflate(self, dataset: Any, origin: Shape) -> np.ndarray | None:
        """The bytes of a chunk; if they are shuffled, with an axis in front for the bytes of a value."""
        size, itemsize = boxes.count_bytes(self.chunks, self.dtype), self.dtype.itemsize
        # Deflate has a checksum of its own, so Fletcher's is only stepped over.
        before_deflate = self.filters[: self.filters.index(_DEFLATE)]
        length = size + 4 * (_FLETCHER32 in before_deflate)
        try:
            skipped, data = dataset.id.read_direct_chunk(origin)
            inflated = _inflate_exactly(data, length)
        except (OSError, RuntimeError, ValueError, MemoryError, zlib.error):
            return None
        if skipped or inflated is None:
            return None
        if _SHUFFLE not in before_deflate:
            return inflated[:size]
        shuffled = length - length % itemsize if before_deflate[0] == _FLETCHER32 else size
        return inflated[:shuffled].reshape(itemsize, -1)[:, : size // itemsize]

    def check(self) -> None:
        for file in (self.file, *self.others):
            file.check()

    def identity(self) -> Hashable:
        return str(self.path), self.inner_path, *(file.stamp for file in (self.file, *self.others))


def _inflate_exactly(data: bytes, length: int) -> np.ndarray | None:
    """None if the stream has another length. It goes in pieces, since zlib holds its output twice."""
    inflater, inflated, consumed, filled = zlib.decompressobj(), np.empty(length, np.uint8), 0, 0
    while not inflater.eof:
        given = data[consumed : consumed + _PIECE]
        piece = inflater.decompress(given, _PIECE)
        if not (given or piece) or filled + len(piece) > length:
            return None
        inflated[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        consumed, filled = consumed + len(given) - len(inflater.unconsumed_tail), filled + len(piece)
    return inflated if filled == length else None
