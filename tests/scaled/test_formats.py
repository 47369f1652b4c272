"""Four-bit and fnuz data, E8M0 scales, pytrees and ``astype``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from outsize.errors import OutsizeError, UnsupportedError
from outsize.scaled import ScaledArray, as_scaled, as_unscaled, autoscale
from outsize.scaled.formats import FORMATS
from tests.scaled.support import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    F16,
    INT4,
    INT8,
    check,
    error,
    is_scaled,
    meaning,
    measures,
    normal,
    rounded,
)

FNUZ = [jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz, jnp.float8_e4m3b11fnuz]
DTYPES = [E2M1, INT4, *FNUZ, jnp.float8_e4m3, jnp.float8_e3m4]
# The exponent bits, mantissa bits, bias and largest value of each element type of the OCP specifications.
ELEMENTS = {E2M1: (2, 1, 1, 6), E4M3: (4, 3, 7, 448), E5M2: (5, 2, 15, 57344)}


def mx_encode(blocks, dtype):
    """The scales' bytes and the elements' bits, by section 6.3 of the OCP Microscaling specification."""
    exponent_bits, mantissa_bits, bias, largest = ELEMENTS[dtype]
    exponents, mantissas = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    table = (mantissas / 2**mantissa_bits + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    table = table[table <= largest]
    blocks = blocks.astype(np.float64)
    shared = np.floor(np.log2(np.abs(blocks).max(-1, keepdims=True))) - np.floor(np.log2(largest))
    shared = np.clip(shared, -127, 127)
    distances = np.abs(np.minimum(np.abs(blocks) / 2**shared, largest)[..., None] - table)
    is_nearest = distances == distances.min(-1, keepdims=True)
    codes = np.argmax(is_nearest * (2 - np.arange(len(table)) % 2), -1)  # a tie goes to the even code
    bits = codes + np.signbit(blocks) * 2 ** (exponent_bits + mantissa_bits)
    return shared[..., 0] + 127, bits, np.copysign(table[codes], blocks) * 2**shared


def mx(x, dtype, **options):
    return as_scaled(x, dtype, block=32, scale_dtype=E8M0, **options)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ELEMENTS)
def test_mx_formats_have_the_bits_of_the_specification(dtype):
    random = np.random.default_rng(0)
    # Few significant bits make ties common. The blocks' sizes cover all of float32's normal range.
    x = random.integers(-255, 256, (2, 123, 32)) * 2.0 ** np.arange(-126, 120, 2)[:, None]
    x[1] *= 1 + random.random((123, 32))
    x = x.astype(np.float32)
    scales, bits, values = mx_encode(x, dtype)
    held = mx(x.reshape(2, -1), dtype)
    assert (held.scale.dtype, held.nbytes) == (E8M0, x.size + x.size // 32)
    np.testing.assert_array_equal(np.asarray(held.scale).view(np.uint8), scales)
    np.testing.assert_array_equal(np.asarray(held.data).view(np.uint8), bits.reshape(2, -1))
    values = np.where(np.abs(values) < 2.0**-126, 0, values).reshape(2, -1)
    np.testing.assert_array_equal(held.to_array(), values)
    np.testing.assert_array_equal(mx(x.reshape(2, -1).T, dtype, axis=0).to_array(), values.T)


def test_every_e8m0_scale_means_its_power_of_two():
    codes = np.arange(256, dtype=np.uint8)[:, None]
    data = np.where(codes < 128, 4, 0.5) * np.ones((1, 2))
    x = ScaledArray(data.astype(E2M1), codes.view(E8M0))
    want = np.where(codes == 255, np.nan, data * 2.0 ** (codes.astype(int) - 127))
    np.testing.assert_array_equal(x.to_array(), want)
    got = jax.jit(autoscale(lambda x: as_unscaled((x @ jnp.eye(2), x.T[::-1].T, abs(-x)))))(x)
    np.testing.assert_array_equal(got, [want] * 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_format_rounds_as_numpy_does(dtype):
    x = normal(7, 40) * np.float32(10.0 ** np.arange(-36, 37, 12))[:, None]
    held = as_scaled(x, dtype, axis=1)
    assert held.dtype == dtype
    np.testing.assert_array_equal(held.to_array(), rounded(x, dtype, 1))


@pytest.mark.parametrize("scale_dtype", [jnp.float32, E8M0])
@pytest.mark.parametrize("dtype", [E2M1, INT4, FNUZ[0]])
def test_a_stray_never_becomes_a_number(dtype, scale_dtype):
    x = np.float32([[np.nan, 1], [np.inf, 1], [0, -np.inf], [2, 1], [0, 0], [np.finfo("f4").max, 0]])
    got = np.asarray(as_scaled(x, dtype, axis=1, scale_dtype=scale_dtype).to_array())
    assert np.isnan(got[:2, 0]).all() and 2e38 < got[5, 0] < np.inf
    np.testing.assert_array_equal(got[2:5], x[2:5])


@pytest.mark.parametrize(
    "make", [lambda x: mx(x, E2M1), lambda x: as_scaled(x, INT4), lambda x: mx(x, FNUZ[0])]
)
@pytest.mark.slow
def test_autoscale_moves_and_multiplies_each_format(make):
    w, x = make(normal(6, 64, size=1e-12)), normal(3, 64, size=1e9)

    def moves(w):
        return w.T, w[1:3], jnp.take(w, jnp.array([5, 0]), 0), jax.nn.relu(-2 * w), w.reshape(2, 3, 64)

    assert {held.dtype for held in check(moves, w, within=0)} == {w.dtype}
    assert np.isnan(meaning(autoscale(lambda w: jnp.take(w, jnp.array([9]), 0))(w))).all()
    filled = autoscale(lambda w: as_unscaled(jnp.take(w, jnp.array([9]), 0, fill_value=-3)))(w)
    np.testing.assert_array_equal(filled, -3)

    def products(w, x):
        rows = lax.scan(lambda kept, row: (kept * 3, (kept * row).sum()), w[0], w)[1]
        return as_unscaled(
            (x @ w.T, w @ w.T, rows, lax.conv(x[None], w[:, None, :5].repeat(3, 1), [1], "SAME"))
        )

    check(products, w, x, within=0.05)  # the other operand keeps eight bits


def test_rows_of_an_mx_array_are_mx():
    w = mx(normal(6, 64), E2M1)
    assert (w[1:3].scale.dtype, w[1:3].block, w.T.axis) == (E8M0, 32, -2)


@pytest.mark.slow
def test_gradients_with_four_bit_weights():
    w, x = mx(normal(8, 64), E2M1), normal(64)

    def loss(x, w):
        return jnp.tanh(w @ x / 8).sum()

    got = jax.grad(lambda x: autoscale(loss)(x, w).to_array())(x)
    assert error(got, jax.grad(loss)(x, w.to_array())) < 0.05
    with pytest.raises(UnsupportedError, match="float4_e2m1fn"):
        jax.grad(lambda x: as_scaled(x, E2M1).to_array().sum())(x)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1, INT4, jnp.float8_e3m4, INT8])
def test_a_large_result_is_not_rounded_twice(dtype):
    x = np.round(normal(128, 256) * 32) / 32 + normal(128, 256, size=1e-5, seed=1)  # many lie near a tie
    got = jax.jit(autoscale(lambda zero, x: zero + x))(as_scaled(0.0, dtype), x)
    np.testing.assert_array_equal(meaning(got), rounded(x, dtype))


def test_a_pytree_is_scaled_leaf_by_leaf_and_comes_back():
    w, b = normal(4, 6, size=1e-20), normal(6, size=1e20)
    others = [np.arange(3), jax.random.key(0), "relu", 0.1, np.complex64([1j])]
    tree = {"layers": [w, w + w], "b": b, "gain": jnp.float32(3), "others": others, "none": None}
    held = as_scaled(tree, E4M3, axis=1)
    assert [x.scale.shape for x in (*held["layers"], held["b"], held["gain"])] == [(4, 1), (4, 1), (), ()]
    back = as_unscaled(held)
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    assert all(a is b for a, b in zip(back["others"], others))
    np.testing.assert_array_equal(back["layers"][0], rounded(w, E4M3, 1))
    np.testing.assert_array_equal(back["b"], rounded(b, E4M3))
    assert as_unscaled(held, jnp.bfloat16)["b"].dtype == jnp.bfloat16
    again = as_scaled(held, INT8, block=4)
    assert (again["b"].dtype, again["b"].block, again["gain"].block) == (INT8, 4, None)


def test_a_list_of_numbers_is_one_array():
    assert as_scaled([[1, 2.0], [3, 4]], F16).shape == (2, 2)
    assert all(map(is_scaled, as_scaled([jnp.ones(2), jnp.ones(2)], F16)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: as_scaled({"w": normal(2, 2)}, F16, axis=2), "from -2 to 1"),
        (lambda: as_scaled({"w": normal(2, 2)}, F16, block=0), "positive integer"),
        (lambda: as_scaled(normal(2), F16, scale_dtype=F16), "float32, float8_e8m0fnu"),
        (lambda: as_scaled("weights.npy", F16), "array of numbers"),
        (lambda: as_scaled(normal(2), F16).astype(jnp.int32), "int32; use one of"),
    ],
)
def test_mistakes_say_what_is_allowed(call, message):
    with pytest.raises(OutsizeError, match=message):
        call()


@pytest.mark.parametrize("dtype", [E5M2, INT8, E2M1])
def test_astype_narrows_the_data_and_keeps_the_layout(dtype):
    x = as_scaled(normal(4, 8) * np.float32([[1e-20], [1], [1e20], [3]]), F16, axis=1)
    got = x.astype(dtype)
    assert (got.dtype, got.scale.shape) == (dtype, (4, 1))
    np.testing.assert_array_equal(meaning(got), rounded(meaning(x), dtype, 1))


def test_astype_to_a_wider_dtype_is_exact_for_any_scale():
    x = ScaledArray(normal(4, 8).astype(E2M1), 0.3)
    for dtype in FORMATS:
        if dtype not in (INT4, INT8):
            assert x.astype(dtype).dtype == dtype and not measures(lambda x, dtype=dtype: x.astype(dtype), x)
            np.testing.assert_array_equal(meaning(x.astype(dtype)), meaning(x))
    assert mx(normal(64), E4M3).astype(E2M1).scale.dtype == E8M0
