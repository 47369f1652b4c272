"""Users' operations that read and write their own boxes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from tests.disk.support import BUDGET, LARGE, assert_close, disk, in_memory, is_lazy, normal, values


def bands(op, x):
    rows = op.budget // (8 * x.shape[1] * x.dtype.itemsize)
    return [slice(first, first + rows) for first in range(0, len(x), rows)]


@dataclasses.dataclass(frozen=True)
class WeightedTotals(oz.CustomOp):
    """``scale * cumsum(x * w)`` down the rows, and the row of each column's maximum."""

    scale: float = 1.0

    def output_type(self, x, w):
        return {"totals": x, "peak": jax.ShapeDtypeStruct(w.shape, np.int32)}

    def memory(self, x, w):
        return 8 * w.size * w.dtype.itemsize

    def forward(self, out, x, w):
        carry, best = 0, np.full(w.shape, -np.inf)
        for band in bands(self, x):
            block = x[band]
            out["totals"][band] = totals = carry + np.cumsum(self.scale * block * w[:], 0)
            out["peak"][:] = np.where(block.max(0) > best, band.start + block.argmax(0), out["peak"][:])
            carry, best = totals[-1], np.maximum(best, block.max(0))

    def backward(self, d_inputs, d_out, x, w):
        (d_x, d_w), carry = d_inputs, 0
        for band in reversed(bands(self, x)):
            later = carry + np.cumsum(self.scale * d_out["totals"][band][::-1], 0)[::-1]
            carry = later[0]
            if d_x is not None:
                d_x[band] = later * w[:]
            if d_w is not None:
                d_w[:] += (later * x[band]).sum(0)


def reference(x, w, scale=0.5):
    return {"totals": jnp.cumsum(scale * x * w, 0), "peak": jnp.argmax(x, 0)}


totals = oz.make_op(WeightedTotals, scale=0.5)


def with_gradients(f, argnums=(0, 1)):
    def loss(x, w):
        out = f(2 * x, w)
        return (out["totals"] ** 2).mean(), out

    return jax.value_and_grad(loss, argnums, has_aux=True)


def made(forward, output=lambda self, x: x, needs=0, **methods):
    methods |= {"output_type": output, "memory": lambda self, x: needs, "forward": forward}
    return oz.make_op(type("Mine", (oz.CustomOp,), methods))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("door", [lambda f: f, jax.jit, oz.jit], ids=["eager", "jax.jit", "oz.jit"])
def test_values_and_gradients_on_disk(door, scratch, plans):
    x, w = disk(LARGE), jnp.asarray(normal(24))
    got = door(with_gradients(totals))(x, w)
    assert_close(got, in_memory(with_gradients(reference), x, w), 1e-4)
    assert isinstance(got[1][0], oz.DiskArray) and isinstance(got[0][1]["totals"], oz.DiskArray)
    assert plans and all(plan.peak_memory <= BUDGET for plan in plans)


@pytest.mark.parametrize("door", [lambda f: f, jax.jit, oz.jit], ids=["eager", "jax.jit", "oz.jit"])
def test_values_and_gradients_in_memory_with_the_mode_off(door):
    x, w = normal((50, 3)), normal(3)
    assert_close(door(totals)(x, w), reference(x, w))
    assert_close(door(with_gradients(totals))(x, w), with_gradients(reference)(x, w))


def test_with_jit_disabled():
    x, w = normal((50, 3)), normal(3)
    with jax.disable_jit():
        assert_close(totals(x, w), reference(x, w))
        assert_close(oz.jit(totals, budget=BUDGET)(x, w), reference(x, w))
        assert_close(oz.jit(jnp.std, budget=BUDGET)(disk(LARGE)), normal(LARGE).std())
        assert_close(with_gradients(totals)(x, w), with_gradients(reference)(x, w))


