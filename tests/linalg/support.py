"""Matrices to factorise, and a way to run an external operation without planning or compiling."""

import functools
import operator

import jax
import numpy as np

import outsize as oz
from outsize.ir.graph import Value
from outsize.planner.plan import ExternalStep
from outsize.runtime.arrays import readable
from outsize.storage import MemorySink, MemorySource
from tests.engine.helpers import assert_same, on_disk

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]
BUDGET = 32768


def random(*shape, dtype=np.float32, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().mT


def regular(*shape, dtype=np.float32, seed=0):
    return np.eye(shape[-1], dtype=dtype) + random(*shape, dtype=dtype, seed=seed) / (4 * shape[-1] ** 0.5)


def definite(*shape, dtype=np.float32):
    a = regular(*shape, dtype=dtype)
    return a @ adjoint(a)


def with_spectrum(values, rows=None, dtype=np.float32, is_hermitian=False):
    """A matrix with these singular values or eigenvalues."""
    n, wide = len(values), np.result_type(dtype, np.float64)
    u, v = (np.linalg.qr(random(m, n, dtype=wide, seed=seed))[0] for seed, m in enumerate([rows or n, n]))
    return ((u * values) @ adjoint(u if is_hermitian else v)).astype(dtype)


def assert_backward_stable(product, a, units=1.0):
    """The error is within ``units`` of LAPACK's own yardstick: the longer side times the rounding unit."""
    error = np.linalg.norm(product - a.astype(np.complex128), 2)
    assert error <= units * max(a.shape) * np.finfo(a.dtype).eps * np.linalg.norm(a.astype(np.complex128), 2)


def assert_orthonormal(q, units=1.0):
    assert_backward_stable(adjoint(q) @ q, np.eye(q.shape[1], dtype=q.dtype), units * len(q) / q.shape[1])


def run(op, *operands, elements, watch=operator.call):
    """Run an operation in memory for so many elements. Each task runs twice, and arrays start as junk."""
    types = op.result_types(*operands)
    inputs, outputs = ([Value(x.shape, x.dtype) for x in side] for side in (operands, types))
    sources, sinks = {v: MemorySource(x, "An operand") for v, x in zip(inputs, operands)}, {}
    stages, position = op.stages(inputs, outputs, elements * operands[0].itemsize), 0
    while position < len(stages):
        stage, position = stages[position], position + 1
        for value in set(stage.writes) - set(sinks):
            sinks[value] = MemorySink(value.shape, value.dtype)
            sinks[value].array.fill(7)
            sources[value] = readable(sinks[value])
        arrays = [sources[v] for v in stage.reads], [sinks[v] for v in stage.writes]
        for task in [*range(stage.tasks), *reversed(range(stage.tasks))]:
            watch(functools.partial(stage.run, task, *arrays))
        if stage.repeat and stage.repeat.test([sources[v] for v in stage.writes]):
            position -= stage.repeat.stages
            for new, old in stage.repeat.carried:
                sources[old] = readable(sinks.pop(new))
    return [sinks[value].array for value in outputs]


def externals(plan):
    return {step.op.name for step in plan.all_steps() if isinstance(step, ExternalStep)}


def out_of_core(f, *arguments, using, budget=BUDGET):
    """Return the results of ``f`` on files, which must take the external operation ``using``."""
    jitted, files = oz.jit(f, budget=budget), on_disk(arguments)
    assert any(name.startswith(using) for name in externals(jitted.explain(*files)))
    return jax.tree.map(np.asarray, jitted(*files))


def check(f, *arguments, using, budget=BUDGET, tolerance=1e-4):
    with jax.default_device("cpu"):
        want = jax.jit(f)(*arguments)
    assert_same(out_of_core(f, *arguments, using=using, budget=budget), want, tolerance)


def gradient(f, count=1):
    def total(*arguments):
        return sum((abs(x) ** 2).sum() for x in jax.tree.leaves(f(*arguments)) if x.dtype.kind in "fc")

    return jax.grad(total, range(count))
