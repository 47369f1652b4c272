"""Reading ahead, judged by the kernel's own count of the bytes that this process has fetched."""

import os
import threading

import numpy as np
import psutil
import pytest

from outsize.storage import open_source
from outsize.system.pages import read_ahead

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="reads ahead on Linux alone")
X = np.arange(2**23, dtype=np.float32).reshape(32, -1)  # a row is 1 MiB


def fetched():
    for thread in threading.enumerate():
        if thread.name == "outsize-read-ahead":
            thread.join()
    return psutil.Process().io_counters().read_bytes


@pytest.fixture
def cold(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    source = open_source(path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = fetched()
        os.pread(file.fileno(), 1, X.nbytes)
        if fetched() == before:
            pytest.skip("this file system is in memory, or counts no reads")
    return source


@pytest.mark.parametrize("rows", [2, 9])
def test_a_box_is_fetched_ahead_and_little_else(cold, rows):
    before, box = fetched(), ((5, 0), (rows, X.shape[1]))
    cold.prefetch(*box)
    assert rows * 2**20 <= fetched() - before <= 2 * rows * 2**20
    np.testing.assert_array_equal(cold.lend(*box).array, X[5 : 5 + rows])


def test_reading_ahead_past_a_new_end_is_harmless(cold):
    os.truncate(cold.path, 2**20)
    with open(cold.path, "rb") as file:
        before = fetched()
        read_ahead(file.fileno(), 0, X.nbytes)
        assert fetched() - before <= 2**21
