"""What the planner makes of common programs, at sizes that no test could run."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import outsize as oz

N, D = 10**7, 200


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


X, Y, LABELS, SIZE = array(N, D), array(N), array(N, dtype="int32"), 4 * N * D


def plan(f, *args, budget="256MiB"):
    return oz.jit(f, budget=budget).explain(*args)


def logistic(x, y):
    return jax.value_and_grad(lambda w: jnp.mean(jnp.logaddexp(0, x @ w) - y * (x @ w)))(jnp.ones(D))


def classifier(x, labels):
    def loss(weights):
        logits = jnp.tanh(x @ weights[0]) @ weights[1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    return jax.grad(loss)((jnp.ones((D, 64)), jnp.ones((64, 10))))


def two_towers(x, z):
    return jax.grad(lambda w: jnp.sum(jnp.tanh(x @ w) * jnp.sin(z @ w)))(jnp.ones(D))


def smoothed(x):
    return jax.grad(lambda u: jnp.sum(jnp.diff(u, axis=0) ** 2) + jnp.sum(jnp.abs(u - jnp.roll(u, 1, 1))))(x)


def filtered(v):
    return jax.grad(lambda k: jnp.sum(jnp.tanh(jnp.convolve(jnp.tanh(jnp.convolve(v, k)), k))))(jnp.ones(9))


@pytest.mark.parametrize(
    ("f", "args", "passes", "reads", "writes"),
    [
        (logistic, (X, Y), 1, 1, 0),
        (classifier, (X, LABELS), 1, 1, 0),
        (two_towers, (X, X), 1, 2, 0),
        (smoothed, (X,), 1, 1, 1),
        (filtered, (array(N * D),), 1, 1, 0),
        (lambda x: x.var(0), (X,), 1, 1, 0),
        (lambda x: (x - x.mean(0)) / x.std(0), (X,), 2, 2, 1),
        (lambda x: jax.nn.softmax(x, 1), (X,), 1, 1, 1),
        (lambda x: (x.T @ x, x.max(0), x.argmin(0)), (X,), 1, 1, 0),
        (lambda x: jnp.cumsum(x, 0).max(0), (X,), 1, 1, 0),
        (lambda x: x.T, (array(50_000, 40_000),), 1, 1, 1),
        (lambda x: x[N // 2 :].sum(), (X,), 1, 0.5, 0),
        (lambda x: lax.dynamic_slice_in_dim(x, jnp.argmax(jnp.ones(3)), N // 4).sum(), (X,), 1, 0.25, 0),
        (lambda x: x[jnp.array([5, N - 1])], (X,), 1, 0, 0),
        (lambda v: jnp.exp(-((v[:, None] - v) ** 2)).sum(1).max(), (array(10**5),), 1, 0, 0),
    ],
)
def test_passes_and_traffic(f, args, passes, reads, writes):
    made = plan(f, *args)
    assert len(made.passes) == passes
    assert made.bytes_read / SIZE == pytest.approx(reads, abs=0.02)
    assert made.bytes_written / SIZE == pytest.approx(writes, abs=0.001)
    assert made.scratch_bytes == 0


def test_attention_never_stores_its_scores():
    def attend(q, k, v):
        return jax.nn.softmax(q @ k.T / 8) @ v

    made = plan(attend, *[array(400_000, 64)] * 3, budget="64MiB")
    assert made.scratch_bytes <= 4 * 400_000 * 64  # the result, before it is divided by its totals


def test_an_expensive_product_is_spilled_rather_than_recomputed():
    def centred(x, w):
        h = jnp.tanh(x @ w)
        return jnp.abs(h - h.max(0)).sum()

    made = plan(centred, array(N, 1000), array(1000, 50))
    assert made.scratch_bytes == 4 * N * 50
    assert made.bytes_read < 4 * N * 1000 * 1.1


@pytest.mark.cpu_only("test_devices has an accelerator's plan")
def test_a_matmul_of_three_long_sides_reads_near_the_lower_bound():
    side, budget = 8192, 2**26
    made = plan(jnp.matmul, array(side, side), array(side, side), budget=budget)
    assert made.bytes_read <= 2 * 4 * 2 * side**3 / (budget / 4) ** 0.5


def test_a_loop_hoists_what_does_not_vary():
    def iterate(x):
        return lax.fori_loop(0, 10, lambda _, v: (x - x.mean(0)).T @ (x @ v) / jnp.abs(x).max(), jnp.ones(D))

    assert plan(iterate, X).bytes_read == 11 * SIZE


def test_work_that_fits_is_one_call():
    (only,) = plan(lambda x: jnp.sort((x - x.mean(0)) / x.std(0), 0), array(1000, D)).passes
    assert only.method == "whole"


def test_a_plan_prints_its_passes_with_source_lines():
    text = str(plan(logistic, X, Y))
    assert "1 pass: 7.49 GiB read" in text
    assert f"test_plans.py:{logistic.__code__.co_firstlineno + 1}" in text


@pytest.mark.slow
def test_periodic_steps_do_not_multiply_the_reads():
    def diffuse(u):
        for _ in range(8):
            u = u + 0.1 * (sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u)
        return u

    assert plan(diffuse, array(8192, 8192), budget=2**26).bytes_read < 8 * 1.5 * 4 * 8192**2


def test_the_diagonal_of_a_product_stores_nothing_large():
    made = plan(lambda x: jnp.diag(x @ x.T), array(50_000, 8), budget=2**26)
    assert made.bytes_written < 10**7


def test_a_histogram_of_two_columns_is_one_read():
    edges = jnp.arange(9.0)
    made = plan(lambda x: jnp.histogram2d(x[:, 0], x[:, 1], [edges, edges])[0], array(10**8, 2), budget=2**26)
    assert (made.bytes_read, made.bytes_written) == (8 * 10**8, 0)
