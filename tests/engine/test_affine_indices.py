"""Gathers and scatters whose indices are regular."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, signal

import outsize as oz
from outsize.ir.affine import affine_columns, least
from outsize.ir.graph import flatten
from tests.engine.helpers import check, normal

N = 6007


def frames(count, width, hop=1, step=1):
    return hop * jnp.arange(count)[:, None] + step * jnp.arange(width)


def slices(x, starts, width):
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, width))(starts)


GATHERS = {
    "rolling": lambda x: x[frames(N - 14, 15)],
    "clamped": lambda x: x[jnp.clip(frames(N, 5) - 2, 0, N - 1)],
    "frames": lambda x: slices(x, 5 + 12 * jnp.arange(490), 31),
    "long windows": lambda x: x[frames(N - 39, 40)],
    "dilated": lambda x: x[frames(1900, 4, 3, 7)],
    "gaps": lambda x: x[frames(800, 5, 7)],
    "lags": lambda x: x[jnp.arange(N) - jnp.arange(4)[:, None]],
    "periodic": lambda x: x[(frames(N, 5) - 2) % N],
    "reflected": lambda x: x[abs(frames(N - 3, 7) - 3)],
    "filled": lambda x: x.at[frames(N, 6)].get(mode="fill", fill_value=7),
    "slices past the end": lambda x: slices(x, 2 * jnp.arange(N // 2 + 9), 6),
    "backwards": lambda x: x[N - 1 - frames(N // 2 - 4, 3, 2)],
    "numpy": lambda x: x[np.arange(N - 2)[:, None] + np.arange(3)],
    "patches": lambda x: x[frames(N - 2, 3)[:, None, :, None], frames(3, 2, 2)[:, None]],
    "three axes": lambda x: x[frames(500, 3, 11, 4)[..., None] + jnp.arange(3)],
    "rolls": lambda x: jax.vmap(lambda k: jnp.roll(x, k, 0))(jnp.arange(-1, 3)),
    "batched": lambda x: jnp.take_along_axis(x, jnp.broadcast_to(jnp.arange(N)[::-1, None], x.shape), 0),
    "repeated": lambda x: x[frames(N, 2, 1, 0)],
}


def uses_indices(plan):
    names = {node.name for node in plan.graph.nodes}
    return any(name.startswith(("gather", "scatter", "take", "put", "lookup")) for name in names)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", GATHERS)
def test_regular_gathers_and_their_gradients_need_no_indices(name):
    def both(x):
        taken, pull = jax.vjp(GATHERS[name], x)
        return taken, pull(jnp.sin(taken))

    assert not uses_indices(check(both, normal(N, 6), budget="256KiB"))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("method", ["set", "add", "subtract", "multiply", "min", "max"])
def test_strided_updates_need_no_indices(method, dtype):
    def update(x, new):
        return getattr(x.at[frames(1000, 3, 7, 2) + 5], method)(new, mode="drop")

    x, new = (9 * normal(N, 8)).astype(dtype), (9 * normal(1000, 3, 8, seed=1)).astype(dtype)
    if dtype == "float32":
        x[::5], new[::7] = np.inf, np.nan
    plan = check(update, x, new, budget="128KiB")
    assert not (uses_indices(plan) or plan.scratch_bytes)


@pytest.mark.slow
def test_the_last_of_overlapping_updates_wins():
    check(lambda x, new: x.at[frames(3000, 3, 2)].set(new), normal(N, 4), normal(3000, 3, 4), budget="128KiB")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: signal.welch(x, nperseg=1024, axis=0)[1],
        lambda x: jnp.sort(x[frames(len(x) - 14, 15)], 1)[:, 7],
        lambda x: signal.stft(x, axis=0)[2],
        lambda x: signal.csd(x[:, 0], x[:, 1])[1],
        lambda x: linalg.convolution_matrix(x[:, 0], 64),
    ],
)
def test_windows_are_not_written_out(function):
    x = jax.ShapeDtypeStruct((10**7, 32), np.float32)
    assert oz.jit(function, budget="256MiB").explain(x).scratch_bytes < 4 * x.size / 10


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(8))
def test_forms_equal_the_indices_that_they_stand_for(seed):
    rng, found = np.random.default_rng(seed), 0
    steps = [
        lambda i, k: i + k,
        lambda i, k: k - i,
        lambda i, k: i * (k % 4),
        lambda i, k: i % (abs(k) + 9),
        lambda i, k: lax.rem(i, i.dtype.type(abs(k) + 9)),
        lambda i, k: jnp.clip(i, k, k + 11),
        lambda i, k: lax.clamp(i.dtype.type(k), i, i.dtype.type(9)),
        lambda i, k: jnp.where((i < k) | (i == 20), i + 30, i),
        lambda i, k: abs(i),
        lambda i, k: i[::-1].T,
        lambda i, k: i[:, k % 2 :],
        lambda i, k: i.reshape(i.shape[::-1]),
        lambda i, k: i.reshape(-1, 1),
        lambda i, k: i + jnp.arange(len(i))[:, None],
        lambda i, k: (i * 9).astype("int8").astype("int32"),
    ]
    for _ in range(12):
        hop, step = rng.choice([-3, 0, 1, 2, 6], 2).tolist()
        chosen = [(steps[rng.integers(len(steps))], int(rng.integers(-9, 20))) for _ in range(3)]

        def indices(hop=hop, step=step, chosen=chosen):
            i = frames(9, 6, hop, step)
            for function, k in chosen:
                i = function(i, k)
            return i[..., None]

        graph = flatten(jax.make_jaxpr(indices)())
        if form := affine_columns(graph.outputs[0], graph.constants)[0]:
            want, found = np.asarray(jax.jit(indices)())[..., 0], found + 1
            table = np.concatenate([p.start + p.slope * np.arange(p.length) for p in form.pieces])
            t = np.tensordot(form.strides, np.indices(want.shape), 1) - least(form.strides, want.shape)
            np.testing.assert_array_equal(table[t], want)
    assert found >= 3