def test_the_plan_names_it_and_an_unwanted_gradient_is_not_written():
    x, w = disk(LARGE), normal(24)
    once = oz.jit(lambda x, w: totals(x, w)["totals"], budget=BUDGET)
    plan, profile = once.explain(x, w), once.profile(x, w)
    assert "WeightedTotals.forward" in str(plan)
    assert plan.bytes_read == plan.bytes_written == profile.bytes_read == profile.bytes_written == x.nbytes
    both, one = (oz.jit(with_gradients(totals, i), budget=BUDGET) for i in [(0, 1), 1])
    assert one.explain(x, w).bytes_written <= both.explain(x, w).bytes_written - x.nbytes
    assert_close(one(x, w), in_memory(with_gradients(reference, 1), x, w), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 3001])
def test_in_loops_branches_and_vmap(rows):
    def program(op):
        def f(x, ws):
            mapped = jax.vmap(lambda w: op(x, w)["totals"], 1)(ws.T).sum(0)
            looped = jax.lax.scan(lambda x, w: (op(x, w)["totals"] / rows, None), x, ws)[0]
            chosen = jax.lax.cond(ws[0, 0] > 0, lambda: op(x, ws[0])["totals"], lambda: x)
            return ((mapped + looped + chosen) ** 2).mean()

        return jax.value_and_grad(f, 1)

    x, ws = disk((rows, 24)), normal((2, 24))
    expected = in_memory(program(reference), x, ws)
    assert_close(oz.jit(program(totals), budget=BUDGET)(x, ws), expected, 1e-4)
    assert_close(in_memory(program(totals), x, ws), expected, 1e-4)


def test_files_of_any_layout_and_results_to_a_file(tmp_path):
    x, w = normal(LARGE), normal(24)
    oz.save(tmp_path / "x.zarr", x, chunks=(100, 24))
    np.save(tmp_path / "wide.npy", np.asfortranarray(x, np.float64))
    for name in "x.zarr", "wide.npy":
        path = tmp_path / f"{name}.out.npy"
        oz.jit(lambda x: totals(x, w)["totals"], budget="4MiB", out_spaces=path)(oz.open(tmp_path / name))
        assert_close(np.load(path), reference(x, w)["totals"], 1e-4)


def test_declared_memory_is_granted_or_refused_before_any_work():
    granted = []
    op = made(lambda self, out, x: granted.append(self.budget), needs=200_000)
    x = disk(LARGE)
    assert 200_000 < oz.jit(op, budget=BUDGET).explain(x).peak_memory <= BUDGET
    for f in op, lambda x: jax.lax.fori_loop(0, 2, lambda _, row: op(row), x[:1]):
        with pytest.raises(oz.BudgetError, match=r"Mine.*A budget of .* would do"):
            oz.jit(f, budget="128KiB")(x)
    assert not granted
    oz.jit(op, budget=BUDGET)(x)
    assert 200_000 <= granted[0] < BUDGET


def test_a_box_beyond_the_budget_is_refused(scratch):
    x = disk(LARGE)
    with pytest.raises(oz.BudgetError, match="smaller boxes"):
        made(lambda self, out, x: out.__setitem__(..., x))(x).block_until_ready()
    assert len(scratch()) == 1


@pytest.mark.parametrize("seed", range(4))
def test_boxes_behave_as_slices_of_numpy_arrays(seed, monkeypatch):
    shape = 9, 8, 7

    def scribble(out, x):
        rng = np.random.default_rng(seed)

        def part(n):
            first = int(rng.integers(-n, n))
            return [first, slice(first, first + 3), slice(first, None), slice(None, first)][rng.integers(4)]

        for turn in range(6 + 30 * seed):
            key = tuple(map(part, shape))
            key = [key, key, key[:2], (key[0], ..., key[2])][turn % 4]
            if turn % 3:
                out[key] += x[key]
            else:
                out[key] = turn

    x, expected = normal(shape), np.zeros(shape, np.float32)
    scribble(expected, x)
    # What a result's memory held before must never show.
    monkeypatch.setattr("outsize.storage.boxes.aligned_empty", lambda shape, dtype: np.full(shape, 7, dtype))
    op = made(lambda self, out, x: scribble(out, x))
    np.testing.assert_array_equal(op(x), expected)
    np.testing.assert_array_equal(op(oz.DiskArray.from_numpy(x)), expected)


