"""Loops whose steps read or update parts of large arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import outsize as oz
from tests.engine.helpers import assert_same, normal, on_disk

BUDGET, ROWS, WIDTH = "512KiB", 8009, 32
X = normal(ROWS, WIDTH)
W = normal(WIDTH, seed=1) / 8
IDS = np.random.default_rng(2).integers(0, ROWS, (101, 4), np.int32)
WILD = np.where(IDS % 5 == 0, 3 * (IDS - ROWS // 2), IDS % 40).astype(np.int32)  # repeated, negative, outside


def profile(f, *arrays, budget=BUDGET, tolerance=1e-4):
    """Compare a run on files with `jax.jit`, and check that the files stay as they were."""
    files = on_disk(arrays)
    measured = oz.jit(f, budget=budget).profile(*files)
    with jax.default_device("cpu"):
        assert_same(measured.result, jax.jit(f)(*arrays), tolerance)
    for file, array in zip(files, arrays):
        np.testing.assert_array_equal(file, array)
    return measured


def descend(w, rows):
    return w - 0.05 * jax.grad(lambda w: jnp.mean(jnp.tanh(rows @ w) ** 2))(w)


def given_rows(x):
    return lax.scan(lambda w, rows: (descend(w, x[rows]), w.sum()), W, IDS)


def rows_outside(x):
    def step(w, rows):
        filled = x.at[rows].get(mode="fill", fill_value=2)
        return descend(w, x[rows] + filled), (filled[:, 0], rows, w)

    return lax.scan(step, W, WILD, reverse=True)


def drawn_rows(x, impl="threefry2x32"):
    def step(carry, _):
        key, rows, noise = random.split(carry[1], 3)
        batch = x[random.randint(rows, (4,), 0, ROWS)]
        return (descend(carry[0], batch) + random.normal(noise, W.shape) / 99, key), None

    return lax.scan(step, (W, random.key(0, impl=impl)), length=101)[0][0]


def rows_drawn_with_other_keys(x):
    return drawn_rows(x, "rbg")


def cyclic_windows(x):
    return lax.fori_loop(0, 101, lambda i, w: descend(w, lax.dynamic_slice_in_dim(x, i % 37 * 220, 4)), W)


def rows_of_a_computed_array(x):
    return lax.scan(lambda w, rows: (descend(w, (x * 2)[rows] - x[:9].mean(0)), None), W, IDS)[0]


def gradient_through_the_steps(x):
    return jax.grad(lambda w: lax.scan(lambda w, rows: (descend(w, x[rows]), None), w, IDS)[0].sum())(W)


def several_runs(x):
    return jax.vmap(lambda w: lax.scan(lambda w, rows: (descend(w, x[rows]), None), w, IDS)[0])(X[:3] / 8)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        given_rows,
        rows_outside,
        drawn_rows,
        rows_drawn_with_other_keys,
        cyclic_windows,
        rows_of_a_computed_array,
        gradient_through_the_steps,
        several_runs,
    ],
)
def test_minibatches_are_gathered_for_many_steps_at_once(f):
    assert profile(f, X).kernel_calls < 70


def test_rows_that_depend_on_the_data_are_read_step_by_step():
    def chase(x):
        return lax.fori_loop(0, 9, lambda _, i: (i + jnp.argmax(x[i]) * 211) % ROWS, 0)

    assert profile(chase, X).bytes_read == 9 * X[0].nbytes


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.fori_loop(0, ROWS, lambda n, s: s / 2 + x[n], W),
        lambda x: lax.fori_loop(3, 2000, lambda n, s: s / 2 + x[-2 * n + 1] * n, W),
        lambda x: lax.fori_loop(0, ROWS, lambda n, s: s / 2 + x[n, 3], 0.0),
        lambda x: lax.fori_loop(0, 1001, lambda n, w: descend(w, lax.dynamic_slice_in_dim(x, 8 * n, 8)), W),
        lambda x: lax.scan(lambda s, n: (s / 2 + x[n], s[0]), W, jnp.arange(ROWS), reverse=True),
        lambda x: lax.scan(lambda s, n: (s / 2 + x[n], s[0]), W, np.arange(7, ROWS, 2)),
        lambda x: lax.scan(
            lambda c, _: ((c[0] - 1, c[1] / 2 + x[c[0]]), c[1][0]), (8000, W), None, 999, True
        ),
        lambda x: lax.fori_loop(0, ROWS, lambda n, s: s / 2 + x[n + jnp.arange(3)].max(0), W),
        lambda x: jnp.frompyfunc(lambda s, t: s / 2 + t, 2, 1, identity=0).reduce(x),
        lambda x: jnp.maximum.reduceat(x, jnp.array([0, 9, 5000])),
    ],
)
def test_reading_row_n_at_step_n_is_a_scan_over_the_rows(f):
    measured = profile(f, X)
    assert measured.kernel_calls < 40 and measured.bytes_read <= 1.1 * X.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    "index",
    [
        lambda n: n + ROWS - 50,
        lambda n: n - 50,
        lambda n: (n + 60).astype(jnp.int8).astype(jnp.int32),
        lambda n: n * n,
        lambda n: jnp.where(n > 50, n, 2 * n),
    ],
)
def test_an_index_that_only_starts_as_a_line_is_not_taken_for_one(index):
    profile(lambda x: lax.fori_loop(0, 100, lambda n, s: s + x[index(n)], W), X)


DRAWS = normal(12, WIDTH, seed=3) / 8


def score(x, w):
    return jnp.tanh(x @ w).mean()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("f", "reads"),
    [
        (lambda x: lax.map(lambda w: score(x, w), DRAWS), 1),
        (lambda x: lax.map(jax.grad(lambda w: score(x, w)), DRAWS), 1),
        (lambda x: lax.map(lambda w: ((x - w) ** 2).sum(1).argmin(), DRAWS), 1),
        (lambda x: lax.map(lambda k: random.uniform(k, (ROWS,)) @ x, random.split(random.key(0), 12)), 1),
        (lambda x: lax.scan(lambda best, w: (jnp.maximum(best, score(x, w)), best), -1.0, DRAWS), 1),
        (lambda x: lax.fori_loop(0, 12, lambda i, total: total + score(x, W * i), 0.0), 1),
        (lambda x: jax.grad(lambda ws: lax.map(lambda w: score(x, w), ws).var())(DRAWS), 3),
    ],
)
def test_draws_share_a_read_of_the_data(f, reads):
    assert profile(f, X, budget="256KiB").bytes_read <= 1.05 * reads * X.nbytes


def test_draws_that_each_need_a_copy_of_the_data_are_not_batched():
    def resampled(x):
        keys = random.split(random.key(0), 50)
        return lax.map(lambda key: x[random.randint(key, x.shape[:1], 0, len(x))].mean(0), keys)

    plan = oz.jit(resampled, budget="64MiB").explain(jax.ShapeDtypeStruct((10**6, 64), "float32"))
    assert plan.scratch_bytes < 4 * 256 * 10**6


def embedding(x):
    return lax.scan(lambda t, rows: (t.at[rows].add(-0.1 * jnp.tanh(t[rows])), t[rows].sum()), x, WILD)


def embedding_by_gradient(x):
    def step(t, rows):
        return t - 0.1 * jax.grad(lambda t: jnp.sin(t[rows]).sum() + t[rows[0] // 2].var())(t), None

    return lax.scan(step, x, IDS)[0]


def swaps(x):
    return lax.fori_loop(0, 301, lambda i, a: a.at[i].set(a[i + 1]).at[i + 1].set(a[i]), x)


def overlapping_windows(x):
    def step(a, start):
        old = lax.dynamic_slice(a, (start[0], start[1]), (3, 5))
        a = lax.dynamic_update_slice(a, old[::-1] + 1, (start[0] + 1, start[2]))
        return a.at[start[3], start[1]].max(a[start[0], 0], mode="clip"), a[start[0] + 2, 7]

    return lax.scan(step, x, WILD, reverse=True)


def gradient_of_reading_rows(x):
    return jax.grad(lambda x: lax.fori_loop(0, 101, lambda i, s: s + jnp.sin(x[7 * i % 50]).sum(), 0.0))(x)


def gradient_of_updating_rows(x):
    def loss(x):
        return lax.fori_loop(0, 101, lambda i, a: a.at[i].set(jnp.sin(a[i + 1]) + a[i]), x)[:200].sum()

    return jax.grad(loss)(x)


def chosen(a, i):
    """Return rows that depend on the data."""
    return jnp.asarray(WILD)[i] + jnp.argmax(a[i % 40])


def rows_chosen_by_the_data(x):
    def step(i, a):
        rows = chosen(a, i)
        return a.at[rows].add(a[i]).at[rows[::-1], i % 9].min(0.5).at[rows[0] + 1].multiply(-1.0)

    return lax.fori_loop(0, 30, step, x)


def until_done(x):
    def step(state):
        i, a = state
        return i + 1, lax.dynamic_update_slice(a.at[chosen(a, i), 2:9].set(i), a[i][None], (i + 3, 0))

    return lax.while_loop(lambda state: state[0] < 30, step, (0, x))[1]


def a_cache_for_each_sequence(x):
    def step(i, cache):
        return jax.vmap(lambda c, at: lax.dynamic_update_slice(c, c[:2] + i, (at + i, 0)))(
            cache, IDS[0] % 2100
        )

    return lax.fori_loop(0, 30, step, x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "f",
    [
        embedding,
        embedding_by_gradient,
        swaps,
        overlapping_windows,
        rows_chosen_by_the_data,
        gradient_of_reading_rows,
        gradient_of_updating_rows,
        until_done,
        a_cache_for_each_sequence,
    ],
)
def test_updates_of_rows_cost_one_copy_of_the_table(f):
    measured = profile(f, X[1:].reshape(4, -1, WIDTH) if f is a_cache_for_each_sequence else X)
    copies = 2 if f is gradient_of_updating_rows else 1
    assert measured.bytes_written < (copies + 0.2) * X.nbytes
    assert measured.plan.bytes_written < (copies + 0.2) * X.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int16, np.complex64])
def test_updates_in_place_keep_the_arithmetic_of_each_dtype(dtype):
    def f(x):
        def step(i, a):
            rows = jnp.asarray(WILD)[i] + (a[i, 0] == 0)
            return a.at[rows].add(a[i]).at[rows + 2].set(a[i + 1])

        return lax.fori_loop(0, 9, step, x)

    x = (normal(4 * ROWS, WIDTH) * 3).astype(np.int8).astype(dtype)
    assert profile(f, x).bytes_written < 1.1 * x.nbytes


@pytest.mark.slow
def test_an_array_that_is_still_needed_is_not_changed():
    def update(x):
        return lax.fori_loop(0, 5, lambda i, a: a.at[chosen(a, i)].add(1.0), x)

    def f(x):
        first = update(x)
        same = lax.cond(first[0, 0] < 99, lambda a: a, lambda a: a[::-1], first)
        second = update(first)
        lagging = lax.fori_loop(0, 4, lambda i, c: (c[0].at[chosen(c[0], i)].add(1.0), c[0]), (second, x))
        return same, second, update(second), lagging

    profile(f, X)


def descent(x, steps=10):
    return lax.fori_loop(0, steps, lambda _, w: descend(w, x), W)


def test_spare_memory_keeps_part_of_the_data():
    x = normal(32 * 8192, WIDTH)
    plan = oz.jit(descent, budget="900MiB").explain(jax.ShapeDtypeStruct((2**23, WIDTH), "float32"))
    assert plan.bytes_read < 5 * 2**30 and plan.peak_memory <= plan.budget
    measured = profile(descent, x, budget="24MiB")
    assert measured.bytes_read == pytest.approx(measured.plan.bytes_read, rel=1e-3)
    assert measured.bytes_read < 8 * x.nbytes


@pytest.mark.slow
def test_a_while_loop_keeps_data_and_may_return_it():
    def f(x):
        return lax.while_loop(lambda s: s[0] < 10, lambda s: (s[0] + 1, descend(s[1], x), x), (0, W, -x))

    x = normal(8 * 8192, WIDTH)
    measured = profile(f, x, budget="6MiB")
    assert measured.bytes_read < 11.5 * x.nbytes
