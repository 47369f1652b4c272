"""Reading HDF5 and NetCDF-4."""

import contextlib
import dataclasses
import functools
import itertools
import posixpath
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from outsize.storage import boxes, cf, records, sparse, trees
from outsize.storage.base import Source
from outsize.storage.boxes import Shape
from outsize.storage.chunked import ChunkedSource, Decoder
from outsize.storage.contents import (
    MAX_DEPTH,
    MAX_MEMBERS,
    Contents,
    Labels,
    LeftOut,
    NotNumeric,
    Options,
    damaged,
    describe,
    optional,
    require_numeric,
    text_items,
)
from outsize.storage.files import File, resolve
from outsize.storage.formats.hdf5 import virtual
from outsize.storage.formats.hdf5.backing import backing_files, descriptors_for, source_dataset
from outsize.storage.formats.hdf5.library import OPEN_FILE, load_h5py, opened
from outsize.storage.formats.hdf5.remote import ChunkIndex
from outsize.storage.raw import Placement
from outsize.storage.remote.filesystems import RemoteFile, RemoteStream
from outsize.storage.remote.ranges import AnyFile, plain_source

_DEFLATE, _SHUFFLE, _FLETCHER32 = 1, 2, 3
_COMPOUND, _ARRAY = 6, 10  # classes of types
_SMALL_CHUNK = 16 * 1024  # below this, Python's time for each chunk outweighs inflating in parallel
_PIECE = 32 * 1024
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"  # NetCDF-4's prefix for a variable that shares its name with a dimension


def read_contents(file: AnyFile, options: Options) -> Contents:
    with opened(file, file.path) as root:
        key = options.key or ""
        direct = key and isinstance(root.get(key), load_h5py().Dataset) and not _is_dimension(root[key])
        paths = {key: key} if direct else dict(list_datasets(root, file.path))
        fields = {
            "/".join((key, *field)): (path, field)
            for key, path in paths.items()
            for field in _fields(root.get(path))
        }
        metadata = text_items({name: _attribute(root, name) for name in root.attrs})
        if trees.VARIABLE in root.attrs:  # NetCDF has text as bytes
            metadata[trees.VARIABLE] = cf.text(root.attrs[trees.VARIABLE])
        metadata |= sparse.in_anndata(paths, lambda group: root[group].attrs)

    def open_member(key: str) -> Source:
        with opened(file, describe(file.path, key)) as root:
            dataset = follow_link(root, fields[key][0], describe(file.path, key))
            linked = dataset.file != root
            if isinstance(file, RemoteFile):
                _require_inside(root, fields[key][0], describe(file.path, key))
            holder = File.snapshot(resolve(dataset.file.filename)) if linked else file
            return open_dataset(holder, dataset, describe(file.path, key), options, fields[key][1])

    def load(key: str) -> np.ndarray:
        with opened(file, describe(file.path, key)) as root:
            return cf.strings(np.asarray(root[paths[key]][()]))

    def label(key: str) -> Labels:
        with opened(file, describe(file.path, key)) as root:
            return labels_of(root.get(paths[key]), functools.partial(load, key))

    return Contents(
        {key: functools.partial(open_member, key) for key in fields},
        metadata,
        {key: functools.partial(label, key) for key in paths},
    )


def _require_inside(root: Any, path: str, name: str) -> None:
    """Refuse what a remote file takes from others, which the library would look for in the same file."""
    dataset, steps = root[path], itertools.accumulate(path.split("/"), posixpath.join)
    is_linked = any(isinstance(root.get(step, getlink=True), load_h5py().ExternalLink) for step in steps)
    if is_linked or dataset.file != root or dataset.is_virtual or dataset.external:
        raise LeftOut(f"{name} takes its values from other files. Open those, or download them all.")


def _fields(dataset: Any) -> list[records.Path]:
    with contextlib.suppress(
        AttributeError, TypeError, ValueError
    ):  # a broken link, or a type that NumPy lacks
        return list(records.field_paths(dataset.dtype))
    return [()]


