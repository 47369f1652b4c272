"""xarray programs on files larger than the budget, against the same programs on NumPy."""

import numpy as np
import pytest
import xarray as xr

import outsize as oz
from outsize.labelled.array import ChunkedArray

from .helpers import OURS, quietly, weather

PROGRAMS = """
ds.mean("time")
ds.std(["lat", "lon"])
ds.t.sum("time", min_count=700)
ds.t.groupby("time.month").mean()
ds.groupby("time.season").std()
ds.t.groupby("time.dayofyear") - ds.t.groupby("time.dayofyear").mean()
ds.t.groupby("time.month") / ds.t.groupby("time.month").max().compute()
ds.u.groupby("time.month").map(lambda g: (g - g.mean("time")) / g.std("time"))
ds.t.groupby("time.month").median()
ds.t.groupby("time.month").quantile([0.2, 0.8])
ds.n.groupby("time.year").cumsum()
ds.t.groupby("time.month").count()
ds.t.groupby("time.month").mean(...)
ds.t.groupby("time.month").first()
ds.u.groupby(["time.year", "time.month"]).sum()
ds.u.groupby_bins("lat", [-90, -30, -29, 0, 30, 90]).mean()
ds.u.groupby((ds.depth * 5).astype(int)).mean()
ds.u.groupby("time.month").map(lambda g: g.idxmax("time"))
ds.u.groupby("time.month").map(lambda g: g.weighted(g.time.dt.day).mean("time"))
(ds.t > 290).resample(time="MS").any()
ds.n.resample(time="7D").sum()
ds.t.resample(time="QS-DEC").last()
ds.u.isel(time=slice(40)).resample(time="6h").ffill()
ds.u.isel(time=slice(40)).resample(time="6h").interpolate()
ds.t.rolling(time=30, center=True, min_periods=20).mean()
ds.u.rolling(time=9).std()
ds.t.rolling(lat=3, lon=3, min_periods=1).max()
ds.u.rolling(time=5).median()
ds.n.rolling(time=7).sum()
ds.u.rolling(time=3).construct("window").dot(xr.DataArray([0.25, 0.5, 0.25], dims="window"))
ds.t.coarsen(time=7, lat=3, boundary="pad").mean()
ds.n.coarsen(lon=5, boundary="trim").max()
ds.t.weighted(np.cos(np.deg2rad(ds.lat))).mean(["lat", "lon"])
ds.t.weighted(ds.depth).std("lon")
ds.u.isel(lat=[0, 1]).weighted(ds.time.dt.day).quantile(0.3, dim="time")
ds.t.quantile([0.1, 0.9], "time")
ds.u.median()
ds.t.interp(lat=[-90, -10, 5.5], lon=np.linspace(5, 300, 7))
ds.u.interp(time=ds.time[:50] + np.timedelta64(5, "h"), method="cubic")
ds.u.interp(lat=xr.DataArray([1, 20], dims="p"), lon=xr.DataArray([7, 99], dims="p"))
ds.t.interpolate_na("lon")
ds[["t", "u"]].polyfit("time", 2)
ds.t.isel(lon=slice(4)).polyfit("lon", 3)
ds.t.polyfit("lon", 1, full=True).polyfit_residuals
ds.u - xr.polyval(ds.time, ds.u.polyfit("time", 1).polyfit_coefficients)
ds.sel(time="2001-03", lat=[-80, 80])
ds.t.sel(lat=xr.DataArray([3, -70], dims="s"), lon=xr.DataArray([200, 31], dims="s"), method="nearest")
ds.t.drop_vars("time").isel(time=ds.u.argmax("time"))
ds.t.where(ds.u > 0, -1)
ds.n.where(ds.lat > 0, drop=True)
xr.where(ds.t > 285, ds.u, ds.n)
ds.t.ffill("time", limit=2)
ds.t.bfill("lon")
ds.t.diff("time", 2)
ds.u.shift(time=3) - ds.u.roll(lon=2)
ds.t.pad(lon=2, mode="wrap")
ds.u.differentiate("lat")
ds.t.differentiate("time", datetime_unit="D")
ds.u.integrate("lat")
ds.u.cumulative_integrate("lon")
ds.t.cumsum("time")
xr.corr(ds.t, ds.u, "time")
xr.cov(ds.u, ds.u.shift(time=1), "time")
xr.dot(ds.u, ds.depth)
ds.t.idxmax("time")
(ds.t.idxmax("time") - ds.time[0]) / np.timedelta64(1, "D")
ds.u.sortby("lat", ascending=False)
ds.u.reindex(lon=[30, 31, 0])
ds.u.stack(cell=["lat", "lon"]).isel(cell=slice(5, None)).unstack()
ds[["t", "u"]].to_dataarray().mean("variable")
ds.t.combine_first(ds.u.isel(time=slice(100)))
xr.concat([ds.u.sel(time=f"2000-{m:02}").max("time") * m for m in range(1, 13)], "month")
xr.concat([ds.u.shift(time=lag).mean("lon") for lag in range(5)], "lag")
np.arctan2(ds.u, ds.n).round(2).clip(-1, 1)
ds.n.isin([1, 2]).sum("time")
ds.chunk(time=10).t.max("time")
xr.full_like(ds.t, 2) + ds.depth
xr.apply_ufunc(np.add, ds.u, ds.lat, dask="parallelized")
xr.apply_ufunc(np.sort, ds.u, input_core_dims=[["time"]], output_core_dims=[["time"]], dask="parallelized")
xr.apply_ufunc(np.ptp, ds.n, input_core_dims=[["time"]], vectorize=True, dask="parallelized")
xr.apply_ufunc(np.divmod, ds.n, 7, output_core_dims=[[], []], dask="parallelized")[1]
""".strip().splitlines()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ds = tmp_path_factory.mktemp("weather"), weather()
    ds.to_zarr(folder / "all.zarr", consolidated=False, encoding={v: {"chunks": (30, 10, 12)} for v in "tun"})
    for start in range(0, 800, 170):
        ds.isel(time=slice(start, start + 170)).to_netcdf(folder / f"{start:03}.nc")
    return folder


def opened(folder, kind):
    if kind == "zarr":
        return xr.open_zarr(folder / "all.zarr", consolidated=False, **OURS)
    return xr.open_mfdataset(
        f"{folder}/*.nc", data_vars="minimal", compat="override", coords="minimal", **OURS
    )


@pytest.mark.sampled(12)
@pytest.mark.parametrize("text", PROGRAMS)
def test_a_program_stays_lazy_and_gives_what_numpy_gives(folder, text):
    with xr.set_options(use_flox=False):
        want = quietly(eval, text, {"np": np, "xr": xr, "ds": weather()})
    with oz.memory_budget("1MiB"):
        got = eval(text, {"np": np, "xr": xr, "ds": opened(folder, ("zarr", "netcdf")[len(text) % 2])})
        got, want = (x if isinstance(x, xr.Dataset) else x.to_dataset(name="result") for x in (got, want))
        assert all(isinstance(x.data, ChunkedArray) for x in got.data_vars.values())
        got = got.compute()
    for name, expected in want.data_vars.items():
        assert got[name].dtype == expected.dtype
        if expected.dtype.kind != "f":
            xr.testing.assert_equal(got[name], expected)
        else:
            tolerance = 2e-5 if (expected.dtype == np.float32 or ".t" in text) else 1e-9
            xr.testing.assert_allclose(
                got[name], expected, rtol=tolerance, atol=tolerance * float(abs(expected).max())
            )
