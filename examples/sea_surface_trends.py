"""From yearly NetCDF files to a map of trends in temperature.

    python examples/sea_surface_trends.py                     # on generated files
    python examples/sea_surface_trends.py "sst.day.mean.*.nc"  # on yours, such as NOAA's OISST

Needs the extras xarray and examples.
"""

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import outsize as oz

DECADE = np.timedelta64(3652, "D") / np.timedelta64(1, "ns")  # polyfit counts time in nanoseconds


def write_years(folder: Path, years: int, rows: int) -> str:
    """Write daily temperatures with seasons, weather and an island. The north warms by 0.5 K a decade."""
    lat, lon = np.linspace(-89, 89, rows), np.linspace(0, 360, 2 * rows, endpoint=False)
    north, rng = lat[:, None] / 90, np.random.default_rng(0)
    is_land = np.hypot(lat[:, None], lon - 120) < 25
    for year in range(2000, 2000 + years):
        time = xr.date_range(f"{year}-01-01", f"{year}-12-31")
        elapsed = (year - 2000 + np.arange(len(time)) / len(time))[:, None, None]
        sst = 300 - 28 * north**2 - 4 * north * np.cos(2 * np.pi * elapsed) + 0.05 * north * elapsed
        sst = np.where(is_land, np.nan, sst + rng.normal(0, 0.3, (len(time), rows, 2 * rows)))
        grid = {"time": time, "lat": lat, "lon": lon}
        packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 285.0, "_FillValue": -32768}
        dataset = xr.Dataset({"sst": (tuple(grid), sst, {"units": "K"})}, grid)
        dataset.to_netcdf(folder / f"sst_{year}.nc", encoding={"sst": packed})
    return str(folder / "sst_*.nc")


def trends(files: str, variable: str) -> xr.DataArray:
    """Return the trend of the monthly anomalies at each place, in units per decade."""
    values = xr.open_mfdataset(files, chunks={}, chunked_array_type="outsize")[variable]
    months = values.resample(time="MS").mean().groupby("time.month")
    fit = (months - months.mean()).polyfit("time", 1)
    trend = (fit.polyfit_coefficients.sel(degree=1, drop=True) * DECADE).rename("trend")
    print(trend.data.explain())
    return trend.compute().assign_attrs(units=f"{values.attrs.get('units', '1')} per decade")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="?", help="a glob")
    parser.add_argument("--variable", default="sst")
    parser.add_argument("--budget", default="128MiB")
    parser.add_argument("--picture", default="trends.png")
    parser.add_argument("--years", type=int, default=20, help="of generated files")
    parser.add_argument("--rows", type=int, default=90, help="of the generated grid")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder, oz.memory_budget(options.budget):
        trend = trends(
            options.files or write_years(Path(folder), options.years, options.rows), options.variable
        )
    trend.plot(size=4, aspect=2.2, robust=True)
    plt.savefig(options.picture, bbox_inches="tight")
    print(f"Trends run from {trend.min():.2f} to {trend.max():.2f} {trend.units}. See {options.picture}.")


if __name__ == "__main__":
    main()
