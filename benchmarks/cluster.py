"""A compute-bound job on one worker and on two, each held to a core of its own."""

import os

import jax
import jax.numpy as jnp

import outsize as oz
from benchmarks import harness


def job(x):
    def loss(w):
        h = x
        for _ in range(6):
            h = jnp.tanh(h @ w)
        return jnp.mean(h * h)

    return jax.grad(loss)(harness.weights(256, 256))


def pin(cores, dask_worker):
    """Before JAX starts its threads, which inherit this."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[dask_worker.name]})


def time_on(workers, path):
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster) as client:
        client.run(pin, sorted(os.sched_getaffinity(0)))
        f = oz.jit(job, budget="32MiB", cluster=client)
        return harness.fastest(lambda: f(oz.open(path)), 2)


def cluster():
    with harness.folder() as where:
        path, _ = harness.write_table(where, 65_536, 256)
        one, two = (time_on(workers, path) for workers in (1, 2))
    return harness.table(
        ["One worker", "Two workers", "Speed-up"], [f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}"]
    )
