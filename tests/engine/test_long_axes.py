"""Axes past 2**31 elements, on a sparse file."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p

import outsize as oz

LENGTH, MARK = 2**31 + 2**20, 2**31 + 12345
pytestmark = pytest.mark.usefixtures("optimised")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "long.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (LENGTH,))[MARK] = 7
    yield path
    path.unlink()


def test_offsets_do_not_wrap(path):
    def f(x):
        return x.max(), jax.lax.slice(jnp.pad(x, 5), [MARK], [MARK + 2**19]).argmax()

    assert tuple(map(int, oz.jit(f, budget="64MiB")(oz.open(path)))) == (7, 5)


@pytest.mark.parametrize("f", [jnp.argmax, jnp.count_nonzero, lambda x: (x > 0).cumsum()])
def test_an_index_or_count_that_int32_cannot_hold_is_refused(path, f):
    with pytest.raises(oz.UnsupportedError, match="jax_enable_x64"):
        oz.jit(f, budget="64MiB")(oz.open(path))


def test_with_x64_an_index_is_right(path):
    with jax.enable_x64(True):
        assert int(oz.jit(jnp.argmax, budget="64MiB")(oz.open(path))) == MARK


def test_random_bits_past_two_to_the_32():
    key = jax.random.key(1)
    got = oz.jit(lambda: jax.random.bits(key, (2**17, 2**16))[-1, -4:], budget="1MiB")()
    low, ones = np.arange(2**32 - 4, 2**32).astype(np.uint32), np.ones(4, np.uint32)
    first, second = threefry2x32_p.bind(*(word * ones for word in jax.random.key_data(key)), ones, low)
    np.testing.assert_array_equal(got, first ^ second)
