"""Formats whose libraries would read far more than is asked for."""

import pickle
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorstore

import outsize as oz

X = np.random.default_rng(0).standard_normal((512, 1024), np.float32)


@pytest.mark.parametrize(
    "places",
    [
        [("rows", np.s_[:512, :1024]), ("blocks", np.s_[512:1024, :1024])],
        [("plain", np.s_[:512, :1024]), ("blocks", np.s_[515:1027, 50:1074])],
    ],
)
def test_a_virtual_dataset_decodes_each_chunk_once(tmp_path, places):
    with h5py.File(tmp_path / "parts.h5", "w") as file:
        for key, chunks in {"rows": (8, 1024), "blocks": (512, 512), "plain": None}.items():
            file.create_dataset(key, data=X, chunks=chunks, compression=chunks and "lzf")
    layout = h5py.VirtualLayout((1030, 1100), "f4")
    for key, place in places:
        layout[place] = h5py.VirtualSource("parts.h5", key, X.shape)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        want = file.create_virtual_dataset("x", layout, fillvalue=7)[...]
    profile = oz.jit(lambda x: x, budget="64MiB").profile(oz.open(tmp_path / "all.h5", "x"))
    np.testing.assert_array_equal(profile.result, want)
    assert profile.bytes_read < 1.6 * 2 * X.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the kernel's count of bytes")
def test_the_index_of_a_shard_is_read_about_once(tmp_path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path / "x.zarr")}}
    layout = tensorstore.ChunkLayout(read_chunk_shape=(8, 8), write_chunk_shape=(512, 512))
    stored = tensorstore.open(spec, create=True, dtype="float32", shape=X.shape, chunk_layout=layout).result()
    stored[...] = X

    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    x = oz.open(tmp_path / "x.zarr")
    np.testing.assert_array_equal(x, X)
    before = so_far()
    np.testing.assert_array_equal(x, X)
    assert so_far() - before < 1.3 * X.nbytes


def test_a_deflated_array_is_inflated_once_into_the_chosen_scratch_space(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", x=X)
    x = oz.open(tmp_path / "x.npz", "x")
    with oz.memory_budget("1MiB", scratch_dir=tmp_path / "scratch", allow_tmpfs=True):
        f = oz.jit(lambda x: x[::-1].sum(0))
        plan, first, second = f.explain(x), f.profile(x), f.profile(x)
    np.testing.assert_allclose(first.result, X.sum(0), atol=1e-3)
    assert "inflated to scratch" in str(plan) and "inflated" not in str(f.explain(x))
    assert first.bytes_read == pytest.approx(plan.bytes_read, rel=0.02)
    assert second.bytes_read == pytest.approx(X.nbytes, rel=0.02)
    assert [path.stat().st_size // X.nbytes for path in (tmp_path / "scratch").rglob("*.npy")] == [1]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(x)), X)


def test_a_zarr_scalar_has_no_shards(tmp_path):
    oz.save(tmp_path / "one.zarr", np.float32(3))
    assert float(oz.open(tmp_path / "one.zarr")) == 3
