"""Anything with a shape, a dtype and slicing streams, wherever an array is taken."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz

X = np.random.default_rng(0).random((4000, 100), np.float32)
BUDGET = 2**18


class Reader:
    shape, dtype, largest = X.shape, X.dtype, 0

    def __getitem__(self, index):
        self.largest = max(self.largest, X[index].nbytes)
        return X[index]

    def __array__(self, *args, **kwargs):
        raise AssertionError("loaded whole")


def saved(reader, folder):
    oz.save(folder / "x.npy", reader)
    return 2 * np.load(folder / "x.npy")


@pytest.mark.parametrize(
    "doubled",
    [
        lambda reader, _: oz.jit(lambda x: 2 * x)(reader),
        lambda reader, _: oz.jit(lambda *, tree: 2 * tree["x"])(tree={"x": reader}),
        lambda reader, _: 2 * oz.open(reader),
        lambda reader, _: oz.DiskArray.from_numpy(X) + reader,
        lambda reader, _: oz.add(oz.open(reader), reader),
        saved,
    ],
    ids=["argument", "in a tree", "opened", "operator", "operation", "saved"],
)
def test_a_reader_is_read_in_parts(doubled, tmp_path):
    reader = Reader()
    with oz.memory_budget(BUDGET):
        result = jax.block_until_ready(doubled(reader, tmp_path))
    np.testing.assert_array_equal(result, 2 * X)
    assert 0 < reader.largest <= BUDGET


def test_explaining_reads_nothing():
    reader = Reader()
    assert oz.jit(jnp.max, budget=BUDGET).explain(reader).bytes_read == X.nbytes
    assert reader.largest == 0
