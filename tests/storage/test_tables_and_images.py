"""Parquet, TIFF, records and other formats, in files written by their own libraries."""

import gzip
import shutil
import warnings
import zipfile

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import tifffile
import zarr

import outsize as oz
from outsize.storage import open_source

from .helpers import assert_reads_as, load, sample

ROWS = 700


def table():
    gaps = np.arange(ROWS) % 9 == 0
    vectors = sample((ROWS, 3))
    return pa.table(
        {
            "x": sample(ROWS),
            "n": sample(ROWS, "int64"),
            "flag": sample(ROWS, bool),
            "holes": pa.array(sample(ROWS, "int16"), mask=gaps),
            "level": pa.array(sample(ROWS, "uint8")).dictionary_encode(),
            "fixed": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 3),
            "listed": list(vectors),
            "point": pa.StructArray.from_arrays([sample(ROWS, seed=1), sample(ROWS, seed=2)], ["a", "b"]),
        }
    ), {
        "x": sample(ROWS),
        "n": sample(ROWS, "int64"),
        "flag": sample(ROWS, bool),
        "holes": np.where(gaps, np.nan, sample(ROWS)),
        "level": sample(ROWS, "uint8"),
        "fixed": vectors,
        "listed": vectors,
        "point/a": sample(ROWS, seed=1),
        "point/b": sample(ROWS, seed=2),
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zstd", "use_dictionary": False},
        {"compression": "gzip", "data_page_version": "2.0"},
    ],
    ids=str,
)
def test_parquet_columns_in_uneven_row_groups(tmp_path, options):
    columns, want = table()
    with pq.ParquetWriter(tmp_path / "t", columns.schema, **options) as writer:
        for low, high in ((0, 300), (300, 310), (310, 310), (310, ROWS)):
            writer.write_table(columns[low:high])
    opened = open_source(tmp_path / "t")
    assert opened.keys() == want.keys()
    for key, source in opened.items():
        assert_reads_as(source, want[key])


def test_parquet_from_pandas_in_a_folder_of_parts(tmp_path):
    frame = pd.DataFrame({"x": sample(90), "name": "a", "when": pd.date_range("2000", periods=90)})
    for k in range(3):
        frame[30 * k : 30 * k + 30].to_parquet(tmp_path / f"part-{k * 5}.parquet")
    (tmp_path / "_SUCCESS").touch()
    with pytest.warns(UserWarning, match="'name', 'when'"):
        assert_reads_as(open_source(tmp_path)["x"], sample(90))


def test_a_row_group_over_the_budget_is_streamed(tmp_path):
    values = sample(600_000, "int32")
    pq.write_table(pa.table({"n": values}), tmp_path / "t")
    assert oz.jit(lambda n: n.sum(), budget="1MiB")(oz.open(tmp_path / "t", "n")) == values.sum()


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([1, None], {"write_statistics": False}, "nulls"),
        ([2**60 + 1, None], {}, "no float holds"),
        ([[1.0], [1.0, 2.0]], {}, "different lengths"),
        ([[1.0], [1.0, 2.0, 3.0]], {}, "different lengths"),
    ],
)
def test_a_parquet_column_that_no_array_holds_is_refused(tmp_path, column, options, message):
    pq.write_table(pa.table({"c": column}), tmp_path / "t", **options)
    with pytest.raises(oz.StorageError, match=message):
        load(open_source(tmp_path / "t", "c"))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6, 40, 50), {}),
        ((6, 40, 50), {"byteorder": ">", "bigtiff": True}),
        ((6, 40, 50), {"compression": "zlib", "rowsperstrip": 7, "predictor": True}),
        ((6, 40, 50), {"compression": "lzw", "metadata": None}),
        ((2, 1, 5, 40, 50), {"compression": "zstd", "tile": (16, 32)}),
        ((5, 2, 40, 50), {"imagej": True}),
        ((5, 2, 40, 50), {"ome": True, "compression": "zlib"}),
        ((2, 40, 50, 3), {"photometric": "rgb", "compression": "zlib", "rowsperstrip": 16}),
        ((3, 40, 50), {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16)}),
        ((40, 50, 3), {"compression": "jpeg", "tile": (16, 16)}),
        ((20, 40, 50), {"volumetric": True, "tile": (16, 16, 16)}),
        ((1, 50), {"tile": (16, 16)}),
    ],
    ids=str,
)
def test_tiff(tmp_path, shape, options):
    tifffile.imwrite(tmp_path / "a.tif", sample(shape, "uint8" if shape[-1] == 3 else "uint16"), **options)
    assert_reads_as(open_source(tmp_path / "a.tif"), tifffile.imread(tmp_path / "a.tif"))


def test_images_that_were_written_one_at_a_time_are_a_stack(tmp_path):
    stack = sample((12, 20, 30))
    for k, image in enumerate(stack):
        tifffile.imwrite(tmp_path / "all.tiff", image, append=True)
        tifffile.imwrite(tmp_path / f"z{k}.tif", image)
    assert_reads_as(open_source(tmp_path / "all.tiff"), stack)
    assert_reads_as(open_source(tmp_path / "z*.tif"), stack)
    tifffile.imwrite(tmp_path / "z0.tif", stack[:, 0], append=True)
    assert {key: x.shape for key, x in open_source(tmp_path / "z0.tif").items()} == {
        "0": (20, 30),
        "1": (12, 30),
    }


