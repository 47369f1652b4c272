"""Writing HDF5, uncompressed."""

import dataclasses
import io
import threading
from pathlib import Path
from typing import Any

import numpy as np

from outsize import meter
from outsize.storage import boxes
from outsize.storage.base import Index, Sink
from outsize.storage.chunked import plan_cells
from outsize.storage.contents import Spec, check_path_keys
from outsize.storage.files import File, write_from, writing
from outsize.storage.formats import npy
from outsize.storage.formats.hdf5.library import OPEN_FILE, load_h5py
from outsize.storage.raw import WRITE_BEHIND, Placement, RawSink
from outsize.system.files import allocate, sync_path, write_behind

can_name = npy.can_name

_writing = threading.Lock()


class _DeferringErrors(io.FileIO):
    """Raises a failed write only on closing, since the library cannot close a file after seeing one."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        memory = memoryview(data).cast("B")
        try:
            write_from(self.fileno(), memory, self.tell())
        except OSError as error:
            self.failure = error
        self.seek(len(memory), io.SEEK_CUR)
        return len(memory)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return 0

    def __exit__(self, *exception: Any) -> None:
        self.close()
        if self.failure:
            raise self.failure


def create(path: Path, specs: dict[str, Spec], metadata: dict[str, str]) -> list[Sink]:
    """All space is claimed now, so that the disk cannot fill up under the library later."""
    h5py = load_h5py()
    check_path_keys(specs)
    offsets = {}
    with _DeferringErrors(path, "x+") as draft, h5py.File(draft, "w") as root:
        root.attrs.update(metadata)
        for key, spec in specs.items():
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            chunks = spec.chunks if spec.shape and 0 not in spec.shape else None
            dataset = root.create_dataset(
                key, spec.shape, spec.dtype, chunks=chunks, dcpl=properties, fill_time="never"
            )
            if not spec.shape:
                dataset[()] = np.zeros((), spec.dtype)  # h5py does not allocate a scalar early
            offsets[key] = dataset.id.get_offset() if dataset.size else 0  # None if it has chunks
    file = File(path, path.stat().st_size)
    with open(path, "r+b") as stream:
        allocate(stream.fileno(), file.size)
    return [
        _ChunkedSink(file, key, specs[key])
        if offset is None
        else RawSink(file, Placement.dense(offset, specs[key].shape, specs[key].dtype))
        for key, offset in offsets.items()
    ]


class _ChunkedSink(Sink):
    shared = False

    def __init__(self, file: File, key: str, spec: Spec) -> None:
        self.file, self.key, self.shape, self.dtype = file, key, spec.shape, spec.dtype
        self.cell, layout = plan_cells(spec.shape, spec.dtype, spec.chunks)
        self.layout = dataclasses.replace(layout, workspace=layout.workspace + OPEN_FILE)
        self._unsent = 0

    def write(self, start: Index, block: np.ndarray) -> None:
        block, path = np.asarray(block), self.file.path
        # A cache of one cell makes the library write whole chunks, not each of their rows.
        cache = boxes.count_bytes(self.cell, self.dtype)
        with (
            _writing,
            writing(path, self.file.size),
            # The library would fail on the lock that is held while a contiguous dataset is written.
            load_h5py().File(path, "r+", rdcc_nbytes=cache, locking=False) as root,
        ):
            dataset = root[self.key]
            for corner, place in boxes.cut(start, block.shape, self.cell):
                values = np.empty(block[place].shape, self.dtype)
                boxes.narrow(block[place], values, f"A block for {path}")
                dataset[boxes.slices(corner, values.shape)] = values
            root.flush()
            meter.count(bytes_written=block.nbytes)
            self._unsent += block.nbytes
            if self._unsent >= WRITE_BEHIND:
                self._unsent = 0
                write_behind(root.id.get_vfd_handle())

    def sync(self) -> None:
        with writing(self.file.path, self.file.size):
            sync_path(self.file.path)
