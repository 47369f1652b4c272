"""Users' own block operations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from tests.disk.support import assert_close, disk, in_memory, normal

BUDGET = 2**17  # which gives matrices blocks of 32 x 32


@pytest.fixture(autouse=True)
def budget():
    with oz.memory_budget(BUDGET):
        yield


@dataclasses.dataclass(frozen=True)
class Product(oz.BlockParallelOp):
    scale: float = 1.0

    def output_shape(self, a, b):
        return a

    def index_map(self, out_idx):
        return [(out_idx, out_idx)]

    def forward_block(self, a, b):
        return self.scale * a * b


class Matmul(oz.BlockParallelOp):
    def output_shape(self, a, b):
        return a[0], b[1]

    def index_map(self, out_idx):
        i, j = out_idx
        return [((i, k), (k, j)) for k in range(self.grids[0][1])]

    def forward_block(self, a, b):
        return a @ b

    def backward_block(self, d_out_block, a, b):
        return d_out_block @ b.T, a.T @ d_out_block


class SoftMaximum(oz.BlockParallelOp):
    """Its `combine` is not a sum, and uses the constructor's argument."""

    def __init__(self, heat):
        self.heat = heat

    def output_shape(self, a):
        return a[:1]

    def index_map(self, out_idx):
        return [((*out_idx, k),) for k in reversed(range(self.grids[0][1]))]

    def forward_block(self, a):
        return jax.nn.logsumexp(a / self.heat, 1) * self.heat

    def combine(self, acc, partial):
        return jnp.logaddexp(acc / self.heat, partial / self.heat) * self.heat


