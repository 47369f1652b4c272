"""A lazy array against NumPy's, expression by expression."""

import pickle

import jax
import numpy as np
import pytest
import xarray as xr

import outsize as oz
from outsize.labelled.array import ChunkedArray

from .helpers import assert_same_values, quietly


def arrays():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((7, 5, 6))
    gaps = np.where(rng.random(x.shape) < 0.3, np.nan, x).astype(np.float32)
    gaps[:, 0, 0] = np.nan
    when = np.datetime64("2000-01-01", "ns") + rng.integers(0, 10**17, x.shape).astype("m8[ns]")
    when[rng.random(x.shape) < 0.2] = np.datetime64("NaT", "ns")
    return {
        "x": x,
        "g": gaps,
        "i": rng.integers(-9, 9, x.shape, np.int16),
        "u": rng.integers(0, 255, x.shape, np.uint8),
        "big": rng.integers(-(2**62), 2**62, x.shape),
        "b": x > 0,
        "z": x + 1j * x[::-1],
        "h": x.astype(np.float16),
        "when": when,
        "k": rng.integers(-5, 5, (3, 4)),
    }


def lazily(array):
    return xr.Variable([*"abc"][: array.ndim], array).chunk(chunked_array_type="outsize").data


EXPRESSIONS = """
g + 1.5; g * np.float64(2); i + u; i / 3; i // (i + 1); i % (i + 1); x // 0.3; x % 0.3; big + 1; big * big
i ** 2; u < 300; u > -1; i == 2**70; b + b; b * 2.5; ~b; -i; abs(z); z * z; z / (z + 1); z < 0; h * h; 2 ** x
g ** 0.5; np.floor(np.round(x, 1) / 0.1); np.sqrt(i); np.exp(u); np.hypot(g, x); np.fmax(g, 0)
np.minimum(g, x); np.sign(g); np.divmod(i, 4); np.modf(x); np.frexp(g); np.left_shift(i, 3); np.gcd(i, u)
np.add(i, u, dtype=np.float32); np.multiply.outer(x[0, 0], i[0]); np.maximum.reduce(x)
np.add.accumulate(i, axis=1); np.nextafter(x, 9); x.astype(np.int32); z.astype(np.complex64); g.astype(bool)
big.astype(np.float32); z.real; z.imag; x.imag; z.conj(); when - when[0]; when + np.timedelta64(1, "D")
when > when[::-1]; np.isnat(when); when.astype("M8[D]"); (when - when[0]) / np.timedelta64(1, "h")
when.max(0); np.nanmin(when, 1); (when - when[0]).sum(0); np.where(b, when, np.datetime64("NaT", "ns"))
np.concatenate([when, when.astype("M8[s]")]); when[::-2, [3, 1]]; np.where(b, i, 0.5); np.where(i, g, 1)
np.clip(g, -1, 1); i.clip(0); np.clip(u, -5, 300); np.round(g); i.round(-1); np.isin(i, [1, 2, 3])
np.isclose(x, g); np.nan_to_num(g, nan=7); np.digitize(x, [-1, 0, 1]); np.angle(z)
np.interp(x, [-1, 0, 2], [5, 1, 4]); i.sum(); u.sum(0); b.sum((0, 2)); h.sum(1); g.sum(-1, keepdims=True)
np.nansum(g, 0); i.prod(1); np.nanprod(g, 2); i.mean(0); h.mean(); g.mean(1, np.float64); np.nanmean(g, 0)
z.mean(0); i.var(0); x.std((1, 2), ddof=1); np.nanvar(g, 0, ddof=2); np.nanstd(g, 0); z.var(1); g.max(0)
np.nanmax(g, 0); np.nanmin(i, 1); b.max(0); b.all(1); i.any(0); np.count_nonzero(i, 0); x[:0].sum(0)
x[:0].all(0); x.sum(()); x.argmax(); g.argmin(0); np.nanargmax(g[:, 1:], 0); b.argmax(1, keepdims=True)
u.cumsum(0); np.nancumsum(g, 1); b.cumsum(); np.nancumprod(g, 2); np.median(i, 0); np.median(g, (0, 2))
np.nanmedian(g, 0); np.percentile(u, 30); np.nanquantile(g[:, ::-1], [0.1, 0.9], 0)
np.quantile(g, 0.3, 1, keepdims=True); np.quantile(i, [0.3], 2, method="nearest")
np.nanquantile(g, 0.3, 0, method="hazen"); np.gradient(g, axis=0); np.gradient(i)
np.gradient(x, 0.5, edge_order=2); np.gradient(x, np.arange(5.0) ** 2, axis=1, edge_order=2)
np.gradient(g[:2], [1, 4], axis=0); x[2]; x[-1, ::-2, None]; x[..., 1:1]; x[5:1:-1][::2]; x[[4, 0, 0]]
x[:, [[1, 2], [0, -1]]]; x[1, :, [2, 3]]; x[:, 1, [2, 3]]; x[[1, 2], None, [0, 4]]; x[[1, 2], ..., [[3], [4]]]
x[:, [1, 2], ..., [3, 4]]; x[b]; x[:, b[0]]; x[k]; x[:, k, k]; x[k[0], :, 2]; x[[6, 5, 3, 2, 1]][[0, 4, 1]]
x[np.array([], int)]; x[np.uint8([6, 1])]; x[1, 2, 3]; x.T; x.transpose(1, 2, 0); np.moveaxis(x, 0, -1)
x[:, :1].squeeze(); np.expand_dims(x, (0, 2)); x.reshape(5, -1); np.reshape(x, (6, 35), "F"); x.ravel()
np.broadcast_to(x[0], (2, 5, 6))[1]; np.flip(x, (0, 2)); np.roll(x, 2, 1); np.repeat(x, 2, 1)
np.take(x, [9, -9], 0, mode="wrap"); np.delete(x, [1, 2], 2); np.stack([i, u, b, i], 2)
np.concatenate([x, g[:2], i]); np.concatenate([x, g], None); np.zeros_like(i)
np.full_like(g, 3, shape=(2, 2)); np.pad(i, 2)
np.pad(g, [(0, 1), (2, 0), (1, 1)], constant_values=[(1, 2)] * 3); np.pad(x, 9, "reflect")
np.pad(x, (1, 2), "wrap"); np.pad(x, 1, "mean", stat_length=2); np.pad(x, 2, "linear_ramp", end_values=4)
windows(x, 3, 0); windows(g, 5, 0).sum(-1); np.nanmax(windows(g, (2, 3), (0, 2)), (-1, -2))
windows(x, 4, 2).std(-1); windows(i, 3, 1).sum((1, 3)); windows(b, 2, 0).any(-1)
np.median(windows(x, 3, 0), -1); np.einsum("abc,abd->cd", x, i); np.tensordot(g[:, 1:], u[:, 1:], (0, 0))
x @ x[0].T; np.dot(i, u[0].T); np.sort(g, 0); np.argsort(x, 1); np.diff(i, 2); np.fft.rfft(i, axis=0)
np.fft.fft2(g[:, 1:]); np.linalg.norm(i, axis=1); np.cross(x[..., :3], x[..., 3:]); np.tile(u, 2)
np.trapezoid(i, axis=0); np.take_along_axis(x, np.argsort(x, 0), 0); np.average(x, 0, np.arange(7))
np.ptp(u, 1); np.unwrap(x * 9); np.searchsorted(np.arange(-3, 3), x); np.cov(x[0]); np.hstack([i, x])
np.split(x, 2, 2); np.linalg.solve(x[:, :, :5], x[:, :, 5:]); np.histogram(x, [-1, 0, 1, 2])
"""


