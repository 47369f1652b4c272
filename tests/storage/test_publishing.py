"""Replacing outputs loses nothing: not the old contents, their permissions, or another host's work."""

import contextlib
import errno
import itertools
import os
import pickle
import socket
import stat
import struct
import sys

import numpy as np
import psutil
import pytest
import zarr

import outsize as oz
from outsize.errors import StorageError
from outsize.storage import Output, Scratch, owners, publish_together, replacing, write_atomically
from outsize.system import files
from tests.storage.helpers import assert_same, load, python, sample, save

X = sample((4, 3)) + 1


def read(path):
    if not path.exists():
        return None
    return np.load(path) if path.suffix == ".npy" else zarr.open_array(path, mode="r")[...]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=["swap", "links", "neither"])
def file_system(request, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if request.param != "swap":
        monkeypatch.setattr(replacing, "rename", lambda *arguments, swap: False)
    if request.param == "neither":
        monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # for speed


@pytest.mark.parametrize("bits", [0o600, 0o664, 0o440])
@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".h5"])
@pytest.mark.posix_only("modes and groups")
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, suffix, bits):
    save(path := tmp_path / f"x{suffix}", X)
    path.chmod(bits)
    with Output(path, X, overwrite=True) as output:
        assert [mode(folder) for folder in tmp_path.iterdir() if folder != path] == [0o700]
        output.publish()
    assert mode(path) == bits
    write_atomically(path, b"other")
    assert mode(path) == bits


@pytest.mark.posix_only("modes and groups")
def test_a_replaced_store_keeps_its_modes(tmp_path):
    save(path := tmp_path / "x.zarr", {"open": X, "secret": X})
    for inner in (path, *path.rglob("*")):
        inner.chmod((0o700 if "secret" in inner.parts else 0o770) & (0o777 if inner.is_dir() else 0o666))
    save(path, {"open": X, "secret": X, "new": X}, chunks=(1, 1), overwrite=True)
    found = {("secret" in p.parts, p.is_dir(), mode(p)) for p in (path, *path.rglob("*"))}
    assert found == {(True, True, 0o700), (True, False, 0o600), (False, True, 0o770), (False, False, 0o660)}


@pytest.mark.posix_only("modes and groups")
def test_the_group_is_kept_or_else_gets_no_rights(tmp_path, monkeypatch):
    others = set(os.getgroups() if os.getuid() else [12345]) - {os.getgid()}
    if not others:
        pytest.skip("this user is in one group")
    save(path := tmp_path / "x.npy", X)
    os.chown(path, -1, group := others.pop())
    path.chmod(0o664)
    save(path, X, overwrite=True)
    assert (path.stat().st_gid, mode(path)) == (group, 0o664)

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    save(path, X, overwrite=True)
    assert mode(path) == 0o644


def test_an_access_control_list_is_kept(tmp_path):
    # The owner and user 12345 may read, and the group may not.
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    save(path := tmp_path / "x.npy", X)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("this file system has no access control lists")
    save(path, X, overwrite=True)
    assert os.getxattr(path, "system.posix_acl_access") == acl


@contextlib.contextmanager
def failing_at(step, error):
    """Raise before or after the step-th call that changes the file system."""
    steps = {"mkdir", "link", "rename", "replace", "unlink", "rmdir", "chmod", "flock"}

    def count(frame, event, function):
        nonlocal step
        name = function.__name__ if event.startswith("c_") else frame.f_code.co_name
        if name in steps and (event.startswith("c_") or frame.f_code.co_filename == files.__file__):
            step -= 1
            if step < 0:
                raise error

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "names",
    [
        ["a.zarr"],
        ["a.npy", "b.npy"],
        pytest.param(["a.npy", "new.npy", "a.zarr", "b.npy"], marks=pytest.mark.slow),
    ],
    ids=["one", "two", "four"],
)
def test_an_interrupt_at_any_step_leaves_all_old_or_all_new(tmp_path, file_system, names):
    paths, outcomes = [tmp_path / name for name in names], []
    old = [path for path in paths if path.name != "new.npy"]
    for step in itertools.count():
        if not outcomes or outcomes[-1] == "new":
            (tmp_path / "new.npy").unlink(missing_ok=True)
            for path in old:
                save(path, -X, overwrite=True)
        try:
            with contextlib.ExitStack() as stack:
                outputs = [stack.enter_context(Output(path, X, overwrite=True)) for path in paths]
                for output in outputs:
                    output.sinks[0].write((0, 0), X)
                with failing_at(step, KeyboardInterrupt):
                    publish_together(outputs)
            break
        except KeyboardInterrupt:
            outcomes.append("new" if read(paths[0])[0, 0] > 0 else "old")
            assert set(tmp_path.iterdir()) == set(paths if outcomes[-1] == "new" else old)
            for path in tmp_path.iterdir():
                assert_same(read(path), X if outcomes[-1] == "new" else -X)
    assert set(outcomes) == {"old", "new"} and outcomes == sorted(outcomes, reverse=True)


