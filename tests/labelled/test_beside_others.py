"""Outsize beside Dask and JAX, in one program."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import outsize as oz

from .helpers import OURS, bytes_read, quietly, weather

DEFAULT = """
import sys
{setting}
import xarray as xr
try:
    print(type(xr.DataArray([1.0]).chunk().data).__module__)
except ImportError as error:
    print(error)
print("jax" in sys.modules)
"""


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("setting", "want"), [("", "dask.array"), ("sys.modules['dask'] = None", "'dask' is not available")]
)
def test_other_code_gets_the_default_that_it_had_and_no_jax(setting, want):
    code = DEFAULT.format(setting=setting)
    kind, has_jax = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert want in kind and has_jax == "False"


def test_dask_still_works_once_outsize_has_been_used():
    t = weather(70).t
    t.chunk(chunked_array_type="outsize")
    found = (t.chunk(time=9).groupby("time.month") - t.groupby("time.month").mean()).ffill("time")
    assert type(found.data).__module__.startswith("dask")
    xr.testing.assert_allclose(
        found, (t.groupby("time.month") - t.groupby("time.month").mean()).ffill("time")
    )


def test_a_function_that_breaks_its_declaration_is_named():
    u = weather(9).u.chunk(chunked_array_type="outsize")
    with pytest.raises(TypeError, match=r"sin gave float64.*output_dtypes"):
        xr.apply_ufunc(np.sin, u, dask="parallelized", output_dtypes=[int]).compute()
    with pytest.raises(ValueError, match=r"sum gave the shape.*core dimensions"):
        xr.apply_ufunc(np.sum, u, dask="parallelized", output_dtypes=[float]).compute()


def test_a_gradient_through_a_dataset(tmp_path):
    weather()[["t"]].fillna(280).to_netcdf(tmp_path / "a.nc")
    ds = xr.open_dataset(tmp_path / "a.nc", **OURS)

    def loss(gain, values):
        t = np.sqrt(ds.t.copy(data=gain * values)).rolling(time=3, min_periods=1).mean()
        return t.weighted(np.cos(np.deg2rad(ds.lat))).mean().data

    found = oz.jit(jax.grad(loss), budget="512KiB")(jnp.float32(4), oz.open(ds.t))
    np.testing.assert_allclose(found, loss(4.0, ds.t.values) / 8, rtol=1e-4)  # as for any c * sqrt(gain)


BY_HAND = """
np.sqrt(t).mean("time")
t.weighted(np.cos(np.deg2rad(t.lat))).mean(["lat", "lon"])
t.rolling(time=5).mean()
t.groupby("time.month") - t.groupby("time.month").mean()
t.sel(lat=xr.DataArray([3, -70], dims="s"), lon=xr.DataArray([200, 31], dims="s"), method="nearest")
t.ffill("time", limit=2)
t.interp(lat=[-10, 5.5])
t.polyfit("lon", 1).polyfit_coefficients
t.quantile(0.3, "time")
t.coarsen(lon=3).mean()
xr.corr(t, t.shift(time=1), "time")
""".strip().splitlines()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("text", BY_HAND)
def test_a_disk_array_placed_by_hand(text):
    t = weather(2400).t
    want = quietly(eval, text, {"np": np, "xr": xr, "t": t})
    with oz.memory_budget("1MiB"):
        got = eval(text, {"np": np, "xr": xr, "t": t.copy(data=oz.DiskArray.from_numpy(t.values))})
        values = got.data.to_memmap() if isinstance(got.data, oz.DiskArray) else got.values
    np.testing.assert_allclose(values, want, rtol=1e-4, atol=1e-3)


def test_a_disk_array_is_read_once_on_its_way_to_zarr(tmp_path):
    t = weather(2400).t
    held = t.copy(data=oz.DiskArray.from_numpy(t.values))
    with oz.memory_budget("1MiB"):
        assert bytes_read(lambda: held.to_zarr(tmp_path / "a.zarr", consolidated=False)) == t.nbytes
    xr.testing.assert_identical(xr.load_dataarray(tmp_path / "a.zarr", consolidated=False), t)
