import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import outsize as oz
from outsize.engine import settings
from tests.engine.helpers import assert_same, check, normal, on_disk


@pytest.mark.slow
def test_while_loop_with_a_large_carry_and_a_nested_branch():
    def f(x):
        def halve(state):
            turns, y = state
            return turns + 1, lax.cond(turns % 2 == 0, lambda: y / 2, lambda: jnp.roll(y, 1, 0) - y.mean(0))

        return lax.while_loop(lambda state: jnp.abs(state[1]).max() > x.std() / 4, halve, (0, x))

    check(f, normal(2000, 4), budget=32768)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("budget", [16384, 65536])
def test_gradient_of_a_scan_over_stacked_weights(budget):
    def loss(weights, x):
        return jnp.sum(lax.scan(lambda h, w: (jnp.tanh(h @ w), h.sum()), x, weights)[0] ** 2)

    check(jax.grad(loss, (0, 1)), normal(12, 40, 40) / 6, normal(5, 40), budget=budget)


@pytest.mark.slow
def test_gradient_of_a_scan_over_a_long_axis():
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1].sum()

    check(jax.grad(loss, (0, 1)), normal(4, 4) / 4, normal(5000, 4), budget=32768)


@pytest.mark.slow
def test_a_thousand_turns_compile_once_and_hold_scratch_flat(compilations):
    used = []

    def f(x):
        def turn(i, y):
            jax.debug.callback(lambda: used.append(settings.current().scratch.used))
            return y + x

        return lax.fori_loop(0, 1000, turn, x)

    x = np.ones(6000, np.float32)
    assert_same(oz.jit(f, budget=65536)(on_disk(x)), 1001 * x)
    assert len(used) == 1000
    assert max(used) <= max(used[:5])
    assert len(compilations) < 10


def test_a_loop_updates_a_large_carry_in_place_and_spares_its_operand():
    def fill(x):
        return lax.fori_loop(1, len(x), lambda i, y: y.at[i].add(y[i - 1]), x), x.sum()

    x = normal(100, 400)
    assert check(fill, x, budget=65536).bytes_written < 3 * x.nbytes


def test_results_that_a_loop_passes_through_get_files_of_their_own():
    x = on_disk(normal(3000, 4))
    f = oz.jit(
        lambda x, turns: lax.fori_loop(0, turns, lambda _, pair: (pair[1] + 1, pair[0]), (x, x)), budget=16384
    )
    first, second = f(x, 0)
    assert len({x.filename, first.filename, second.filename}) == 3
    assert_same((first, second), (x, x))


def test_effects_run_once_and_in_order():
    heard = []

    def f(x):
        jax.debug.callback(lambda total: heard.append(("sum", int(total))), x.sum())
        jax.debug.callback(lambda: heard.append(("between", 0)))
        scale = io_callback(
            lambda: heard.append(("io", 0)) or np.float32(3), jax.ShapeDtypeStruct((), "float32")
        )
        return x * scale

    x = np.ones(9000, np.float32)
    assert_same(oz.jit(f, budget=8192)(on_disk(x)), 3 * x)
    assert heard == [("sum", 9000), ("between", 0), ("io", 0)]


def test_effects_in_a_scan_run_once_for_each_step():
    heard = []

    def f(x):
        return lax.scan(
            lambda c, row: (c + row, jax.debug.callback(heard.append, row[0], ordered=True)), x[0], x
        )[0]

    oz.jit(f, budget=16384)(on_disk(np.arange(150.0, dtype=np.float32)[:, None].repeat(50, 1)))
    assert list(map(int, heard)) == list(range(150))
