import warnings

import numpy as np
import pandas as pd
import xarray as xr

from outsize import meter

OURS = {"chunks": {}, "chunked_array_type": "outsize"}


def weather(days=800, rows=10, columns=12):
    """Variables with gaps, land, integers and dates, on an uneven grid."""
    rng = np.random.default_rng(0)
    shape, dims = (days, rows, columns), ("time", "lat", "lon")
    t = (285 + 5 * rng.standard_normal(shape)).astype(np.float32)
    t[:, rng.random(shape[1:]) < 0.2] = np.nan
    t[rng.random(shape) < 0.05] = np.nan
    variables = {
        "t": (dims, t, {"units": "K"}),
        "u": (dims, rng.standard_normal(shape)),
        "n": (dims, rng.integers(-50, 50, shape, np.int16)),
        "depth": (dims[1:], rng.random(shape[1:], np.float32)),
    }
    coords = {
        "time": pd.date_range("2000-01-01", periods=days, unit="ns"),
        "lat": np.linspace(-1, 1, rows) ** 3 * 80,
        "lon": np.linspace(0, 360, columns, endpoint=False),
    }
    return xr.Dataset(variables, coords, {"title": "weather"})


def quietly(function, *args):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return function(*args)


def assert_same_values(got, want):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind not in "fc":
        return np.testing.assert_array_equal(got, want)
    tolerance = 200 * np.finfo(want.dtype).eps
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)


def bytes_read(function):
    with meter.metering() as counts:
        function()
    return counts["bytes_read"]