def test_an_interrupt_at_any_line_of_publishing_leaves_one_store(tmp_path, monkeypatch):
    monkeypatch.setattr(replacing, "rename", lambda *arguments, swap: False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    save(path := tmp_path / "a.zarr", X)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == step:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(("output.py", "replacing.py")) else None

    for step in itertools.count():
        lines, before = itertools.count(), sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt), Output(path, X, overwrite=True) as output:
            output.sinks[0].write((0, 0), X)
            sys.settrace(trace)
            try:
                output.publish()
            finally:
                sys.settrace(before)
        assert os.listdir(tmp_path) == ["a.zarr"]
        assert_same(read(path), X)
        if next(lines) <= step:
            break
    assert step > 30


def test_an_interrupt_while_a_draft_is_begun_leaves_nothing(tmp_path):
    for step in itertools.count():
        with contextlib.suppress(KeyboardInterrupt):
            with failing_at(step, KeyboardInterrupt):
                output = Output(tmp_path / "a.npy", X)
            break
        assert not os.listdir(tmp_path)
    with output:
        assert step > 2


def test_if_the_last_output_fails_the_others_are_restored(tmp_path, file_system, monkeypatch):
    paths = [tmp_path / name for name in ("a.npy", "b.zarr", "new.npy", "taken.npy")]
    before = [save(path, -X)[0] for path in paths[:2]]
    outputs = [Output(path, X, overwrite=path.exists()) for path in paths]
    show = Output._show

    def intrude(self, **options):
        np.save(paths[-1], 2 * X)
        return show(self, **options)

    monkeypatch.setattr(Output, "_show", intrude)
    with pytest.raises(StorageError, match=r"taken\.npy exists"):
        publish_together(outputs)
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "b.zarr", "taken.npy"]
    for source in before:
        assert_same(load(source), -X)
    assert_same(np.load(paths[-1]), 2 * X)


def test_a_call_publishes_all_its_paths_or_none(tmp_path, monkeypatch):
    rename = replacing.rename

    def refuse_second(source, target, swap):
        if target.name == "b.npy":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return rename(source, target, swap=swap)

    monkeypatch.setattr(replacing, "rename", refuse_second)
    with pytest.raises(StorageError, match=r"b\.npy"):
        oz.jit(lambda x: (x + 1, x + 2), out_spaces=(tmp_path / "a.npy", tmp_path / "b.npy"))(X)
    assert not os.listdir(tmp_path)


WRITER = """
    import socket, sys, numpy as np
    from outsize.storage import Output, Scratch
    if sys.argv[2] == "elsewhere":
        socket.gethostname = lambda: "elsewhere"
    held = Scratch(sys.argv[1]).create((1,), "f4"), Output(sys.argv[1] + "/x.npy", np.ones(1))
    print(flush=True)
    sys.stdin.read()
"""


def sweep_both(folder):
    Scratch(folder).create((1,), "f4")
    with Output(folder / "y.npy", X):
        pass
    return len(os.listdir(folder))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("host", ["here", "elsewhere"])
@pytest.mark.posix_only("flock")
def test_where_locks_look_free_only_the_dead_of_this_host_are_swept(tmp_path, monkeypatch, host):
    monkeypatch.setattr("fcntl.flock", lambda *arguments: None)
    with python(WRITER, tmp_path, host) as process:
        process.stdout.readline()
        assert sweep_both(tmp_path) == 2
        process.kill()
    assert sweep_both(tmp_path) == (0 if host == "here" else 2)
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    assert sweep_both(tmp_path) == 0


@pytest.mark.posix_only("flock")
def test_a_process_spares_its_own_folders_and_those_of_unknown_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *arguments: None)
    (tmp_path / f"outsize-scratch-{'0' * 16}").mkdir()  # as version 0.1.0 names them
    array = Scratch(tmp_path).create((1,), "f4")
    with Output(tmp_path / "x.npy", X):
        assert sweep_both(tmp_path) == 3 and array.path.exists()


def test_a_lock_protects_a_process_that_cannot_be_seen(tmp_path, monkeypatch):
    array = Scratch(tmp_path).create((1,), "f4")
    monkeypatch.setattr(owners, "seems_abandoned", lambda mark: True)
    assert sweep_both(tmp_path) == 1 and array.path.exists()


def test_another_boot_is_a_restart_only_if_it_came_before_this_one(monkeypatch):
    mark = owners.claim()
    monkeypatch.setattr(owners, "_boot", lambda: "0" * 8)
    monkeypatch.setattr(psutil, "boot_time", lambda: 0)
    assert not owners.seems_abandoned(mark)
    monkeypatch.setattr(psutil, "boot_time", lambda: 2**40)
    assert owners.seems_abandoned(mark)


def test_a_copy_of_a_sink_rewrites_no_bytes_of_other_writers(tmp_path, transfers):
    array = Scratch(tmp_path).create((100, 8), "f4")
    transfers.clear()
    pickle.loads(pickle.dumps(array)).write((0, 3), np.ones((100, 2), "f4"))
    assert sum(transfers) == 800 and load(array).sum() == 200
