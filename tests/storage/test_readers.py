"""Objects of other libraries, and of users, that give values when they are sliced."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import h5py
import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorstore
import xarray as xr
import zarr
from jax.experimental import sparse
from numpy.testing import assert_array_equal

import outsize as oz
from outsize.errors import StorageError
from outsize.storage import MemorySource, Source, is_reader, open_source
from tests.storage.helpers import assert_reads_as

X = np.random.default_rng(0).random((30, 17), np.float32)


class Reader:
    def __init__(self, values, **attributes):
        self.values, self.shape, self.dtype, self.asked = values, values.shape, values.dtype, []
        vars(self).update(attributes)

    def __getitem__(self, index):
        assert all(type(axis) is slice for axis in index)
        self.asked.append(index)
        return self.values[index]


def read(source):
    out = np.empty(source.shape, source.dtype)
    source.read([0] * out.ndim, out)
    return out


@pytest.mark.parametrize(
    "wrap",
    [
        Reader,
        lambda x: Reader(x, chunks=(7, 5)),
        lambda x: Reader(x, chunks=(7, -1), shape=list(x.shape), dtype="float32"),
        lambda x: Reader(x, chunks=((3, 20, 7), (17,))),
        lambda x: Reader(x, chunks="auto"),
        lambda x: da.from_array(x, chunks=(20, 9)),
        lambda x: xr.Variable(("a", "b"), da.from_array(x, chunks=(20, 9))),
        lambda x: xr.Variable(("a", "b"), x),
        xr.DataArray,
        tensorstore.array,
        lambda x: zarr.create_array({}, data=x),
        scipy.sparse.csr_array,
    ],
)
def test_a_reader_gives_one_source(wrap):
    reader = wrap(X)
    assert is_reader(reader)
    source = open_source(reader)
    assert isinstance(source, Source)
    assert_reads_as(source, X)


def test_values_and_containers_are_not_readers(tmp_path):
    values = [X, X[0, 0], np.ma.array(X), jnp.ones(2), jax.random.key(0), jax.ShapeDtypeStruct((2,), "f4")]
    values += [oz.DiskArray.from_numpy(X), sparse.BCOO.fromdense(X), pd.Series(X[0]), xr.Dataset(), Reader]
    values.append(oz.ScaledArray(jnp.ones(2), jnp.float32(1)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        assert is_reader(file.create_dataset("x", data=X))
        assert not any(map(is_reader, [*values, file, 1.0, "text", [1], {"a": 1}, None]))
    assert not jax.jit(is_reader)(X)


def test_opening_reads_nothing_and_a_scalar_is_read_by_an_empty_index():
    reader = Reader(np.array(2.5))
    source = open_source(reader)
    assert not reader.asked
    assert read(pickle.loads(pickle.dumps(source))) == 2.5


def test_xarray_in_memory_is_not_copied():
    source = open_source(xr.DataArray(X))
    assert isinstance(source, MemorySource) and np.shares_memory(source.array, X)


def test_uneven_chunks_are_asked_for_one_at_a_time():
    values = np.arange(900 * 256, dtype=np.float32).reshape(900, 256)
    reader = Reader(values, chunks=((100, 400, 400), (256,)))
    assert_array_equal(read(open_source(reader)), values)
    assert not [rows for rows, _ in reader.asked for edge in (100, 500) if rows.start < edge < rows.stop]


def test_readers_are_called_by_one_thread_at_a_time():
    busy, buffer = threading.Lock(), np.empty_like(X)

    class Unsafe(Reader):
        def __getitem__(self, index):
            assert busy.acquire(blocking=False)
            buffer[...] = self.values
            time.sleep(0.002)
            busy.release()
            return buffer[index]

    with ThreadPoolExecutor(4) as pool:
        for k, got in enumerate(pool.map(read, [open_source(Unsafe(X + k)) for k in range(8)])):
            assert_array_equal(got, X + k)


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (Reader(X, shape=(31, 17)), r"gave the shape \(30, 17\)"),
        (Reader(X, dtype=np.int16), "declares the dtype int16"),
        (Reader(np.array([70_000]), dtype=np.int16), "declares the dtype int16"),
        (Reader(np.ma.masked_equal([1, 2], 2)), "masked values"),
        (Reader(X, shape=(30, 17, 1)), "could not be read .IndexError"),
        (Reader(X, shape=(float("nan"), 17)), "compute_chunk_sizes"),
        (Reader(np.array(["a"])), "cannot compute on"),
    ],
)
def test_a_reader_that_is_not_what_it_declares_is_refused(reader, message):
    with pytest.raises(StorageError, match=message):
        read(open_source(reader))


@pytest.mark.parametrize("wrap", [Reader, da.from_array])
def test_masked_floats_are_nan(wrap):
    masked = np.ma.masked_greater(X, 0.5)
    assert_array_equal(read(open_source(wrap(masked))), masked.filled(np.nan))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(), (4, 3)])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"scale_factor": 0.25, "add_offset": 3.0, "_FillValue": -9}),
        ("i2", {"_FillValue": -9}),
        ("i4", {"valid_min": 0}),
        ("f4", {"missing_value": -9}),
        ("i1", {"_Unsigned": "true"}),
        ("i4", {}),
    ],
)
def test_netcdf4_variables_have_the_values_of_their_slices(tmp_path, dtype, attributes, shape):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dims = [file.createDimension(f"d{n}", n) for n in shape]
        variable = file.createVariable("x", dtype, dims, fill_value=attributes.get("_FillValue"))
        variable[...] = np.resize([-9, 1, 2, 100, 7], shape)
        variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        source = open_source(file["x"])
        assert_array_equal(read(source), np.ma.filled(file["x"][...].astype("f8"), np.nan))
    with pytest.raises(StorageError, match="must stay open"):
        read(source)
