import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.errors import UnsupportedError
from outsize.scaled import as_scaled, autoscale
from tests.scaled.support import E4M3

ONES = as_scaled(np.ones((4, 4), "f4"), E4M3)


def test_each_point_has_its_line_scale_and_losses():
    def f(x):
        product = (x * jnp.array([1, 1e-9, 1, 1])) @ x
        return product / jnp.array([0, 0, 1, 1])

    report = autoscale(f).report(ONES)
    operand, result = report
    first = f.__code__.co_firstlineno
    assert (
        f"test_report.py:{first + 1}:" in operand.source and f"test_report.py:{first + 2}:" in result.source
    )
    assert (operand.role, operand.underflowed, operand.saturated) == ("dot_general left operand", 0.25, 0)
    assert (operand.min_scale, operand.max_scale) == (2.0**-8, 2.0**-8)
    assert (result.role, result.underflowed, result.saturated) == ("div result", 0, 0.5)
    assert "25%" in str(report).splitlines()[1]


def test_loops_are_summarised_and_branches_not_taken_are_left_out():
    def f(x):
        x = lax.fori_loop(0, 3, lambda _, h: (h + h) @ x, x)
        return lax.cond(x.sum() < 0, lambda: (jnp.sin(x) @ x).sum(), x.sum)

    [point] = autoscale(f).report(ONES)
    assert (point.calls, point.max_scale / point.min_scale) == (3, 64)


def test_the_error_is_relative():
    [point] = autoscale(lambda x: x * jnp.full(4, 17 * 2.0**100)).report(ONES)
    assert point.error == pytest.approx(1 / 17)


def test_a_report_needs_values():
    with pytest.raises(UnsupportedError, match="outside"):
        jax.jit(autoscale(jnp.sin).report)(ONES)
