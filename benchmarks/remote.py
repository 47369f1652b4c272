"""A reduction over Zarr on a slow server of the loopback interface, beside xarray with Dask."""

import functools
import http.server
import threading
import time

import numpy as np

import outsize as oz
from benchmarks import harness

LATENCY = 0.05  # seconds before each answer
SHAPE = (512, 256, 512)  # 256 MiB
CHUNKS = {"256 KiB": (4, 128, 128), "4 MiB": (16, 256, 256)}


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


class Slow(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send_head(self):
        time.sleep(LATENCY)
        return super().send_head()

    def log_message(self, *arguments):
        pass


def with_outsize(url):
    mean = oz.jit(lambda x: x.mean(0), budget=harness.BUDGET)
    return lambda: mean(oz.open(url, "t"))


def with_dask(threads, url):
    import xarray as xr

    return lambda: xr.open_zarr(url, consolidated=True).t.mean("time").compute(num_workers=threads).values


CONTENDERS = {
    "xarray with Dask": functools.partial(with_dask, None),
    "The same, with 32 threads": functools.partial(with_dask, 32),
    "Outsize": with_outsize,
}


def remote():
    import xarray as xr

    values = np.random.default_rng(0).normal(280, 5, SHAPE).round(2).astype(np.float32)
    dataset, rows = xr.Dataset({"t": (("time", "lat", "lon"), values)}), []
    with (
        harness.folder() as where,
        Server(("127.0.0.1", 0), functools.partial(Slow, directory=where)) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for size, chunks in CHUNKS.items():
            dataset.to_zarr(where / "t.zarr", mode="w", encoding={"t": {"chunks": chunks}}, consolidated=True)
            runs, _ = harness.contest(CONTENDERS, f"http://127.0.0.1:{server.server_port}/t.zarr")
            rows.append(
                [size, *(f"{harness.Spread.of(run[name] for run in runs): s}" for name in CONTENDERS)]
            )
        server.shutdown()
    return harness.table(["Chunks", *CONTENDERS], *rows)