@pytest.mark.sampled(40)
@pytest.mark.parametrize("text", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_an_expression_stays_lazy_and_gives_what_numpy_gives(text):
    names = {"np": np, "windows": np.lib.stride_tricks.sliding_window_view}
    want = quietly(eval, text, names | arrays())
    got = eval(text, names | {name: lazily(x) for name, x in arrays().items()})
    for found, expected in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert isinstance(found, ChunkedArray)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_same_values(pickle.loads(pickle.dumps(found)), expected)
    assert not jax.config.jax_enable_x64


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "text",
    [
        "x[1] = 5",
        "x[::-2, 1:3] = g[0, 0]",
        "x[b] = 0",
        "x[[1, 3], :, [0, 5]] = i[:2, :, 0]",
        "x[...] = u",
        "x += g",
        "np.sqrt(u, out=x)",
    ],
)
def test_assignment_changes_that_array_alone(text):
    want, got = arrays(), {name: lazily(x) for name, x in arrays().items()}
    before = got["x"].copy()
    for names in (want, got):
        exec(text, {"np": np}, names)
    assert_same_values(got["x"], want["x"])
    assert_same_values(before, arrays()["x"])


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("x[7]", IndexError),
        ("x[:, [0, -6]]", IndexError),
        ("x[k * 3]", IndexError),
        ("x[0, 0, 0, 0]", IndexError),
        ("x[[0.5]]", IndexError),
        ("x + x[..., :2]", ValueError),
        ("u + 300", OverflowError),
        ("b - b", TypeError),
        ("i ** i", ValueError),
        ("x[:0].max(0)", ValueError),
        ("np.nanargmax(g, 0)", ValueError),
        ("np.concatenate([x, x.T])", ValueError),
        ("np.quantile(x, 2)", ValueError),
        ("np.add(i, 0.5, out=i)", TypeError),
    ],
)
def test_what_numpy_refuses_is_refused(text, error):
    for names in (arrays(), {name: lazily(x) for name, x in arrays().items()}):
        with pytest.raises(error):
            np.asarray(eval(text, {"np": np}, names))


def test_a_function_without_a_lazy_form_loads_only_what_fits():
    values = np.arange(100_000) % 7
    np.testing.assert_array_equal(np.unique(lazily(values)), np.arange(7))
    with oz.memory_budget("256KiB"), pytest.raises(oz.UnsupportedError, match=r"unique needs.*compute\(\)"):
        np.unique(lazily(values))


def test_later_changes_to_a_numpy_array_do_not_show():
    values = np.ones(20_000)
    total = lazily(values).sum()
    values[:] = 0
    assert float(total) == 20_000


def test_a_loop_may_be_deeper_than_the_stack():
    x = lazily(np.zeros(3, np.int32))
    for _ in range(1200):
        x = x + 1
    assert x.compute().tolist() == [1200] * 3


def test_a_long_lane_has_its_quantiles_selected():
    values = np.random.default_rng(0).standard_normal(200_000).astype(np.float32)
    values[::7] = np.nan
    with oz.memory_budget("512KiB"):
        assert_same_values(np.nanmedian(lazily(values)), np.nanmedian(values))
