"""How often programs read their files."""

import numpy as np
import pytest
import xarray as xr

import outsize as oz
from outsize.labelled.expression import in_order

from .helpers import OURS, bytes_read, weather


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    folder, whole = tmp_path_factory.mktemp("years"), weather(800, 40, 60)[["t", "u"]]
    for year, part in whole.groupby("time.year"):
        part.to_netcdf(folder / f"{year}.nc")
    return xr.open_mfdataset(f"{folder}/*.nc", **OURS)


@pytest.mark.parametrize(
    ("program", "reads"),
    [
        (lambda ds: ds.u.groupby("time.dayofyear").mean(), 4),  # in columns, whose short gaps are read too
        (lambda ds: ds.u.groupby("time.month").map(lambda month: month - month.mean("time")), 2),
        (lambda ds: xr.Dataset({"low": ds.u.min("time"), "high": ds.u.max("lon"), "sum": ds.u.sum()}), 1),
    ],
    ids=["366 groups", "anomaly", "three results"],
)
def test_groups_and_variables_share_their_reads(ds, program, reads):
    with oz.memory_budget("4MiB"):
        assert bytes_read(lambda: program(ds)) == 0
        assert ds.u.nbytes <= bytes_read(program(ds).compute) <= reads * ds.u.nbytes


def test_a_loop_over_groups_is_planned_as_one_step(ds):
    def steps(groups):
        return len(in_order([ds.t.groupby(groups).std().data._expression]))

    assert steps("time.dayofyear") <= steps("time.month") + 5


def test_a_selection_reads_just_itself(ds):
    day = ds.u.sel(time="2001-05-05")
    with oz.memory_budget("4MiB"):
        assert bytes_read(day.compute) <= 2 * day.nbytes
    np.testing.assert_array_equal(day, weather(800, 40, 60).u.sel(time="2001-05-05"))


def test_what_is_persisted_is_not_computed_again(ds):
    kept = ds.u.mean("time").persist()
    assert kept.chunks and bytes_read(kept.compute) <= kept.nbytes
    xr.testing.assert_allclose(kept.compute(), weather(800, 40, 60).u.mean("time"))
