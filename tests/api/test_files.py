import json

import dask.array
import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
import zarr
from safetensors.numpy import load_file

import outsize as oz
from outsize.api import files
from outsize.api.cli import main
from tests.engine.helpers import assert_same, normal, on_disk

X = normal(600, 500)
READERS = {
    ".npy": np.load,
    ".safetensors": lambda path: load_file(path)["data"],
    ".zarr": lambda path: zarr.open_array(path)[...],
    ".h5": lambda path: h5py.File(path)["data"][...],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("suffix", READERS)
def test_save_keeps_every_bit(suffix, dtype, tmp_path):
    x = (X.astype(np.float64) * 2**40 + 0.1).astype(dtype)
    oz.save(tmp_path / f"x{suffix}", on_disk(x))
    assert_same(READERS[suffix](tmp_path / f"x{suffix}"), x, 0)
    assert_same(np.asarray(oz.open(tmp_path / f"x{suffix}")), x, 0)


def test_saving_onto_an_input_needs_overwrite_and_is_safe(tmp_path):
    oz.save(path := tmp_path / "x.npy", X)
    with pytest.raises(oz.StorageError, match="overwrite=True"):
        oz.save(path, X)
    with oz.memory_budget("256KiB"):
        oz.save(path, oz.open(path)[::-1] + 1, overwrite=True)
    assert_same(np.load(path), X[::-1] + 1)


@pytest.mark.parametrize("tree", [{"a": "text"}, [], {"a": object()}])
def test_save_refuses_what_is_no_array(tree, tmp_path):
    with pytest.raises(oz.StorageError):
        oz.save(tmp_path / "x.safetensors", tree)
    assert list(tmp_path.iterdir()) == []


class Reader:
    shape, dtype, largest = X.shape, np.dtype("float64"), 0

    def __getitem__(self, index):
        self.largest = max(self.largest, X[index].size)
        return X[index] / np.float64(3)

    def __array__(self, *arguments, **options):
        raise AssertionError("loaded whole")


def test_save_streams_the_arrays_of_other_libraries(tmp_path):
    reader, masked = Reader(), np.ma.masked_less(X, 0)
    lazy = dask.array.from_array(reader, chunks=(50, 500), meta=np.empty((0, 0)))
    with h5py.File(tmp_path / "x.h5", "w") as file, oz.memory_budget("4MiB"):
        file.create_dataset("x", data=X).attrs["scale_factor"] = 2.0
        tree = [reader, lazy, xarray.DataArray(lazy), file["x"], zarr.create_array({}, data=X), masked]
        oz.save(tmp_path / "y.safetensors", tree)
    saved = load_file(tmp_path / "y.safetensors")
    for k, want in enumerate([*[X / np.float64(3)] * 3, X, X, masked.filled(np.nan)]):
        assert_same(saved[str(k)], want, 0)
    assert reader.largest < X.size / 4


@pytest.mark.parametrize(("rows", "least", "most"), [(16, 2**28, 2**28), (4096, 4 * 2**27, 2**31)])
def test_save_takes_what_the_chunks_need_and_no_more(tmp_path, monkeypatch, rows, least, most):
    zarr.create_array(tmp_path / "x.zarr", shape=(2**14, 2**13), chunks=(rows, 2**13), dtype="f4")
    budgets = []

    def only_plan(self, arguments, request, options, watch):
        budgets.append(options.budget)
        self.explain(arguments, request, options)
        return []

    monkeypatch.setattr(files.Executable, "run", only_plan)
    with oz.memory_budget("8GiB"):
        oz.save(tmp_path / "y.zarr", oz.open(tmp_path / "x.zarr"))
    assert least <= budgets[0] <= most


def test_commands_tell_of_what_they_leave_out(tmp_path, capsys):
    np.savez(tmp_path / "x.npz", x=X, names=np.array(["a"]))
    assert main(["convert", str(tmp_path / "x.npz"), str(tmp_path / "y.h5")]) == 0
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("outsize: warning: Left out") and "'names'" in line


def test_tiles_follow_chunks(tmp_path):
    oz.save(tmp_path / "x.zarr", np.tile(X, (10, 1)), chunks=(170, 300))
    x, f = oz.open(tmp_path / "x.zarr"), oz.jit(lambda x: x.sum(0), budget="8MiB")
    assert_same(f(x), 10 * X.sum(0))
    assert f.explain(x).bytes_read == pytest.approx(10 * X.nbytes, rel=0.02)


@pytest.mark.slow
def test_a_rechunk_reads_and_writes_at_most_twice(tmp_path):
    x = np.tile(X, (5, 6))
    oz.save(tmp_path / "rows.zarr", x, chunks=(30, 3000))
    arguments = [str(tmp_path / "rows.zarr"), str(tmp_path / "columns.zarr"), "--chunks", "3000,30"]
    assert main(["convert", *arguments, "--budget", "8MiB"]) == 0
    columns = zarr.open_array(tmp_path / "columns.zarr")
    assert columns.chunks == (3000, 30)
    assert_same(columns[...], x, 0)
    plan = oz.jit(lambda x: x.T, budget="8MiB").explain(oz.open(tmp_path / "rows.zarr"))
    assert max(plan.bytes_read, plan.bytes_written) <= 2 * x.nbytes


def test_info(tmp_path, capsys):
    oz.save(path := str(tmp_path / "x.h5"), {"a": {"b": X}}, chunks=(10, 500))
    assert main(["info", path, "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)["arrays"]
    assert listed == {
        "key": "a/b",
        "shape": [600, 500],
        "dtype": "float32",
        "chunks": [10, 500],
        "bytes": X.nbytes,
    }
    assert main(["info", path]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["a/b", "(600,", "500)"]


@pytest.mark.parametrize(
    ("values", "dtype", "holds"),
    [
        ([1.5, np.nan], "bfloat16", True),
        ([1.0, 255.0], "uint8", True),
        ([1e6], "float16", False),
        ([0.5], "int32", False),
        ([-1], "uint64", False),
        ([2**40], "int32", False),
        (np.float32([2**31]), "int32", False),
        ([2.0**63], "int64", False),
    ],
)
def test_convert_rounds_floats_but_spoils_nothing(values, dtype, holds, tmp_path, capsys):
    np.save(tmp_path / "x.npy", values)
    status = main(
        ["convert", str(tmp_path / "x.npy"), str(out := tmp_path / "y.safetensors"), "--dtype", dtype]
    )
    assert (status, out.exists(), len(capsys.readouterr().err.splitlines())) == (1 - holds, holds, 1 - holds)
    if holds:
        assert_same(oz.open(out), np.array(values).astype(jnp.dtype(dtype)))


def test_exit_statuses(capsys):
    assert main(["info", "missing.npy"]) == 1
    assert capsys.readouterr().err.startswith("outsize: ")
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "a", "b", "--budget", "lots"])


@pytest.mark.slow
def test_demo(capsys):
    assert main(["demo", "--size", "8MiB", "--budget", "2MiB", "--steps", "5"]) == 0
    losses = [
        float(line.split()[3]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")
    ]
    assert losses[0] == pytest.approx(np.log(2), abs=1e-3)
    assert losses[-1] < losses[0] / 2


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith(f"outsize {oz.__version__}, JAX 0.")
