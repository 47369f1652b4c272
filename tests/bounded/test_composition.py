"""dynamic on either side of the other rewrites."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.bounded import compress, dynamic
from outsize.named import SerialLoop, xmap
from outsize.scaled import as_scaled, autoscale
from tests.bounded.support import assert_close

TABLE = np.array([[2.0, -1.0, 4.0], [0.0, 1.0, 8.0], [3.0, -2.0, -5.0], [1.0, 6.0, 2.0]], "f4")


def mean_square(x):
    return (compress(x[:, 0] > 0, x) ** 2).mean()


@pytest.mark.parametrize(
    "f", [autoscale(dynamic(mean_square)), dynamic(autoscale(mean_square))], ids=["outside", "inside"]
)
def test_autoscale(f):
    result = f(as_scaled(jnp.asarray(TABLE), jnp.float16))
    assert_close(result.to_array(), (TABLE[TABLE[:, 0] > 0] ** 2).mean(), 2e-3)


@pytest.mark.parametrize("resources", [None, {"i": SerialLoop(2)}], ids=["whole", "looped"])
def test_xmap(resources):
    def mapped(f, in_axes):
        return xmap(f, in_axes, ["i", ...], axis_resources=resources)

    own_masks = mapped(dynamic(lambda row: compress(row > 0, row).mean()), ["i", ...])
    assert_close(own_masks(TABLE), np.array([row[row > 0].mean() for row in TABLE]))

    def share(mask, row):
        total = compress(mask, row).sum()
        return total / lax.psum(total, "i")

    mask = np.array([True, False, True])
    one_mask = dynamic(mapped(share, ([...], ["i", ...])))
    assert_close(one_mask(mask, TABLE), TABLE[:, mask].sum(1) / TABLE[:, mask].sum())
    assert_close(
        jax.grad(lambda t: own_masks(t).sum())(TABLE), (TABLE > 0) / (TABLE > 0).sum(1, keepdims=True)
    )
