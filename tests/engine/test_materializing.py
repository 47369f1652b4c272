"""Which form of an expensive value is stored."""

import jax.numpy as jnp
import pytest

from tests.engine.helpers import check, normal


def expensive(x):
    for _ in range(12):
        x = jnp.sin(x)
    return x


@pytest.mark.parametrize(("is_also_used_wide", "itemsize"), [(False, 1), (True, 4)])
def test_a_value_that_is_only_used_narrowed_is_stored_narrowed(is_also_used_wide, itemsize):
    def f(x):
        y = expensive(x)
        signs = (jnp.sign(y) * jnp.sign(y + 2)).astype(jnp.int8)
        centred = signs - signs.mean(0)
        return (centred * y if is_also_used_wide else centred**4).sum(0)

    x = normal(20_000, 16)
    assert check(f, x, budget="512KiB").bytes_written == itemsize * x.size
