"""The reader and writer that all uncompressed layouts share."""

import itertools
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from outsize.errors import StorageError
from outsize.storage import MemorySink, MemorySource, Scratch, aligned_empty, narrow, open_source
from outsize.storage.boxes import tiles
from outsize.system import pages
from tests.storage.helpers import assert_gathers, assert_reads_as, assert_same, load, random_box, sample

SHAPES = [(), (0,), (3, 0, 2), (300_000,), (40_000, 7), (9, 50_000), (70, 6000), (5, 90, 700), (3, 1, 4, 5)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("order", "dtype"), [("C", "<f4"), ("F", "<f4"), ("C", ">i8")])
def test_boxes_of_a_file(tmp_path, shape, order, dtype):
    want = np.asarray(sample(shape, dtype), order=order)
    np.save(tmp_path / "x.npy", want)
    source = open_source(tmp_path / "x.npy")
    assert_reads_as(source, want)
    assert_same(source.memmap(), want)
    assert not source.memmap().flags.writeable


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["plain", "blocked", "memory"])
def test_boxes_written_anywhere(tmp_path, shape, kind):
    rng, want = np.random.default_rng(0), sample(shape)
    chunks = [n // 3 + 1 for n in shape] if kind == "blocked" else None
    sink = MemorySink(shape, "f4") if kind == "memory" else Scratch(tmp_path).create(shape, "f4", chunks)
    sink.write((0,) * len(shape), want)
    for seed in range(12):
        start, place = random_box(rng, shape)
        want[place] = block = np.asarray(sample(want[place].shape, seed=seed), order="CF"[seed % 2])
        sink.write(start, block)
    assert_reads_as(MemorySource(sink.array, "x") if kind == "memory" else sink, want)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4, bool, "V12"])
@pytest.mark.parametrize("chunks", [None, (16, 8)])
def test_scratch_holds_any_dtype(tmp_path, dtype, chunks):
    want = sample((40, 60), "i4").view("V12") if dtype == "V12" else sample((40, 20), dtype)
    array = Scratch(tmp_path).create(want.shape, dtype, chunks)
    array.write((0, 0), want)
    assert_reads_as(array, want)


def test_threads_that_write_interleaved_boxes_keep_each_others_values(tmp_path):
    want = sample((3000, 64)) + 1
    array = Scratch(tmp_path).create(want.shape, want.dtype)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda tile: array.write(tile[0], want[tile[1]]), tiles(want.shape, (3000, 1))))
    assert_same(np.load(array.path), want)


def test_short_runs_do_not_cost_a_call_each(tmp_path, transfers):
    array = Scratch(tmp_path).create((100_000, 8), "f4")
    array.write((0, 3), np.ones((100_000, 2), "f4"))
    array.read((0, 3), np.empty((100_000, 2), "f4"))
    assert len(transfers) < 40
    transfers.clear()
    array.take(np.arange(0, 100_000, 2), (0,), np.empty((50_000, 8), "f4"))
    assert len(transfers) < 20


def test_scattered_rows_alone_are_read(tmp_path, transfers):
    array = Scratch(tmp_path).create((100_000, 8), "f4")
    array.take(np.array([5, 40_000, 99_999]), (0,), np.empty((3, 8), "f4"))
    assert transfers == [32, 32, 32]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are cached")
@pytest.mark.parametrize(("count", "width"), [(1500, 256), (5000, 251), (9000, 300), (40_000, 30)])
@pytest.mark.parametrize("faults_are_many", [False, True])
def test_many_rows_are_mapped_unless_that_costs_more(
    tmp_path, monkeypatch, transfers, count, width, faults_are_many
):
    want = np.arange(max(12_000, 2 * count) * width, dtype="i4").reshape(-1, width)
    np.save(tmp_path / "x.npy", want)
    rows = np.append(np.random.default_rng(0).integers(0, len(want), count), [0, len(want) - 1])
    monkeypatch.setattr(pages, "faults", itertools.count(0, count * faults_are_many).__next__)
    source = open_source(tmp_path / "x.npy")
    transfers.clear()
    assert_gathers(source, want, rows)
    if not faults_are_many:
        assert sum(transfers) < count * want[0].nbytes / 5
    elif count == 1500:  # a larger result is done in the windows that are tried
        assert sum(transfers) > count * want[0].nbytes / 2


@pytest.mark.parametrize(("start", "size"), [((32, 16), (32, 16)), ((96, 48), (4, 2))])
def test_a_whole_block_is_one_call(tmp_path, transfers, start, size):
    array, block = Scratch(tmp_path).create((100, 50), "f4", (32, 16)), sample(size)
    array.write(start, block)
    array.read(start, block)
    assert transfers == [block.nbytes] * 2


