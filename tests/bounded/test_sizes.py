"""Which sizes are the same, and what is refused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from outsize.bounded import broadcast, compress, dynamic, iota, nonzero, unique
from outsize.errors import OutsizeError, UnsupportedError
from tests.bounded.support import assert_close, primitives_of

X = np.array([2.0, -1.0, 4.0, 0.0, 1.0], "f4")


def lines_named(error):
    return set(re.findall(r"test_sizes\.py:(\d+)", str(error.value)))


def test_one_mask_gives_one_size():
    @dynamic
    def f(x):
        mask = x > 0
        return compress(mask, x) * nonzero(mask)[0] + compress(x > 0, 2 * x) + compress(X > 0, x).sum()

    assert_close(f(X), np.array([11, 23, 13]))


def test_a_numpy_mask_goes_by_its_contents():
    def f(x):
        mask = X > 0
        first = compress(mask, x) + compress(mask.copy(), x)
        mask[0] = False
        return first, compress(mask, x)

    assert_close(dynamic(f)(X), (np.array([4, 8, 2]), np.array([4, 1])))


@pytest.mark.parametrize(
    "mix", [jnp.add, jnp.dot, lambda a, b: jnp.stack([a, b]), lambda a, b: compress(a > 0, b)]
)
def test_mixing_masks_names_both_lines_even_if_the_counts_agree(mix):
    def f(x):
        a = compress(x > 1, x)
        b = compress(x < 1, x)
        return mix(a, b)

    with pytest.raises(OutsizeError) as error:
        dynamic(f)(X)
    assert lines_named(error) >= {str(f.__code__.co_firstlineno + offset) for offset in (1, 2)}


def test_a_jitted_helper_has_a_size_for_each_call():
    helper = jax.jit(lambda mask, x: compress(mask, x))

    @dynamic
    def f(x):
        a, b = helper(x > 0, x), helper(x < 0, x)
        return a.mean(), b.mean(), jnp.ones(a.shape[0]), jnp.ones(b.shape[0]), a + helper(x > 0, x)

    assert_close(f(X), (7 / 3, -1, np.ones(3), np.ones(1), 2 * X[X > 0]))
    with pytest.raises(OutsizeError, match="combined with another"):
        dynamic(lambda x: helper(x > 0, x) + helper(x < 0, x))(X)


def test_a_size_outlives_its_array_under_grad():
    count = jax.jit(lambda x: jnp.ones(compress(x > 0, x).shape[0]).sum() * x.sum())
    assert_close(dynamic(jax.grad(count))(X), np.full(5, 3))


def test_a_dynamic_size_is_not_its_bound():
    with pytest.raises(OutsizeError, match="Sizes do not agree"):
        dynamic(lambda x: compress(x > 0, x) + x)(X)


def test_iota_and_broadcast():
    f = dynamic(lambda x, n: broadcast(x, n, bound=4) * iota(n, bound=6)[:, None])
    for n in range(5):
        assert_close(f(X, n), np.arange(n)[:, None] * X)
    assert_close(jax.grad(dynamic(lambda x, n: jnp.log(broadcast(x, n, bound=4)).sum()))(2.0, 3), 1.5)
    assert_close(
        dynamic(lambda x: iota((k := compress(x > 0, x)).shape[0], bound=3) * k)(X), np.array([0, 4, 2])
    )


@pytest.mark.parametrize("n", [5, -1])
def test_a_count_outside_its_bound_is_an_error(n):
    f = dynamic(lambda n: iota(n, bound=4).sum())
    for call in (lambda: f(n), lambda: jax.vmap(f)(np.array([2, n])), lambda: iota(n, bound=4)):
        with pytest.raises(OutsizeError, match=f"{n}, outside 0 to its bound of 4"):
            call()
    with pytest.raises(jax.errors.JaxRuntimeError, match="bound of 4"):
        jax.block_until_ready(jax.jit(f)(n))
    assert jax.jit(f)(4) == 6


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (jnp.max, "empty selection"),
        (jnp.argmin, "empty selection"),
        (lambda x: jnp.maximum(0, x.max()), "empty selection"),
        (lambda x: x[0], "true size is 0"),
        (lambda x: x[jnp.array([0, 1])], "true size is 0"),
        (lambda x: jax.lax.top_k(x, 2), "at least 2"),
        (lambda x: jnp.concatenate([x[1:], jnp.ones(2)]), "empty selection"),
    ],
)
def test_too_few_entries_is_an_error(f, message):
    run = dynamic(lambda x: f(compress(x > 0, x)))
    assert_close(run(X), f(X[X > 0]))
    with pytest.raises(OutsizeError, match=message):
        run(-abs(X))


@pytest.mark.parametrize(
    "f",
    [
        jnp.fft.fft,
        lambda x: jnp.linalg.inv(x[:, None] * x),
        lambda x: x.sum() / len(x),
        lambda x: x[x > 1],
        lambda x: x if x.shape[0] > 2 else -x,
        lambda x: x.shape[0] ** 0.5,
        lambda x: jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), x),
        lambda x: jax.vmap(lambda t: compress(x > t, x).sum())(jnp.arange(2.0)),
    ],
)
def test_no_rule_is_an_error_and_never_a_guess(f):
    with pytest.raises(UnsupportedError):
        dynamic(lambda x: f(compress(x > 0, x)))(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: compress(x[:3] > 0, x),
        lambda x: compress(x > 0, x, axis=1),
        lambda x: nonzero(x[0]),
        lambda x: iota(x[0], bound=3),
        lambda x: iota(2, bound=x.argmax()),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(OutsizeError, match=r"oz\."):
        dynamic(call)(X)


def test_outside_dynamic_concrete_arrays_work_and_traced_ones_say_why_not():
    results = compress(X > 0, X), nonzero(X), unique(X.astype(int) % 2, return_counts=True), iota(2, bound=2)
    assert_close(results, (X[X > 0], np.nonzero(X), (np.array([0, 1]), np.array([3, 2])), np.arange(2)))
    assert_close(jax.jit(lambda x: compress(X > 0, x))(X), X[X > 0])
    with pytest.raises(UnsupportedError, match=r"Wrap the function that calls it in oz\.dynamic"):
        jax.jit(lambda x: compress(x > 0, x))(X)


def test_a_count_beyond_int32_divides_rightly_and_is_not_wrapped():
    def elements(x, dtype):
        return jnp.asarray(compress(x > 0, x).shape[0] * 2**30).astype(dtype)

    assert dynamic(lambda x: elements(x, jnp.float32))(X) == 3.0 * 2**30
    with pytest.raises(OutsizeError, match="too large for an int32"):
        dynamic(lambda x: elements(x, jnp.int32))(X)


def test_filter_then_reduce_is_masks_and_selects():
    def loss(w, table):
        rows = compress(table[:, 0] > 0, table)
        rows = compress(rows[:, 1] > 0, rows)
        scores = jax.nn.relu(rows @ w)
        both = jnp.concatenate([scores, rows.ravel()])
        return scores.mean() + both.var() + rows[:, 1:].max() + jax.nn.logsumexp(scores)

    args = np.ones(3, "f4"), np.ones((8, 3), "f4")
    for f in (dynamic(loss), jax.grad(dynamic(loss)), dynamic(jax.grad(loss))):
        names = primitives_of(f, *args)
        assert "select_n" in names
        assert not names & {
            "cumsum",
            "sort",
            "gather",
            "scatter",
            "scatter-add",
            "dynamic_slice",
            "dim_as_value",
        }
