"""Files written by each format's own library read back with equal values."""

import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import xarray

from outsize.errors import StorageError
from outsize.storage import open_source
from tests.storage.helpers import (
    assert_reads_as,
    assert_same,
    few_descriptors,
    load,
    run_python,
    sample,
    save,
)

RECORD = np.dtype(
    [("id", ">i8"), ("label", "U3"), ("at", "f4", (2, 3)), ("inner", [("flag", "?")])], align=True
)


def records(shape, order="C"):
    array = np.zeros(shape, RECORD, order)
    array["id"], array["at"], array["inner"]["flag"] = (
        sample(shape, "i8"),
        sample((*shape, 2, 3)),
        sample(shape, "?"),
    )
    return array, {"id": array["id"], "at": array["at"], "inner/flag": array["inner"]["flag"]}


def assert_all_read_as(sources, arrays):
    assert set(sources) == set(arrays)
    for key, want in arrays.items():
        assert_reads_as(sources[key], np.asarray(want), boxes=4)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", ">c16"])
def test_npy_versions(tmp_path, version, dtype):
    with open(tmp_path / "x", "wb") as stream:
        np.lib.format.write_array(stream, sample((7, 3), dtype), version)
    assert_reads_as(open_source(tmp_path / "x"), sample((7, 3), dtype))


def test_npy_from_python_2(tmp_path):
    header = b"{'descr': '<f8', 'fortran_order': False, 'shape': (3L, 2L), }".ljust(69) + b"\n"
    (tmp_path / "x.npy").write_bytes(b"\x93NUMPY\1\0F\0" + header + sample((3, 2), "f8").tobytes())
    assert_reads_as(open_source(tmp_path / "x.npy"), sample((3, 2), "f8"))


@pytest.mark.parametrize("order", "CF")
def test_fields_of_a_structured_npy(tmp_path, order):
    array, fields = records((4000, 3), order)
    np.save(tmp_path / "x.npy", array)
    assert_all_read_as(open_source(tmp_path / "x.npy"), fields)
    assert open_source(tmp_path / "x.npy", "id").memmap() is None
    with pytest.raises(StorageError, match="U3"):
        open_source(tmp_path / "x.npy", "label")


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_npz(tmp_path, savez):
    arrays = {
        "c": sample((900, 300)),
        "f": sample((300, 500), ">i8").T,
        "one": sample(()),
        "none": sample((0, 2)),
    }
    table, fields = records((50,))
    savez(tmp_path / "x.npz", **arrays, table=table, text=np.array(["a"]), objects=np.array([{}]))
    assert_all_read_as(open_source(tmp_path / "x.npz"), arrays | {f"table/{k}": v for k, v in fields.items()})
    assert_all_read_as(open_source(tmp_path / "x.npz", "table"), fields)
    with pytest.raises(StorageError, match="pickled"):
        open_source(tmp_path / "x.npz", "objects")


def test_raw_binary(tmp_path):
    want = sample((20, 6), ">i2")
    (tmp_path / "x.bin").write_bytes(b"abc" + want.tobytes())
    for shape, expected in [((20, 6), want), ((-1, 6), want), (None, want.ravel()), (5, want[0, :5])]:
        assert_reads_as(open_source(tmp_path / "x.bin", dtype=">i2", shape=shape, offset=3), expected)
    assert open_source(tmp_path / "x.bin", dtype="bfloat16", offset=1).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "f4", "shape": (26,)}, "truncated"),
        ({"dtype": "f8"}, "whole number"),
        ({"dtype": "f4", "shape": (-1, -1)}, "at most one"),
        ({"dtype": "f4", "offset": 101}, "offset"),
        ({"dtype": "floaty"}, "not a dtype"),
        ({"dtype": object}, "cannot compute"),
        ({"shape": (25,)}, "needs a dtype"),
        ({"missing_chunks": "ignore"}, "'fill' or 'error'"),
        ({}, "raw binary"),
    ],
)
def test_bad_options(tmp_path, options, message):
    (tmp_path / "x.bin").write_bytes(bytes(100))
    with pytest.raises(StorageError, match=message):
        open_source(tmp_path / "x.bin", **options)


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".h5", ".npz", ".nc"])
def test_a_header_is_never_read_as_raw_values(tmp_path, suffix):
    path, want, key = tmp_path / f"x{suffix}", sample((4, 4)), None if suffix == ".npy" else "data"
    if suffix == ".npz":
        np.savez(path, data=want)
    elif suffix == ".nc":
        xarray.DataArray(want, name="data").to_netcdf(path, format="NETCDF3_CLASSIC")
    else:
        save(path, want)
    assert_same(load(open_source(path, key, dtype="float32")), want)
    for options in ({"dtype": "u1"}, {"dtype": "f4", "shape": (2, 8)}):
        with pytest.raises(StorageError, match=r"not raw binary.*float32 of shape \(4, 4\)"):
            open_source(path, key, **options)


