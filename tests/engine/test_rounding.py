"""Every use of a computed float that decides something sees the same bits."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from jax import lax

import outsize as oz
from tests.engine.helpers import is_tiled, normal, on_disk

pytestmark = pytest.mark.usefixtures("optimised")  # without it, no product is fused with a sum
ROWS = jax.ShapeDtypeStruct((10**7, 200), "float32")


def run(f, *args, budget="256KiB"):
    jitted, files = oz.jit(f, budget=budget), on_disk(args)
    assert is_tiled(jitted.explain(*files))
    return jax.tree.map(np.asarray, jitted(*files))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("cosine", "sine", "budget"), [(0.8, 0.6, "1MiB"), (0.96, 0.28, "512KiB")])
def test_a_rotated_image_has_no_stray_pixels(cosine, sine, budget):
    def places(xp):
        i, j = xp.meshgrid(xp.arange(360.0), xp.arange(360.0), indexing="ij")
        return [cosine * i - sine * j, sine * i + cosine * j]

    image = normal(360, 360)
    got = run(lambda x: jax.scipy.ndimage.map_coordinates(x, places(jnp), order=1), image, budget=budget)
    want = scipy.ndimage.map_coordinates(image, places(np), order=1, mode="grid-constant")
    np.testing.assert_allclose(got, want, atol=2e-3)


def near_integers():
    """Values for which 0.8 * a - 0.6 * b is often an integer, give or take the last bit."""
    return np.random.default_rng(0).integers(0, 400, (2, 60_000)).astype(np.float32)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "whole",
    [jnp.floor, jnp.ceil, lambda c: c.astype(int).astype(c.dtype), lambda c: c - c % 1],
    ids=["floor", "ceil", "conversion", "remainder"],
)
def test_two_passes_agree_about_a_whole_part(whole):
    def f(a, b):
        c = 0.8 * a - 0.6 * b
        first = whole(c)
        return first, (c - whole(c)) * (first.max() > 0)  # the second result needs a second pass

    a, b = near_integers()
    first, rest = run(f, a, b)
    np.testing.assert_allclose(first + rest, 0.8 * a - 0.6 * b, atol=1e-3)


def test_a_count_agrees_with_the_mask_of_a_later_pass():
    def f(a, b):
        is_over = 0.8 * a - 0.6 * b > 40
        return is_over / is_over.sum()

    assert run(f, *near_integers()).sum(dtype=np.float64) == pytest.approx(1, abs=1e-6)


def test_one_element_equals_the_maximum_of_a_product():
    def f(x, w):
        scores = x @ w
        return (scores == scores.max(0)).sum(0)

    np.testing.assert_array_equal(run(f, normal(9000, 70), normal(70, 33, seed=1)), 1)


@pytest.mark.slow
def test_a_pin_is_logged_with_its_reason(caplog):
    def f(x):
        c = x * 0.3 + 0.1
        return (c - jnp.floor(c)) / jnp.floor(c).sum()

    with caplog.at_level(logging.DEBUG, "outsize"):
        plan = oz.jit(f, budget="256MiB").explain(ROWS)
    assert plan.scratch_bytes and "decides something" in caplog.text


def test_a_relu_network_is_still_one_read():
    def loss(weights, x):
        return jax.nn.relu(jax.nn.relu(x @ weights[0] + 1) @ weights[1]).mean()

    plan = oz.jit(jax.grad(loss), budget="256MiB").explain([jnp.ones((200, 64)), jnp.ones((64, 8))], ROWS)
    assert (plan.bytes_read, plan.bytes_written) == (8 * 10**9, 0)


def test_a_test_of_stored_values_is_recomputed():
    plan = oz.jit(lambda x: (x > 0) / (x > 0).sum(), budget="256MiB").explain(ROWS)
    assert plan.scratch_bytes == 0


def test_a_barrier_keeps_a_rounding_error():
    def error_of_square(x):
        return lax.optimization_barrier(x * x) - x

    x = 1 + normal(100_000) / 1000
    np.testing.assert_array_equal(run(error_of_square, x), x * x - x)


def test_a_loop_and_its_surroundings_agree():
    def f(a, b):
        c = 0.8 * a - 0.6 * b
        rest = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, c - jnp.floor(c)), (0, a))[1]
        return jnp.floor(c), rest

    a, b = near_integers()
    np.testing.assert_allclose(sum(run(f, a, b)), 0.8 * a - 0.6 * b, atol=1e-3)


def test_a_lazy_array_gives_the_same_bits_to_each_of_its_uses():
    a, b = near_integers()
    with oz.memory_budget("256KiB"):
        x, y = on_disk((a, b))
        c = 0.8 * x - 0.6 * y
        first, rest = np.asarray(jnp.floor(c)), np.asarray(c - jnp.floor(c))
    np.testing.assert_allclose(first + rest, 0.8 * a - 0.6 * b, atol=1e-3)
