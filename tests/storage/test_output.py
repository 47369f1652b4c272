"""Outputs open in each format's own library, and appear whole or not at all."""

import collections
import errno
import itertools
import json
import os
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import h5py
import jax
import numpy as np
import pytest
import safetensors.numpy
import tensorstore
import zarr

from outsize.errors import StorageError
from outsize.storage import Output, files, open_source, read_metadata, replacing, write_atomically
from outsize.storage.boxes import tiles
from tests.storage.helpers import assert_same, load, python, random_box, run_python, sample, save

SUFFIXES = [".npy", ".safetensors", ".zarr", ".h5"]
CONTAINERS = SUFFIXES[1:]


def reference(path, key=None):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)[key or "data"]
    if path.suffix == ".zarr":
        return np.asarray(zarr.open_array(path, path=key, mode="r")[...])
    with h5py.File(path) as file:
        return file[key or "data"][...]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "f8"), ((0, 3), "i4"), ((9,), "?"), ((5, 3), "c8"), ((5, 3), "f2"), ((700, 300), ">u2")],
    ids=str,
)
def test_one_array(tmp_path, suffix, shape, dtype):
    path, want = tmp_path / f"x{suffix}", sample(shape, dtype)
    [source] = save(path, want)
    for got in (reference(path), load(source), load(open_source(path))):
        assert_same(got, want)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("suffix", "chunks"), [*((s, None) for s in SUFFIXES), (".zarr", (16, -1)), (".h5", (16, 7))]
)
def test_boxes_from_threads_and_copies(tmp_path, suffix, chunks):
    path, want, rng = tmp_path / f"x{suffix}", sample((100, 30)), np.random.default_rng(0)
    with Output(path, want, chunks=chunks) as output:
        [sink] = output.sinks
        sink = pickle.loads(pickle.dumps(sink)) if sink.shared else sink
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(
                    lambda t: sink.write(t[0], want[t[1]]), tiles(want.shape, sink.layout.chunks or (30, 4))
                )
            )
        for seed in range(6):
            start, place = random_box(rng, want.shape)
            want[place] = sample(want[place].shape, seed=seed)
            sink.write(start, want[place])
        sink.sync()
        assert not path.exists()
        [source] = output.publish()
    assert_same(reference(path), want)
    if chunks:
        assert source.layout.chunks == (16, 30 if suffix == ".zarr" else 7)


def test_chunked_and_contiguous_datasets_are_written_at_once(tmp_path, monkeypatch):
    path, write_at = tmp_path / "x.h5", files.write_at
    tree = {"table": sample((8, 4)), "vector": sample((8,), seed=1)}
    with Output(path, tree, chunks=(2, 4)) as output:
        table, vector = output.sinks
        monkeypatch.setattr(
            files, "write_at", lambda *args: table.write((0, 0), tree["table"]) or write_at(*args)
        )
        vector.write((0,), tree["vector"])
        output.publish()
    for key, want in tree.items():
        assert_same(reference(path, key), want)


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_trees_keep_their_nesting_and_metadata(tmp_path, suffix):
    path, point = tmp_path / f"x{suffix}", collections.namedtuple("Point", "y x")
    a, b, c, d = (sample((n, 3), dtype, n) for n, dtype in enumerate(["u1", "f8", "i2", "f4"], 1))
    plain = {"layers": [{"w.é": a}, (None, b)], "empty": {}, "by/id": {10: c, 9: d}}
    tree = plain | {"point": point(b, a)}
    sources = save(path, tree, metadata={"note": "ü"})
    for source, want in zip(sources, jax.tree.leaves(tree), strict=True):
        assert_same(load(source), want)
    jax.tree.map(assert_same, jax.tree.map(load, open_source(path)), plain | {"point": {"y": b, "x": a}})
    assert_same(reference(path, "layers/0/w.é"), a)
    assert_same(reference(path, "by/id/9"), d)
    for holder in (path, sources[0], open_source(path, "point/x")):
        assert read_metadata(holder) == {"note": "ü"} | ({"format": "pt"} if suffix == ".safetensors" else {})


