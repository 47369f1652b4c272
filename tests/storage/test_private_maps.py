"""A copy-on-write map is read with its changes, keeps them, and does not become resident."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import outsize as oz
from outsize.storage import MemorySource
from tests.storage.helpers import assert_reads_as, assert_same, load, sample


def changed_map(path, shape=(700, 300)):
    want = sample(shape)
    path.write_bytes(bytes(5004) + want.tobytes())
    mapped = np.memmap(path, "f4", "c", 5004, shape)
    for array in (mapped, want):
        array[0, 0], array[100:120], array[::97, 5], array[-1, -1] = -1, -2, -3, -4
    return mapped, want


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[::-2, 3:].T, lambda x: np.asarray(x).reshape(70, 10, -1)]
)
def test_changes_are_read_and_kept(tmp_path, view):
    mapped, want = changed_map(tmp_path / "a b")
    assert_reads_as(MemorySource(view(mapped), "x"), view(want))
    assert_same(np.asarray(mapped), want)


@pytest.mark.parametrize("is_opened_first", [False, True])
@pytest.mark.posix_only("a mapped file is replaced")
def test_a_map_outlasts_its_file(tmp_path, is_opened_first):
    mapped, want = changed_map(tmp_path / "x")
    early = MemorySource(mapped, "x")
    (tmp_path / "y").write_bytes(bytes(10**6))
    os.replace(tmp_path / "y", tmp_path / "x")
    assert_same(load(early if is_opened_first else MemorySource(mapped, "x")), want)


def resident_bytes(path):
    entry = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    return int(re.search(r"Rss:\s+(\d+)", entry)[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages were changed")
def test_a_call_makes_no_page_resident(tmp_path):
    mapped, want = changed_map(tmp_path / "x", (4000, 1024))
    before = resident_bytes(tmp_path / "x")
    total = oz.jit(lambda x, w: (x * w).sum(1), budget="4MiB")(mapped, 2.0)
    assert_same(np.asarray(total), 2 * want.sum(1))
    oz.save(tmp_path / "y.npy", mapped)
    assert_same(np.load(tmp_path / "y.npy"), want)
    assert resident_bytes(tmp_path / "x") == before < want.nbytes // 2
