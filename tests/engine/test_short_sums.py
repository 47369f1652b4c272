"""Sums over the few coordinates of pairs of points."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import outsize as oz
from tests.engine.helpers import check, normal

X, Y = normal(1501, 3), normal(203, 3, seed=1)


def squared(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def weighted(x, y):
    return (jnp.abs(x[:, None] - y) * y[0] + jnp.broadcast_to(x[:, :1, None], (1501, 203, 3))).sum(2).min(1)


def gradient(x, y):
    return jax.grad(lambda x, y: jnp.exp(-squared(x, y)).sum(), (0, 1))(x, y)


def wrapped(x, y):
    d = x[:, None] - y
    return ((d - jnp.round(d)) ** 2).sum(-1).sum(1)


@pytest.mark.cpu_only("a GPU sums short rows well")
@pytest.mark.parametrize(
    ("f", "is_written_out"),
    [
        (lambda x, y: jnp.exp(-squared(x, y)) @ y, True),
        (lambda x, y: jnp.linalg.norm(x[:, None] - y, axis=-1), True),
        (lambda x, y: squared(*(jnp.int32(9 * a) for a in (x, y))).argmin(1), True),
        (weighted, True),
        (gradient, True),
        (wrapped, False),
    ],
)
def test_distances(f, is_written_out, caplog):
    with caplog.at_level(logging.DEBUG, "outsize"):
        check(f, X, Y, budget="256KiB")
    assert ("term_by_term taken" in caplog.text) == is_written_out


@pytest.mark.slow
@pytest.mark.cpu_only("a GPU sums short rows well")
def test_longer_rows_are_written_out_for_many_pairs_but_not_for_a_gradient(caplog):
    x, y = normal(6001, 20) / 4, normal(5700, 20, seed=1) / 4
    with caplog.at_level(logging.DEBUG, "outsize"):
        oz.jit(gradient, budget="32MiB").explain(x, y)
        oz.jit(squared, budget="32MiB").explain(x, y[:999])
        assert "longer_sums taken" not in caplog.text
        found = oz.jit(lambda x, y: jnp.exp(-squared(x, y)).sum(1), budget="32MiB")(x, y)
    assert "longer_sums taken" in caplog.text
    np.testing.assert_allclose(found, np.exp(-cdist(x, y, "sqeuclidean")).sum(1), rtol=1e-5)


def test_the_points_are_read_once():
    x = normal(50_000, 8)
    plan = check(lambda x, y: squared(x, y).min(1).sum(), x, normal(20, 8), budget="1MiB")
    assert plan.bytes_read < 1.01 * x.nbytes
