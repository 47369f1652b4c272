"""Large Zarr chunks, which are decoded without a library's copies."""

from importlib.metadata import distributions

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, ZstdCodec

import outsize as oz
from outsize.storage import open_source

from .helpers import assert_reads_as, load, sample

CHUNKS = (3, 150, 200)
CODECS = {
    "none": {"compressors": None},
    "zstd": {"compressors": ZstdCodec(checksum=True)},
    "blosc": {"compressors": BloscCodec(cname="lz4")},
    "version 2": {"zarr_format": 2},
}


def written(path, codec, dtype="float32"):
    values = sample((8, 200, 250), dtype)
    values[3:6, :150, :200] = 7  # which is left out, as the fill value
    zarr.create_array(path, data=values, chunks=CHUNKS, fill_value=7, **CODECS[codec])
    return values


@pytest.mark.parametrize(("codec", "dtype"), list(zip(CODECS, ["int64", "float32", "float64", "complex64"])))
def test_any_box_is_read_with_less_memory_than_a_library_takes(tmp_path, codec, dtype):
    values, source = written(tmp_path, codec, dtype), open_source(tmp_path)
    assert source.plain and source.layout.workspace < 3 * np.prod(CHUNKS) * values.itemsize
    assert_reads_as(source, values)


@pytest.mark.parametrize(
    ("codec", "damage"),
    [
        *((codec, lambda data: data[:-500]) for codec in ("none", "zstd", "blosc")),
        ("zstd", lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:]),
        ("zstd", lambda data: data + data),
    ],
)
def test_a_damaged_chunk_is_an_error_even_where_its_start_is_whole(tmp_path, codec, damage):
    written(tmp_path, codec)
    (tmp_path / "c/0/0/0").write_bytes(damage((tmp_path / "c/0/0/0").read_bytes()))
    with pytest.raises(oz.StorageError, match="corrupt"):
        open_source(tmp_path).read((0, 0, 0), np.empty((1, 2, 2), np.float32))


def test_an_absent_chunk_can_be_an_error(tmp_path):
    written(tmp_path, "zstd")
    with pytest.raises(oz.StorageError, match="missing"):
        load(open_source(tmp_path, missing_chunks="error"))


@pytest.mark.parametrize("codec", ["none", "zstd", "version 2"])
@pytest.mark.skipif(not any(distributions(name="outsize")), reason="xarray finds only an installed Outsize")
def test_zarr_reads_the_chunks_that_are_written_for_xarray(tmp_path, codec):
    values, options = sample((8, 200, 250)), dict(CODECS[codec])
    x = xr.DataArray(values, name="x").chunk(chunked_array_type="outsize") + 1
    version = options.pop("zarr_format", 3)
    x.to_zarr(
        tmp_path, zarr_format=version, consolidated=False, encoding={"x": {"chunks": CHUNKS, **options}}
    )
    np.testing.assert_array_equal(zarr.open(tmp_path)["x"][...], values + 1)
    assert not list(tmp_path.rglob("*.partial"))
