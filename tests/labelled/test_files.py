"""Values and labels on their way into and out of files."""

import os

import dask
import numpy as np
import pytest
import xarray as xr
import zarr

import outsize as oz
from outsize.api.cli import main

from .helpers import OURS, weather

PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 285.0, "_FillValue": -32768}
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:.*consolidated metadata")


def everything(days=60):
    ds = weather(days)
    when = ds.time.where(ds.u > -1)
    return ds.assign(
        when=when, age=when - ds.time[0], is_warm=ds.t > 285, name=("lat", list("abcdefghij")), one=1.5
    )


WRITERS = {
    "netcdf4": lambda ds, path: ds.to_netcdf(path),
    "netcdf3": lambda ds, path: ds.drop_vars(["when", "age"]).to_netcdf(path, engine="scipy"),
    "packed": lambda ds, path: ds.to_netcdf(path, encoding={"t": PACKED | {"zlib": True}}),
    "zarr3": lambda ds, path: ds.to_zarr(path, encoding={"t": PACKED | {"chunks": (7, 4, 5)}}),
    "zarr2": lambda ds, path: ds.to_zarr(path, zarr_format=2),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_gives_the_very_values_that_xarray_decodes(tmp_path, kind):
    path = tmp_path / ("a.zarr" if "zarr" in kind else "a.nc")
    WRITERS[kind](everything(1200 if kind == "packed" else 60), path)
    xr.testing.assert_identical(xr.open_dataset(path, **OURS).compute(), xr.load_dataset(path))


def test_files_that_are_packed_differently_are_each_decoded(tmp_path):
    t = weather(40).t
    for k in range(4):
        part = t.isel(time=slice(10 * k, 10 * k + 10))
        part.to_netcdf(tmp_path / f"{k}.nc", encoding={"t": PACKED | {"scale_factor": 0.01 * (k + 1)}})
    want = xr.concat([xr.load_dataset(tmp_path / f"{k}.nc") for k in range(4)], "time")
    xr.testing.assert_equal(xr.open_mfdataset(f"{tmp_path}/*.nc", **OURS).compute(), want)
    members = xr.open_mfdataset(
        f"{tmp_path}/*.nc",
        combine="nested",
        concat_dim="run",
        preprocess=lambda ds: ds.drop_vars("time"),
        **OURS,
    )
    np.testing.assert_array_equal(members.t, want.t.values.reshape(4, 10, 10, 12))


def test_a_selection_made_before_chunking_holds(tmp_path):
    weather(40).to_netcdf(tmp_path / "a.nc", group="inner")
    ds = xr.open_dataset(tmp_path / "a.nc", group="inner").isel(time=slice(30, 3, -2), lat=4, lon=[7, 1])
    xr.testing.assert_identical(ds.chunk(chunked_array_type="outsize").compute(), ds.compute())


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_xarray_writes_what_it_would_from_memory(tmp_path, suffix):
    ds = everything()
    ds.t.encoding = dict(PACKED)
    for name, data in {"ours": ds.chunk(chunked_array_type="outsize"), "numpy": ds}.items():
        with oz.memory_budget("1MiB"):
            (data.to_zarr if suffix == ".zarr" else data.to_netcdf)(tmp_path / f"{name}{suffix}")
    xr.testing.assert_identical(
        *(xr.load_dataset(tmp_path / f"{name}{suffix}") for name in ("ours", "numpy"))
    )


def test_zarr_gets_the_chunks_that_were_named_and_takes_regions_and_appends(tmp_path):
    want, path = weather(50)[["u"]], tmp_path / "a.zarr"
    ds = want.chunk(chunked_array_type="outsize")
    put_off = (ds.isel(time=slice(33)).chunk(time=10) * 0 + 5).to_zarr(path, compute=False)
    assert zarr.open(path)["u"].chunks == (10, 10, 12) and not (zarr.open(path)["u"][...] == 5).any()
    dask.compute(put_off)
    assert (zarr.open(path)["u"][...] == 5).all()
    ds.isel(time=slice(33, None)).to_zarr(path, append_dim="time")
    ds.isel(time=slice(33)).to_zarr(path, region="auto", safe_chunks=False)
    xr.testing.assert_equal(xr.load_dataset(path), want)


def test_a_store_can_be_updated_from_itself(tmp_path):
    want = weather(600)[["u"]]
    want.to_zarr(tmp_path, encoding={"u": {"chunks": (10, 10, 12)}})
    with oz.memory_budget("1MiB"):
        xr.open_zarr(tmp_path, **OURS).roll(time=300).to_zarr(tmp_path, mode="r+")
    xr.testing.assert_equal(xr.load_dataset(tmp_path, engine="zarr"), want.roll(time=300))


def test_unsigned_bytes_are_packed_as_xarray_packs_them(tmp_path):
    x = xr.DataArray(np.r_[np.arange(255.0), np.nan], name="x")
    packed = {"x": {"dtype": "int8", "_Unsigned": "true", "_FillValue": -1}}
    x.chunk(chunked_array_type="outsize").to_netcdf(tmp_path / "a.nc", encoding=packed)
    xr.testing.assert_equal(xr.load_dataarray(tmp_path / "a.nc"), x)


HOLDERS = {
    "numpy": lambda ds: ds,
    "outsize": lambda ds: ds.chunk(chunked_array_type="outsize"),
    "dask": lambda ds: ds.chunk(time=(7, 50, 3)),
    "disk": lambda ds: ds.assign(t=ds.t.copy(data=oz.DiskArray.from_numpy(ds.t.values))),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_saved_dataset_has_all_its_labels(tmp_path, holder, suffix):
    oz.save(tmp_path / f"a{suffix}", HOLDERS[holder](everything()), chunks=(10, -1, 4))
    found = xr.load_dataset(tmp_path / f"a{suffix}")
    xr.testing.assert_identical(found, everything())
    assert tuple(found.t.encoding["preferred_chunks"].values()) == (10, 10, 4)


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_a_saved_data_array_opens_as_one_array_and_in_xarray(tmp_path, suffix):
    t = weather(9).t
    oz.save(tmp_path / f"a{suffix}", t)
    np.testing.assert_array_equal(oz.open(tmp_path / f"a{suffix}"), t)
    xr.testing.assert_identical(xr.load_dataarray(tmp_path / f"a{suffix}"), t)


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_a_save_that_fails_leaves_the_old_file(tmp_path, suffix):
    def fail(block):
        raise ZeroDivisionError("mine")

    ds, path = weather(9), tmp_path / f"a{suffix}"
    oz.save(path, ds)
    with pytest.raises(oz.StorageError, match="overwrite=True"):
        oz.save(path, ds)
    failing = xr.apply_ufunc(
        fail, ds.chunk(chunked_array_type="outsize"), dask="parallelized", output_dtypes=[float]
    )
    with pytest.raises(ZeroDivisionError, match="mine"):
        oz.save(path, failing, overwrite=True)
    assert os.listdir(tmp_path) == [path.name]
    xr.testing.assert_identical(xr.load_dataset(path), ds)


def test_labels_are_not_dropped_silently(tmp_path):
    with pytest.raises(oz.StorageError, match=r"\.zarr or \.nc"):
        oz.save(tmp_path / "a.h5", weather(9))


def test_every_group_that_is_saved_opens_in_xarray(tmp_path):
    tree = {
        "square": np.eye(3),
        "row": np.arange(3),
        "one": np.float32(2),
        "inner": {"none": np.ones((0, 3))},
    }
    oz.save(tmp_path / "a.zarr", tree)
    found = xr.open_datatree(tmp_path / "a.zarr", engine="zarr")
    for name in ("square", "row", "one"):
        np.testing.assert_array_equal(found[name], tree[name])
    assert found["inner/none"].shape == (0, 3)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("key", [None, "t"])
@pytest.mark.parametrize(
    ("source", "destination"), [("a.nc", "b.zarr"), ("a.zarr", "b.nc"), ("*.nc", "b.zarr")]
)
def test_convert_keeps_names_and_units(tmp_path, source, destination, key):
    ds = weather(20)
    ds.to_zarr(tmp_path / "a.zarr")
    ds.isel(time=slice(None if source == "a.nc" else 8)).to_netcdf(tmp_path / "a.nc")
    ds.isel(time=slice(8, None)).to_netcdf(tmp_path / "later.nc")
    assert not main(
        ["convert", str(tmp_path / source), str(tmp_path / destination), *["--key", key] * bool(key)]
    )
    found = xr.load_dataset(tmp_path / destination)
    xr.testing.assert_identical(*((found.t, ds.t) if key else (found, ds)))


def test_a_dask_chunk_over_the_budget_is_read_in_pieces(tmp_path):
    t = weather(3000).t
    t.to_netcdf(tmp_path / "a.nc")
    with oz.memory_budget("1MiB"):
        total = (oz.open(xr.open_mfdataset([tmp_path / "a.nc"]).t) > 285).sum()
        assert int(total) == int((t > 285).sum())
