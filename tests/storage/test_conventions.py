"""Packed, masked and boolean values have the meaning that xarray gives them, in every format."""

import json

import cftime
import numpy as np
import pytest
import xarray as xr
import zarr

from outsize.api.cli import main
from outsize.storage import open_source, times
from tests.storage.helpers import assert_reads_as, assert_same, load, sample

pytestmark = pytest.mark.filterwarnings("ignore")

HEAT = np.where(sample((9, 7), seed=1) < 20, np.nan, 250 + sample((9, 7)) / 2).astype("f4")
VARIABLES = {
    "packed": (HEAT, {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}),
    "unsigned": (HEAT, {"dtype": "i1", "_Unsigned": "true", "add_offset": 100.0, "_FillValue": -1}),
    "zero": (HEAT.round(), {"dtype": "i4", "_FillValue": 0}),
    "huge": (HEAT, {"_FillValue": 9.96921e36}),
    "infinite": (HEAT, {"_FillValue": np.inf}),
    "missing": (HEAT, {"missing_value": -1e20, "_FillValue": None}),
    "nan": (HEAT, {}),
    "counts": (sample((9, 7), "i2") % 3, {}),
    "mask": (HEAT > 270, {}),
    "complex": (HEAT * np.complex64(1 + 1j), {"_FillValue": -9 + 0j}),
}


def dataset(keys=VARIABLES):
    return xr.Dataset(
        {key: xr.Variable(("y", "x"), VARIABLES[key][0], encoding=VARIABLES[key][1]) for key in keys}
    )


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_is_decoded_as_by_xarray(tmp_path, version):
    path, memory = tmp_path / "a.zarr", zarr.storage.MemoryStore()
    for store in (path, memory):
        dataset().to_zarr(store, zarr_format=version)
    want = xr.open_zarr(path, chunks=None)
    assert np.isnan(want.packed).any() and want.mask.dtype == bool
    groups = [zarr.open_group(store, mode="r") for store in (path, memory)]
    for given in (path, *groups):
        decoded, stored = open_source(given), open_source(given, decode=False)
        for key in VARIABLES:
            assert_same(load(decoded[key]), want[key].values)
            assert_same(load(stored[key]), groups[0][key][...])
    for given in (path / "packed", groups[0]["packed"], groups[1]["packed"]):
        assert_reads_as(open_source(given), want.packed.values, boxes=3)


@pytest.mark.parametrize("version", [2, 3])
def test_the_fill_value_of_plain_zarr_masks_nothing(tmp_path, version):
    values = sample((9, 7), "i2") % 3
    options = {"fill_value": 0, "attributes": {"scale_factor": [1, 2]}, "zarr_format": version}
    zarr.create_array(tmp_path / "a.zarr", data=values, **options)
    assert_same(load(open_source(tmp_path / "a.zarr")), values)


def test_the_fill_value_of_v3_masks_nothing_even_with_named_dimensions(tmp_path):
    values = sample((9,), "i2") % 3
    zarr.open_group(tmp_path / "a.zarr").create_array("v", data=values, fill_value=0, dimension_names=["x"])
    assert_same(load(open_source(tmp_path / "a.zarr", "v")), xr.open_zarr(tmp_path / "a.zarr").v.values)


def test_a_changed_scale_is_another_array(tmp_path):
    dataset(["packed"]).to_zarr(tmp_path / "a.zarr", zarr_format=2)
    before, document = (
        open_source(tmp_path / "a.zarr", "packed").identity(),
        tmp_path / "a.zarr/packed/.zattrs",
    )
    document.write_text(json.dumps(json.loads(document.read_text()) | {"scale_factor": 2}))
    assert open_source(tmp_path / "a.zarr", "packed").identity() != before


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_booleans_of_netcdf(tmp_path, format):
    dataset(["mask"]).to_netcdf(tmp_path / "a.nc", format=format)
    assert_reads_as(open_source(tmp_path / "a.nc", "mask"), HEAT > 270)
    assert open_source(tmp_path / "a.nc", "mask", decode=False).dtype == np.int8


@pytest.mark.parametrize("suffix", [".zarr", ".h5"])
def test_convert_keeps_the_meaning(tmp_path, suffix):
    dataset(["packed", "mask"]).to_zarr(tmp_path / "a.zarr", zarr_format=2)
    assert main(["convert", str(tmp_path / "a.zarr"), str(tmp_path / f"b{suffix}")]) == 0
    for key, want in xr.open_zarr(tmp_path / "a.zarr").items():
        assert_same(load(open_source(tmp_path / f"b{suffix}", key)), want.values)


@pytest.mark.parametrize(
    "calendar", ["standard", "gregorian", "proleptic_gregorian", "julian", "noleap", "366_day", "360_day"]
)
def test_origins_are_as_far_apart_as_for_cftime(calendar):
    rng, base = np.random.default_rng(0), "hours since 1970-01-01"
    dates = [
        "1-1-1 00:00:0.0",
        "1582-10-04",
        "1582-10-15",
        "1900-03-01T06:30:00Z",
        "2000-02-28 12:00:00 -06:00",
    ]
    dates += ["{}-{}-{} {}:{}:{}".format(*rng.integers(1, [2400, 13, 29, 24, 60, 60])) for _ in range(50)]
    for date in dates:
        units = [times.parse({"units": text, "calendar": calendar}) for text in (f"days since {date}", base)]
        factor, shift = units[0].in_terms_of(units[1])
        want = cftime.date2num(cftime.num2date(3, f"days since {date}", calendar), base, calendar)
        assert float(3 * factor + shift) == pytest.approx(want, rel=0, abs=1e-6)