def test_scalars_empty_arrays_and_narrow_floats():
    def total(self, out, x):
        out[()] = x[...].astype(np.float64).sum()

    op = made(total, lambda self, x: jax.ShapeDtypeStruct((), x.dtype))
    assert op(np.ones((0, 3), np.float32)) == 0 and op(2.5) == 2.5
    assert op(oz.DiskArray.from_numpy(np.ones(512, jnp.bfloat16))) == jnp.bfloat16(512)
    assert made(lambda self, out, x: out.__setitem__(..., 1))(np.ones((0, 3))).shape == (0, 3)


def test_the_cotangent_of_an_unused_result_reads_as_zeros():
    def forward(self, out, x):
        out[0][:], out[1][:] = x[:], 2 * x[:]

    def backward(self, d_inputs, d_out, x):
        d_inputs[0][:] = d_out[0][:] + 2 * d_out[1][:]

    op = made(forward, lambda self, x: (x, x), backward=backward)
    assert jax.grad(lambda x: op(x)[1].sum())(np.ones(2)).tolist() == [2, 2]


def test_a_lazy_result_keeps_its_options_and_is_not_computed_again_and_again(scratch):
    calls = []

    def forward(self, out, x):
        calls.append(1)
        out[:] = x[:] * self.table

    table = np.array([1, 2], np.float32)
    op = made(forward, __init__=lambda self, table: setattr(self, "table", table))
    y = op(oz.DiskArray.from_numpy([3.0, 4.0]), table=table)
    table[:] = 0
    assert is_lazy(y) and [float(y.sum()) for _ in range(4)] == [11] * 4
    assert len(calls) == 2 and values(y).tolist() == [3, 8]


def test_integer_results_need_no_backward():
    order = made(
        lambda self, out, x: out.__setitem__(..., np.argsort(x)),
        lambda self, x: jax.ShapeDtypeStruct(x.shape, int),
    )
    x = jnp.array([3.0, 1.0, 2.0])
    assert jax.grad(lambda x: x[order(x)[0]])(x).tolist() == [0, 1, 0]


def test_missing_derivatives_are_named():
    x = jnp.ones((2, 3))
    with pytest.raises(oz.UnsupportedError, match="Mine has no gradient"):
        jax.grad(lambda x: made(lambda self, out, x: None)(x).sum())(x)
    with pytest.raises(oz.UnsupportedError, match="first derivatives only"):
        jax.hessian(lambda w: (totals(x, w)["totals"] ** 2).sum())(x[0])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda out, x: x[:], "returned a ndarray"),
        (lambda out, x: x.__setitem__(0, 1), "read-only"),
        (lambda out, x: x[::2], "no step"),
        (lambda out, x: x[[0, 1]], "integers and slices"),
        (lambda out, x: x[True], "integers and slices"),
        (lambda out, x: x[None], "integers and slices"),
        (lambda out, x: x[..., ...], "integers and slices"),
        (lambda out, x: x[3], "outside"),
        (lambda out, x: x[0, 0], "too many axes"),
        (lambda out, x: out.__setitem__(slice(2, 4), x[:2]), r"shape \(1,\).*shape \(2,\)"),
        (lambda out, x: out.__setitem__(0, 0.5), "holds int8, and was given float64"),
        (lambda out, x: out.__setitem__(0, 200), "from 200 to 200"),
    ],
)
def test_a_wrong_use_of_boxes_is_an_error(forward, message):
    with pytest.raises(oz.OutsizeError, match=message):
        made(lambda self, out, x: forward(out, x))(np.ones(3, np.int8))


def test_wrong_declarations_are_errors():
    def idle(self, out, x):
        pass

    with pytest.raises(oz.OutsizeError, match=r"Mine\.output_type returned \(3,\)"):
        made(idle, lambda self, x: x.shape)(np.ones(3))
    with pytest.raises(oz.OutsizeError, match=r"Mine\.memory returned '1MB'"):
        made(idle, needs="1MB")(np.ones(3))
    with pytest.raises(TypeError, match="key_data"):
        made(idle)(jax.random.key(0))
    with pytest.raises(TypeError, match=r"'scale'.*as an input"):
        totals(np.ones((2, 2)), np.ones(2), scale=jnp.ones(()))
    with pytest.raises(TypeError, match="forward and memory and output_type"):
        oz.make_op(oz.CustomOp)
