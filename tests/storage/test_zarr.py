"""Local Zarr stores, written by zarr-python."""

import json
import os
import re
import shutil
import sys

import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec
from zarr.codecs.numcodecs import LZMA, Delta

from outsize.errors import StorageError
from outsize.storage import open_source
from tests.storage.helpers import assert_reads_as, assert_same, load, sample

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in the Zarr version 3")

VARIANTS = {
    "v3": lambda: {},
    "v3 sharded": lambda: {"shards": (32, 24), "compressors": [GzipCodec(), Crc32cCodec()]},
    "v3 transposed": lambda: {"filters": TransposeCodec(order=(1, 0)), "compressors": BloscCodec()},
    "v3 dotted": lambda: {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "v3 numcodecs": lambda: {"filters": Delta(dtype="i4"), "compressors": LZMA()},
    "v2": lambda: {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc()},
    "v2 nested": lambda: {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2 filters": lambda: {
        "zarr_format": 2,
        "filters": numcodecs.Delta("i4"),
        "compressors": numcodecs.LZ4(),
    },
}


def write(path, variant, rows=50):
    array = zarr.create_array(
        path, shape=(50, 20), dtype="i4", chunks=(16, 12), fill_value=-3, **VARIANTS[variant]()
    )
    array[:rows] = sample((rows, 20), "i4")
    return array


def chunk_files(path):
    return sorted(p for p in path.rglob("*") if p.is_file() and p.name[0].isdigit())


@pytest.mark.parametrize("variant", VARIANTS)
def test_codecs_and_absent_chunks(tmp_path, variant):
    array = write(tmp_path, variant, rows=16)
    assert_reads_as(open_source(tmp_path), array[...], boxes=4)
    assert open_source(tmp_path).layout.chunks == (16, 12)
    strict = open_source(tmp_path, missing_chunks="error")
    strict.read((0, 0), np.empty((16, 20), "i4"))
    with pytest.raises(StorageError, match=re.escape(f"chunk of {tmp_path} is missing")):
        strict.read((16, 0), np.empty((16, 20), "i4"))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("change", ["rewritten", "deleted", "swapped"])
def test_a_changed_chunk_is_noticed(tmp_path, variant, change):
    write(tmp_path, variant)
    source = open_source(tmp_path)
    identity, (first, *_, last) = source.identity(), chunk_files(tmp_path)
    if change == "rewritten":
        last.write_bytes(first.read_bytes())
    elif change == "deleted":
        last.unlink()
    else:
        shutil.copystat(first, shutil.copy(first, tmp_path / "copy"))
        os.replace(tmp_path / "copy", last)
    for use in (source.check, lambda: load(source)):
        with pytest.raises(StorageError, match=re.escape(f"{last} was")):
            use()
    assert open_source(tmp_path).identity() != identity


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_chunk_is_an_error(tmp_path, variant, kept):
    write(tmp_path, variant)
    chunk = chunk_files(tmp_path)[0]
    os.truncate(chunk, int(chunk.stat().st_size * kept))
    with pytest.raises(StorageError, match=re.escape(str(tmp_path))):
        load(open_source(tmp_path))


@pytest.mark.parametrize("variant", VARIANTS)
def test_zarr_python_is_needed_only_for_what_tensorstore_lacks(tmp_path, monkeypatch, variant):
    want = write(tmp_path, variant)[...]
    monkeypatch.setitem(sys.modules, "zarr", None)
    if variant in ("v3 numcodecs", "v2 filters"):
        with pytest.raises(StorageError, match="pip install zarr"):
            open_source(tmp_path)
    else:
        assert_same(load(open_source(tmp_path)), want)


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"serializer": BytesCodec(endian="big")}], ids=str)
def test_big_endian_chunks_without_compression(tmp_path, options):
    want = sample((9, 5), ">f4")
    zarr.create_array(tmp_path, data=want, chunks=(4, 4), compressors=None, **options)
    assert_reads_as(open_source(tmp_path), want)


def test_times_in_the_future_and_new_permissions_are_not_changes(tmp_path):
    want = write(tmp_path, "v3")[...]
    first, *_, last = chunk_files(tmp_path)
    os.utime(first, (2**33, 2**33))
    source = open_source(tmp_path)
    last.chmod(0o400)
    assert_same(load(source), want)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_groups(tmp_path, zarr_format):
    root = zarr.create_group(tmp_path, zarr_format=zarr_format)
    arrays = {
        "a/b/x": sample((9, 2), "c8"),
        "a/one": sample((), "f8"),
        "none": sample((0, 3)),
        "b": sample((4,), "?"),
    }
    for key, array in arrays.items():
        root.create_array(key, shape=array.shape, dtype=array.dtype)[...] = array
    root.create_array("text", shape=(2,), dtype=str)
    for sources in (open_source(tmp_path), open_source(root)):
        assert set(sources) == set(arrays)
        for key, want in arrays.items():
            assert_reads_as(sources[key], want, boxes=2)
    assert_same(load(open_source(tmp_path, "a/b/x")), arrays["a/b/x"])
    with pytest.raises(StorageError, match="'a/b/x'"):
        open_source(tmp_path, "../x")


def test_open_arrays(tmp_path):
    want = write(tmp_path, "v3")[...]
    store = tensorstore.open(
        {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{tmp_path}/"}}
    ).result()
    assert_reads_as(open_source(zarr.open_array(tmp_path)), want)
    assert_reads_as(open_source(write({}, "v3")), want, boxes=2)
    assert_reads_as(open_source(store[5:, 2:]), want[5:, 2:])
    assert_reads_as(open_source(tensorstore.array(want)), want)
    assert open_source(store).layout.chunks == (16, 12)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("filters", [{"id": "pickle"}], "never loaded"),
        ("compressor", {"id": "unheard_of"}, "unheard_of"),
        ("shape", [2**40, 2**40], "limit"),
        ("chunks", [0, 1], "do not suit"),
        ("dimension_separator", "/../", "separator"),
    ],
)
def test_bad_metadata_is_refused_on_opening(tmp_path, field, value, message):
    write(tmp_path, "v2")
    document = tmp_path / ".zarray"
    document.write_text(json.dumps(json.loads(document.read_text()) | {field: value}))
    with pytest.raises(StorageError, match=message):
        open_source(tmp_path)