def with_gradients(f):
    return jax.value_and_grad(lambda *inputs: jnp.sin(f(*inputs)).sum(), (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("door", [lambda f: f, jax.jit, oz.jit], ids=["eager", "jax.jit", "oz.jit"])
def test_ragged_product(door):
    a, b = disk((200, 170)), disk((200, 170), 1)
    got = door(with_gradients(oz.make_op(Product, scale=3.0)))(a, b)
    assert_close(got, in_memory(with_gradients(lambda a, b: 3.0 * a * b), a, b), 1e-4)
    assert all(isinstance(gradient, oz.DiskArray) for gradient in got[1])


@pytest.mark.slow
def test_ragged_matmul(plans):
    a, b = disk((150, 70)), disk((70, 64), 1)
    got = jax.jit(with_gradients(oz.make_op(Matmul)))(a, b)
    assert_close(got, in_memory(with_gradients(jnp.dot), a, b), 1e-4)
    assert plans[0].peak_memory <= BUDGET


@pytest.mark.slow
def test_any_combine_and_traced_arguments_are_differentiated():
    a, op = disk((64, 100)), oz.make_op(SoftMaximum)
    expected = in_memory(with_gradients(lambda a, heat: jax.nn.logsumexp(a / heat, 1) * heat), a, 2.0)
    assert_close(with_gradients(lambda a, heat: op(a, heat=heat))(a, 2.0), expected, 1e-4)


def test_parts_are_combined_in_order_and_may_be_none():
    class Digits(oz.BlockParallelOp):
        def output_shape(self, a):
            return (a[0],)

        def index_map(self, out_idx):
            return [((*out_idx, k),) for k in [[], [0, 2, 1, 2], [2, 0]][out_idx[0]]]

        def forward_block(self, a):
            return a[:, 0]

        def combine(self, acc, partial):
            return 10 * acc + partial

    columns = np.broadcast_to(np.arange(70) // 32 + 1, (96, 70))
    assert oz.make_op(Digits)(columns)[::32].tolist() == [0, 1323, 31]


def test_narrow_floats_are_summed_in_float32():
    class Weighted(Product):
        def output_shape(self, a, w):
            return ()

        def index_map(self, out_idx):
            return [((k,), ()) for k in range(self.grids[0][0])]

        def forward_block(self, a, w):
            return (self.scale * a * w).sum()

    def total(a, w, scale):
        return oz.make_op(Weighted)(a, w, scale=scale)

    count, one = 2**19, jnp.ones((), jnp.bfloat16)  # 512 blocks, and bfloat16 counts to 256
    with jax.core.eval_context():
        got = jax.jit(jax.value_and_grad(total, (1, 2)))(jnp.ones(count, one.dtype), one, one)
    assert [(float(x), x.dtype) for x in jax.tree.leaves(got)] == [(count, one.dtype)] * 3


def test_a_narrow_matmul_on_disk():
    a, b = (np.round(normal(shape)).astype(jnp.bfloat16) for shape in [(32, 64), (64, 32)])
    got = oz.make_op(Matmul)(oz.DiskArray.from_numpy(a), b)
    assert isinstance(got, oz.DiskArray) and got.dtype == a.dtype
    np.testing.assert_array_equal(np.asarray(got, np.float64), a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_a_wider_combine_is_not_cut_down(dtype):
    class Counting(Matmul):
        def combine(self, acc, partial):
            return acc.astype(np.int32) + partial

    with pytest.raises(oz.OutsizeError, match=r"Counting\.combine returned int32"):
        jax.eval_shape(oz.make_op(Counting), np.ones((32, 64), dtype), np.ones((64, 32), dtype))


def test_an_axis_beyond_int32_needs_x64():
    op, x = oz.make_op(Product), jax.ShapeDtypeStruct((2**31 + 1,), np.float32)
    with oz.memory_budget("1GiB"):
        with pytest.raises(oz.UnsupportedError, match="x64"):
            jax.eval_shape(op, x, x)
        with jax.enable_x64(True):
            assert jax.eval_shape(op, x, x).shape == x.shape


def test_the_users_backward_is_used_and_an_input_may_come_twice():
    class Straight(Product):
        def backward_block(self, d_out_block, a, b):
            return d_out_block, 2 * d_out_block

    gradient = jax.grad(lambda a: oz.make_op(Straight)(a, a).sum())(disk((3, 3)))
    assert gradient.tolist() == [[3] * 3] * 3


def test_second_derivatives_and_vmap():
    def curvature(f):
        return jax.vmap(jax.hessian(lambda a: f(a, a).sum() ** 2))

    a = normal((2, 3, 3))
    assert_close(curvature(oz.make_op(Matmul))(a), in_memory(curvature(jnp.dot), a))


def test_blocks_are_traced_per_shape_and_only_for_new_types():
    shapes = []

    class Counted(Product):
        def forward_block(self, a, b):
            shapes.append(a.shape)
            return a * b

    op = oz.make_op(Counted)
    for seed in range(2):
        result = op(disk((320, 40), seed), disk((320, 40)))
        assert isinstance(result, oz.DiskArray)
        assert_close(result, normal((320, 40), seed) * normal((320, 40)))
    assert set(shapes) == {(32, 32), (32, 8)} and len(shapes) <= 3


def test_empty_arrays():
    assert oz.make_op(Matmul)(jnp.ones((2, 0)), jnp.ones((0, 1))).tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("method", "wrong"),
    [
        ("output_shape", lambda self, a, b: (2.5,)),
        ("index_map", lambda self, out_idx: [(out_idx,)]),
        ("index_map", lambda self, out_idx: [out_idx]),
        ("index_map", lambda self, out_idx: [((0, 9), (0, 0))]),
        ("forward_block", lambda self, a, b: (a @ b)[:1]),
        ("combine", lambda self, acc, partial: (acc + partial).sum()),
        ("backward_block", lambda self, d_out_block, a, b: (a, b.T)),
        ("backward_block", lambda self, d_out_block, a, b: (a,)),
    ],
)
def test_an_error_names_the_method(method, wrong):
    op = oz.make_op(type("Broken", (Matmul,), {method: wrong}))
    with pytest.raises(oz.OutsizeError, match=f"Broken.{method}"):
        jax.eval_shape(with_gradients(op), jnp.ones((32, 64)), jnp.ones((64, 5)))


def test_make_op_needs_a_complete_subclass():
    with pytest.raises(TypeError, match="subclass"):
        oz.make_op(Product())
    with pytest.raises(TypeError, match="forward_block and index_map and output_shape"):
        oz.make_op(oz.BlockParallelOp)


class Mean(oz.BlockParallelOp):
    """The mean along an axis."""

    def __init__(self, axis, length, scale):
        self.axis, self.length, self.scale = axis, length, scale

    @classmethod
    def from_inputs(cls, x, axis=-1, scale=1.0):
        return cls(axis % x.ndim, x.shape[axis], scale)

    def output_shape(self, x):
        return x[: self.axis] + x[self.axis + 1 :]

    def index_map(self, out_idx):
        before, after = out_idx[: self.axis], out_idx[self.axis :]
        return [((*before, k, *after),) for k in range(self.grids[0][self.axis])]

    def forward_block(self, x):
        return self.scale * x.sum(self.axis) / self.length


@pytest.mark.parametrize(("shape", "axis"), [((70, 40), -1), ((33, 64), 0)])
def test_an_operation_is_built_from_its_inputs(shape, axis):
    op, x = oz.make_op(Mean), disk(shape)
    got = with_gradients(lambda x, scale: op(x, axis=axis, scale=scale))(x, 2.0)
    assert_close(got, in_memory(with_gradients(lambda x, scale: scale * x.mean(axis)), x, 2.0))


def test_from_inputs_must_give_an_instance():
    op = oz.make_op(type("Broken", (Mean,), {"from_inputs": classmethod(lambda cls, x: None)}))
    with pytest.raises(oz.OutsizeError, match=r"Broken\.from_inputs returned None"):
        op(jnp.ones(3))


def test_the_docstring():
    assert oz.make_op(Mean).__doc__ == "The mean along an axis."
    assert oz.make_op(Mean, doc="An average.").__doc__ == "An average."

    class Documented(Product):
        def __init__(self, doc):
            super().__init__(len(doc))

    assert oz.make_op(Documented, doc="four")(jnp.ones(1), jnp.ones(1)).tolist() == [4]
