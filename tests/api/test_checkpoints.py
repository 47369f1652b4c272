"""Checkpoints and sparse matrices, in files written by their own libraries."""

import anndata
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import scipy.sparse
from jax.experimental import sparse

import outsize as oz
from tests.storage.helpers import assert_same, sample


def assert_same_tree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for found, expected in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert_same(np.asarray(found), np.asarray(expected))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("options", [{}, {"use_zarr3": True}, {"use_ocdbt": False}], ids=str)
def test_an_orbax_checkpoint_streams_within_a_budget_smaller_than_its_chunks(tmp_path, options):
    rows = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
    large = np.random.default_rng(0).integers(0, 9, (1200, 700), np.int32)
    tree = {
        "layers": [{"w": jax.device_put(large, rows)}, {"w": jnp.ones(3, jnp.bfloat16), "b": None}],
        "step": 7,
    }
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(tmp_path / "a", tree)
    opened = oz.open(tmp_path / "a")
    assert_same_tree(opened, tree)
    totals = oz.jit(lambda w: (w.sum(0), w.sum(1)), budget="1MiB")(opened["layers"][0]["w"])
    assert_same_tree(totals, (large.sum(0, np.int32), large.sum(1, np.int32)))


def test_a_step_of_a_checkpoint_manager_gives_an_optax_state(tmp_path):
    state = {"optimiser": optax.adam(0.1).init({"w": sample(5)}), "key": jax.random.key(3)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(20, args=ocp.args.StandardSave(state))
    opened = oz.open(tmp_path / "20", like=jax.eval_shape(lambda: state))
    assert opened["key"] == state["key"]
    assert_same_tree(opened["optimiser"], state["optimiser"])


@pytest.mark.parametrize("suffix", [".safetensors", ".zarr"])
def test_an_equinox_module_comes_back_with_its_functions_and_settings(tmp_path, suffix):
    def model(seed, rate):
        key = jax.random.key(seed, impl="rbg")
        return eqx.nn.MLP(3, 2, 4, 1, key=key), eqx.nn.Dropout(rate), jax.random.split(key)

    oz.save(tmp_path / f"a{suffix}", model(0, 0.1))
    layers, dropout, keys = oz.open(tmp_path / f"a{suffix}", like=model(1, 0.5))
    assert dropout == eqx.nn.Dropout(0.1) and (keys == model(0, 0)[2]).all()
    with oz.memory_budget("1MiB"):
        np.testing.assert_allclose(layers(jnp.ones(3)), model(0, 0)[0](jnp.ones(3)), rtol=1e-6)


def test_a_template_that_does_not_match_is_refused(tmp_path):
    oz.save(tmp_path / "a.safetensors", {"w": sample(4)})
    with pytest.raises(oz.StorageError, match=r"\(4,\).*\(5,\) in like"):
        oz.open(tmp_path / "a.safetensors", like={"w": sample(5)})
    with pytest.raises(oz.StorageError, match="no array 'b'"):
        oz.open(tmp_path / "a.safetensors", like={"b": sample(4)})


def test_safetensors_shards_are_one_checkpoint_and_ours_name_their_format(tmp_path):
    safetensors.numpy.save_file({"first.w": sample(2)}, tmp_path / "model-1.safetensors")
    oz.save(tmp_path / "model-2.safetensors", {"last.w": sample(3)})
    want = {"first": {"w": sample(2)}, "last": {"w": sample(3)}}
    assert_same_tree(oz.open(tmp_path / "model-*.safetensors", like=want), want)
    with safetensors.safe_open(tmp_path / "model-2.safetensors", "np") as file:
        assert file.metadata()["format"] == "pt"


def counts(kind):
    return scipy.sparse.random_array((9000, 400), density=0.15, format=kind, dtype=np.float32, rng=0)


def assert_multiplies_as(matrix, want):
    assert isinstance(matrix, sparse.JAXSparse) and isinstance(matrix.data, oz.DiskArray)
    v = sample(400)
    product, total = oz.jit(lambda m: (m @ v, m["data"].sum()), budget="4MiB")(matrix)
    np.testing.assert_allclose(product, want @ v, rtol=1e-5)
    np.testing.assert_allclose(total, want.data.sum(), rtol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_a_matrix_that_scipy_saved(tmp_path, kind, compressed):
    scipy.sparse.save_npz(tmp_path / "a.npz", want := counts(kind), compressed)
    assert_multiplies_as(matrix := oz.open(tmp_path / "a.npz"), want)
    for key in ("row", "col") if kind == "coo" else ("indices", "indptr"):
        np.testing.assert_array_equal(matrix[key], getattr(want, key))
    assert matrix["shape"].tolist() == [9000, 400]
    np.testing.assert_array_equal(oz.open(tmp_path / "a.npz", "data"), want.data)


@pytest.mark.sampled(1)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_the_matrices_of_anndata(tmp_path, name):
    cells = anndata.AnnData(counts("csr"), layers={"raw": counts("csc")})
    cells.write_h5ad(tmp_path / name, compression="gzip") if name == "a.h5ad" else cells.write_zarr(
        tmp_path / name
    )
    everything = oz.open(tmp_path / name)
    assert_multiplies_as(oz.open(tmp_path / name, "X"), cells.X)
    assert_multiplies_as(everything["layers/raw"], cells.layers["raw"])
    np.testing.assert_array_equal(everything["X/indptr"], cells.X.indptr)
    oz.save(tmp_path / "copy.safetensors", everything)
    assert oz.open(tmp_path / "copy.safetensors").keys() == everything.keys()