def test_raw_values_after_a_header_or_like_one(tmp_path):
    np.save(tmp_path / "x.npy", want := sample((8,), "bfloat16"))
    assert_same(load(open_source(tmp_path / "x.npy", dtype="bfloat16", offset=128)), want)
    with pytest.raises(StorageError, match="values start at 128"):
        open_source(tmp_path / "x.npy", dtype="bfloat16", offset=64)
    np.array([5, ord("{"), 7], "<i8").tofile(tmp_path / "x.bin")
    assert load(open_source(tmp_path / "x.bin", dtype="<i8")).tolist() == [5, 123, 7]


def test_members_that_are_left_out_are_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file["text"], file["lost"] = sample((2,)), "words", h5py.ExternalLink("gone.h5", "x")
    np.savez(tmp_path / "x.npz", x=sample((2,)), text=np.array(["a"]))
    with zipfile.ZipFile(tmp_path / "x.npz", "a") as archive:
        archive.writestr("lost", b"notes")
    with h5py.File(tmp_path / "x.h5") as file:
        for given in (tmp_path / "x.h5", file, tmp_path / "x.npz"):
            with pytest.warns(UserWarning, match=r"Left out of .*: '(lost', 'text|text', 'lost)'"):
                assert set(open_source(given)) == {"x"}
            with pytest.raises(StorageError, match=r"link to 'x' in gone\.h5|not an \.npy"):
                open_source(given, "lost")


@pytest.mark.parametrize("name", ["a b é%20#?.npy" if os.name == "posix" else "a b é%20#.npy", "a b.zarr"])
def test_file_urls_are_unquoted(tmp_path, name):
    url = (tmp_path / name).as_uri()
    save(url, sample((3,)))
    assert os.listdir(tmp_path) == [name]
    for given in (url, url.replace("file://", "file://localhost"), f"{tmp_path.as_uri()}/a%20b*"):
        assert_same(load(open_source(given)), sample((3,)))


def test_safetensors(tmp_path):
    dtypes = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "bfloat16"]
    dtypes += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
    arrays = {dtype: sample((5, 3), dtype) for dtype in dtypes} | {"one": sample(()), "none": sample((0, 4))}
    safetensors.numpy.save_file(arrays, tmp_path / "x")
    assert_all_read_as(open_source(tmp_path / "x"), arrays)


def test_safetensors_with_two_floats_in_a_byte(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + bytes([0x21, 0x73, 0x0F]))
    want = np.array([[0.5, 1, 1.5], [6, -6, 0]], ml_dtypes.float4_e2m1fn)
    assert_reads_as(open_source(tmp_path / "x", "w"), want, boxes=30)


@pytest.mark.posix_only("symbolic links")
def test_a_sharded_checkpoint_behind_links(tmp_path):
    arrays, folder = {"a.w": sample((4, 2)), "b.w": sample((3,), "i4")}, tmp_path / "model"
    folder.mkdir()
    for key, array in arrays.items():
        safetensors.numpy.save_file({key: array}, tmp_path / key)
        (folder / f"{key}.safetensors").symlink_to(tmp_path / key)
    assert_all_read_as(open_source(folder), arrays)
    (tmp_path / "index").write_text(json.dumps({"weight_map": {key: f"{key}.safetensors" for key in arrays}}))
    (folder / "model.safetensors.index.json").symlink_to(tmp_path / "index")
    safetensors.numpy.save_file({"stray": sample((2,))}, folder / "other.safetensors")
    assert_all_read_as(open_source(folder), arrays)
    assert_all_read_as(open_source(folder / "model.safetensors.index.json"), arrays)
    (tmp_path / "index").write_text(json.dumps({"weight_map": {"a.w": "../a.w"}}))
    with pytest.raises(StorageError, match="not a file in the checkpoint's folder"):
        open_source(folder)


