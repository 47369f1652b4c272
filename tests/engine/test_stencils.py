"""Chains of stencils fuse into passes with a rim, whatever they do at their edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outsize as oz
from tests.engine.helpers import check, normal, slow

BELL = np.array([1, 4, 6, 3, 2], np.float32) / 16


def five_points(p):
    return (
        0.1 * p[:-2, 1:-1]
        + 0.3 * p[2:, 1:-1]
        + 0.15 * p[1:-1, :-2]
        + 0.25 * p[1:-1, 2:]
        + 0.2 * p[1:-1, 1:-1]
    )


def rolled(u):
    return 0.4 * u + 0.1 * jnp.roll(u, 1, 0) + 0.2 * jnp.roll(u, -2, 0) + 0.3 * jnp.roll(u, (1, -1), (0, 1))


def padded(mode, **options):
    return lambda u: five_points(jnp.pad(u, 1, mode, **options))


def wide(mode):
    def step(u):
        p = jnp.pad(u, ((3, 2), (0, 0)), mode)
        return 0.5 * p[:-5] + 0.3 * p[5:] + 0.2 * u

    return step


def walls(u):
    u = rolled(u)
    return u.at[0].set(u[1]).at[-1].set(2 * u[-2] - u[-3]).at[:, 0].set(1.0).at[:, -1].set(u[:, -2])


def ghost_cells(u):
    u = u.at[1:-1, 1:-1].set(five_points(u))
    return u.at[0].set(u[-2]).at[-1].set(u[1])


STEPS = {
    "roll": rolled,
    "constant": padded("constant", constant_values=2),
    "wrap": padded("wrap"),
    "edge": padded("edge"),
    "reflect": padded("reflect"),
    "wide edge": wide("edge"),
    "wide symmetric": wide("symmetric"),
    "interior": lambda u: u.at[1:-1, 1:-1].set(five_points(u)),
    "concatenate": lambda u: jnp.concatenate([u[:1], (u[:-2] + 2 * u[2:]) / 3, u[-1:]]),
    "source": lambda u: rolled(u).at[1, 5].add(3.0).at[100, -1].multiply(2.0),
    "walls": walls,
    "ghost cells": ghost_cells,
    "convolution": lambda u: jax.scipy.signal.convolve2d(u, np.outer(BELL[:3], BELL), "same"),
    "periodic pooling": lambda u: (
        lax.reduce_window(jnp.pad(u, 1, "wrap"), 0.0, lax.add, (3, 3), (1, 1), "VALID") / 9
    ),
}


def looped(step, count):
    return lambda u: lax.fori_loop(0, count, lambda _, u: step(u), u)


def moved(f, shape=(20_000, 3_000), budget="64MiB"):
    """Return the bytes that a plan reads and writes, relative to one array."""
    plan = oz.jit(f, budget=budget).explain(jax.ShapeDtypeStruct(shape, "float32"))
    return (plan.bytes_read + plan.bytes_written) / (4 * np.prod(shape))


def styles(*quick):
    return [name if name in quick else slow(name) for name in STEPS]


@pytest.mark.parametrize("style", styles("roll"))
def test_steps_fuse_with_any_edges(style):
    u = normal(701, 203)
    plan = check(looped(STEPS[style], 3), u, budget="512KiB")
    assert plan.bytes_written == u.nbytes
    assert plan.bytes_read < 2 * u.nbytes


@pytest.mark.parametrize("style", styles())
def test_gradients_of_steps_fuse(style):
    u, step = normal(701, 203), jax.checkpoint(lambda u: STEPS[style](jnp.tanh(u)))
    plan = check(jax.grad(lambda u: (looped(step, 2)(u) ** 2).sum()), u, budget="512KiB")
    assert plan.bytes_written == u.nbytes


def test_a_long_loop_runs_in_equal_strips():
    plan = check(
        looped(lambda u: 0.5 * u + 0.5 * jnp.pad(u, (1, 0))[:-1] + 1, 41), normal(100_003), budget="256KiB"
    )
    assert plan.bytes_written <= 4 * 400_012


@pytest.mark.parametrize("steps", [slow(40), slow(41), slow(997)])
def test_each_step_costs_the_same_whatever_their_number(steps):
    assert moved(looped(STEPS["constant"], steps)) < 0.2 * steps


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_strips_scan_over_rows_and_give_small_results(reverse):
    def f(u, pulses):
        def step(state, pulse):
            now, before, time = state
            after = (jnp.roll(now, 1) + jnp.roll(now, -1) - before).at[7].add(pulse * jnp.cos(time))
            return (after, now, time + 0.1), (after[:5], (after**2).sum())

        return lax.scan(step, (u, u, 0.0), pulses, reverse=reverse)

    u = normal(100_003)
    assert check(f, u, normal(43), budget="256KiB").bytes_written <= 16 * u.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 11, 16])
def test_a_count_that_is_known_only_at_run_time(count):
    def f(u, count):
        return lax.fori_loop(0, count, lambda i, u: (u + jnp.roll(u, 1)) / 2 + i, u)

    u, jitted = normal(100_003), oz.jit(f, budget="256KiB")
    check(f, u, np.int32(count), budget="256KiB")
    assert jitted.profile(oz.DiskArray.from_numpy(u), np.int32(count)).bytes_written <= 3 * u.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("tolerance", [np.inf, 0.5, 0.17])
def test_a_loop_that_runs_until_it_converges(tolerance):
    def f(u, tolerance):
        def step(state):
            count, u, _ = state
            new = (2 * u + jnp.roll(u, 1) + jnp.roll(u, -1)) / 4
            return count + 1, new, abs(new - u).max()

        return lax.while_loop(lambda state: state[2] > tolerance, step, (0, u, 100.0))

    u, tolerance = normal(100_003), np.float32(tolerance)
    check(f, u, tolerance, budget="256KiB")
    profile = oz.jit(f, budget="256KiB").profile(oz.DiskArray.from_numpy(u), tolerance)
    assert profile.bytes_written <= (2 + int(profile.result[0]) // 8) * u.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("steps", [4, 43])
def test_the_gradient_of_a_wave_keeps_few_of_its_states(steps):
    def misfit(speed):
        def step(state, time):
            now, before = state
            curvature = jnp.roll(now, 1) + jnp.roll(now, -1) - 2 * now
            after = (2 * now - before + 0.5 * jnp.tanh(speed) ** 2 * curvature).at[1].add(jnp.cos(time))
            return (after, now), after[:12]

        return (
            lax.scan(jax.checkpoint(step), (0 * speed + 0.1 * speed, speed), jnp.arange(steps, dtype=float))[
                1
            ]
            ** 2
        ).sum()

    speed = normal(200_003)
    plan = check(jax.value_and_grad(misfit), speed, budget="1MiB")
    assert plan.bytes_written <= (1 if steps == 4 else steps) * speed.nbytes


def test_separable_filters_take_one_pass():
    def blur(v):
        for axis in range(3):
            v = jnp.apply_along_axis(lambda line: jnp.convolve(line, BELL, "same"), axis, v)
        return v

    v = normal(101, 37, 43)
    assert check(blur, v, budget="1MiB").bytes_written == v.nbytes
