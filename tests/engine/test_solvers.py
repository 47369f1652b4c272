"""Lineax, Optimistix and Diffrax, with their default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from tests.engine.helpers import check, normal, on_disk

pytestmark = pytest.mark.slow
BUDGET = "256KiB"


def definite(n=300):
    a = normal(n, n)
    return a @ a.T / n + np.eye(n, dtype=np.float32)


def solving(name, **options):
    import lineax as lx

    tolerances = {"rtol": 1e-5, "atol": 1e-5} if name in ("CG", "BiCGStab", "GMRES", "LSMR") else {}
    tags = lx.positive_semidefinite_tag if name in ("CG", "Cholesky") else ()
    solver = getattr(lx, name)(**tolerances, **options)
    return lambda a, b: lx.linear_solve(lx.MatrixLinearOperator(a, tags), b, solver).value


@pytest.mark.parametrize("name", ["LU", "QR", "SVD", "Cholesky", "CG", "BiCGStab", "GMRES", "LSMR"])
def test_a_linear_solver(name):
    check(solving(name), definite(), normal(300, seed=1), budget=BUDGET)


@pytest.mark.parametrize("name", ["QR", "SVD"])
def test_least_squares(name):
    check(solving(name), normal(9001, 16), normal(9001, seed=1), budget=BUDGET)


def test_the_gradient_of_a_linear_solve():
    solve = solving("AutoLinearSolver", well_posed=True)
    f = jax.grad(lambda a, b: jnp.sin(solve(a, b)).sum(), (0, 1))
    check(f, definite(), normal(300, seed=1), budget=BUDGET)


def test_a_failed_solve_raises_the_librarys_own_error():
    with pytest.raises(Exception, match=r"non-finite|singular"):
        oz.jit(solving("LU"), budget=BUDGET)(on_disk(np.zeros((300, 300), np.float32)), normal(300))


@pytest.mark.parametrize("method", ["least squares", "minimise"])
def test_a_fit_with_optimistix(method):
    import optimistix as optx

    def residuals(w, data):
        return jnp.tanh(data[0] @ w) - data[1]

    def loss(w, data):
        return jnp.mean(residuals(w, data) ** 2)

    def fit(x, y):
        if method == "least squares":
            return optx.least_squares(residuals, optx.LevenbergMarquardt(1e-4, 1e-4), start, (x, y)).value
        return optx.minimise(loss, optx.BFGS(1e-5, 1e-5), start, (x, y)).value

    x, start = normal(20_000, 8), jnp.zeros(8)
    check(fit, x, np.tanh(x @ normal(8, seed=1) / 4), budget=BUDGET, tolerance=1e-3)


@pytest.mark.parametrize("is_differentiated", [False, True])
def test_a_differential_equation_with_a_large_state(is_differentiated):
    import diffrax

    def decayed(y, rate=1.0):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.25, y, rate, max_steps=8).ys

    def slope(y):
        return jax.grad(lambda rate: jnp.square(decayed(y, rate)).mean())(1.0)

    check(slope if is_differentiated else decayed, normal(50_000), budget=BUDGET)