@pytest.mark.sampled(23)
@pytest.mark.parametrize("dtype", ["<f4", ">i8", "i2", "?", "c8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (7, 9)},
        {"chunks": (7, 9), "compression": "gzip"},
        {"chunks": (128, 130), "compression": "gzip"},
        {"chunks": (128, 130), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (128, 130), "compression": "lzf"},
    ],
    ids=str,
)
def test_hdf5_layouts(tmp_path, dtype, options):
    want = sample((300, 140), dtype)
    with h5py.File(tmp_path / "x", "w", userblock_size=1024) as file:
        file.create_dataset("x", data=want, **options)
    assert_reads_as(open_source(tmp_path / "x", "x"), want, boxes=3)
    assert open_source(tmp_path / "x", "x").layout.chunks == options.get("chunks")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_deflated_chunks_are_inflated_outside_the_lock_of_h5py(tmp_path, monkeypatch, dtype, shuffle):
    want = sample((200, 100), dtype)
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = [file.createDimension(name, n) for name, n in zip("yx", want.shape)]
        options = {"zlib": True, "shuffle": shuffle, "fletcher32": True, "chunksizes": (64, 100)}
        file.createVariable("v", dtype, dims, **options)[:] = want
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    assert_reads_as(open_source(tmp_path / "x.nc", "v"), want)


def test_hdf5_groups_links_and_unwritten_data(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["far"] = sample((6,), seed=3)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["a/b/x"], file["a/one"], file["text"], file["null"] = (
            sample((4, 3)),
            2.5,
            "words",
            h5py.Empty("f"),
        )
        file["a/loop"], file["soft"], file["broken"] = (
            file["a"],
            h5py.SoftLink("/a/one"),
            h5py.SoftLink("/no"),
        )
        file["external"] = h5py.ExternalLink("other.h5", "far")
        file.create_dataset("blank", (5,), "i4", fillvalue=7)
        file.create_dataset("none", (0, 3), "f4", maxshape=(None, 3))
        file.create_dataset("sparse", (3, 9000), "f4", chunks=(1, 9000), compression="gzip", fillvalue=-1)[
            1
        ] = 4
        layout = h5py.VirtualLayout((6,), "f4")
        layout[:] = h5py.VirtualSource("other.h5", "far", (6,))
        file.create_virtual_dataset("virtual", layout)
        keys = ["a/b/x", "a/one", "soft", "external", "blank", "none", "sparse", "virtual"]
        arrays = {key: file[key][...] for key in keys}
    assert_all_read_as(open_source(tmp_path / "x.h5"), arrays)
    assert set(open_source(tmp_path / "x.h5", "a")) == {"b/x", "one"}
    (tmp_path / "other.h5").unlink()
    with pytest.raises(StorageError, match=r"other\.h5, which is missing"):
        open_source(tmp_path / "x.h5", "virtual")


f4, f8, i1, i2 = np.float32, np.float64, np.int8, np.int16
CF_CASES = {
    "plain": ("i2", {}),
    "single": ("i2", {"scale_factor": f4(0.1), "add_offset": f4(3), "_FillValue": i2(-7)}),
    "double": ("i2", {"scale_factor": f8(0.1), "add_offset": f8(3), "missing_value": i2([-7, 5])}),
    "mixed": ("i2", {"scale_factor": f4(0.1), "add_offset": f8(3)}),
    "wide": ("i4", {"scale_factor": f4(0.1), "add_offset": f4(3)}),
    "scale": ("i4", {"scale_factor": f4(0.1)}),
    "offset": ("i1", {"add_offset": f4(0.3)}),
    "masked": ("i2", {"_FillValue": i2(-7)}),
    "masked_wide": ("i4", {"_FillValue": np.int32(-7), "missing_value": np.int32(2)}),
    "masked_float": ("f4", {"_FillValue": f4(-7)}),
    "nan": ("f8", {"_FillValue": np.nan}),
    "unsigned": ("i1", {"_Unsigned": "true"}),
    "all": ("i2", {"_Unsigned": "true", "_FillValue": i2(-7), "scale_factor": f4(2)}),
}


@pytest.mark.filterwarnings("ignore:variable .* has multiple fill values")
@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"])
@pytest.mark.parametrize("unlimited", [False, True])
def test_netcdf_is_decoded_as_by_xarray(tmp_path, format, unlimited):
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format=format) as file:
        file.createDimension("t", None if unlimited else 41)
        file.createDimension("x", 7)
        file.createVariable("x", "f4", ("x",))[:] = np.arange(7)
        file.createVariable("température", "f8", ())[...] = 1.5
        file.createVariable("letters", "S1", ("x",))
        for key, (dtype, attributes) in CF_CASES.items():
            variable = file.createVariable(key, dtype, ("t", "x"), fill_value=attributes.get("_FillValue"))
            variable.set_auto_maskandscale(False)
            variable.setncatts({name: value for name, value in attributes.items() if name != "_FillValue"})
            variable[:] = sample((41, 7), dtype) % 20 - 10
    for decode in (True, False):
        with xarray.open_dataset(tmp_path / "x.nc", mask_and_scale=decode) as dataset:
            arrays = {key: variable.values for key, variable in dataset.variables.items() if key != "letters"}
        sources = open_source(tmp_path / "x.nc", decode=decode)
        assert set(sources) == set(arrays)
        for key, want in arrays.items():
            assert_reads_as(sources[key], want, boxes=2)


