"""Virtual datasets read as h5py reads them, however many files are behind them."""

from unittest import mock

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

from outsize.errors import StorageError
from outsize.storage import open_source
from tests.storage.helpers import assert_reads_as, assert_same, few_descriptors, load, sample


def write(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    return h5py.VirtualSource(path.name, "x", values.shape)


def write_virtual(path, layout):
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=77)
    return h5py.VirtualSource(path.name, "x", layout.shape)


def reference(path):
    with h5py.File(path) as file:
        return file["x"][...]


def random_selection(rng, length, blocks, block):
    stride = int(rng.integers(block, min(3 * block, (length - block) // max(blocks - 1, 1)) + 1))
    start = int(rng.integers(length - (blocks - 1) * stride - block + 1))
    return h5py.MultiBlockSlice(start, stride, blocks, block)


@pytest.mark.parametrize("seed", range(12))
def test_regular_mappings(tmp_path, seed):
    rng, layout = np.random.default_rng(seed), h5py.VirtualLayout((4, 20, 30), ">f4")
    for k in range(4):  # the last hides some of the first
        options = {"chunks": (7, 9), "compression": "gzip"} if rng.random() < 0.5 else {}
        source = write(tmp_path / f"{k}.h5", sample((25, 40), rng.choice(["f4", "f8", "i2"]), k), **options)
        pairs = rng.integers(1, 5, (2, 2)).tolist()
        taken = tuple(random_selection(rng, n, *pair[::-1]) for n, pair in zip(source.shape, pairs))
        layout[(k % 3, *(random_selection(rng, n, *pair) for n, pair in zip((20, 30), pairs)))] = source[
            taken
        ]
    write_virtual(tmp_path / "all.h5", layout)
    assert_reads_as(
        open_source(tmp_path / "all.h5", "x"), reference(tmp_path / "all.h5").astype("f4"), boxes=5
    )


def test_a_stride_across_many_cells_of_a_source(tmp_path):
    layout, values = h5py.VirtualLayout((200, 100), "f4"), sample((600, 700))
    layout[:] = write(tmp_path / "a.h5", values)[::3, 1::7]
    write_virtual(tmp_path / "all.h5", layout)
    assert_reads_as(open_source(tmp_path / "all.h5", "x"), values[::3, 1::7], boxes=3)


@pytest.mark.parametrize("kind", ["reshaped", "listed", "clipped", "unlimited"])
def test_mappings_that_only_the_library_follows(tmp_path, kind):
    layout = h5py.VirtualLayout((6, 4), "i1" if kind == "clipped" else "i4", maxshape=(None, 4))
    source = write(tmp_path / "a.h5", 3 * sample((6, 4), "i4"), maxshape=(None, 4))
    if kind == "reshaped":
        layout[:] = write(tmp_path / "b.h5", sample((24,), "i4"))
    elif kind == "listed":
        layout[[0, 1, 4]] = source[:3]
    elif kind == "clipped":
        layout[:] = source
    else:
        layout[: h5py.UNLIMITED] = h5py.VirtualSource("a.h5", "x", (6, 4), maxshape=(None, 4))[
            : h5py.UNLIMITED
        ]
    write_virtual(tmp_path / "all.h5", layout)
    assert_reads_as(open_source(tmp_path / "all.h5", "x"), reference(tmp_path / "all.h5"), boxes=3)


@pytest.mark.posix_only("ulimit")
def test_nested_and_interleaved_over_more_files_than_may_be_open(tmp_path):
    outer, want = h5py.VirtualLayout((60, 4), "f4"), sample((60, 4))
    for half in range(2):
        inner = h5py.VirtualLayout((30, 4), "f4")
        for k in range(30):
            inner[k] = write(tmp_path / f"{half}-{k}.h5", want[2 * k + half], chunks=(2,))
        outer[half::2] = write_virtual(tmp_path / f"{half}.h5", inner)
    write_virtual(tmp_path / "all.h5", outer)
    with few_descriptors(16):
        source = open_source(tmp_path / "all.h5", "x")
        assert_same(load(source), want)
    assert source.layout.workspace < 2**20


@pytest.mark.posix_only("ulimit")
def test_numbered_files_are_read_or_refused_but_never_filled_in(tmp_path):
    for k in range(60):
        write(tmp_path / f"{k}.h5", np.full(4, k + 1, "f4"))
    properties, space = h5p.create(h5p.DATASET_CREATE), h5s.create_simple((0,), (h5s.UNLIMITED,))
    space.select_hyperslab((0,), (h5s.UNLIMITED,), (4,), (4,))
    properties.set_virtual(space, b"%b.h5", b"x", h5s.create_simple((4,)))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        h5d.create(file.id, b"x", h5t.NATIVE_FLOAT, space, dcpl=properties)
    source = open_source(tmp_path / "all.h5", "x")
    assert_same(load(source), np.repeat(np.arange(1, 61, dtype="f4"), 4))
    assert source.layout.workspace > 60 * 2**19
    with few_descriptors(50):
        at_the_hard_limit = mock.patch("resource.setrlimit", side_effect=ValueError)
        with at_the_hard_limit, pytest.raises(StorageError, match="60 files open at once"):
            load(source)
        assert_same(load(source), np.repeat(np.arange(1, 61, dtype="f4"), 4))


def test_a_source_that_is_too_small_or_the_dataset_itself_is_refused(tmp_path):
    layout = h5py.VirtualLayout((6,), "f4")
    layout[:] = write(tmp_path / "a.h5", sample((8,)))[2:]
    write_virtual(tmp_path / "all.h5", layout)
    write(tmp_path / "a.h5", sample((7,)))
    with pytest.raises(StorageError, match=r"shape \(7,\) does not hold them"):
        open_source(tmp_path / "all.h5", "x")
    layout = h5py.VirtualLayout((6,), "f4")
    layout[:] = h5py.VirtualSource(".", "x", (6,))
    write_virtual(tmp_path / "all.h5", layout)
    with pytest.raises(StorageError, match="from itself"):
        open_source(tmp_path / "all.h5", "x")
