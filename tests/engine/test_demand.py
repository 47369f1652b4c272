"""Only what is asked for is computed, and plans that cost far more than their data say so."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine.helpers import assert_same, check, normal, on_disk, slow


def described(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def moved(f, *args, budget):
    plan = oz.jit(f, budget=budget).explain(*args)
    return (plan.bytes_read + plan.bytes_written) / sum(x.size * x.dtype.itemsize for x in args)


def noise(x):
    return jax.random.normal(jax.random.key(0), x.shape)


WHOLE = [
    lambda x: jnp.abs(jnp.fft.rfft(x)),
    lambda x: jax.nn.softmax(jnp.cumsum(x, 1) + noise(x)),
    slow(lambda x: jnp.sort(x, 1) - jnp.argsort(x, 1)),
    slow(lambda x: jnp.cumsum(jnp.diff(x, axis=0, prepend=1.0), 1)[::-1]),
    slow(lambda x: jnp.sort(x.at[jnp.array([3, 700, 701]), jnp.array([1, 2, 3])].add(5.0), 1)),
]
PARTS = [
    lambda y, i: y[700],
    lambda y, i: y[i],
    slow(lambda y, i: y[690:790, 5:9] - y[691:791, 5:9]),
    slow(lambda y, i: lax.dynamic_slice_in_dim(y, 3 * i, 100)[7:]),
]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("whole", WHOLE)
def test_a_part_of_a_stored_result_is_computed_alone(whole, part):
    def f(x, i):
        return part(whole(x), i)

    x, i = normal(1001, 300), np.int32(700)
    profile = oz.jit(f, budget="512KiB").profile(on_disk(x), i)
    assert_same(profile.result, jax.jit(f)(x, i))
    assert profile.bytes_read + profile.bytes_written < x.nbytes / 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.cumsum(x, 0)[:, 40:50],
        slow(lambda x: (x.T @ x)[7:90]),
        slow(lambda x: (y := jnp.sort(x, 1))[jnp.argmax(y[:9, 0])]),
        slow(lambda x: jnp.sort(x, 1)[jnp.argmax(jnp.cumsum(x, 1)[jnp.argmin(x[:, 0])])]),
    ],
)
def test_parts_of_sums_and_parts_that_the_data_chooses(f):
    x = normal(1001, 300)
    assert_same(oz.jit(f, budget="256KiB")(on_disk(x)), jax.jit(f)(x))


def test_rows_of_a_lazy_result_are_computed_alone_until_storing_it_pays():
    values = normal(64, 4096)
    with oz.memory_budget("256KiB"):
        spectra = jnp.abs(jnp.fft.rfft(on_disk(values)))
        rows = [spectra[i] for i in range(3)]
        assert "not computed" in repr(spectra)
        rows += [spectra[i] for i in range(3, 64)]
        assert "not computed" not in repr(spectra)
    np.testing.assert_allclose(np.stack(rows), np.abs(np.fft.rfft(values)), atol=1e-3)


def test_minibatches_share_a_kernel(compilations):
    values = normal(5000, 32)
    with oz.memory_budget("256KiB"):
        x = on_disk(values)
        first, before = np.asarray(x[:100]), len(compilations)
        others = [np.asarray(x[i : i + 100]) for i in range(100, 5000, 100)]
    assert len(compilations) == before
    np.testing.assert_array_equal(np.concatenate([first, *others]), values)


def gradient_of_product(x):
    return jax.grad(lambda x: jnp.prod(1 + x / 100, 0).sum())(x)


@pytest.mark.slow
def test_the_gradient_of_a_long_product():
    assert moved(gradient_of_product, described(15_000_001, 64), budget="256MiB") < 10
    check(gradient_of_product, normal(301, 128), budget="128KiB")


def test_a_costly_plan_warns_once_at_the_users_line_before_it_runs():
    def descend(x):
        return lax.fori_loop(0, 80, lambda _, w: w - jnp.tanh(x @ w) @ x / 1e4, jnp.ones(32))

    f, x = oz.jit(descend, budget="256KiB"), on_disk(normal(8000, 32))
    with warnings.catch_warnings():
        warnings.simplefilter("error", oz.CostWarning)
        oz.jit(jnp.sum, budget="256KiB")(x)
        with pytest.raises(
            oz.CostWarning, match=r"\d\d times its inputs.*test_demand.py:\d+.*loop of 80 turns"
        ):
            f(x)
    with pytest.warns(oz.CostWarning) as caught:
        f(x), f(x)
    assert [warning.filename for warning in caught] == [__file__]


def test_millions_of_kernels_are_warned_of():
    def visit(x):
        return lax.fori_loop(0, 2 * 10**6, lambda _, i: jnp.argmax(x[i]), 0)

    with warnings.catch_warnings(), pytest.raises(oz.CostWarning, match=r"run [\d,]{9,} kernels"):
        warnings.simplefilter("error", oz.CostWarning)
        oz.jit(visit, budget="256KiB")(on_disk(np.zeros((2**21, 1), np.float32)))


def test_explain_says_which_figures_are_not_exact():
    def f(x):
        return jnp.sort(lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x))

    text = str(oz.jit(f, budget="1MiB").explain(described(10**6)))
    assert "are those of one turn" in text and "are a bound" in text
    assert "The bytes of" not in str(oz.jit(jnp.sum, budget="1MiB").explain(described(10**6)))
