"""Inputs that are changed, cut short or corrupt give errors, never wrong numbers."""

import contextlib
import json
import os
import shutil
from unittest.mock import Mock

import h5py
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from outsize.errors import StorageError
from outsize.storage import open_source, raw
from outsize.system import pages
from tests.storage.helpers import assert_same, load, sample, save

X = sample((300, 40))


def write_hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, **options)


def write_netcdf3(path):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("a", 300)
        file.createDimension("b", 40)
        file.createVariable("x", "f4", ("a", "b"))[:] = X


WRITERS = {
    "x.npy": lambda path: np.save(path, X),
    "stored.npz": lambda path: np.savez(path, x=X),
    "deflated.npz": lambda path: np.savez_compressed(path, x=X),
    "x.safetensors": lambda path: safetensors.numpy.save_file({"x": X}, path),
    "contiguous.h5": write_hdf5,
    "small.h5": lambda path: write_hdf5(path, chunks=(10, 40), compression="gzip"),
    "large.h5": lambda path: write_hdf5(path, chunks=(150, 40), compression="gzip", shuffle=True),
    "x.nc": write_netcdf3,
}


def open_x(path):
    return open_source(path, None if path.suffix in (".npy", ".zarr") else "x")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("how", ["changed", "replaced", "truncated", "deleted"])
def test_a_file_that_changes_after_opening(tmp_path, name, how):
    path = tmp_path / name
    WRITERS[name](path)
    source, data, status = open_x(path), path.read_bytes(), path.stat()
    assert_same(load(source), X)
    if how == "changed":
        path.write_bytes(data[:-200] + bytes(200))
    elif how == "replaced":
        (tmp_path / "new").write_bytes(data[:-200] + bytes(200))
        os.utime(tmp_path / "new", ns=(status.st_atime_ns, status.st_mtime_ns))
        os.replace(tmp_path / "new", path)
    elif how == "truncated":
        os.truncate(path, 150)
    else:
        path.unlink()
    uses = [source.check, lambda: load(source), lambda: source.take(np.array([299]), (0,), X[:1].copy())]
    for use in uses + [lambda: source.lend((0, 0), X.shape)] * source.layout.mappable:
        with pytest.raises(StorageError, match=f"{name} was {how.replace('replaced', 'changed')}"):
            use()


