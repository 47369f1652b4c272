"""Scaled arrays and casts on disk."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import outsize as oz
from tests.scaled.support import E2M1, E4M3, E5M2, E8M0, F16, INT4, error, meaning, normal, rounded

X = normal(1500, 67, size=1e-9)
MX = {"block": 32, "scale_dtype": E8M0}


def on_disk(x):
    return jax.tree.map(oz.DiskArray.from_numpy, x)


def described(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["outsize.scaled"])


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert (a.dtype, a.shape, np.asarray(a).tobytes()) == (b.dtype, b.shape, np.asarray(b).tobytes())


@pytest.mark.parametrize("dtype", [E2M1, INT4])
def test_four_bit_data_takes_four_bits(dtype, tmp_path):
    path, x = tmp_path / "x.safetensors", oz.as_scaled(X, dtype, **MX)
    oz.save(path, x)
    assert path.stat().st_size < 1500 * (34 + 3) + 1024
    with safe_open(path, "numpy") as file:
        pairs = file.get_tensor("data")
    codes = np.pad(np.asarray(x.data).view(np.uint8), [(0, 0), (0, 1)])
    np.testing.assert_array_equal(pairs, codes[:, ::2] + 16 * codes[:, 1::2])
    assert described(path)["version"] == 2
    assert_same(oz.open(path), x)


@pytest.mark.parametrize("suffix", [".safetensors", ".zarr", ".h5"])
def test_any_shape_comes_back(suffix, tmp_path):
    path, shapes = tmp_path / f"tree{suffix}", [(), (1,), (7,), (3, 0), (0, 3), (2, 3, 4)]
    held = [oz.ScaledArray((3 * normal(*shape)).astype(E2M1), 0.5) for shape in shapes]
    oz.save(path, {"step": np.int32(3), "w": held})
    assert_same(oz.open(path)["w"], held)
    assert_same(oz.open(path, "w/2"), held[2])


@pytest.mark.parametrize(("suffix", "chunks"), [(".safetensors", None), (".zarr", (100, 5))])
def test_any_box_of_packed_data_is_read(suffix, chunks, tmp_path):
    path, x = tmp_path / f"x{suffix}", oz.as_scaled(np.tile(X, (1, 7)), INT4)
    oz.save(path, x, chunks=chunks)
    got, want = pickle.loads(pickle.dumps(oz.open(path))), np.asarray(x.data)
    source, random = got.data._stored(), np.random.default_rng(0)
    for _ in range(8):
        (top, bottom), (left, right) = (np.sort(random.integers(n + 1, size=2)) for n in want.shape)
        out = np.empty((right - left, bottom - top), INT4).T
        source.read((top, left), out)
        np.testing.assert_array_equal(out, want[top:bottom, left:right])
    rows, out = np.array([0, 1, 700, 1499]), np.empty((4, 8), INT4)
    source.take(rows, [3], out)
    np.testing.assert_array_equal(out, want[rows, 3:11])


@pytest.mark.slow
def test_a_streamed_result_is_packed_and_computed_with(tmp_path):
    path, want = tmp_path / "x.safetensors", oz.as_scaled(X, E2M1, **MX)
    quantize = oz.jit(
        lambda x: (x.sum(), oz.as_scaled(x, E2M1, **MX)), budget="256KiB", out_spaces=(None, path)
    )
    assert_same(quantize(on_disk(X))[1], want)
    assert_same(oz.open(path), want)
    assert path.stat().st_size < 0.6 * X.size
    v = normal(67)
    product = oz.jit(oz.autoscale(lambda w, v: oz.as_unscaled(w @ v)), budget="256KiB")(oz.open(path), v)
    assert error(product, meaning(want) @ v) < 0.05


def test_packed_files_join_along_their_rows(tmp_path):
    for i, rows in enumerate([X[:5], X[5:8]]):
        oz.save(tmp_path / f"{i}.safetensors", oz.as_scaled(rows, E2M1, **MX))
    assert_same(oz.open(tmp_path / "*.safetensors"), oz.as_scaled(X[:8], E2M1, **MX))


@pytest.mark.parametrize(("dtype", "options", "version"), [(jnp.float8_e4m3fnuz, {}, 1), (E4M3, MX, 2)])
def test_a_file_has_the_oldest_version_that_holds_it(dtype, options, version, tmp_path):
    path, x = tmp_path / "x.safetensors", oz.as_scaled(X[:4], dtype, **options)
    oz.save(path, x)
    assert described(path) == {"version": version, "arrays": {"": {"block": x.block, "axis": x.axis}}}
    assert_same(oz.open(path), x)


def test_mxfp4_in_zarr(tmp_path):
    x = oz.as_scaled(X[:9] * np.float32(1e-29), E2M1, **MX)
    assert np.asarray(x.scale).view(np.uint8).min() == 0
    oz.save(tmp_path / "x.zarr", x)
    assert_same(oz.open(tmp_path / "x.zarr"), x)


def written(path, data, version, **entry):
    description = {"version": version, "arrays": {"w": {"block": None, "axis": None, **entry}}}
    save_file(
        {"w/data": data, "w/scale": np.array(0.5, "f4")}, path, {"outsize.scaled": json.dumps(description)}
    )
    return path


def test_both_versions_open_as_documented(tmp_path):
    old = written(tmp_path / "1.safetensors", np.int8([2, -4]), 1)
    new = written(tmp_path / "2.safetensors", np.uint8([0xC2, 6]), 2, packed={"dtype": "int4", "padding": 1})
    np.testing.assert_array_equal(oz.open(old)["w"].to_array(), [1, -2])
    np.testing.assert_array_equal(oz.open(new)["w"].to_array(), [1, -2, 3])


@pytest.mark.parametrize(
    ("data", "version", "packed", "message"),
    [
        (np.uint8([1]), 3, {}, "Upgrade Outsize"),
        (np.uint8([1]), 2, {"dtype": "int2", "padding": 0}, "damaged"),
        (np.uint8([1]), 2, {"dtype": "int4", "padding": 2}, "damaged"),
        (np.int16([1]), 2, {"dtype": "int4", "padding": 0}, "but is int16"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(data, version, packed, message, tmp_path):
    with pytest.raises(oz.StorageError, match=message):
        oz.open(written(tmp_path / "x.safetensors", data, version, packed=packed))


@pytest.mark.slow
def test_casts_stream():
    def loss(x):
        return jnp.square(oz.cast_backward(oz.cast_forward(x, E4M3), E5M2)).sum()

    x, want = on_disk(X), rounded(2 * rounded(X, E4M3), E5M2)
    with oz.memory_budget("256KiB"):
        results = [jax.grad(loss)(x), oz.jit(jax.grad(loss))(x)]
    results += [oz.cast_forward(2 * oz.cast_forward(x, E4M3), E5M2)]
    for got in results:
        assert isinstance(got, oz.DiskArray)
        np.testing.assert_array_equal(got, want)


def test_trees_astype_and_rescale_stream():
    held = oz.as_scaled({"x": on_disk(X)}, F16)["x"]
    got = oz.as_unscaled([oz.rescale(held, by=2.0).astype(E5M2)])[0]
    assert isinstance(got, oz.DiskArray)
    np.testing.assert_array_equal(got, rounded(rounded(X, F16), E5M2))


def two_layers(weights, x):
    return (jax.nn.gelu(x @ weights[0]) @ weights[1]).var()


@pytest.mark.parametrize("batch", [16, 288])
@pytest.mark.slow
def test_an_fp8_gradient_moves_fewer_bytes_than_a_float32_one(batch):
    def traffic(f, weight):
        plan = oz.jit(f, budget="32MiB").explain([weight] * 2, jnp.ones((batch, 4096)))
        return plan.bytes_read + plan.bytes_written

    wide, narrow = (jax.ShapeDtypeStruct((4096, 4096), dtype) for dtype in (jnp.float32, E4M3))
    gradient = jax.grad(two_layers)
    assert traffic(oz.autoscale(gradient), oz.ScaledArray(narrow, 1.0)) < 0.75 * traffic(gradient, wide)


@pytest.mark.slow
def test_an_fp8_gradient_on_disk_is_that_in_memory():
    w, x = oz.as_scaled(normal(512, 512), E4M3), normal(4, 512)
    gradient = oz.autoscale(jax.grad(lambda w, x: jnp.square(x @ w).sum()))
    got = oz.jit(gradient, budget="512KiB")(on_disk(w), x)
    assert isinstance(got.data, oz.DiskArray)
    assert error(got, meaning(jax.jit(gradient)(w, x))) < 1e-3
