"""Zarr over S3 and HTTP, against servers on the loopback interface."""

import functools
import http.server
import io
import os
import pickle
import socket
import threading
import uuid

import boto3
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import zarr
from moto.server import create_backend_app
from numcodecs import Delta
from werkzeug.serving import make_server

import outsize as oz
from outsize.errors import StorageError
from outsize.storage import Output, open_source
from outsize.storage.formats.zarr import remote
from tests.storage.helpers import assert_reads_as, assert_same, load, sample, save

WANT = sample((40, 6))


class UnreliableS3:
    """Answers the next requests for chunks with the queued faults."""

    def __init__(self):
        self.app = create_backend_app("s3")
        self.faults, self.signed, self.over = [], [], threading.Event()

    def __call__(self, environ, respond):
        if "HTTP_AUTHORIZATION" in environ:
            self.signed.append(environ["PATH_INFO"])
        if self.faults and "/c/" in environ["PATH_INFO"]:
            fault = self.faults.pop()
            if fault == "silence":
                self.over.wait()
            respond("504 Gateway Timeout" if fault == "silence" else fault, [("Content-Length", "0")])
            return []
        return self.app(environ, respond)


def serve(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


@pytest.fixture(scope="module")
def s3():
    service = UnreliableS3()
    server = make_server("127.0.0.1", 0, service, threaded=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        patch.setenv("AWS_ENDPOINT_URL", serve(server))
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        service.client = boto3.client("s3")
        service.client.create_bucket(Bucket="bucket")
        yield service
    service.over.set()
    server.shutdown()


@pytest.fixture
def prefix(s3):
    s3.faults.clear()
    return f"{uuid.uuid4().hex}.zarr"


def keys_of(s3, prefix):
    return [
        item["Key"] for item in s3.client.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", [])
    ]


def write_group(folder, zarr_format):
    root = zarr.create_group(folder, zarr_format=zarr_format)
    filters = {"filters": Delta("f4")} if zarr_format == 2 else {"shards": (32, 6)}
    root.create_array("a b/x", data=WANT, chunks=(16, 6), **filters)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_reading_a_group_from_s3(s3, prefix, tmp_path, zarr_format):
    write_group(tmp_path, zarr_format)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        s3.client.put_object(
            Bucket="bucket", Key=f"{prefix}/{path.relative_to(tmp_path).as_posix()}", Body=path.read_bytes()
        )
    [(key, source)] = open_source(f"s3://bucket/{prefix}/").items()
    assert key == "a b/x"
    assert_reads_as(source, WANT, boxes=2)


def test_what_is_saved_to_s3_opens_in_zarr_python(s3, prefix, tmp_path):
    save(f"s3://bucket/{prefix}", {"w": [WANT]}, chunks=(16, 6))
    assert_same(load(open_source(f"s3://bucket/{prefix}")["w"][0]), WANT)
    for key in keys_of(s3, prefix):
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(s3.client.get_object(Bucket="bucket", Key=key)["Body"].read())
    assert_same(zarr.open_group(tmp_path / prefix)["w/0"][...], WANT)
    with pytest.raises(StorageError, match="exists"):
        Output(f"s3://bucket/{prefix}", WANT, overwrite=True)
    assert_same(load(open_source(f"s3://bucket/{prefix}", "w/0")), WANT)


def test_a_question_mark_in_an_s3_path_starts_no_query(s3, prefix):
    [source] = save(f"s3://bucket/why?/{prefix}", {"w": WANT})
    assert keys_of(s3, "why") == [f"why?/{prefix}/{key}" for key in ("w/c/0/0", "w/zarr.json", "zarr.json")]
    assert_same(load(source), WANT)


def test_an_unfinished_save_cannot_be_opened_and_is_removed(s3, prefix):
    url = f"s3://bucket/{prefix}"
    s3.client.put_object(Bucket="bucket", Key=f"{prefix}.other", Body=b"")
    with Output(url, WANT) as output:
        output.sinks[0].write((0, 0), WANT)
        with pytest.raises(StorageError, match="no Zarr store"):
            open_source(url)
        with pytest.raises(StorageError, match="holds objects"):
            Output(url, WANT)
    assert keys_of(s3, prefix) == [f"{prefix}.other"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("faults", [["503 Slow Down", "500 Internal Server Error"], ["silence"]], ids=str)
def test_failed_and_slow_replies_are_retried(s3, prefix, monkeypatch, faults):
    monkeypatch.setattr(remote, "PATIENCE", 0.7)
    s3.faults[:] = faults
    [source] = save(f"s3://bucket/{prefix}", WANT)
    assert not s3.faults
    s3.faults[:] = faults
    assert_same(load(source), WANT)
    assert not s3.faults


def test_a_refused_chunk_is_not_taken_for_an_absent_one(s3, prefix):
    [source] = save(f"s3://bucket/{prefix}", WANT)
    s3.faults[:] = ["403 Forbidden"] * 20
    with pytest.raises(StorageError, match=prefix):
        load(source)


def test_a_store_that_changes_on_s3(s3, prefix):
    [source] = save(f"s3://bucket/{prefix}", WANT)
    identity = source.identity()
    s3.client.delete_object(Bucket="bucket", Key=f"{prefix}/c/0/0")
    assert source.identity() != identity
    with pytest.raises(StorageError, match="missing"):
        load(open_source(f"s3://bucket/{prefix}", missing_chunks="error"))
    s3.client.delete_object(Bucket="bucket", Key=f"{prefix}/zarr.json")
    with pytest.raises(StorageError, match="deleted"):
        source.check()


SECRET = "wJalrXUtnFEMI"


@pytest.fixture
def endpoint(s3, monkeypatch):
    """The service's address, which the environment no longer gives: what it names refuses all connections."""
    address = os.environ["AWS_ENDPOINT_URL"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        yield address


@pytest.mark.parametrize("keys", [{}, {"key": "someone", "secret": SECRET}], ids=["environment", "given"])
def test_options_stay_with_an_array_and_are_never_shown(s3, prefix, endpoint, keys):
    url, options = f"s3://bucket/{prefix}", {"client_kwargs": {"endpoint_url": endpoint}, **keys}
    tree = {"w": WANT, "half": WANT.astype(ml_dtypes.bfloat16)}
    oz.save(url, tree, chunks=(16, 6), storage_options=options)
    opened = oz.open(url, storage_options=options)
    options["client_kwargs"].clear()
    for name, x in pickle.loads(pickle.dumps(opened)).items():
        assert_same(np.asarray(x), tree[name])
    source = opened["w"]._stored()
    shown = [opened, source.store, vars(source), source.identity(), oz.jit(jnp.sum).explain(opened["w"])]
    stored = [s3.client.get_object(Bucket="bucket", Key=key)["Body"].read() for key in keys_of(s3, prefix)]
    assert SECRET not in repr(shown) + repr(stored)


def test_anonymous_requests_are_not_signed(s3, prefix, endpoint):
    buffer = io.BytesIO()
    np.save(buffer, WANT)
    s3.client.put_object(Bucket="bucket", Key=f"{prefix}.npy", Body=buffer.getvalue(), ACL="public-read")
    oz.save(f"s3://bucket/{prefix}", WANT, storage_options={"endpoint_url": endpoint})
    for key in keys_of(s3, prefix):
        s3.client.put_object_acl(Bucket="bucket", Key=key, ACL="public-read")
    assert s3.signed
    s3.signed.clear()
    for name in (prefix, f"{prefix}.npy"):
        x = oz.open(f"s3://bucket/{name}", storage_options={"anon": True, "endpoint_url": endpoint})
        assert_same(np.asarray(x), WANT)
    assert not s3.signed


def test_a_glob_joins_what_it_matches_in_natural_order(s3, prefix):
    for number in (10, 2, 1):
        oz.save(f"s3://bucket/{prefix}-parts/part{number}.zarr", WANT + number)
    joined = oz.open(f"s3://bucket/{prefix}-parts/part*.zarr")
    assert_same(np.asarray(joined), np.concatenate([WANT + 1, WANT + 2, WANT + 10]))
    with pytest.raises(StorageError, match="Nothing matches"):
        oz.open(f"s3://bucket/{prefix}-parts/*.npy")


def test_an_array_that_was_added_to_a_saved_group_is_found(s3, prefix):
    oz.save(f"s3://bucket/{prefix}", {"x": WANT})
    oz.save(f"s3://bucket/{prefix}/y.zarr", WANT)
    assert set(oz.open(f"s3://bucket/{prefix}")) == {"x", "y.zarr"}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_reading_from_a_web_server(tmp_path, zarr_format):
    root = zarr.create_group(tmp_path / "x.zarr", zarr_format=zarr_format)
    root.create_array("a b/x", data=WANT, chunks=(16, 6))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"{serve(server)}/x.zarr"
        try:
            assert_reads_as(open_source(url, "a b/x"), WANT, boxes=2)
            with pytest.raises(StorageError, match="Give a key"):
                open_source(url)
            zarr.consolidate_metadata(tmp_path / "x.zarr")
            assert list(open_source(url)) == ["a b/x"]
            with pytest.raises(StorageError, match="Cannot write"):
                Output(url, np.ones(3))
        finally:
            server.shutdown()
