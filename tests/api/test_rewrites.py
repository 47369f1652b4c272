"""The rewrites together with the engine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import outsize as oz
from outsize.extend import register_tiling_rule
from tests.engine.helpers import assert_same, check, normal, on_disk

X, W = normal(6000, 16), normal(16, seed=1)
KEPT = X[X[:, 0] > 0.5]


def kept(x):
    return oz.compress(x[:, 0] > 0.5, x)


def test_a_filter_and_reductions_are_one_pass_that_writes_nothing():
    f = oz.jit(oz.dynamic(lambda x: (kept(x).mean(0), kept(x).max())), budget="64KiB")
    assert_same(f(on_disk(X)), (KEPT.mean(0), KEPT.max()))
    plan = f.explain(on_disk(X))
    assert (len(plan.passes), plan.bytes_read, plan.bytes_written) == (1, X.nbytes, 0)


@pytest.mark.slow
def test_a_large_filtered_result_has_its_true_length():
    for got in (oz.jit(oz.dynamic(kept), budget="64KiB")(on_disk(X)), oz.dynamic(kept)(on_disk(X))):
        assert isinstance(got, oz.DiskArray)
        assert_same(got, KEPT, 0)
        assert_same(np.load(got.filename), KEPT, 0)


def test_selections_on_files_outside_dynamic():
    x = np.round(X[:, 0])
    assert_same(oz.compress(on_disk(x) > 0, on_disk(X)), X[x > 0])
    assert_same(oz.unique(on_disk(x)), np.unique(x))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "select",
    [lambda x: x[x[:, 0] > 0.5], lambda x: x[x > 2], lambda x: x[:, W > 0], lambda x: x[X[:, 0] > 9, 2:]],
)
def test_indexing_by_a_mask(select):
    with oz.memory_budget("128KiB"):
        got = select(on_disk(X))
    assert_same(got, select(X), 0)


def test_a_mask_of_the_wrong_length_is_refused():
    with pytest.raises(IndexError):
        on_disk(X)[np.ones(5, bool)]


def test_a_count_above_its_bound_is_an_error_under_jit():
    f = oz.jit(oz.dynamic(lambda x: oz.iota((x > 0).sum(), bound=10).sum()), budget="64KiB")
    with pytest.raises(Exception, match="bound"):
        f(on_disk(X))


def test_xmap_on_files():
    centre = oz.xmap(lambda row: row - lax.pmean(row, "i"), ["i", ...], ["i", ...])
    assert_same(centre(on_disk(X)), X - X.mean(0))
    assert_same(oz.jit(centre, budget="64KiB")(on_disk(X)), X - X.mean(0))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("suffix", [".safetensors", ".zarr"])
@pytest.mark.parametrize("options", [{}, {"axis": 1}, {"axis": 0, "block": 64}])
def test_scaled_arrays_stream_and_round_trip(options, suffix, tmp_path):
    want = oz.as_scaled(X * 1e-9, jnp.float8_e4m3fn, **options)
    with oz.memory_budget("256KiB"):
        streamed = oz.as_scaled(on_disk(X * 1e-9), jnp.float8_e4m3fn, **options)
    assert isinstance(streamed.data, oz.DiskArray)
    oz.save(tmp_path / f"one{suffix}", streamed)
    oz.save(tmp_path / f"tree{suffix}", {"a": {"x": streamed, "w": W}})
    tree = tmp_path / f"tree{suffix}"
    for got in (
        oz.open(tmp_path / f"one{suffix}"),
        oz.open(tree)["a"]["x"],
        oz.open(tree, "a")["x"],
        oz.open(tree, "a/x"),
    ):
        assert_same(got, want, 0)
        assert_same(np.asarray(got.to_array()), want.to_array(), 0)


def test_a_scaled_result_written_to_a_path_opens_scaled(tmp_path):
    path = tmp_path / "x.safetensors"
    oz.jit(lambda x: oz.as_scaled(x, jnp.int8, axis=1), budget="128KiB", out_spaces=path)(on_disk(X))
    assert_same(oz.open(path), oz.as_scaled(X, jnp.int8, axis=1), 0)


@pytest.mark.slow
def test_a_gradient_over_narrow_data_reads_it_once():
    x = oz.as_scaled(X, jnp.float8_e4m3fn)
    gradient = jax.grad(lambda w, x: jnp.logaddexp(0, x @ w).mean())
    f = oz.jit(oz.autoscale(gradient), budget="64KiB")
    assert_same(f(W, on_disk(x)).to_array(), gradient(W, x.to_array()), 0.1)
    assert f.explain(W, on_disk(x)).bytes_read == pytest.approx(X.size, rel=0.01)


@pytest.mark.slow
def test_jit_dynamic_autoscale_xmap_and_grad_compose():
    def loss(w, x):
        scores = oz.xmap(lambda row: jnp.tanh(row @ w), ["i", ...], ["i"])(x)
        return oz.dynamic(lambda s, x: jnp.mean(oz.compress(x[:, 0] > 0.5, s) ** 2))(scores, x)

    x = oz.as_scaled(X, jnp.float16)
    got = oz.jit(oz.autoscale(jax.grad(loss)), budget="128KiB")(W / 4, on_disk(x))
    rows = np.asarray(x.to_array())
    want = jax.grad(lambda w: jnp.mean(jnp.tanh(rows[rows[:, 0] > 0.5] @ w) ** 2))(W / 4)
    assert_same(got.to_array(), want, 0.01)


def primitive(name, function):
    made = Primitive(name)
    made.def_abstract_eval(
        lambda *xs: jax.core.ShapedArray((t := jax.eval_shape(function, *xs)).shape, t.dtype)
    )
    mlir.register_lowering(made, mlir.lower_fun(function, multiple_results=False))
    return made


def test_a_users_primitive_tiles_once_it_has_a_rule():
    weighted = primitive("weighted_squares", lambda x, w: (x * x).sum(0) * w)
    with pytest.raises(oz.UnsupportedError, match="weighted_squares"):
        oz.jit(weighted.bind, budget="32KiB")(on_disk(X), W)
    register_tiling_rule(weighted, "ij,j->j", combine="sum")
    assert check(weighted.bind, X, W, budget="32KiB").bytes_written == W.nbytes
    with pytest.raises(oz.OutsizeError, match="override=True"):
        register_tiling_rule(weighted, "ij,j->j")


def test_a_whole_letter_is_never_cut():
    normalised = primitive("normalised", lambda x: x / jnp.abs(x).sum(-1, keepdims=True))
    register_tiling_rule(normalised, "...i->...i", whole="i")
    check(lambda x: normalised.bind(x.T).T, X.T.copy(), budget="32KiB")


def test_subscripts_that_do_not_fit_are_an_error():
    doubled = primitive("doubled", lambda x: 2 * x)
    register_tiling_rule(doubled, "i->i")
    with pytest.raises(oz.OutsizeError, match="do not fit"):
        oz.jit(doubled.bind, budget="32KiB")(on_disk(X))