def follow_link(group: Any, path: str, name: str) -> Any:
    if (node := group.get(path)) is None:
        link = group.get(path, getlink=True)
        place = f" in {link.filename}" if hasattr(link, "filename") else ""
        raise LeftOut(f"{name} is a link to {link.path!r}{place}, which cannot be opened. Restore it.")
    return node


def labels_of(dataset: Any, load_text: Callable[[], np.ndarray]) -> Labels:
    """Read the names of a dataset's axes from its dimension scales, which NetCDF-4 is built on."""
    if dataset is None or dataset.shape is None:
        return Labels()
    dims: list[str | None] = []
    for axis, dim in enumerate(dataset.dims):
        scale = dataset if axis == 0 and dataset.is_scale else None
        with contextlib.suppress(
            RuntimeError, OSError, KeyError
        ):  # a reference that was copied from elsewhere
            scale = dim[0] if scale is None and len(dim) else scale
        dims.append(posixpath.basename(scale.name or "") if scale is not None else dim.label or None)
    unlimited = [dim for dim, most in zip(dims, dataset.maxshape) if most is None]
    is_text = dataset.id.get_type().get_class() == load_h5py().h5t.STRING
    return Labels(
        tuple(dims), dataset.shape, _cf_attributes(dataset), unlimited, load_text if is_text else None
    )


def _cf_attributes(dataset: Any) -> dict[str, Any]:
    present = (key for key in cf.ATTRIBUTES + cf.MEANING if key in dataset.attrs)
    return cf.plain({key: _attribute(dataset, key) for key in present})


def _attribute(node: Any, name: str) -> Any:
    with contextlib.suppress(OSError, TypeError):  # a type that NumPy lacks
        return node.attrs.get(name)


def _is_dimension(dataset: Any) -> bool:
    label = _attribute(dataset, "NAME")
    return isinstance(label, bytes) and label.startswith(_BARE_DIMENSION)


def list_datasets(root: Any, name: object) -> Iterator[tuple[str, str]]:
    """List the key and the path of each dataset, and each broken link, under a group, but not in circles."""
    h5py, count = load_h5py(), 0
    pending: list[tuple[str, tuple[Any, ...]]] = [("", (root,))]
    while pending:
        prefix, lineage = pending.pop()
        for member in lineage[-1]:
            count += 1
            if len(lineage) > MAX_DEPTH or count > MAX_MEMBERS:
                raise damaged(name, f"it has over {MAX_MEMBERS} members or {MAX_DEPTH} levels of groups")
            if isinstance(member, bytes):  # h5py gives a name so if it is not UTF-8
                warnings.warn(f"Left out of {name}: {member!r}, whose name is not UTF-8.", stacklevel=1)
                continue
            hard = isinstance(lineage[-1].get(member, getlink=True), h5py.HardLink)
            node = lineage[-1][member] if hard else lineage[-1].get(member)  # other links may dangle
            if node is None or (isinstance(node, h5py.Dataset) and not _is_dimension(node)):
                yield prefix + member.removeprefix(_RENAMED), prefix + member
            elif isinstance(node, h5py.Group) and node not in lineage:
                pending.append((f"{prefix}{member}/", (*lineage, node)))


def open_dataset(
    file: AnyFile, dataset: Any, name: str, options: Options, field: records.Path = ()
) -> Source:
    if dataset.shape is not None and dataset.id.get_type().get_class() in (_COMPOUND, _ARRAY):
        with contextlib.suppress(TypeError, ValueError):  # a type that NumPy lacks, which is named below
            if records.is_record(dataset.dtype):
                return records.Field(_chunked(file, dataset, dataset.dtype, name, False), field, name)
    return decode(_open_stored(file, dataset, name, {}), dataset, options)


