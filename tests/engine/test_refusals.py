"""What a user is told about a program that cannot be cut."""

import functools
import inspect

import jax
import jax.numpy as jnp
import pytest
from jax.scipy import linalg

import outsize as oz
from tests.engine.helpers import suggested_budget

SQUARE = jax.ShapeDtypeStruct((20_000, 20_000), "float32")


@pytest.mark.parametrize(
    ("f", "way_round"),
    [
        (lambda a: jnp.linalg.eigvals(a), "eigh"),
        (lambda a: linalg.schur(a), "eigh"),
        (lambda a: linalg.qr(a, pivoting=True), "pivoting=False"),
        (lambda a: a + jax.random.normal(jax.random.key(0, impl="rbg"), a.shape), "default generator"),
        (lambda a: jax.pure_callback(abs, a, a), "jax.vmap"),
    ],
)
@pytest.mark.cpu_only("JAX has some of these only there")
def test_a_refusal_gives_the_line_a_way_round_and_a_budget(f, way_round):
    with pytest.raises(oz.UnsupportedError, match=way_round) as refusal:
        oz.jit(f, budget="64MiB").explain(SQUARE)
    assert f"test_refusals.py:{f.__code__.co_firstlineno}:" in str(refusal.value)
    assert suggested_budget(refusal.value).endswith("GiB")


def test_the_line_is_the_users_and_not_a_librarys():
    def through_a_library(a):
        return functools.singledispatch(jnp.linalg.eigvals)(a)  # which calls it from Python

    for _ in range(2):  # the second time, JAX has traced `eigvals` already
        with pytest.raises(oz.UnsupportedError) as refusal:
            oz.jit(lambda a: through_a_library(a), budget="64MiB").explain(SQUARE)
        assert f"test_refusals.py:{inspect.getsourcelines(through_a_library)[1] + 1}:" in str(refusal.value)


def test_small_chunks_are_not_blamed_for_what_a_library_holds(tmp_path):
    oz.save(tmp_path / "x.h5", {"x": jnp.ones(100_000)}, chunks=(1000,))
    with pytest.raises(oz.BudgetError, match="its format's library needs"):
        oz.jit(jnp.sum, budget="512KiB")(oz.open(tmp_path / "x.h5", "x"))
