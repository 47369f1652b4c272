"""Which form of an expensive value is stored."""

import jax.numpy as jnp
import pytest

from tests.engine.helpers import check, normal


def expensive(x):
    for _ in range(30):
        x = jnp.sin(x)
    return x


@pytest.mark.slow
@pytest.mark.parametrize(("is_also_used_wide", "itemsize"), [(False, 1), (True, 5)])
def test_a_value_that_is_only_used_narrowed_is_stored_narrowed(is_also_used_wide, itemsize):
    def f(x):
        y = expensive(x)
        levels = (100 * (y * y + y)).astype(jnp.int8)
        centred = levels - levels.mean(0)
        return (centred * y if is_also_used_wide else centred**4).sum(0)

    x = normal(20_000, 16)
    assert check(f, x, budget="512KiB").bytes_written == itemsize * x.size


def test_a_value_that_was_widened_is_stored_as_it_was():
    def f(x):
        levels = jnp.abs((100 * expensive(x)).astype(jnp.int8).astype(jnp.float32))
        return ((levels - levels.mean(0)) ** 4).sum(0)

    x = normal(20_000, 16)
    assert check(f, x, budget="512KiB").bytes_written == x.size