@pytest.mark.posix_only("tiles are maps")
def test_a_file_that_shrinks_while_it_is_mapped_without_a_lease_is_not_a_bus_error(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    source, load_pages = open_source(tmp_path / "x.npy"), pages.load_pages
    monkeypatch.setattr(
        raw, "WriterBar", Mock(**{"is_scarce.return_value": False, "return_value.is_too_late": False})
    )
    monkeypatch.setattr(
        pages, "load_pages", lambda *bounds: (os.truncate(source.path, 0), load_pages(*bounds))
    )
    with pytest.raises(StorageError, match="truncated"):
        source.lend((0, 0), X.shape)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_short_at_any_point_is_refused_on_opening(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    size = path.stat().st_size
    for length in sorted({size - 1, size // 2, *range(0, 200, 13)}, reverse=True):
        os.truncate(path, length)
        os.utime(path, (0, 0))
        with pytest.raises(StorageError, match=name):
            open_x(path)


@pytest.mark.parametrize("name", ["deflated.npz", "small.h5", "large.h5", "x.zarr"])
def test_a_flipped_bit_in_compressed_data_is_an_error(tmp_path, name):
    path = file = tmp_path / name
    if name == "x.zarr":
        save(path, X)
        file = path / "c/0/0"
    else:
        WRITERS[name](path)
    data = file.read_bytes()
    for at in np.linspace(0.5 * len(data), len(data) - 200, 12).astype(int):
        file.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with pytest.raises(StorageError, match=name):
            load(open_x(path))


def write_virtual(path, file, key="x"):
    with h5py.File(path, "w") as root:
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource(str(file), key, X.shape)
        root.create_virtual_dataset("x", layout)


@pytest.mark.parametrize("file", ["a.h5", "/moved/away/a.h5", "middle.h5"])
def test_the_sources_of_a_virtual_dataset_are_found_and_watched(tmp_path, file):
    write_hdf5(tmp_path / "a.h5")
    write_virtual(tmp_path / "middle.h5", "a.h5")
    write_virtual(tmp_path / "x.h5", file)
    source = open_x(tmp_path / "x.h5")
    assert_same(load(source), X)
    (tmp_path / "a.h5").unlink()
    with pytest.raises(StorageError, match=r"a\.h5 was deleted"):
        load(source)


@pytest.mark.parametrize(
    ("file", "key", "message"),
    [
        ("inner/a.h5", "x", r"inner.a\.h5, which is missing"),
        ("a.h5", "y", r"'y' in .*a\.h5, which lacks it"),
        (".", "y", r"'y' in .*x\.h5, which lacks it"),
        ("middle.h5", "x", r"gone\.h5, which is missing"),
    ],
)
def test_a_virtual_dataset_is_not_filled_in_for_a_lost_source(tmp_path, file, key, message):
    write_hdf5(tmp_path / "a.h5")
    write_virtual(tmp_path / "middle.h5", "gone.h5")
    write_virtual(tmp_path / "x.h5", file, key)
    with pytest.raises(StorageError, match=message):
        open_x(tmp_path / "x.h5")


def test_a_virtual_source_in_the_working_directory_is_missed_after_leaving_it(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path)
    write_hdf5("a.h5")
    write_virtual("inner/x.h5", "a.h5")
    source = open_x(tmp_path / "inner/x.h5")
    assert_same(load(source), X)
    monkeypatch.chdir("/")
    with pytest.raises(StorageError, match=r"a\.h5"):
        load(source)


def test_external_storage_that_is_cut_short_is_not_read_as_zeros(tmp_path):
    first, rest = tmp_path / "first", tmp_path / "rest"
    first.write_bytes(b"head" + X[:100].tobytes())
    X[100:].tofile(rest)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        external = [(first, 4, X[:100].nbytes), (rest, 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("x", X.shape, X.dtype, external=external)
    assert_same(load(open_x(tmp_path / "x.h5")), X)
    os.truncate(rest, X[100:].nbytes - 1)
    with pytest.raises(StorageError, match="rest is damaged: it is truncated"):
        open_x(tmp_path / "x.h5")


def npy_with(header):
    return b"\x93NUMPY\2\0" + len(header).to_bytes(4, "little") + header.encode() + bytes(64)


def safetensors_with(header):
    text = header if isinstance(header, str) else json.dumps(header)
    return len(text).to_bytes(8, "little") + text.encode() + bytes(4)


def tensor(shape=(1,), offsets=(0, 4)):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


def nested(depth, version=1):
    structure = f'{{"version": {version}, "tree": ' + '{"list": [' * depth + '"x"' + "]}" * depth + "}"
    return safetensors_with({"x": tensor(), "__metadata__": {"outsize.tree": structure}})


ABSURD = {
    "limit is 262144": b"\x93NUMPY\2\0\xff\xff\xff\xff",
    "version 9.0": b"\x93NUMPY\x09\0" + bytes(99),
    "1 EiB": npy_with(repr({"descr": "<f4", "fortran_order": False, "shape": (2**40, 0, 2**40)})),
    "33 axes": npy_with(repr({"descr": "<f4", "fortran_order": False, "shape": (1,) * 33})),
    "is not a shape": npy_with(repr({"descr": "<f4", "fortran_order": False, "shape": (-1,)})),
    "cannot be understood": npy_with("[" * 100_000),
    "limit is 100000000": b"\xff" * 8 + b"{",
    "damaged: its header is n": safetensors_with('{"x":' + "[" * 100_000),
    "repeats a key": safetensors_with('{"x": 1, "x": 2}'),
    "overlap": safetensors_with({"x": tensor(), "y": tensor()}),
    "does not take 4 bytes": safetensors_with({"x": tensor((2,))}),
    "more than 100 deep": nested(101),
    "version 2": nested(1, version=2),
}


@pytest.mark.parametrize("message", ABSURD)
def test_absurd_headers(tmp_path, message):
    (tmp_path / "x").write_bytes(ABSURD[message])
    with pytest.raises(StorageError, match=message):
        open_source(tmp_path / "x")


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("seeds"), sample((3, 2))
    np.save(folder / "plain.npy", small.T)
    np.save(folder / "records.npy", np.zeros(2, [("a", "i4", (2,)), ("b", [("c", ">f8")])]))
    np.savez(folder / "stored.npz", x=small)
    np.savez_compressed(folder / "deflated.npz", x=small)
    save(folder / "tree.safetensors", {"a": [small, None], "b": (small,)})
    (folder / "index.json").write_text(json.dumps({"weight_map": {"a/0": "tree.safetensors"}}))
    save(folder / "x.zarr", small)
    return folder


def read_if_it_opens(path, data):
    path.write_bytes(data)
    os.utime(path, (0, 0))  # an old file opens without waiting for the clock to tick
    with contextlib.suppress(StorageError):
        for source in jax.tree.leaves(open_source(path)):
            source.read([0] * len(source.shape), np.empty([min(n, 3) for n in source.shape], source.dtype))


TOKENS = [
    b"-1",
    b"0",
    b"9" * 20,
    b"1e9",
    b"[]",
    b"()",
    b"{}",
    b"None",
    b"null",
    b"true",
    b"'O'",
    b'""',
    b"\\",
    b"V0",
]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "name", ["plain.npy", "records.npy", "stored.npz", "deflated.npz", "tree.safetensors", "index.json"]
)
@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_mutated_bytes_give_only_our_errors(seeds, name, data):
    content = bytearray((seeds / name).read_bytes())
    patches = st.binary(min_size=1, max_size=4) | st.sampled_from(TOKENS)
    for at, patch in data.draw(
        st.lists(st.tuples(st.integers(0, len(content)), patches), min_size=1, max_size=3)
    ):
        content[at : at + len(patch)] = patch
    read_if_it_opens(seeds / "mutant", content)


WORDS = st.sampled_from(
    ["", "x", "<f4", "|V0", "O", "(2,)i1", "F4", "U8", "F32", "bool", "..", "\ud800", "regular"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.sampled_from([2**31, 2**64, 0.5]) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(WORDS, inner, max_size=2)
    ),
    max_leaves=6,
)


def mutate(data, node):
    """The same nesting, with any value in place of one part."""
    keys = (
        list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list | tuple) else []
    )
    if not keys or data.draw(st.integers(0, 5)) == 5:
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(keys))
    child = mutate(data, node[key])
    return (
        node | {key: child} if isinstance(node, dict) else type(node)([*node[:key], child, *node[key + 1 :]])
    )


@pytest.mark.parametrize("format", ["npy", "safetensors", "tree", "zarr"])
@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_mutated_fields_give_only_our_errors(seeds, format, data):
    path = seeds / "mutant"
    if format == "npy":
        header = {
            "descr": [("a", "<i2", (2,)), ("b", [("c", ">f4")])],
            "fortran_order": True,
            "shape": (2, 2),
        }
        content = npy_with(ascii(mutate(data, header)))
    elif format == "safetensors":
        content = safetensors_with(mutate(data, {"x": tensor(), "__metadata__": {"a": "b"}}))
    elif format == "tree":
        structure = mutate(data, {"version": 1, "tree": {"dict": [["a", {"tuple": ["x", None]}]]}})
        content = safetensors_with({"x": tensor(), "__metadata__": {"outsize.tree": json.dumps(structure)}})
    else:
        path = seeds / "mutant.zarr" / "zarr.json"
        if not path.exists():
            shutil.copytree(seeds / "x.zarr", path.parent, copy_function=shutil.copy)
        content = json.dumps(mutate(data, json.loads((seeds / "x.zarr/zarr.json").read_text()))).encode()
    read_if_it_opens(path, content)