@pytest.mark.parametrize("records", [0, 5])
def test_the_only_record_variable_of_netcdf3_is_not_padded(tmp_path, records):
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format="NETCDF3_CLASSIC") as file:
        dims = file.createDimension("t", None), file.createDimension("x", 3)
        file.createVariable("v", "i2", dims)[:records] = sample((records, 3), "i2")
    assert_reads_as(open_source(tmp_path / "x.nc", "v"), sample((records, 3), "i2"))


def test_netcdf3_attributes_may_have_any_name(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format="NETCDF3_CLASSIC") as file:
        variable = file.createVariable("v", "f4", [file.createDimension("x", 3)])
        variable[:] = sample((3,))
        variable.setncattr("data", f4([7, 8, 9]))
        file.setncatts(dict.fromkeys(["mode", "variables", "dimensions", "fp"], "text"))
    assert_same(load(open_source(tmp_path / "x.nc", "v")), sample((3,)))


def test_open_objects_of_h5py_and_xarray(tmp_path):
    want = sample((30, 8))
    with (
        h5py.File(tmp_path / "x.h5", "w") as file,
        h5py.File("y", "w", "core", backing_store=False) as memory,
    ):
        for root in (file, memory):
            root["g/plain"] = want
            dataset = root.create_dataset("g/packed", data=want, chunks=(4, 4), compression="gzip")
            assert_same(load(open_source(dataset)), want)
            assert_same(load(open_source(root["g"])["plain"]), want)
    with pytest.raises(StorageError, match="closed"):
        open_source(dataset)
    xarray.Dataset({"v": (("y", "x"), want), "w": ((), 3.0)}).to_netcdf(
        tmp_path / "x.nc", encoding={"v": {"chunksizes": (5, 8)}}
    )
    with xarray.open_dataset(tmp_path / "x.nc") as dataset:
        assert open_source(dataset["v"]).layout.chunks == (5, 8)
        assert_reads_as(open_source(dataset["v"][2:].T), want[2:].T)
        assert_all_read_as(open_source(dataset), {"v": want, "w": 3.0})


def test_globs_join_in_natural_order_and_lists_in_their_own(tmp_path):
    parts = {n: sample((n * 16, 4), seed=n) for n in (0, 1, 2, 10)}
    for n, part in parts.items():
        np.save(tmp_path / f"part{n}.npy", np.asfortranarray(part) if n == 2 else part)
        np.savez(tmp_path / f"part{n}.npz", x=part, y=part[:, 0])
    want = np.concatenate(list(parts.values()))
    assert_reads_as(open_source(tmp_path / "part*.npy"), want, boxes=30)
    assert_all_read_as(open_source(f"{tmp_path}/part*.npz"), {"x": want, "y": want[:, 0]})
    listed = open_source([tmp_path / "part10.npy", tmp_path / "part1.npy"])
    assert_reads_as(listed, np.concatenate([parts[10], parts[1]]), boxes=30)


