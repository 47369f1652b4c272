"""Scratch files last as long as their arrays, and no longer."""

import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest

from outsize.errors import StorageError
from outsize.storage import DurableArray, Scratch
from tests.storage.helpers import assert_reads_as, assert_same, load, python, sample


def test_a_file_goes_with_its_array_and_not_with_a_copy(tmp_path):
    scratch = Scratch(tmp_path / "new")
    assert os.listdir(tmp_path) == []
    first, second = scratch.create((4, 4), "f4"), Scratch(tmp_path / "new").create((3,), "i1")
    assert first.path.parent == second.path.parent
    copy = pickle.loads(pickle.dumps(first))
    copy.write((0, 0), sample((4, 4)))
    del copy
    assert_same(np.load(first.path), sample((4, 4)))
    assert scratch.used == 64
    path = first.path
    del first
    assert scratch.used == 0 and not path.exists() and second.path.exists()
    del second
    assert os.listdir(tmp_path / "new") == []


def test_limits(tmp_path):
    scratch = Scratch(tmp_path, limit=1000)
    held = scratch.create((600,), "u1")
    scratch.require(400)
    with pytest.raises(StorageError, match="401 B needed, 400 B free under the scratch_limit"):
        scratch.create((401,), "u1")
    del held
    scratch.require(1000)
    with pytest.raises(StorageError, match=r"1 PiB needed, .* free"):
        Scratch(tmp_path).require(2**50)


@pytest.mark.linux_only("tmpfs")
def test_tmpfs_is_refused_and_never_the_default(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        with pytest.raises(StorageError, match="allow_tmpfs=True"):
            Scratch(f"{memory}/inner").create((1,), "f4")
        assert Scratch(memory, allow_tmpfs=True).create((1,), "f4").path.is_relative_to(memory)
        monkeypatch.setattr(tempfile, "tempdir", memory)
        assert not Scratch().directory.is_relative_to("/dev/shm")


@pytest.mark.slow
@pytest.mark.posix_only("fork")
def test_forked_children_and_killed_processes(tmp_path):
    script = """
        import os, signal, sys
        from outsize.storage import Scratch
        scratch = Scratch(sys.argv[1])
        dropped, held = scratch.create((1,), "f4"), scratch.create((1,), "f4")
        for killed in (False, True):
            if os.fork() == 0:
                del dropped
                own = scratch.create((1,), "f4")
                os.kill(os.getpid(), signal.SIGKILL) if killed else sys.exit()
            os.wait()
        print(dropped.path, held.path, sep="\\n", flush=True)
        sys.stdin.read()
    """
    notes = tmp_path / "outsize-scratch-notes"
    notes.mkdir()
    with python(script, tmp_path) as parent:
        paths = [Path(parent.stdout.readline().strip()) for _ in range(2)]
        assert len(os.listdir(tmp_path)) == 3  # the notes, the parent's folder and the killed child's
        Scratch(tmp_path).create((1,), "f4")
        assert set(tmp_path.iterdir()) == {notes, paths[0].parent}
        assert all(path.exists() for path in paths)
    assert list(tmp_path.iterdir()) == [notes]


@pytest.mark.parametrize(("dtype", "chunks"), [("float32", None), ("bfloat16", (3, 4))])
def test_a_durable_array_is_reopened_only_as_what_it_is(tmp_path, dtype, chunks):
    path, want = tmp_path / "run" / "state", sample((7, 6), dtype)
    array = DurableArray(path, want.shape, dtype, chunks)
    blank = array.identity()
    array.write((0, 0), want)
    array.sync()
    del array
    reopened = DurableArray(path, want.shape, dtype, chunks)
    assert_reads_as(reopened, want)
    assert reopened.identity() != blank
    for other in [((6, 7), dtype, chunks), ((7, 6), "float16", chunks), ((7, 6), dtype, (2, 2))]:
        with pytest.raises(StorageError, match="another run"):
            DurableArray(path, *other)
    os.truncate(path, path.stat().st_size - 1)
    for use in (lambda: load(reopened), lambda: reopened.write((0, 0), want)):
        with pytest.raises(StorageError, match="truncated"):
            use()