@pytest.mark.parametrize("version", [2, 3])
def test_zipped_zarr(tmp_path, version):
    values = sample((30, 20))
    with zarr.storage.ZipStore(tmp_path / "own.zip", mode="w") as store:
        zarr.create_group(store, zarr_format=version).create_array("g/x", data=values, chunks=(7, 8))
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(7, 8), zarr_format=version)
    by_hand = shutil.make_archive(tmp_path / "a.zarr", "zip", tmp_path, "a.zarr")
    assert_reads_as(open_source(tmp_path / "own.zip")["g/x"], values)
    assert_reads_as(open_source(by_hand), values)


def test_cdf5(tmp_path):
    values = sample((9, 5), "int64")
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_64BIT_DATA") as file:
        file.createDimension("time", None), file.createDimension("x", 5)
        file.createVariable("n", "i8", ("time", "x"))[:] = values
        file.createVariable("one", "f4")[...] = 2
        packed = file.createVariable("packed", "u2", ("time", "x"), fill_value=7)
        packed.scale_factor = np.float32(0.5)
        packed[:] = np.ma.masked_less(values, 30)
    assert_reads_as(open_source(tmp_path / "a.nc", "n"), values)
    assert_reads_as(open_source(tmp_path / "a.nc", "one"), np.array(2, np.float32))
    assert_reads_as(
        open_source(tmp_path / "a.nc", "packed"), np.where(values < 30, np.nan, values).astype("f4")
    )
    (tmp_path / "short.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-8])
    with pytest.raises(oz.StorageError, match="truncated"):
        open_source(tmp_path / "short.nc")


def test_netcdf3_with_records_of_two_gibibytes(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_64BIT_OFFSET") as file:
        file.set_fill_off()  # so that the file is mostly holes
        file.createDimension("time", None), file.createDimension("x", 3 * 10**8)
        for k, variable in enumerate([file.createVariable(name, "f4", ("time", "x")) for name in "uv"]):
            variable[1, -3:] = [1, 2, 3 + k]
    last = np.empty((1, 3), np.float32)
    open_source(tmp_path / "a.nc", "v").read((1, 3 * 10**8 - 3), last)
    assert last.tolist() == [[1, 2, 4]]


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3), "compression": "gzip"}], ids=str)
def test_hdf5_records_vectors_and_complex_numbers(tmp_path, options):
    kind = [
        ("x", ">f4"),
        ("v", "i2", (2, 3)),
        ("name", h5py.string_dtype()),
        ("z", [("real", "f8"), ("imag", "f8")]),
    ]
    rows, z = np.zeros((9, 5), kind), sample((9, 5)) + 1j * sample((9, 5), "f8", 1)
    rows["x"], rows["v"], rows["name"] = sample((9, 5)), sample((9, 5, 2, 3)), "a"
    rows["z"]["real"], rows["z"]["imag"] = z.real, z.imag
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("g/rows", data=rows, **options)
        file.create_dataset("own", data=z, **options)
        file.create_dataset("vectors", (9, 5), ("f4", (3,)), **options)[...] = sample((9, 5, 3))
    with pytest.warns(UserWarning, match="g/rows/name"):
        opened = open_source(tmp_path / "a.h5")
    want = {
        "g/rows/x": sample((9, 5)),
        "g/rows/v": rows["v"],
        "g/rows/z": z,
        "own": z,
        "vectors": sample((9, 5, 3)),
    }
    assert opened.keys() == want.keys()
    for key, values in want.items():
        assert_reads_as(opened[key], values)
        assert_reads_as(open_source(tmp_path / "a.h5", f"/{key}"), values, 1)


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_records(tmp_path, version):
    rows = np.rec.fromarrays([sample(50), sample(50, "int64", 1)], names="x,n").view(np.ndarray)
    with warnings.catch_warnings(action="ignore"):  # version 3 has yet to settle them
        zarr.create_array(tmp_path / "a", data=rows, chunks=(8,), zarr_format=version)
        for name in ("x", "n"):
            assert_reads_as(open_source(tmp_path / "a", name), rows[name])


def odd_hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"], file[b"caf\xe9"], file["scaled"] = sample(4), sample(2), sample(2)
        file["scaled"].attrs["add_offset"] = "none"


def odd_zarr(path):
    group = zarr.open_group(path, zarr_format=2)
    group["x"], group["coded"] = sample(4), sample(4)
    (path / "coded/.zarray").write_text(
        (path / "coded/.zarray").read_text().replace('"id": "', '"id": "new-')
    )


def odd_npz(path):
    with open(path, "wb") as stream:
        np.savez(stream, x=sample(4), narrow=np.ones(2, ml_dtypes.float8_e5m2))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.npy", b"?", zipfile.ZIP_BZIP2)


@pytest.mark.parametrize("write", [odd_hdf5, odd_zarr, odd_npz])
def test_odd_members_are_left_out_with_a_warning(tmp_path, write):
    write(tmp_path / "a")
    with pytest.warns(UserWarning, match="Left out"):
        assert list(open_source(tmp_path / "a")) == ["x"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("FITS", lambda path: path.write_bytes(b"SIMPLE  =                    T".ljust(2880))),
        ("GRIB", lambda path: path.write_bytes(b"GRIB\0\0\0\2".ljust(99))),
        ("NIfTI", lambda path: path.write_bytes(b"\x5c\1\0\0".ljust(344, b"\0") + b"n+1\0")),
        ("NIfTI", lambda path: path.write_bytes(gzip.compress(bytes(400)))),
        ("MAT", lambda path: scipy.io.savemat(path, {"x": sample(3)}, appendmat=False)),
    ],
)
def test_a_known_format_is_named_with_the_way_round(tmp_path, name, write):
    write(tmp_path / "a")
    with pytest.raises(oz.StorageError, match=f"{name}.*shape, a dtype and slicing"):
        oz.open(tmp_path / "a")