def test_arrays_added_by_another_program_are_not_hidden(tmp_path):
    save(tmp_path / "x.h5", [sample((2,))])
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file["extra"] = 1
    assert set(open_source(tmp_path / "x.h5")) == {"0", "extra"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_low_precision(tmp_path, dtype):
    want = (sample((6, 4)) + 1).astype(dtype)
    for suffix in (".npy", ".h5"):
        with pytest.raises(StorageError, match=rf"{dtype}.*\.safetensors or \.zarr"):
            save(tmp_path / f"x{suffix}", want)
    for suffix in (".safetensors", ".zarr"):
        assert_same(load(*save(tmp_path / f"x{suffix}", want)), want)
    [(_, tensor)] = safetensors.deserialize((tmp_path / "x.safetensors").read_bytes())
    assert tensor["data"] == want.tobytes()
    store = tensorstore.open(
        {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{tmp_path}/x.zarr/"}}
    ).result()
    assert_same(store.read().result(), want)


def test_every_zarr_chunk_is_stored_and_compressed(tmp_path):
    save(tmp_path / "x.zarr", np.zeros((300, 1000)))
    assert not load(open_source(tmp_path / "x.zarr", missing_chunks="error")).any()
    assert zarr.open_array(tmp_path / "x.zarr").nbytes_stored() < 10_000


X = sample((2, 2))


@pytest.mark.parametrize(
    ("name", "tree", "options", "message"),
    [
        ("x.npz", X, {}, r"\.npy, \.safetensors"),
        ("no/x.npy", X, {}, "does not exist"),
        ("x.npy", {"a": X}, {}, "one bare array"),
        ("x.npy", X, {"metadata": {"a": "b"}}, "one bare array"),
        ("x.npy", X, {"chunks": (1, 1)}, "no chunks"),
        ("x.npy", SimpleNamespace(shape=(2**55,), dtype="f4"), {}, r"128 PiB needed, .* free"),
        ("x.zarr", X, {"chunks": (1,)}, "each axis"),
        ("x.zarr", X, {"chunks": (0, 1)}, "positive"),
        ("x.safetensors", X.astype("c16"), {}, r"Save it as \.zarr"),
        ("x.safetensors", {"a": "text"}, {}, "not an array"),
        ("x.safetensors", {"__metadata__": X}, {}, "reserves"),
        ("x.safetensors", {"a/b": X, "a": {"b": X}}, {}, "both be saved"),
        ("x.zarr", {"a/b": X, "a": X}, {}, "both an array and"),
        *(
            (name, {key: X}, {}, "cannot name")
            for name in ("x.zarr", "x.h5")
            for key in ("../../up", "/root", "", ".", "a\0")
        ),
        ("x.zarr", {"zarr.json": X}, {}, "cannot name"),
    ],
)
def test_refusals_leave_nothing(tmp_path, name, tree, options, message):
    with pytest.raises(StorageError, match=message):
        Output(tmp_path / name, tree, **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("one_step", [True, False], ids=["renameat2", "portable"])
def test_replacing_an_input(tmp_path, monkeypatch, suffix, one_step):
    if not one_step:
        monkeypatch.setattr(replacing, "rename", lambda *args, swap: False)
    path = tmp_path / f"x{suffix}"
    [old] = save(path, X)
    with pytest.raises(StorageError, match="overwrite=True"):
        Output(path, X)
    with pytest.raises(KeyboardInterrupt), Output(path, X, overwrite=True) as output:
        output.sinks[0].write((0, 0), X * 0)
        raise KeyboardInterrupt
    with Output(path, X, overwrite=True) as output:
        for row in range(2):
            output.sinks[0].write((row, 0), load(old)[1 - row][None])
        output.publish()
    assert_same(reference(path), X[::-1])
    assert os.listdir(tmp_path) == [path.name]
    with pytest.raises(StorageError, match="after it was opened"):
        old.check()


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, suffix):
    with Output(tmp_path / f"x{suffix}", X) as output:
        save(tmp_path / f"x{suffix}", X + 1)
        with pytest.raises(StorageError, match="exists"):
            output.publish()
    assert_same(reference(tmp_path / f"x{suffix}"), X + 1)


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    (tmp_path / "x.zarr" / "thesis").mkdir(parents=True)
    with pytest.raises(StorageError, match="not replaced"):
        Output(tmp_path / "x.zarr", X, overwrite=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_everything_is_synced_before_it_shows(tmp_path, monkeypatch, suffix):
    path, synced = tmp_path / f"x{suffix}", set()
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.add((os.fstat(descriptor).st_ino, path.exists()))
    )
    save(path, X)
    wanted = [(tmp_path, True), *((inner, False) for inner in (path, *path.rglob("*")))]
    # Windows cannot sync a folder.
    assert synced >= {(p.stat().st_ino, shows) for p, shows in wanted if os.name == "posix" or p.is_file()}


KILLED_AT_EACH_STEP = """
    import json, os, signal, sys
    import h5py, jax.tree_util, numpy as np, tensorstore
    from outsize.storage import Output
    import outsize.storage.formats.hdf5.reader, outsize.storage.formats.hdf5.writer  # once for all children
    import outsize.storage.formats.zarr.reader, outsize.storage.formats.zarr.writer
    import outsize.storage.formats.safetensors

    def save(path, fatal_step):
        def count(frame, event, function):
            nonlocal fatal_step
            name = function.__name__ if event == "c_call" else frame.f_code.co_name if event == "call" else ""
            if name in ("mkdir", "flock", "write", "fsync", "rename", "replace", "unlink", "rmdir"):
                fatal_step -= 1
                if fatal_step < 0:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(count)
        with Output(path, np.ones((2, 2), "f4"), overwrite=True) as output:
            for row in range(2):
                output.sinks[0].write((row, 0), np.ones((1, 2), "f4"))
            output.publish()

    for line in sys.stdin:
        if os.fork() == 0:
            save(*json.loads(line))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def doomed_writer():
    with python(KILLED_AT_EACH_STEP) as process:
        yield process


@pytest.mark.sampled(1)
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.posix_only("fork")
def test_a_kill_at_any_step_leaves_the_old_or_the_new(tmp_path, doomed_writer, suffix):
    path, outcomes = tmp_path / f"x{suffix}", []
    for step in itertools.count():
        save(path, np.zeros((2, 2), "f4"), overwrite=True)
        assert os.listdir(tmp_path) == [path.name]
        print(json.dumps([str(path), step]), file=doomed_writer.stdin, flush=True)
        if (status := int(doomed_writer.stdout.readline())) == 0:
            break
        assert status == -signal.SIGKILL
        outcomes.append(reference(path).sum())
    assert set(outcomes) == {0, 4} and outcomes == sorted(outcomes)


@pytest.mark.posix_only("ulimit")
def test_a_limit_on_file_sizes_at_any_point(tmp_path):
    script = """
        import os, resource, sys
        import numpy as np
        from outsize.errors import StorageError
        from outsize.storage import Output, Scratch

        values = np.random.default_rng(0).random((100, 100))
        def save(suffix, **options):
            with Output(sys.argv[1] + "/x" + suffix, values, **options) as output:
                output.sinks[0].write((0, 0), values)
                output.publish()
        def spill():
            Scratch(sys.argv[1]).create(values.shape, values.dtype)

        attempts = [lambda s=s: save(s) for s in (".npy", ".safetensors", ".zarr", ".h5")]
        for limit in (0, 100, 3000, 50_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            for attempt in (*attempts, lambda: save(".h5", chunks=(10, 10)), spill):
                try:
                    attempt()
                except StorageError as error:
                    print(error)
                assert os.listdir(sys.argv[1]) == []
    """
    messages = run_python(script, tmp_path).splitlines()
    assert len(messages) == 24
    assert all(
        re.search(r"KiB needed, .* free", message) and "partial" not in message for message in messages
    ), messages


@pytest.mark.parametrize("call", ["outsize.storage.files.write_at", "os.fsync"])
def test_a_disk_that_fills_late_keeps_the_old_file(tmp_path, monkeypatch, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(tmp_path / "x.npy", X)
    monkeypatch.setattr(call, full)
    with pytest.raises(StorageError, match=r"No space left.*needed.*free"):
        save(tmp_path / "x.npy", X + 1, overwrite=True)
    assert_same(np.load(tmp_path / "x.npy"), X)
    assert os.listdir(tmp_path) == ["x.npy"]


@pytest.mark.posix_only("an open file is replaced")
def test_writing_bytes_atomically(tmp_path):
    write_atomically(tmp_path / "state", b"first")
    with open(tmp_path / "state", "rb") as earlier:
        write_atomically(tmp_path / "state", b"second")
        assert earlier.read() == b"first"
    assert (tmp_path / "state").read_bytes() == b"second"
    assert os.listdir(tmp_path) == ["state"]
