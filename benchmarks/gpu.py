"""Streaming beside the raw host-to-device rate, and an FP8 matmul beside bfloat16."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import outsize as oz
from benchmarks import harness
from benchmarks.harness import MIB


def streaming(nbytes):
    with harness.folder() as where:
        paths = harness.write_table(where, nbytes // 1024, 256)
        x, y = map(np.load, paths)
        f = oz.jit(harness.logistic_gradient, device_budget=nbytes // 4)
        harness.require_agreement(f(x, y), jax.jit(harness.logistic_gradient)(x, y), "Outsize")
        times = {
            "`jax.device_put` alone": harness.fastest(lambda: jax.device_put(x)),
            "Gradient over a NumPy array": harness.fastest(lambda: f(x, y)),
            "Gradient over a cached file": harness.fastest(lambda: f(*map(oz.open, paths))),
        }
    return harness.table(
        ["Job", "Rate"], *([name, f"{x.nbytes / t / 1e9:.1f} GB/s"] for name, t in times.items())
    )


def products(side):
    a, b = jax.random.normal(jax.random.key(0), (2, side, side))
    halves = [m.astype(jnp.bfloat16) for m in (a, b)]
    eighths = [oz.as_scaled(m, jnp.float8_e4m3fn) for m in (a, b)]
    rows = []
    for name, spec in ("`a @ b`", "ik,kj"), ("`a @ b.T`", "ik,jk"):
        product = functools.partial(jnp.einsum, spec)
        bare = functools.partial(product, preferred_element_type=jnp.float32)
        calls = [
            functools.partial(jax.jit(product), *halves),
            functools.partial(jax.jit(bare), *(m.data for m in eighths)),
            functools.partial(jax.jit(oz.autoscale(product)), *eighths),
        ]
        rows.append([name, *(f"{2 * side**3 / harness.fastest(call, 10) / 1e12:.0f}" for call in calls)])
    return harness.table(["TFLOP/s", "`bfloat16`", "Bare FP8", "`autoscale` in FP8"], *rows)


def gpu(mib=4096, side=8192):
    return f"On {jax.devices()[0].device_kind}:\n\n{streaming(mib * MIB)}\n\n{products(side)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=4096, help="the size of the streamed array")
    parser.add_argument("--side", type=int, default=8192, help="of the matrices")
    print(gpu(**vars(parser.parse_args())))
