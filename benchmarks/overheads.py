"""What Outsize costs before any data moves."""

import subprocess
import sys
import time
import timeit

import jax
import jax.numpy as jnp

import outsize as oz
from benchmarks import harness
from examples import gpt2
from outsize.extend import trace


def importing(statement):
    script = f"import time, jax; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    return f"{min(times) * 1e3:.0f} ms"


def planning():
    """A second plan, after one that has left the trace and the kernels in their caches."""
    weights, _, tokens = gpt2.download(gpt2.PROMPT)
    gradient, args = jax.grad(gpt2.loss), (weights, tokens[:32])
    trace(gradient, *args)
    oz.jit(gradient, budget=harness.BUDGET).explain(*args)
    times = []
    for more in range(1, 4):
        start = time.perf_counter()
        oz.jit(gradient, budget=harness.BUDGET + more).explain(*args)
        times.append(time.perf_counter() - start)
    return min(times)


def repeat_call():
    def f(params, x):
        return jnp.tanh(x @ params["w"] + params["b"]).sum()

    args = {"w": jnp.ones((8, 8)), "b": jnp.ones(8)}, jnp.ones((4, 8))
    calls = [lambda g=g: g(*args).block_until_ready() for g in (jax.jit(f), oz.jit(f))]
    return [min(timeit.repeat(call, number=500, repeat=20)) / 500 for call in calls]


def large_plan():
    x, y = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((10**11, 256), (10**11,)))
    return harness.seconds(lambda: oz.jit(harness.logistic_gradient, budget="1GiB").explain(x, y))


def overheads():
    plain, ours = harness.apart(repeat_call)
    return harness.table(
        ["Measure", "Time"],
        ["Planning GPT-2's gradient, tracing and compiling aside", f"{harness.apart(planning):.2f} s"],
        ["Tracing and planning a gradient over 100 TB", f"{harness.apart(large_plan):.2f} s"],
        ["A repeat call on data that fits", f"{ours * 1e6:.0f} µs, where `jax.jit` takes {plain * 1e6:.0f}"],
        ["`import outsize` after `import jax`", importing("import outsize")],
        ["The same, with the code behind `oz.open` and `oz.jit`", importing("from outsize import jit, open")],
    )
