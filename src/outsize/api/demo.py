"""A first look: fit a classifier to a data set that is larger than the budget."""

import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from outsize.api import files
from outsize.api.jit import jit
from outsize.engine import settings
from outsize.errors import format_bytes
from outsize.system.peak import PeakMemory

_FEATURES = 256
_RATE, _MOMENTUM = 10.0, 0.8


def _make_data(rows: int) -> tuple[jax.Array, jax.Array]:
    features_key, truth_key, noise_key = jax.random.split(jax.random.key(0), 3)
    x = jax.random.uniform(features_key, (rows, _FEATURES), minval=-1)
    scores = x @ jax.random.normal(truth_key, (_FEATURES,)) + jax.random.logistic(noise_key, (rows,))
    return x, (scores > 0).astype(jnp.float32)


def _loss(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    scores = x @ w
    return jnp.mean(jnp.logaddexp(0, scores) - y * scores)


def _train(w: jax.Array, velocity: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    value, gradient = jax.value_and_grad(_loss)(w, x, y)
    velocity = _MOMENTUM * velocity - _RATE * gradient
    return w + velocity, velocity, value


def run(size: int, budget: int, steps: int) -> None:
    """Write ``size`` bytes of data, and take full-batch steps of gradient descent with momentum on it."""
    w = velocity = jnp.zeros(_FEATURES)
    step, rows = jit(_train, budget=budget), max(size // (4 * _FEATURES), 1)
    with (
        tempfile.TemporaryDirectory(dir=settings.current().scratch.directory) as folder,
        PeakMemory() as peak,
    ):
        paths = Path(folder, "features.npy"), Path(folder, "labels.npy")
        print(f"Writing {rows:,} rows of {_FEATURES} features ({format_bytes(size)}) to {folder}", flush=True)
        jit(_make_data, budget=budget, out_spaces=paths, static_argnums=0)(rows)
        x, y = map(files.open, paths)
        print(f"\nThe plan of one training step:\n{step.explain(w, velocity, x, y)}\n", flush=True)
        for number in range(1, steps + 1):
            start = time.perf_counter()
            w, velocity, value = step(w, velocity, x, y)
            if number == 1 or number % 5 == 0 or number == steps:
                print(f"step {number:3}  loss {value:.4f}  {time.perf_counter() - start:.2f} s", flush=True)
    print(
        f"\nPeak memory grew by {format_bytes(peak.growth)}, the compiler's included, "
        f"with a budget of {format_bytes(budget)} and {format_bytes(size)} of data."
    )
