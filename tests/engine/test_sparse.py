"""`jax.experimental.sparse`, with parts on disk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse

import outsize as oz
from outsize.external.csr import EntryRows
from outsize.storage import MemorySource
from outsize.storage.blocks import read_block
from tests.engine.helpers import assert_same, check, normal, on_disk, slow

BUDGET = "256KiB"


def random_matrix(rows, columns, entries, reach=None, dtype=np.float32):
    """Return a SciPy matrix in CSR form. With a ``reach``, its entries lie that near the diagonal."""
    rng = np.random.default_rng(rows)
    i, j = rng.integers(0, rows, entries), rng.integers(0, columns, entries)
    j = j if reach is None else (i * columns // rows + j % reach) % columns
    values = 4 * normal(entries) + (1j * normal(entries, seed=1) if np.dtype(dtype).kind == "c" else 0)
    return scipy.sparse.csr_matrix((values.astype(dtype), (i, j)), (rows, columns))


def shuffled(matrix):
    coo, order = matrix.tocoo(), np.random.default_rng(0).permutation(matrix.nnz)
    return sparse.BCOO((coo.data[order], np.stack([coo.row, coo.col], 1)[order]), shape=matrix.shape)


FORMATS = {
    "BCOO": sparse.BCOO.from_scipy_sparse,
    "BCSR": sparse.BCSR.from_scipy_sparse,
    "shuffled BCOO": shuffled,
    "CSR": lambda m: sparse.CSR((m.data, m.indices, m.indptr), shape=m.shape),
    "COO": lambda m: sparse.COO((m.data, m.tocoo().row, m.indices), shape=m.shape),
}
# The rows, columns and entries of the matrix, and the further axes of the dense operand.
SIZES = {
    "many entries": (301, 203, 30_000, ()),
    "many vectors": (51, 103, 400, (1001,)),
    "a large result": (9001, 103, 20_000, (7,)),
    "a large operand": (103, 9001, 20_000, (7,)),
    "all large": (9001, 7001, 20_000, (7,)),
    "long vectors": (90_001, 70_001, 50_000, ()),
    "wide rows": (1001, 901, 5000, (130,)),
}
QUICK = [("BCSR", "many entries"), ("BCOO", "many vectors"), ("shuffled BCOO", "all large")]


def is_in_parts(plan):
    return not plan.fits and any("tiles" in step.how or "sparse product" in step.how for step in plan.steps)


def assert_product(f, matrix, x, expected):
    jitted, files = oz.jit(f, budget=BUDGET), on_disk((matrix, x))
    assert_same(np.asarray(jitted(*files)), expected, 1e-5)
    assert is_in_parts(jitted.explain(*files))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("form", "size"), [(f, s) if (f, s) in QUICK else slow(f, s) for f in FORMATS for s in SIZES]
)
def test_products_agree_with_scipy(form, size):
    *counts, rest = SIZES[size]
    matrix, x = random_matrix(*counts), normal(counts[1], *rest)
    assert_product(lambda a, x: a @ x, FORMATS[form](matrix), x, matrix @ x)


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "f", [lambda a, x: a.T @ x, lambda a, x: (x.T @ a).T], ids=["transposed", "on the right"]
)
def test_products_along_the_rows(f, size):
    *counts, rest = SIZES[size]
    matrix, x = random_matrix(*counts), normal(counts[0], *rest)
    assert_product(f, FORMATS["BCOO"](matrix), x, matrix.T @ x)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["many entries", "all large"])
@pytest.mark.parametrize("dtype", [np.complex64, np.int32])
def test_other_types(dtype, size):
    *counts, rest = SIZES[size]
    matrix, x = random_matrix(*counts, dtype=dtype), (9 * normal(counts[1], *rest)).astype(dtype)
    assert_product(lambda a, x: a @ x, FORMATS["BCSR"](matrix), x, matrix @ x)


@pytest.mark.parametrize("size", [slow("many entries"), slow("a large result"), "all large"])
def test_padding_and_negative_indices_mean_what_they_do_in_jax(size):
    rows, columns, entries, rest = SIZES[size]
    rng, values = np.random.default_rng(0), normal(entries)
    indices = np.stack([rng.integers(-2 * n, 2 * n, entries, np.int32) for n in (rows, columns)], 1)
    indices[:2], values[:2] = [[rows, columns], [5, columns]], np.nan
    matrix, x = sparse.BCOO((values, indices), shape=(rows, columns)), normal(columns, *rest)
    assert_product(lambda a, x: a @ x, matrix, x, np.asarray(matrix @ x))


def with_values(a, values):
    return jax.tree.unflatten(jax.tree.structure(a), [values, *jax.tree.leaves(a)[1:]])


@pytest.mark.slow
@pytest.mark.parametrize("size", ["many entries", "many vectors", "all large"])
@pytest.mark.parametrize("form", ["BCOO", "BCSR"])
@pytest.mark.parametrize(
    "f",
    [
        lambda a, x: jax.grad(lambda v, x: jnp.sin(with_values(a, v) @ x / 64).sum(), (0, 1))(a.data, x),
        lambda a, x: jax.vmap(lambda x: a @ x)(jnp.stack([x, 1 - x])),
        lambda a, x: jax.vmap(lambda s: with_values(a, s * a.data) @ x)(jnp.arange(2.0)),
    ],
    ids=["grad", "vmap over the dense operand", "vmap over the values"],
)
def test_transformed_products(f, form, size):
    *counts, rest = SIZES[size]
    args = FORMATS[form](random_matrix(*counts)), normal(counts[1], *rest)
    jitted = oz.jit(f, budget=BUDGET)
    assert_same(jitted(*on_disk(args)), jax.jit(f)(*args))
    assert is_in_parts(jitted.explain(*on_disk(args)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "spanned", "numbers", "dense"),
    [
        (1, 0, (([2], [1]), ([0], [0])), (40, 30, 9)),
        (1, 0, (([0], [0]), ([], [])), (40, 9)),
        (2, 0, (([0, 2], [2, 1]), ([1], [0])), (50, 30, 40)),
        (0, 0, (([2, 0], [0, 2]), ([], [])), (30, 9, 40)),
        (0, 0, (([0, 1, 2], [0, 1, 2]), ([], [])), (40, 50, 30)),
        (1, 1, (([1], [0]), ([], [])), (50, 3)),
        (3, 0, (([1], [0]), ([], [])), (50, 3)),
        (0, 2, (([], []), ([], [])), (2,)),
    ],
)
def test_batch_axes_and_dense_axes(batch, spanned, numbers, dense):
    full = np.maximum(normal(40, 50, 30), 0)
    matrix, x = sparse.BCOO.fromdense(full, n_batch=batch, n_dense=spanned), normal(*dense, seed=1)
    expected = np.asarray(jax.lax.dot_general(full, x, numbers))
    assert_product(lambda a, x: sparse.bcoo_dot_general(a, x, dimension_numbers=numbers), matrix, x, expected)


OPERATIONS = {
    "todense": lambda a: a.todense(),
    "transpose": lambda a: a.T.todense(),
    "sum": lambda a: a.sum(),
    "sums of columns": lambda a: a.sum(0).todense(),
    "elementwise": lambda a: sparse.sparsify(lambda a: jnp.tanh(2 * a))(a),
    "sum of matrices": lambda a: (a + a * a.todense()).todense(),
    "scaled rows": lambda a: a * jnp.arange(a.shape[0], dtype="float32")[:, None],
    "fromdense": lambda a: sparse.BCOO.fromdense(a.todense(), nse=a.nse + 5),
    "sorted": lambda a: a.sort_indices(),
    "without duplicates": lambda a: (a + a).sum_duplicates(nse=a.nse),
    "to BCSR": lambda a: sparse.BCSR.from_bcoo(a).todense(),
    "slice": lambda a: a[100:200].todense(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name == "transpose" else slow(name) for name in OPERATIONS])
def test_other_operations(name):
    check(OPERATIONS[name], shuffled(random_matrix(401, 303, 40_000)), budget=BUDGET)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["BCSR", "COO", "CSR"])
def test_every_format_can_be_made_dense(form):
    check(lambda a: a.todense(), FORMATS[form](random_matrix(401, 303, 40_000)), budget=BUDGET)


def moved(matrix, x, budget):
    """Return the bytes that a product reads and writes, relative to its inputs and its result."""
    profile = oz.jit(lambda a, x: a @ x, budget=budget).profile(*on_disk((matrix, x)))
    least = sum(part.nbytes for part in jax.tree.leaves((matrix, x, profile.result)))
    return (profile.bytes_read + profile.bytes_written) / least


@pytest.mark.parametrize("form", [slow("BCOO"), "BCSR"])
def test_a_product_with_a_vector_is_one_read(form):
    assert moved(FORMATS[form](random_matrix(2000, 1000, 400_000)), normal(1000), "1MiB") < 1.05


@pytest.mark.parametrize("form", [slow("BCOO"), "BCSR"])
@pytest.mark.parametrize(("columns", "reach"), [slow(300, None), (50_000, 100)])
def test_sorted_rows_cost_about_the_inputs_and_the_result(form, columns, reach):
    matrix = FORMATS[form](random_matrix(50_000, columns, 200_000, reach))
    assert moved(matrix, normal(columns, 16), "1MiB") < 1.5


def test_any_range_of_entries_finds_its_rows():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, 20_000) * (rng.random(20_000) < 0.3)
    expected = np.append(np.repeat(np.arange(20_000), lengths), [20_000] * 3)
    offsets = MemorySource(np.append(0, lengths.cumsum()), "indptr")
    rows = EntryRows(len(expected)).open([offsets], np.dtype("int32"))
    for first, end in [(0, len(expected)), *np.sort(rng.integers(0, len(expected) + 1, (50, 2)))]:
        np.testing.assert_array_equal(read_block(rows, [first], [end - first]), expected[first:end])


def test_offsets_that_decrease_are_an_error():
    matrix = random_matrix(301, 203, 30_000)
    matrix.indptr[100] = 0
    broken = sparse.BCSR((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
    with pytest.raises(oz.OutsizeError, match="indptr"):
        oz.jit(lambda a: a @ jnp.ones(203), budget=BUDGET)(on_disk(broken))
