"""Files and stores on a web server of the loopback interface, with the habits that real ones have."""

import http.server
import os
import re
import threading
import time
import traceback

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr
import zarr

import outsize as oz
from outsize.errors import StorageError
from outsize.storage import open_source
from outsize.storage.remote import filesystems
from tests.storage.helpers import assert_reads_as, assert_same, sample

WANT = sample((300, 200))


class Site(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    latency = clock = sent = waiting = most_waiting = 0
    has_ranges = has_head = True
    absent = 404
    refused = "^$"

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Page)
        self.folder, self.faults, self.lock = folder, [], threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *arguments):
        """A client may hang up."""


class Page(http.server.SimpleHTTPRequestHandler):
    def __init__(self, request, client, site):
        super().__init__(request, client, site, directory=site.folder)

    def log_message(self, *arguments):
        pass

    def date_time_string(self, timestamp=None):
        return super().date_time_string((timestamp or time.time()) + self.server.clock)

    def do_HEAD(self):
        self.answer() if self.server.has_head else self.send_error(501)

    def do_GET(self):
        site = self.server
        with site.lock:
            site.waiting += 1
            site.most_waiting = max(site.most_waiting, site.waiting)
        time.sleep(site.latency)
        with site.lock:
            site.waiting -= 1
        super().do_GET() if os.path.isdir(self.translate_path(self.path)) else self.answer()

    def answer(self):
        site, path = self.server, self.translate_path(self.path)
        if site.faults or re.search(site.refused, self.path):
            return self.send_error(site.faults.pop() if site.faults else 403)
        if not os.path.isfile(path):
            return self.send_error(site.absent)
        with open(path, "rb") as stream:
            data, status = stream.read(), os.stat(path)
        asked = site.has_ranges and re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        self.send_response(206 if asked else 200)
        if asked:
            first = int(asked[1]) if asked[1] else len(data) - int(asked[2])
            data = data[first : int(asked[2]) + 1 if asked[1] and asked[2] else None]
            self.send_header("Content-Range", f"bytes {first}-{first + len(data) - 1}/{status.st_size}")
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            with site.lock:
                site.sent += len(data)
            self.wfile.write(data)


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def write_hdf5(path, x, **options):
    with h5py.File(path, "w") as root:
        root.create_dataset("x", data=x, **options)


WRITERS = {
    "plain.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x).astype(">f4")),
    "x.safetensors": lambda path, x: safetensors.numpy.save_file({"w": x[:3], "x": x}, path),
    "plain.h5": write_hdf5,
    "small.h5": lambda path, x: write_hdf5(path, x, chunks=(16, 50), compression="lzf"),
    "large.h5": lambda path, x: write_hdf5(path, x, chunks=(128, 200), compression="gzip", shuffle=True),
    "no suffix": write_hdf5,
    "x.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(128, 200), compressors=None),
    "shards.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(64, 200), shards=(256, 200)),
}


def published(site, name, x):
    WRITERS[name](site.folder / name, x)
    return f"{site.url}/{name}", None if name.endswith((".npy", ".zarr")) else "x"


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_reads_from_a_server_without_head_whose_clock_is_ahead(site, name):
    site.has_head, site.clock = False, 3600
    assert_reads_as(open_source(*published(site, name, WANT)), WANT, boxes=3)


@pytest.mark.parametrize("name", ["plain.npy", "large.h5", "x.zarr"])
def test_requests_overlap_and_several_passes_fetch_once(site, name):
    want = np.random.default_rng(0).random((24_000, 200), np.float32)
    x, site.latency = oz.open(*published(site, name, want)), 0.02

    def f(x):
        return jnp.abs(x - jnp.abs(x - x.mean()).mean()).max(0)

    np.testing.assert_allclose(oz.jit(f, budget="24MiB")(x), jax.jit(f)(want), 1e-5)
    assert site.most_waiting >= 4 and site.sent < 1.2 * want.nbytes


def test_a_loop_fetches_once_unless_scratch_space_is_short(site):
    x = oz.open(*published(site, "x.zarr", want := sample((8000, 200))))

    def f(x):
        return jax.lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.abs(x - s[1]).mean()), (0, 0.0)
        )

    for limit, fetches in [(None, (1, 1.1)), ("1MiB", (2, 3.1))]:
        site.sent = 0
        with oz.memory_budget("6MiB", scratch_limit=limit):
            np.testing.assert_allclose(oz.jit(f)(x)[1], jax.jit(f)(want)[1], 1e-5)
        assert fetches[0] <= site.sent / want.nbytes <= fetches[1]


