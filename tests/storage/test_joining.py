"""Files that name their dimensions are joined as xarray joins them, or refused with the cause."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from outsize.errors import StorageError
from outsize.storage import open_source
from tests.storage.helpers import assert_reads_as, load, sample

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated", "ignore:The data type", "ignore:numpy.ndarray")

FORMATS = ["NETCDF4", "NETCDF3_CLASSIC", 2, 3]


def month(number, steps=3, step="1D"):
    time = xr.date_range(f"2020-{number:02}-01", periods=steps, freq=step)
    variables = {
        "t": (("time", "lat", "lon"), sample((steps, 4, 4), seed=number)),
        "profile": (("lat", "time"), sample((4, steps), seed=number)),
        "land": (("lat", "lon"), sample((4, 4), "bool")),
    }
    return xr.Dataset(variables, {"time": time, "lat": np.arange(4.0), "lon": np.arange(4.0), "height": 2.0})


def write(folder, datasets, format="NETCDF4", **options):
    paths = [folder / f"part{k}.data" for k in range(len(datasets))]
    for path, dataset in zip(paths, datasets):
        if isinstance(format, int):
            dataset.to_zarr(path, zarr_format=format, **options)
        else:
            dataset.to_netcdf(path, format=format, engine="netcdf4", **options)
    return str(folder / "part*.data")


def combined(datasets):
    return xr.combine_by_coords(
        datasets, data_vars="minimal", coords="minimal", compat="equals", join="exact"
    )


def days(time):
    return (time - time.min()).values / np.timedelta64(1, "D")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("format", FORMATS)
def test_a_glob_is_joined_along_time_and_in_its_order(tmp_path, format):
    months = [month(3, 2, "12h"), month(1), month(2, 1)]
    pattern, want = write(tmp_path, months, format), combined(months)
    got = open_source(pattern)
    assert set(got) == set(want.variables)
    for key in set(got) - {"time"}:
        assert_reads_as(got[key], want[key].values, boxes=3)
        assert_array_equal(load(open_source(pattern, key)), want[key])
    assert_reads_as(got["time"], days(want.time))
    if isinstance(format, int):
        assert_array_equal(load(open_source(f"{pattern}/t")), want.t)


def test_a_list_keeps_its_order_and_whole_times_stay_integers(tmp_path):
    write(tmp_path, months := [month(2), month(1)])
    got = open_source([tmp_path / f"part{k}.data" for k in (0, 1, 1)])
    assert_array_equal(load(got["t"]), xr.concat([months[k].t for k in (0, 1, 1)], "time"))
    assert got["time"].dtype == np.int64 and load(got["time"]).tolist() == [0, 1, 2, *[-31, -30, -29] * 2]


def test_bounds_follow_the_units_of_their_time_and_other_times_their_own(tmp_path):
    months = [month(k) for k in (1, 2)]
    for dataset in months:
        dataset["bounds"] = xr.concat(
            [dataset.time, dataset.time + np.timedelta64(1, "D")], "edge"
        ).T.variable
        dataset["seen"] = dataset.time.where(dataset.time.dt.day != 2).variable.to_base_variable()
        dataset.time.attrs["bounds"] = "bounds"
        dataset.time.encoding["units"] = f"days since {dataset.time.values[0]}"
    got, want = open_source(write(tmp_path, months)), combined(months)
    assert_array_equal(load(got["bounds"]), days(want.bounds))
    never = np.iinfo(np.int64).min
    assert load(got["seen"]).tolist() == [0, never, 2, 31, never, 33]


def test_files_that_are_packed_differently(tmp_path):
    months = [month(k) for k in (1, 2, 3)]
    months[0].t.encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -999}
    months[1].t.encoding = {"dtype": "i2", "scale_factor": np.float32(0.25), "_FillValue": -999}
    pattern = write(tmp_path, months)
    assert_reads_as(open_source(pattern, "t"), combined(months).t.values.astype("f8"))
    with pytest.raises(StorageError, match=r"scale_factor of 't' differs"):
        open_source(pattern, "t", decode=False)
    with pytest.raises(StorageError, match=r"days since 2020-02-01.*decode=False"):
        open_source(pattern, "time", decode=False)


@pytest.mark.sampled(9)
@pytest.mark.parametrize("format", ["NETCDF4", 3])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.isel(lat=slice(None, None, -1)), "lat runs the other way"),
        (lambda d: d.assign_coords(lon=d.lon + 0.5), "lon has other values"),
        (lambda d: d.isel(lon=slice(3)), "lon has length 4"),
        (
            lambda d: d.transpose("time", "lon", "lat"),
            r"its dimensions are .*'lat', 'lon'\) in .*'lon', 'lat'\)",
        ),
        (lambda d: d.convert_calendar("noleap"), "calendar is proleptic_gregorian in .* and noleap"),
        (lambda d: d.assign_coords(time=month(1).time + np.timedelta64(1, "D")), "time overlap"),
    ],
)
def test_a_mismatch_is_named(tmp_path, format, change, message):
    pattern = write(tmp_path, [month(1), change(month(2))], format)
    for key in ("t", None):
        with pytest.raises(StorageError, match=message):
            open_source(pattern, key)


@pytest.mark.parametrize("format", FORMATS)
def test_stations_in_another_order_are_refused(tmp_path, format):
    months = [
        month(k)[["t"]].assign_coords(lon=list(names)) for k, names in [(1, "abcd"), (2, "abcd"), (3, "badc")]
    ]
    pattern = write(tmp_path, months, format)
    assert open_source(pattern.replace("*", "[01]"), "t").shape == (6, 4, 4)
    with pytest.raises(StorageError, match="lon has other values"):
        open_source(pattern, "t")


def test_long_and_curvilinear_coordinates_are_compared_whole(tmp_path):
    months = [month(k).assign_coords(grid=(("lat", "lon"), sample((4, 4), seed=k))) for k in (1, 2)]
    for dataset in months:
        dataset["trace"] = xr.DataArray(np.ones((3, 5000)), {"x": np.arange(5000.0)}, ("time", "x"))
    months[1] = months[1].assign_coords(x=np.r_[0, 1.5, 2:5000])
    pattern = write(tmp_path, months)
    for key, coordinate in [("t", "grid"), ("trace", "x")]:
        with pytest.raises(StorageError, match=f"its coordinate {coordinate} differs"):
            open_source(pattern, key)


def test_a_grid_in_two_precisions_is_one_grid(tmp_path):
    months = [month(k).assign_coords(lat=(np.arange(4) / 10).astype(t)) for k, t in [(1, "f4"), (2, "f8")]]
    assert open_source(write(tmp_path, months), "t").shape == (6, 4, 4)


def test_what_cannot_be_joined_is_left_out_with_a_warning(tmp_path):
    months = [month(1).assign(extra=1), month(2).assign(land=lambda d: ~d.land).assign_coords(height=10.0)]
    pattern = write(tmp_path, months)
    with pytest.warns(UserWarning, match="Left out") as caught:
        assert set(open_source(pattern)) == {"t", "profile", "time", "lat", "lon"}
    assert all(repr(key) in str(caught[0].message) for key in ("land", "height", "extra"))
    with pytest.raises(StorageError, match="has no time to be joined along"):
        open_source(pattern, "land")


def test_other_units_give_a_warning(tmp_path):
    months = [month(1), month(2)]
    months[0].t.attrs["units"], months[1].t.attrs["units"] = "K", "degC"
    with pytest.warns(UserWarning, match="'K' and 'degC'"):
        open_source(write(tmp_path, months), "t")


def test_months_from_two_origins_are_not_joined(tmp_path):
    time = [("time", [0, 1, 2], {"units": f"months since {year}-01-01"}) for year in (2020, 2021)]
    pattern = write(tmp_path, [month(1).assign_coords(time=own) for own in time])
    assert open_source(pattern, "t").shape == (6, 4, 4)
    with pytest.raises(StorageError, match="months since 2021"):
        open_source(pattern, "time")


@pytest.mark.parametrize("step", [1, -1])
def test_tiles_in_space_are_joined_along_the_dimension_that_differs(tmp_path, step):
    whole = month(1).isel(lon=slice(None, None, step))
    got = open_source(write(tmp_path, [whole.isel(lon=slice(1, 4)), whole.isel(lon=slice(1))]))
    for key in ("t", "land", "profile", "lon"):
        assert_reads_as(got[key], whole[key].values, boxes=3)


def test_snapshots_without_a_time_dimension_do_not_double_the_latitude(tmp_path):
    with pytest.raises(StorageError, match="Found no dimension"):
        open_source(write(tmp_path, [month(k).isel(time=0) for k in (1, 2)]), "t")


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_an_unlimited_dimension_needs_no_coordinate(tmp_path, format):
    for k in range(2):
        with netCDF4.Dataset(tmp_path / f"{k}.nc", "w", format=format) as file:
            dims = [file.createDimension(name, n) for name, n in [("record", None), ("y", 2), ("x", 3)]]
            file.createVariable("grid", "f4", dims[1:])[:] = 7
            file.createVariable("v", "f4", dims[:1])[:2] = k
    got = open_source(tmp_path / "*.nc")
    assert load(got["v"]).tolist() == [0, 0, 1, 1] and got["grid"].shape == (2, 3)


def test_groups_use_the_coordinates_above_them(tmp_path):
    for k in range(2):
        with netCDF4.Dataset(tmp_path / f"{k}.nc", "w") as file:
            dims = [file.createDimension(name, 2) for name in ("y", "step")]
            file.createVariable("y", "f4", dims[:1])[:] = [0, 1]
            file.createVariable("step", "i4", dims[1:])[:] = np.arange(2) - 2 * k
            file.createGroup("g").createVariable("v", "f4", dims)[:] = k
    assert load(open_source(tmp_path / "*.nc", "g/v")).tolist() == [[1, 1, 0, 0]] * 2


def test_hdf5_with_a_scale_on_one_axis_is_joined_along_the_first(tmp_path):
    for k in range(2):
        with h5py.File(tmp_path / f"{k}.h5", "w") as file:
            file["spectra"], file["label"], file["energy"] = sample((2, 3), seed=k), [k, k], np.arange(3.0)
            file["energy"].make_scale()
            file["spectra"].dims[1].attach_scale(file["energy"])
    got = open_source(tmp_path / "*.h5")
    assert {key: a.shape for key, a in got.items()} == {"spectra": (4, 3), "label": (4,), "energy": (3,)}


def test_a_list_of_data_arrays_is_joined_by_name():
    first, second = month(1), month(2)
    assert_array_equal(load(open_source([first.profile, second.profile])), combined([first, second]).profile)
    with pytest.raises(StorageError, match="lat runs the other way"):
        open_source([first.t, second.t[:, ::-1]])