@pytest.mark.linux_only("/proc")
def test_only_contiguous_aligned_boxes_are_lent(tmp_path):
    want = sample((100, 8))
    np.save(tmp_path / "x.npy", want)
    source = open_source(tmp_path / "x.npy")
    assert source.lend((1, 0), (4, 8)) is None
    assert source.lend((0, 0), (4, 4)) is None
    view = source.lend((2, 0), (4, 8)).array[1:]
    assert_same(view, want[3:6])
    with open("/proc/self/maps") as maps:
        assert str(source.path) in maps.read()
        del view
        maps.seek(0)
        assert str(source.path) not in maps.read()


def test_a_box_outside_the_array_is_refused(tmp_path):
    with pytest.raises(IndexError):
        Scratch(tmp_path).create((4, 4), "f4").write((0, 2), sample((2, 4)))


@pytest.mark.parametrize("order", "CF")
def test_integers_are_narrowed_only_if_they_fit(tmp_path, order):
    values = np.asarray(sample((6, 3), "i8"), order=order)
    values[2, 1] = 2**40
    np.save(tmp_path / "x.npy", values)
    for source in (open_source(tmp_path / "x.npy"), MemorySource(values, "x.npy")):
        with pytest.raises(StorageError, match=rf"x\.npy holds {2**40}.*jax_enable_x64"):
            load(source, "i4")
        out = np.empty((2, 3), "i4")
        source.take(np.array([1, 3]), (0,), out)
        np.testing.assert_array_equal(out, values[[1, 3]])


@pytest.mark.parametrize(("value", "wide", "small"), [(-(2**31) - 1, "i8", "i4"), (2**32, ">u8", "u4")])
def test_narrowing_stops_at_the_exact_limit(value, wide, small):
    out, inside = aligned_empty((), small), value - int(np.sign(value))
    narrow(np.array(inside, wide), out, "x")
    assert out == inside
    with pytest.raises(StorageError):
        narrow(np.array(value, wide), out, "x")


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_memory_maps_and_their_views(tmp_path, mode):
    want = sample((900, 400))
    np.save(tmp_path / "x.npy", want)
    mapped = np.load(tmp_path / "x.npy", mmap_mode=mode)
    if mode != "r":
        mapped[5] = want[5] = -1
    assert_reads_as(MemorySource(mapped, "x"), want)
    assert_reads_as(MemorySource(mapped[::-2, 3:].T, "x"), want[::-2, 3:].T)


@pytest.mark.posix_only("a mapped file is truncated")
def test_a_truncated_memory_map_is_an_error(tmp_path):
    np.save(tmp_path / "x.npy", sample((9000,)))
    source = MemorySource(np.load(tmp_path / "x.npy", mmap_mode="r"), "x")
    os.truncate(tmp_path / "x.npy", 200)
    with pytest.raises(StorageError, match="truncated"):
        load(source)


def test_arrays_in_memory_are_identified_by_their_values():
    values = sample((50, 4))
    assert MemorySource(values, "a").identity() == MemorySource(np.asfortranarray(values), "b").identity()
    assert MemorySource(values, "a").identity() != MemorySource(values[::-1], "a").identity()


@pytest.mark.linux_only("mincore")
def test_the_first_touch_of_a_result_is_not_taken_for_the_cost_of_mapping(tmp_path, transfers):
    want = np.arange(3000 * 1024, dtype="i4").reshape(-1, 1024)
    np.save(tmp_path / "x.npy", want)
    source, rows = open_source(tmp_path / "x.npy"), np.arange(1900)
    out = np.frombuffer(mmap.mmap(-1, len(rows) * want[0].nbytes), "i4").reshape(len(rows), -1)
    transfers.clear()
    source.take(rows, [0], out)  # each row is the first to touch its page
    np.testing.assert_array_equal(out, want[rows])
    assert not transfers


@pytest.mark.linux_only("mincore")
def test_mapping_is_tried_again_after_a_stretch_of_small_pages(tmp_path, monkeypatch, transfers):
    want = np.arange(60_000 * 256, dtype="i4").reshape(-1, 256)
    np.save(tmp_path / "x.npy", want)
    source, rows = open_source(tmp_path / "x.npy"), np.arange(0, len(want), 12)
    out = np.empty_like(want[rows])
    monkeypatch.setattr(pages, "faults", itertools.chain([0], itertools.repeat(len(rows))).__next__)
    transfers.clear()
    source.take(rows, [0], out)
    np.testing.assert_array_equal(out, want[rows])
    assert 0 < sum(transfers) < out.nbytes / 8