@pytest.mark.parametrize("name", ["plain.npy", "large.h5"])
def test_a_few_rows_fetch_little(site, name):
    x = oz.open(*published(site, name, want := sample((40_000, 200))))
    assert_same(np.asarray(oz.jit(lambda x: x[30_000:30_010], budget="16MiB")(x)), want[30_000:30_010])
    assert site.sent < os.path.getsize(site.folder / name) / 10


def test_netcdf_is_decoded_and_joined_by_a_glob(site):
    whole = xr.Dataset({"t": (("time", "y"), WANT / 4)}, {"time": np.arange(300)})
    for name, part in {"b.nc": slice(100), "a.nc": slice(100, None)}.items():
        packing = {"dtype": "i2", "scale_factor": np.float32(0.25), "_FillValue": -1, "zlib": True}
        whole.isel(time=part).to_netcdf(site.folder / name, encoding={"t": packing})
    assert_same(np.asarray(oz.open(f"{site.url}/*.nc", "t")), WANT / 4)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_server_that_refuses_absent_keys(site, zarr_format):
    want, site.absent = np.where(np.arange(300)[:, None] < 128, 7, WANT), 403
    zarr.create_array(site.folder / "x", data=want, chunks=(128, 200), fill_value=7, zarr_format=zarr_format)
    x = oz.open(f"{site.url}/x", decode=False)
    with pytest.warns(UserWarning, match="refuses some chunks"):
        assert_same(np.asarray(x), want)
    with pytest.raises(StorageError, match="missing"):
        np.asarray(oz.open(f"{site.url}/x", missing_chunks="error"))
    site.refused = "x"  # as when a token has expired
    with pytest.raises(StorageError, match="403"):
        x._stored().read((128, 0), np.empty((10, 200), "f4"))


@pytest.mark.parametrize("name", ["x.zarr", "plain.npy"])
def test_no_error_shows_a_token(site, name):
    url, site.refused = published(site, name, WANT)[0].replace("//", "//me:hunter2@") + "?sig=hunter2", "sig"
    with pytest.raises(StorageError, match="403") as caught:
        oz.open(url)
    told = traceback.format_exception(caught.value)
    assert "hunter2" not in "".join(part for part in told if not part.startswith("  File"))


def test_a_busy_server_is_asked_again(site, monkeypatch):
    monkeypatch.setattr(filesystems, "_PAUSES", (0.01, 0.01))
    source = open_source(*published(site, "plain.npy", WANT))
    site.faults[:] = [503, 429]
    source.read((0, 0), out := np.empty_like(WANT))
    assert_same(out, WANT)
    site.faults[:] = [503] * 3
    with pytest.raises(StorageError, match="503"):
        source.read((0, 0), out)


def test_a_file_that_changes_or_goes(site):
    x = oz.open(*published(site, "plain.npy", WANT))
    time.sleep(0.03)
    published(site, "plain.npy", WANT + 1)
    with pytest.raises(StorageError, match="changed"):
        oz.jit(jnp.sum)(x)
    (site.folder / "plain.npy").unlink()
    with pytest.raises(StorageError, match="deleted"):
        oz.jit(jnp.sum)(x)


def test_what_cannot_be_read_by_url_is_refused(site):
    np.savez(site.folder / "x.npz", x=WANT)
    with h5py.File(site.folder / "links.h5", "w") as root:
        root["x"], root["y"], root["z"] = WANT, h5py.ExternalLink("other.h5", "x"), h5py.SoftLink("y")
    for name, key, cause in [
        ("x.npz", None, "Download"),
        ("links.h5", "y", "other files"),
        ("links.h5", "z", "other files"),
        ("none.npy", None, "no Zarr store or file"),
    ]:
        with pytest.raises(StorageError, match=cause):
            oz.open(f"{site.url}/{name}", key)
    site.has_ranges = False
    with pytest.raises(StorageError, match="parts of a file"):
        np.asarray(oz.open(*published(site, "plain.npy", WANT)))
    with pytest.raises(StorageError, match="Give a dict"):
        oz.open(site.url, storage_options="anon")
