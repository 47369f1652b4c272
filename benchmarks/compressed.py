"""A reduction over a zstd Zarr store, beside Dask."""

import numpy as np

import outsize as oz
from benchmarks import harness

SHAPE, CHUNKS = (1024, 512, 512), (16, 256, 256)  # 1 GiB, in chunks of 4 MiB


def side_by_side(where):
    import dask.array as da
    import zarr

    path, rng = where / "field.zarr", np.random.default_rng(0)
    store = zarr.create_array(
        path, shape=SHAPE, chunks=CHUNKS, dtype="f4", compressors=zarr.codecs.ZstdCodec()
    )
    for first in range(0, SHAPE[0], 64):
        store[first : first + 64] = rng.normal(280, 5, (64, *SHAPE[1:])).round(2)
    mean = oz.jit(lambda x: x.mean(0), budget=harness.BUDGET)
    calls = lambda: da.from_zarr(path).mean(0).compute(), lambda: mean(oz.open(path))
    harness.require_agreement(calls[1](), calls[0](), "Outsize", 1e-5)
    return np.min([[harness.seconds(call) for call in calls] for _ in range(5)], 0)


def compressed():
    with harness.folder() as where:
        dask, ours = harness.apart(side_by_side, where)
    return harness.table(
        ["Dask", "Outsize", "Ratio"], [f"{dask:.2f} s", f"{ours:.2f} s", f"{ours / dask:.2f}"]
    )
