import jax
import jax.numpy as jnp
import numpy as np
import pytest

from outsize.errors import OutsizeError
from outsize.scaled import ScaledArray, as_scaled
from tests.scaled.support import E4M3, F16, INT8, ROUNDING, error, meaning, normal

LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize("dtype", ROUNDING)
def test_rounding_is_as_good_as_the_dtype_at_any_magnitude(dtype):
    for size in (1e-36, 1e-10, 1.0, 1e20, LARGEST / 2):
        x = (np.linspace(1, 2, 40) * np.resize([1, -1], 40) * size).astype("f4")
        held = as_scaled(x, dtype)
        assert held.dtype == dtype and held.scale.shape == () and np.frexp(held.scale)[0] == 0.5
        bound = 2 * ROUNDING[dtype] * (2 if dtype == INT8 else 1) if size > 1e38 else ROUNDING[dtype]
        np.testing.assert_allclose(held.to_array(), x, rtol=bound * (2 if dtype == INT8 else 1))


@pytest.mark.parametrize(("dtype", "peak"), [(F16, 65504), (E4M3, 448), (INT8, 127)])
def test_the_scale_is_the_least_that_fits(dtype, peak):
    assert as_scaled(np.float32([peak, 1]), dtype).scale == 1
    assert as_scaled(np.float32([peak + 0.5, 1]), dtype).scale == 2


@pytest.mark.parametrize("dtype", ROUNDING)
def test_strays_do_not_spoil_the_rest(dtype):
    held = as_scaled(np.float32([np.inf, np.nan, 0, 2.0**-70, -(2.0**-72)]), dtype)
    np.testing.assert_array_equal(meaning(held)[2:], [0, 2.0**-70, -(2.0**-72)])
    assert dtype == INT8 or not np.isfinite(meaning(held)[:2]).any()
    np.testing.assert_array_equal(as_scaled(np.zeros(5, "f4"), dtype).to_array(), 0)
    mask = np.float32([0, -np.inf, 0, np.inf, 0])
    np.testing.assert_array_equal(as_scaled(mask, dtype).to_array(), mask)


@pytest.mark.parametrize(
    ("layout", "scale_shape"),
    [
        ({"axis": 1}, (6, 1)),
        ({"axis": (-2,)}, (1, 10)),
        ({"block": 4}, (6, 3)),
        ({"block": 4, "axis": 0}, (2, 10)),
        ({"block": 64}, (6, 1)),
    ],
)
def test_each_group_has_its_own_range(layout, scale_shape):
    sizes = 2.0 ** np.random.default_rng(0).integers(-90, 90, scale_shape)
    if "block" in layout:
        axis = layout.get("axis", 1)
        sizes = np.take(sizes, np.arange((6, 10)[axis]) // layout["block"], axis)
    x = (np.linspace(1, 2, 60).reshape(6, 10) * sizes).astype("f4")
    held = as_scaled(x, E4M3, **layout)
    assert held.scale.shape == scale_shape
    np.testing.assert_array_equal(held.to_array(), meaning(held))
    np.testing.assert_allclose(meaning(held), x, rtol=ROUNDING[E4M3])


def test_empty_arrays_and_scalars():
    assert as_scaled(np.zeros((0, 3), "f4"), F16, block=2, axis=0).to_array().shape == (0, 3)
    assert float(as_scaled(3.0, E4M3)) == 3


@pytest.mark.parametrize("make", [np.int64, np.uint64, list, lambda x: [np.int64(n) for n in x]])
def test_large_integers_do_not_wrap(make):
    np.testing.assert_array_equal(meaning(as_scaled(make([2**40, 3 * 2**31]), F16)), [2**40, 3 * 2**31])


DATA = np.ones((4, 6), np.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: as_scaled(DATA, jnp.int32), "int32; use one of int8, float8_e5m2"),
        (lambda: as_scaled(DATA, "fp8"), "fp8; use one of"),
        (lambda: as_scaled(DATA, F16, block=0), "positive integer"),
        (lambda: as_scaled(DATA, F16, block=2.5), "positive integer"),
        (lambda: as_scaled(DATA, F16, axis=2), "from -2 to 1"),
        (lambda: as_scaled(DATA, F16, axis=(0, 1), block=2), "not one axis"),
        (lambda: as_scaled(DATA * 1j, F16), "real numbers"),
        (lambda: ScaledArray(DATA, np.ones(4)), r"broadcast to \(4, 6\)"),
        (lambda: ScaledArray(DATA, np.ones((2, 4, 6))), r"broadcast to \(4, 6\)"),
        (lambda: ScaledArray(DATA, np.ones((4, 3)), block=4), r"broadcast to \(4, 2\)"),
        (lambda: ScaledArray(DATA, 1.0, axis=0), "needs block="),
        (lambda: ScaledArray(DATA.astype(int), 1.0), "use one of"),
    ],
)
def test_mistakes_say_what_is_allowed(call, message):
    with pytest.raises(OutsizeError, match=message):
        call()


@pytest.mark.parametrize("leaf", [None, object(), 0, jax.ShapeDtypeStruct((2, 3), jnp.float32)])
def test_the_pytree_takes_any_leaves(leaf):
    rebuilt = jax.tree.map(lambda _: leaf, as_scaled(DATA, F16, block=4, axis=0))
    assert rebuilt.data is leaf and rebuilt.scale is leaf and (rebuilt.block, rebuilt.axis) == (4, -2)
    assert repr(rebuilt).startswith("ScaledArray(")


def test_vmap_keeps_each_scale_with_its_example():
    x = normal(4, 4, 4) * np.float32([1e-9, 1, 1e9, 1e18])[:, None, None]  # a cube hides wrong axes
    for layout in ({}, {"axis": 0}, {"block": 3, "axis": 0}):
        stacked = jax.vmap(lambda x, layout=layout: as_scaled(x, F16, **layout))(x)
        np.testing.assert_allclose(stacked.to_array(), x, rtol=1e-3)
        np.testing.assert_allclose(jax.vmap(ScaledArray.to_array)(stacked), x, rtol=1e-3)
    columns = as_scaled(x, F16, axis=0)
    np.testing.assert_array_equal(
        jax.vmap(ScaledArray.to_array, [ScaledArray(0, None)])(columns), meaning(columns)
    )


def test_operators():
    a, b = as_scaled(normal(3, 3, size=1e10), F16), normal(3, 3, size=1e10, seed=1)
    for f in (lambda a: b - a, lambda a: jnp.asarray(b) @ a.T, lambda a: 2 / abs(-a[1:].reshape(6)) ** 2):
        assert f(a).dtype == F16 and error(f(a), f(meaning(a))) < 2e-3
    np.testing.assert_array_equal(a > b, meaning(a) > b)
    assert [row.shape for row in a] == [(3,)] * 3
    assert (a.aval.shape, a.aval.dtype, a.nbytes, np.asarray(a).dtype) == ((3, 3), F16, 22, np.float32)
