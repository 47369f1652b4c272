"""Fourier transforms and convolutions that no tile can hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.signal
from jax.scipy import signal

import outsize as oz
from tests.engine.helpers import assert_same, check, is_tiled, normal, on_disk, slow

BUDGET = "128KiB"
KINDS = ["fft", "ifft", "rfft", "irfft", "fft of reals", "ifft of reals"]
LENGTHS = {
    "a power of two": 2**14,
    "odd": 3**5 * 55,
    "twice an odd number": 2 * 3**8,
    "two primes": 113 * 127,
    "a prime": 10_007,
    "twice a prime": 2 * 5003,
}


def complex_normal(*shape):
    return normal(*shape) + 1j * normal(*shape, seed=1)


def described(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def errors(kind, length, budget, dtype=np.float32):
    """Return the relative errors out of core and in memory, against SciPy in higher precision."""
    name, size = kind.split()[0], length // 2 + 1 if kind == "irfft" else length
    x = normal(size).astype(dtype)
    x = x if kind == "rfft" or "reals" in kind else x + 1j * normal(size, seed=1).astype(dtype)
    exact = getattr(scipy.fft, name)(x.astype(np.result_type(x, np.longdouble)), length)
    jitted = oz.jit(lambda x: getattr(jnp.fft, name)(x, length), budget=budget)
    found, in_memory = np.asarray(jitted(on_disk(x))), np.asarray(getattr(jnp.fft, name)(x, length))
    assert is_tiled(jitted.explain(on_disk(x))) and found.dtype == in_memory.dtype
    return [np.linalg.norm(y - exact) / np.linalg.norm(exact) for y in (found, in_memory)]


QUICK = [("rfft", "odd"), ("irfft", "a power of two"), ("ifft", "a prime")]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "length"), [(k, n) if (k, n) in QUICK else slow(k, n) for k in KINDS for n in LENGTHS]
)
def test_a_long_transform_is_about_as_accurate_as_in_memory(kind, length):
    ours, theirs = errors(kind, LENGTHS[length], BUDGET)
    assert ours < 3 * theirs


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "length"), [("rfft", 12_000), ("irfft", 12_000), ("fft", 10_007)])
def test_double_precision_is_kept(kind, length):
    with jax.enable_x64(True):
        ours, theirs = errors(kind, length, BUDGET, np.float64)
    assert ours < 3 * theirs < 1e-14


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fft", "rfft", "irfft"])
def test_rows_that_are_still_too_long_are_folded_again(kind):
    ours, theirs = errors(kind, 2**18, "48KiB")
    assert ours < 3 * theirs


@pytest.mark.slow
@pytest.mark.parametrize("length", [2**14, 2 * 5003])
def test_an_inverse_real_transform_ignores_what_a_real_signal_cannot_have(length):
    x = complex_normal(length // 2 + 1)
    x.imag[[0, -1]] = 1e12
    assert_same(np.asarray(oz.jit(jnp.fft.irfft, budget=BUDGET)(on_disk(x))), scipy.fft.irfft(x), 1e-5)


def power(f):
    return jax.grad(lambda x: (jnp.abs(f(x)) ** 2 * jnp.cos(jnp.arange(f(x).shape[-1]))).sum())


PROGRAMS = {
    "fft2": (jnp.fft.fft2, (150, 131)),
    "rfftn": (jnp.fft.rfftn, (30, 33, 35)),
    "irfftn": (lambda x: jnp.fft.irfftn(x + 1j * x[::-1]), (30, 33, 18)),
    "four axes": (jnp.fft.ifftn, (6, 20, 21, 22)),
    "two long axes": (lambda x: jnp.fft.rfft2(x).sum(0), (3000, 200)),
    "first axis": (lambda x: jnp.fft.fft(x, axis=0), (9000, 3)),
    "middle axis": (lambda x: jnp.fft.irfft(x, 9001, axis=1), (2, 4501, 3)),
    "integers": (lambda x: jnp.fft.rfft((100 * x).astype(jnp.int16)), (20_000,)),
    "padded": (lambda x: jnp.fft.rfft(x, 2**15, norm="ortho"), (20_000,)),
    "dctn": (jax.scipy.fft.dctn, (150, 131)),
    "idct": (jax.scipy.fft.idct, (20_000,)),
    "vmap": (jax.vmap(jnp.fft.rfft, 1), (20_000, 3)),
    "vmap of a prime": (jax.vmap(jnp.fft.fft), (2, 10_007)),
    "gradient": (power(jnp.fft.rfft), (20_000,)),
    "gradient of an inverse": (power(jnp.fft.irfft), (10_001,)),
    "gradient of two axes": (power(jnp.fft.rfft2), (150, 131)),
    "in a loop": (lambda x: jax.lax.map(lambda row: jnp.abs(jnp.fft.rfft(row)), x), (2, 20_000)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name in ("rfftn", "vmap") else slow(name) for name in PROGRAMS])
def test_programs_agree_with_jax(name):
    f, shape = PROGRAMS[name]
    check(f, normal(*shape), budget=BUDGET, tolerance=1e-5)


@pytest.mark.slow
def test_a_chunked_file_and_an_array_in_memory_can_be_folded(tmp_path):
    x = complex_normal(2**18 + 1)
    oz.save(tmp_path / "x.zarr", {"x": x}, chunks=(1000,))
    for operand in (oz.open(tmp_path / "x.zarr", "x"), x):
        assert_same(np.asarray(oz.jit(jnp.fft.irfft, budget="2MiB")(operand)), scipy.fft.irfft(x), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (jnp.fft.rfft, described(2**27)),
        slow(jnp.fft.fft, described(2**27, dtype="complex64")),
        slow(jnp.fft.irfft, described(2**26 + 1, dtype="complex64")),
    ],
)
def test_a_long_transform_takes_three_passes(f, x):
    plan, nbytes = oz.jit(f, budget="128MiB").explain(x), x.size * x.dtype.itemsize
    assert max(plan.bytes_read, plan.bytes_written) < 3.05 * nbytes


def test_two_axes_take_two_passes():
    assert len(oz.jit(jnp.fft.fft2, budget="128MiB").explain(described(20_000, 20_000)).passes) == 2


CONVOLUTIONS = [
    ((30_011,), (101,), "same"),
    slow((17,), (30_011,), "full"),
    slow((300, 211), (5, 8), "valid"),
    slow((9001,), (7007,), "full"),
]


@pytest.mark.slow
@pytest.mark.parametrize("make", [normal, slow(complex_normal)])
@pytest.mark.parametrize(("first", "second", "mode"), CONVOLUTIONS)
def test_convolutions_agree_with_scipy(first, second, mode, make):
    x, y = make(*first), make(*second)[::-1]
    found = oz.jit(lambda x, y: signal.fftconvolve(x, y, mode), budget=BUDGET)(*on_disk((x, y)))
    assert_same(np.asarray(found), scipy.signal.convolve(x, y, mode, "direct"), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x, taps: jax.vmap(lambda row: signal.fftconvolve(row, taps[0], "same"))(x),
        lambda x, taps: jax.vmap(lambda row: signal.fftconvolve(x[0], row))(taps),
        lambda x, taps: signal.fftconvolve(x.T, taps.T, axes=0),
    ],
)
def test_a_short_filter_needs_no_scratch_under_vmap(f):
    assert not check(f, normal(2, 30_011), normal(2, 21, seed=1), budget=BUDGET).scratch_bytes


@pytest.mark.parametrize("length", [2**30, 2**30 - 1])
def test_a_short_filter_takes_two_reads_at_any_length(length):
    plan = oz.jit(lambda x: signal.fftconvolve(x, jnp.ones(99)), budget="256MiB").explain(described(length))
    assert plan.bytes_read < 2.1 * 4 * length and not plan.scratch_bytes


@pytest.mark.slow
def test_a_convolution_has_gradients():
    f = jax.grad(lambda x, taps: jnp.sin(signal.fftconvolve(x, taps, "same")).sum(), (0, 1))
    check(f, normal(12_001), normal(9, seed=1), budget=BUDGET)


@pytest.mark.slow
def test_a_circular_convolution_still_wraps_around():
    def circular(x, taps):
        return jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(taps, len(x)))

    check(circular, normal(20_000), normal(9, seed=1), budget=BUDGET)


@pytest.mark.slow
def test_a_nan_spoils_its_own_signal_whole_as_in_jax():
    x = normal(2, 30_011)
    x[1, 77] = np.nan
    check(jax.vmap(lambda row: signal.fftconvolve(row, jnp.ones(5))), x, budget=BUDGET)