@pytest.mark.parametrize(
    "odd", [sample((2, 5)), sample((2, 4), "f8"), sample(())], ids=["shape", "dtype", "rank"]
)
def test_files_that_do_not_match_are_not_joined(tmp_path, odd):
    np.save(tmp_path / "1.npy", sample((2, 4)))
    np.save(tmp_path / "2.npy", odd)
    with pytest.raises(StorageError, match=r"Cannot join .*1\.npy.*2\.npy"):
        open_source(tmp_path / "*.npy")


@pytest.mark.parametrize("name", ["DATA.NPY", "a b/é ü", "[1].h5"])
def test_any_name_opens_and_outlasts_a_change_of_directory(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME" if os.name == "posix" else "USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    with open(name, "wb") as stream:
        np.save(stream, sample((3,)))
    sources = [open_source(name), open_source(f"~/{name}")]
    monkeypatch.chdir("/")
    for source in sources:
        assert_same(load(source), sample((3,)))


def test_what_cannot_be_opened_says_why(tmp_path):
    (tmp_path / "empty.npy").touch()
    np.save(tmp_path / "lone.npy", sample((3,)))
    np.save(tmp_path / "half.npy", sample((3,), "bfloat16"))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "x.npz", first=1, second=2)
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    for name, key, message in [
        ("absent.npy", None, r"absent\.npy: (No such file|File not found|.* cannot find)"),
        ("empty.npy", None, "is empty"),
        ("lone.npy", "x", "Leave out the key"),
        ("half.npy", None, "does not record bfloat16"),
        ("objects.npy", None, "pickled"),
        ("x.npz", "third", "'first', 'second'"),
        ("model.pt", None, "convert it to safetensors"),
        ("*.h5", None, "No file matches"),
        ("", None, "is a folder"),
    ]:
        with pytest.raises(StorageError, match=message):
            open_source(tmp_path / name, key)
    for value, message in [([], "is empty"), (3, "Cannot open"), ("nosuch://x.zarr", "its scheme")]:
        with pytest.raises(StorageError, match=message):
            open_source(value)


@pytest.mark.posix_only("named pipes")
def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StorageError, match="not a regular file"):
        open_source(tmp_path / "pipe")


@pytest.mark.posix_only("ulimit")
def test_sources_and_loans_do_not_exhaust_descriptors(tmp_path):
    np.save(tmp_path / "x.npy", sample((16,)))
    with few_descriptors(100):
        sources = [open_source(tmp_path / "x.npy") for _ in range(1000)]
        loans = [source.lend((0,), (16,)) for source in sources]
    assert_same(loans[0].array, sample((16,)))
    assert_same(load(sources[-1]), sample((16,)))


def test_formats_are_imported_late_and_absent_libraries_are_explained(tmp_path):
    h5py.File(tmp_path / "x.h5", "w").close()
    script = """
        import sys
        sys.modules.update(h5py=None, tensorstore=None, zarr=None, xarray=None)
        import numpy as np
        from outsize.errors import StorageError
        from outsize.storage import Output, open_source
        prefix = "outsize.storage.formats."
        formats = {name.removeprefix(prefix) for name in sys.modules if name.startswith(prefix)}
        assert formats == {"npy", "zarr"}, formats  # of the second, just the names of its documents
        assert not {"outsize.storage.cf", "outsize.storage.objects"} & set(sys.modules)
        for attempt in (lambda: open_source(sys.argv[1]), lambda: Output(sys.argv[2], np.ones(3))):
            try:
                attempt()
            except StorageError as error:
                print(error)
    """
    output = run_python(script, tmp_path / "x.h5", tmp_path / "x.zarr")
    assert "pip install h5py" in output and "pip install tensorstore zarr" in output
    assert os.listdir(tmp_path) == ["x.h5"]


@pytest.mark.parametrize("name", ["x.h5", "x.npz", "x.zarr"])
def test_threads_share_a_compressed_source(tmp_path, name):
    want, path = sample((4096, 64)), tmp_path / name
    if name == "x.h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=want, chunks=(128, 64), compression="gzip")
    elif name == "x.npz":
        np.savez_compressed(path, x=want)
    else:
        save(path, {"x": want}, chunks=(128, 64))
    source, got = open_source(path, "x"), np.zeros_like(want)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda row: source.read((row, 0), got[row : row + 50]), range(0, len(want), 50)))
    assert_same(got, want)
