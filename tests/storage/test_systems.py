"""The habits of other systems and of parallel file systems, as far as they can be acted out here."""

import os
import struct
import time

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import zarr

import outsize as oz
from outsize.errors import StorageError
from outsize.storage import MemorySource, open_source
from outsize.storage.files import File
from outsize.storage.formats.zarr import array as zarr_array
from outsize.system import files, pages, peak, resources
from tests.storage.helpers import assert_reads_as, assert_same, load, sample

WANT = sample((40, 6))


@pytest.mark.posix_only("flock")
@pytest.mark.parametrize("name", ["x.npy", "x.safetensors", "x.zarr", "x.h5"])
def test_saving_and_sorting_where_flock_is_unsupported(tmp_path, monkeypatch, name):
    import fcntl

    def unsupported(descriptor, operation, flock=fcntl.flock):
        if operation != fcntl.LOCK_UN:  # a lock of an earlier test may be collected meanwhile
            raise OSError(524, os.strerror(524))
        flock(descriptor, operation)

    monkeypatch.setattr("fcntl.flock", unsupported)
    oz.save(tmp_path / name, want := sample((100_000,)))
    with oz.memory_budget("1MiB", scratch_dir=tmp_path / "scratch", allow_tmpfs=True):
        assert_same(np.asarray(oz.jit(jnp.sort)(oz.open(tmp_path / name))), np.sort(want))


@pytest.mark.parametrize("locking", [False, True, "best-effort"])
def test_hdf5_opens_beside_a_handle_however_that_locks(tmp_path, locking):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.create_dataset("x", data=WANT, chunks=(8, 6))
    with h5py.File(tmp_path / "x.h5", locking=locking) as root:
        assert_same(load(open_source(root["x"])), WANT)
        assert_same(load(open_source(tmp_path / "x.h5", "x")), WANT)


def test_a_stray_file_is_no_change_and_hides_none(tmp_path):
    want = np.where(np.arange(40)[:, None] < 8, 0, WANT)
    zarr.create_array(tmp_path, data=want, chunks=(8, 6), zarr_format=2, fill_value=0)
    source = open_source(tmp_path, decode=False)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert_same(load(source), want)
    (tmp_path / "1.0").unlink()
    (tmp_path / "Thumbs.db").write_bytes(b"\0")
    with pytest.raises(StorageError, match="deleted"):
        load(source)


def test_stray_files_are_no_part_of_a_checkpoint_or_a_glob(tmp_path):
    safetensors.numpy.save_file({"w": WANT}, tmp_path / "model.safetensors")
    for name in ("._model.safetensors", "desktop.ini"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7" + bytes(100))
    for path in (tmp_path, tmp_path / "*"):
        assert_same(load(open_source(path, "w")), WANT)


@pytest.mark.parametrize("surveyed", [1, 100])
def test_a_file_server_whose_clock_is_ahead(tmp_path, monkeypatch, surveyed):
    monkeypatch.setattr(zarr_array, "_SURVEYED_CHUNKS", surveyed)
    store = zarr.create_array(tmp_path, data=WANT, chunks=(8, 6))
    time.sleep(0.03)
    store[8:16] = WANT[8:16]
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() - 60 * 10**9)
    assert_same(load(source := open_source(tmp_path)), WANT)
    time.sleep(0.03)
    store[8:16] = 1
    with pytest.raises(StorageError, match="changed"):
        load(source)


def test_whole_seconds_are_waited_out(tmp_path, monkeypatch):
    (tmp_path / "x").write_bytes(b"1")
    os.utime(tmp_path / "x", (1001, 1001))
    monkeypatch.setattr(time, "time", lambda: 1001.25)
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    File.snapshot(tmp_path / "x")
    assert waits == [pytest.approx(0.75, abs=0.03)]


def test_the_default_budget_stays_under_memory_high(tmp_path, monkeypatch):
    for name, text in {"max": "max", "high": str(2**28), "stat": f"anon {2**26}"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(resources, "_control_groups", lambda controller: [tmp_path])
    assert resources.available() == 2**28 - 2**26


@pytest.mark.posix_only("a mapped file is replaced")
def test_where_pages_cannot_be_dropped_a_map_is_read_from_its_own_file(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "CAN_DROP", False)
    np.save(tmp_path / "x.npy", WANT)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    with monkeypatch.context() as patch:
        patch.delattr(MemorySource, "_borrow")
        for view in (np.s_[:], np.s_[3::2, 1:4]):
            assert_same(load(MemorySource(mapped[view].T, "x")), WANT[view].T)
    assert_reads_as(MemorySource(mapped[::-1], "x"), WANT[::-1])
    np.save(tmp_path / "other.npy", WANT + 1)
    os.replace(tmp_path / "other.npy", tmp_path / "x.npy")
    other = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(load(MemorySource(mapped, "x")), WANT)
    assert_same(load(MemorySource(other, "x")), WANT + 1)


@pytest.mark.posix_only("fcntl")
def test_macos_reserves_space_and_empties_the_drives_cache_once_for_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MACOS", True)
    monkeypatch.setattr(files, "call", lambda *arguments: False)
    commands = []
    monkeypatch.setattr(files, "control", lambda descriptor, *command: commands.append(command))
    oz.save(tmp_path / "x.npy", WANT)
    assert commands[0] == (42, struct.pack("Iiqqq", 4, 3, 0, (tmp_path / "x.npy").stat().st_size, 0))
    commands.clear()
    oz.save(tmp_path / "x.zarr", WANT, chunks=(1, 6))
    assert commands == [(51,), (51,)]  # the store, and then its name


def test_a_rename_outlasts_a_virus_scanner(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "WINDOWS", True)
    refusals, moved = [PermissionError(), PermissionError()], []

    def move(target):
        if refusals:
            raise refusals.pop()
        moved.append(target)

    files.patiently(move, tmp_path)
    assert moved == [tmp_path]
    assert files.path_of_url("/C:/my%20data/x.npy") == "C:/my data/x.npy"


def test_a_peak_below_an_earlier_one_is_seen_where_the_mark_cannot_be_reset(monkeypatch):
    monkeypatch.setattr(peak, "_reset_mark", lambda: False)
    monkeypatch.setattr(peak, "_high_water_mark", lambda: 2**40)
    with peak.PeakMemory() as measured:
        held = np.ones(2**26, np.uint8)
        time.sleep(0.1)
        del held
    assert 2**25 < measured.growth < 2**28
