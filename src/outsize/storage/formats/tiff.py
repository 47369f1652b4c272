"""TIFF images and stacks, through tifffile."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes
from outsize.storage.base import Source
from outsize.storage.boxes import Shape
from outsize.storage.chunked import ChunkedSource, Decoder
from outsize.storage.contents import Contents, LeftOut, Options, damaged, describe, optional, parsing, refuse
from outsize.storage.files import File
from outsize.storage.raw import Placement, RawSource


def _opened(file: File) -> Any:
    return optional("tifffile", "TIFF", "tifffile imagecodecs").TiffFile(file.path)


def read_contents(file: File, options: Options) -> Contents:
    with file.opened(), parsing(file.path), _opened(file) as tiff:
        series = tiff.series
        if not series:
            raise damaged(file.path, "it has no image")
        # A loop that writes one page at a time makes a series of each.
        if len(series) > 1 and len({(s.shape, s.dtype, s.keyframe.hash, len(s)) for s in series}) == 1 == len(
            series[0]
        ):
            sources = {
                None: _paged(file, [s[0] for s in series], (len(series), *series[0].shape), str(file.path))
            }
        else:
            keys: list[Any] = list(map(str, range(len(series)))) if len(series) > 1 else [None]
            sources = {key: _series(file, tiff, s, describe(file.path, key)) for key, s in zip(keys, series)}
        return Contents(
            sources, is_one_image=len(series) == 1 and series[0].shape == series[0].keyframe.shape
        )


def _series(file: File, tiff: Any, series: Any, name: str) -> Callable[[], Source]:
    if series.dataoffset is None or series.is_multifile:
        return _paged(file, list(series), series.shape, name)
    placement = Placement.dense(series.dataoffset, series.shape, series.dtype.newbyteorder(tiff.byteorder))
    return functools.partial(RawSource, file, placement, name)


def _paged(file: File, pages: Sequence[Any], shape: Shape, name: str) -> Callable[[], Source]:
    if any(page is None or page.parent.filehandle.path != str(file.path) for page in pages):
        error = LeftOut(f"{name} has pages that are missing or in other files. Save them as one stack.")
        return functools.partial(refuse, error)
    model = pages[0].keyframe
    places = np.array([[page.dataoffsets, page.databytecounts] for page in pages], np.int64)
    segment = (
        (model.tiledepth, model.tilelength, model.tilewidth)
        if model.is_tiled
        else (1, model.rowsperstrip or model.imagelength, model.imagewidth)
    )
    return functools.partial(
        _Pages,
        file,
        model.offset,
        places,
        shape,
        model.shaped,
        (1, *segment, model.shaped[-1]),
        model.dtype,
        name,
    )


@functools.lru_cache(maxsize=16)
def _decoder(file: File, offset: int) -> tuple[Callable[..., Any], object]:
    """Return what decodes the segments of pages like that at ``offset``, and the value of absent ones."""
    with _opened(file) as tiff:
        tiff.filehandle.seek(offset)
        page = optional("tifffile", "TIFF").TiffPage(tiff, 0)
        return functools.partial(
            page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader
        ), page.nodata


class _Pages(ChunkedSource):
    """In tifffile a page has planes, depth, height, width and samples. We keep those longer than 1."""

    def __init__(
        self,
        file: File,
        model: int,
        places: np.ndarray,
        shape: Shape,
        page: Shape,
        segment: Shape,
        dtype: np.dtype,
        name: str,
    ) -> None:
        long = [axis for axis, n in enumerate(shape) if n != 1]
        self.kept = [k for k, n in enumerate(page) if n != 1]
        self.inner = long[len(long) - len(self.kept) :]  # our axis for each of those
        if [shape[axis] for axis in self.inner] != [page[k] for k in self.kept]:
            raise LeftOut(
                f"{name} has the shape {shape}, which does not end in its pages'. Save it as a stack."
            )
        lengths = dict(zip(self.inner, (segment[k] for k in self.kept)))
        self.chunks = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
        super().__init__(shape, dtype, self.chunks, name)
        self.file, self.path, self.model = file, file.path, model
        counts = [-(-n // chunk) for n, chunk in zip(shape, self.chunks)]
        if places[:, 0].size != math.prod(counts):
            raise damaged(name, "it lacks strips, tiles or pages")
        self.places = places.transpose(0, 2, 1).reshape(*counts, 2)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Decoder]:
        with self.file.opened(), parsing(self.name), open(self.file.path, "rb") as stream:
            yield functools.partial(self._decode, stream)

    def _decode(self, stream: BinaryIO, start: Shape, size: Shape) -> np.ndarray:
        (decode, nodata), out = _decoder(self.file, self.model), np.empty(size, self.dtype)
        for corner, place in boxes.cut(start, size, self.chunks):
            index, inside = zip(*map(divmod, corner, self.chunks)) if corner else ((), ())
            offset, length = self.places[index].tolist()
            if not (offset and length):
                out[place] = nodata
                continue
            number = np.ravel_multi_index(
                [index[a] for a in self.inner], [self.places.shape[a] for a in self.inner]
            )
            stream.seek(offset)
            values = self._segment(decode, stream.read(length), int(number))[None]
            lengths = dict(zip(self.inner, (values.shape[k] for k in self.kept)))
            values = values[tuple(slice(None if k in self.kept else 1) for k in range(values.ndim))]
            out[place] = values.reshape([lengths.get(a, 1) for a in range(out.ndim)])[
                boxes.slices(inside, out[place].shape)
            ]
        return out

    def _segment(self, decode: Callable[..., Any], data: bytes, number: int) -> np.ndarray:
        try:
            return decode(data, number)[0]
        except (ValueError, ImportError) as error:
            if "imagecodecs" not in str(error):
                raise
            raise StorageError(f"{self.name} needs another codec. Run: pip install imagecodecs") from error

    def check(self) -> None:
        self.file.check()

    def identity(self) -> Hashable:
        return self.name, self.file.stamp