def _open_stored(file: AnyFile, dataset: Any, name: str, parts: dict[Hashable, Source | None]) -> Source:
    """Open a dataset's stored numbers. ``parts`` has virtual datasets' sources, or None while they open."""

    def open_part(path: Path, file_name: str, key: str) -> Source:
        entry = resolve(path), file_name, key
        if entry not in parts:
            parts[entry] = None
            with source_dataset(file_name, key, path, name) as (holder, source):
                parts[entry] = _open_stored(holder, source, describe(holder.path, key), parts)
        if (part := parts[entry]) is None:
            raise damaged(name, "it is a virtual dataset that takes its values from itself")
        return part

    dtype = numeric_dtype(dataset, name)
    if dataset.is_virtual and isinstance(file, File):
        followed = virtual.follow(file, dataset, dtype, name, functools.partial(open_part, file.path))
        if followed:
            return followed
    # A type with unusual padding or precision shows in NumPy as the nearest usual one.
    plain = dataset.id.get_type() == load_h5py().h5t.py_create(dataset.dtype, logical=True)
    offset = dataset.id.get_offset()
    if plain and offset is not None and 0 < dataset.id.get_storage_size() == dataset.nbytes:
        return plain_source(file, Placement.dense(offset, dataset.shape, dtype), name)
    return _chunked(file, dataset, dtype, name, plain)


def _chunked(file: AnyFile, dataset: Any, dtype: np.dtype, name: str, plain: bool) -> ChunkedSource:
    return (_Dataset if isinstance(file, File) else _RemoteDataset)(file, dataset, dtype, name, plain)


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
    return cf.decode(stored, _cf_attributes(dataset))


class _Dataset(ChunkedSource):
    may_hold_records = True

    def __init__(self, file: AnyFile, dataset: Any, dtype: np.dtype, name: str, plain: bool) -> None:
        super().__init__(dataset.shape, dtype, dataset.chunks, name)
        self.file, self.inner_path = file, dataset.name
        self.path = file.path if isinstance(file, File) else None
        self.chunks, self.stored_dtype = dataset.chunks, dtype
        properties = dataset.id.get_create_plist()
        self.filters = [properties.get_filter(k)[0] for k in range(properties.get_nfilters())]
        self.inflates = (
            plain
            and [code for code in self.filters if code != _FLETCHER32] in ([_DEFLATE], [_SHUFFLE, _DEFLATE])
            and boxes.count_bytes(self.chunks, dtype) >= _SMALL_CHUNK
        )
        cells = 2 * boxes.count_bytes(self.cell, dtype) if self.inflates else self.layout.workspace
        self.others = backing_files(dataset, self.path, name) if self.path else []
        open_files = 1 + len(self.others) if dataset.is_virtual else 1
        self.layout = dataclasses.replace(self.layout, workspace=cells + open_files * OPEN_FILE)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        with contextlib.ExitStack() as held, opened(self.file, self.name) as root:
            dataset = self._dataset_in(root)
            if dataset.is_virtual:
                held.enter_context(descriptors_for(len(self.others), self.name))
            yield functools.partial(self._decode, dataset)
        for other in self.others:
            other.check()

    def _dataset_in(self, root: Any) -> Any:
        for code in self.filters:
            if not load_h5py().h5z.filter_avail(code):
                optional("hdf5plugin", f"{self.name}, with its HDF5 filter {code},")
        return root[self.inner_path]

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
        return str(self.file.path), self.inner_path, *(file.stamp for file in (self.file, *self.others))


class _RemoteDataset(_Dataset):
    file: RemoteFile

    def __init__(self, file: AnyFile, dataset: Any, dtype: np.dtype, name: str, plain: bool) -> None:
        super().__init__(file, dataset, dtype, name, plain)
        self.index = self.chunks and ChunkIndex(self.shape, self.chunks)
        workspace = self.layout.workspace + 2 * boxes.count_bytes(self.cell, dtype)
        self.layout = dataclasses.replace(self.layout, workspace=workspace, is_remote=True)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        def decode(start: Shape, size: Shape) -> np.ndarray:
            with self.index.fetched(stream, dataset, start, size) if self.index else contextlib.nullcontext():
                return self._decode(dataset, start, size)

        with opened(self.file, self.name, stream := RemoteStream(self.file)) as root:
            dataset = self._dataset_in(root)
            yield decode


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
