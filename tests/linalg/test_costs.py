"""What the factorisations read, write and hold."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  or the first task would be charged for importing it
from jax import lax

import outsize as oz
from outsize.external.linalg.cholesky import Cholesky
from outsize.external.linalg.jacobi import OrthogonalizeRows
from outsize.external.linalg.lu import FactorLU
from outsize.external.linalg.qr import FactorQR
from outsize.external.linalg.reflectors import ApplyQ, FormQ
from outsize.external.linalg.triangular import SolveTriangle
from outsize.external.linalg.tridiagonal import SolveTridiagonal
from outsize.external.linalg.whole import WholeEigh, WholeSVD
from outsize.ir.graph import Value
from tests.engine.helpers import on_disk
from tests.linalg.support import definite, random, run


@pytest.mark.parametrize(
    "op", [Cholesky(True), FactorLU(), FactorQR(), SolveTriangle(True, True, False, False, False)], ids=repr
)
def test_four_times_the_memory_halves_the_bytes(op):
    a = jax.core.ShapedArray((200_000, 200_000), np.float32)
    types = [a] * (1 + isinstance(op, SolveTriangle))
    operands, results = ([Value(x.shape, x.dtype) for x in xs] for xs in (types, op.result_types(*types)))
    costs = [op.cost(operands, results, memory) for memory in (2**28, 2**30)]
    small, large = (sum(cost.operands) + 2 * cost.scratch + cost.reread for cost in costs)
    assert 1.7 < small / large < 2.2


@pytest.mark.slow
@pytest.mark.parametrize("f", [jnp.linalg.cholesky, jnp.linalg.inv, jnp.linalg.qr, jnp.linalg.svdvals])
def test_the_forecast_is_near_what_is_moved(f):
    jitted, a = oz.jit(f, budget="256KiB"), on_disk(definite(400, 400))
    plan, profile = jitted.explain(a), jitted.profile(a)
    moved = profile.bytes_read + profile.bytes_written
    assert 0.6 < moved / (plan.bytes_read + plan.bytes_written) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "f", [jnp.linalg.eigh, jnp.linalg.svd, jnp.linalg.svdvals, jnp.linalg.qr, lax.linalg.lu]
)
def test_no_size_falls_between_a_kernel_and_an_external_operation(f):
    for share in (1 / 15, 1 / 13.5, 1 / 9.7, 1 / 8.05, 1 / 5):
        n = int((2**28 * share / 4) ** 0.5)
        assert oz.jit(f, budget=2**28).explain(jax.ShapeDtypeStruct((8, n, n), "float32")).passes


def largest_task(op, *operands, memory):
    """The most that any task allocates, which includes LAPACK's workspace."""
    peaks = []

    def watch(task):
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        task()
        peaks.append(tracemalloc.get_traced_memory()[1] - before)

    tracemalloc.start()
    try:
        run(op, *operands, elements=memory // operands[0].itemsize, watch=watch)
    finally:
        tracemalloc.stop()
    return max(peaks)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_tasks_keep_within_their_memory(dtype):
    memory = 2**18 * np.dtype(dtype).itemsize
    a, tall = definite(720, 720, dtype=dtype), random(250_000, 4, dtype=dtype)
    wider, scales = random(840, 840, dtype=dtype), np.array([9, 0], a.real.dtype)
    triangle, taus = 100 * np.eye(840, dtype=dtype) + wider, wider[0] / 1000
    cases = [
        (Cholesky(True), triangle),
        (SolveTriangle(True, True, False, False, False), triangle, wider),
        (SolveTriangle(False, True, False, True, False), triangle, wider[:46]),
        (FactorLU(), wider[:726, :726]),
        (FactorLU(), tall),
        (FactorQR(), wider[:777, :777]),
        (FactorQR(), tall),
        (FormQ(840), wider, taus),
        (ApplyQ(False, False), wider, taus, wider),
        (SolveTridiagonal(), *tall.T[:3], tall),
        (SolveTridiagonal(), *wider[:3], wider),
        (OrthogonalizeRows(False), a[:384, :384], scales),
        (OrthogonalizeRows(True), a[:540, :540], scales),
        (WholeEigh(), a[:273, :273]),
        (WholeSVD(True), a[:181, :181]),
        (WholeSVD(False), a[:418, :418]),
    ]
    shares = [(op, largest_task(op, *operands, memory=memory) / memory) for op, *operands in cases]
    assert [(op, share) for op, share in shares if share > 1] == []
