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


@pytest.mark.slow
def test_offsets_do_not_wrap(path):
    def f(x):
        return x.max(), jax.lax.slice(jnp.pad(x, 5), [MARK], [MARK + 2**19]).argmax()

    assert tuple(map(int, oz.jit(f, budget="64MiB")(oz.open(path)))) == (7, 5)


@pytest.mark.parametrize("f", [jnp.argmax, jnp.count_nonzero, lambda x: (x > 0).cumsum()])
def test_an_index_or_count_that_int32_cannot_hold_is_refused(path, f):
    with pytest.raises(oz.UnsupportedError, match="jax_enable_x64"):
        oz.jit(f, budget="64MiB")(oz.open(path))


@pytest.mark.slow
def test_with_x64_an_index_is_right(path):
    with jax.enable_x64(True):
        assert int(oz.jit(jnp.argmax, budget="64MiB")(oz.open(path))) == MARK


def test_random_bits_past_two_to_the_32():
    key = jax.random.key(1)
    got = oz.jit(lambda: jax.random.bits(key, (2**17, 2**16))[-1, -4:], budget="1MiB")()
    low, ones = np.arange(2**32 - 4, 2**32).astype(np.uint32), np.ones(4, np.uint32)
    first, second = threefry2x32_p.bind(*(word * ones for word in jax.random.key_data(key)), ones, low)
    np.testing.assert_array_equal(got, first ^ second)


@pytest.mark.parametrize(
    "fetch",
    [
        lambda x, i: jax.lax.dynamic_slice(x, [i - 1], [3])[1],
        lambda x, i: jax.lax.dynamic_index_in_dim(x, i, keepdims=False),
        lambda x, i: x[i],
        lambda x, i: x[jnp.stack([i, i])][1],
        lambda x, i: jnp.take(x, i[None])[0],
    ],
)
def test_an_unsigned_index_is_right_or_asks_for_x64(path, fetch):
    try:
        assert int(oz.jit(fetch, budget="64MiB")(oz.open(path), np.uint32(MARK))) == 7
    except (oz.UnsupportedError, OverflowError) as error:  # the second is JAX's own, while it traces
        assert "jax_enable_x64" in str(error) or isinstance(error, OverflowError)


def test_a_slice_at_an_unsigned_start_needs_no_x64(path):
    f = oz.jit(lambda x, i: jax.lax.dynamic_slice(x, [i], [3]), budget="64MiB")
    np.testing.assert_array_equal(f(oz.open(path), np.uint32(MARK - 1)), [0, 7, 0])


def frames(x):
    starts = MARK % 2**20 + 2**20 * jnp.arange(2049)
    return jax.vmap(lambda start: jax.lax.dynamic_slice(x, [start], [4]))(starts)


@pytest.mark.slow
def test_computed_starts_that_may_have_wrapped_are_refused(path):
    with pytest.raises(oz.UnsupportedError, match="jax_enable_x64"):
        oz.jit(frames, budget="64MiB")(oz.open(path))
    with jax.enable_x64(True):
        assert np.argwhere(oz.jit(frames, budget="64MiB")(oz.open(path))).tolist() == [[2048, 0]]
