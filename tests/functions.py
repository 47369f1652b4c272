"""The manual's table of what JAX's functions cost, from the plan of one call of each kind."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
from jax import lax

import outsize as oz

ROWS, SIDE, BUDGET = 2**24, 2**15, "256MiB"
ARRAYS = {
    "x": jax.ShapeDtypeStruct((ROWS, 64), "float32"),
    "v": jax.ShapeDtypeStruct((ROWS * 64,), "float32"),
    "a": jax.ShapeDtypeStruct((SIDE, SIDE), "float32"),
    "i": jax.ShapeDtypeStruct((ROWS,), "int32"),
}
NAMES = {"jax": jax, "jnp": jnp, "jsp": jsp, "lax": lax}
# The functions of one kind, and the call that stands for them.
SECTIONS = {
    "Element by element": [
        ("Arithmetic, comparisons, `exp`, `where`, `clip`, `astype`, `nn.relu`", "jnp.exp(x)"),
        ("`special.gammaln`, `erf`, `exp1`, `hyp2f1`, `stats.norm.pdf`", "jsp.special.exp1(x)"),
        ("`random.normal`, `uniform`, `gamma`, `poisson`", "jax.random.poisson(jax.random.key(0), x)"),
    ],
    "Statistics": [
        ("`sum`, `mean`, `max`, `argmax`, `any`, `nanmean`, `linalg.norm`", "x.mean(0)"),
        ("`var`, `std`", "x.var(0)"),
        ("`cov`, `corrcoef` of a few columns", "jnp.cov(x.T)"),
        ("`nn.softmax`, `special.logsumexp` along a short axis", "jax.nn.softmax(x, 1)"),
        ("The same along a long axis", "jax.nn.softmax(v)"),
        ("`cumsum`, `cumprod`, `lax.cummax`", "jnp.cumsum(x, 0)"),
        ("`histogram` with given edges, `bincount`", "jnp.histogram(v, jnp.arange(9.0))[0]"),
        ("`ops.segment_sum` into a few groups", "jax.ops.segment_sum(x, i, 100)"),
    ],
    "Shapes and indices": [
        ("`reshape`, `transpose`, `flip`, `roll`, `pad`, `concatenate`", "a.T"),
        ("Slices, `lax.dynamic_slice`", "x[: len(x) // 4]"),
        ("A few rows by index", "x[jnp.array([5, 900])]"),
        ("`take`, and any rows by index", "x[i]"),
        ("`.at[].set` and `.add` of a few rows", "x.at[5].set(0)"),
        ("The same for any rows", "x.at[i].add(x)"),
    ],
    "Order": [
        ("`sort`, `argsort`, `median` along a short axis", "jnp.sort(x, 1)"),
        ("`sort` along a long axis", "jnp.sort(v)"),
        ("`median`, `quantile` along a long axis", "jnp.median(v)"),
        ("`lax.top_k` for a small k", "lax.top_k(v, 10)"),
        ("`searchsorted`, `interp`, `digitize` in a short table", "jnp.searchsorted(jnp.arange(99.0), v)"),
        ("The same in a long table", "jnp.searchsorted(v, v)"),
        ("`unique`, `union1d` and the other set operations", "jnp.unique(v, size=100)"),
    ],
    "Signals": [
        ("`diff`, `gradient`, `convolve` with a short filter, `lax.conv`", "jnp.convolve(v, jnp.ones(9))"),
        ("`signal.fftconvolve` with a short filter", "jsp.signal.fftconvolve(v, jnp.ones(99))"),
        ("`fft.fft`, `rfft`, `dct` along a short axis", "jnp.fft.rfft(x)"),
        ("The same along a long axis", "jnp.fft.rfft(v)"),
        ("`fft.fft2`, `fftn`, `dctn`", "jnp.fft.rfft2(a)"),
    ],
    "Linear algebra": [
        ("`matmul`, `dot`, `einsum` with one large operand", "x @ jnp.ones((64, 64))"),
        ("The same for large square matrices", "a @ a"),
        ("`linalg.qr`, `svd`, `lstsq` of a tall matrix", "jnp.linalg.qr(x)"),
        ("`linalg.solve_triangular`, `cho_solve`", "jsp.linalg.solve_triangular(a, jnp.ones(len(a)))"),
        ("`linalg.cholesky`", "jnp.linalg.cholesky(a)"),
        ("`linalg.solve`, `det`, `lu`", "jnp.linalg.solve(a, jnp.ones(len(a)))"),
        ("`linalg.inv`", "jnp.linalg.inv(a)"),
        ("`linalg.qr` of a square matrix", "jnp.linalg.qr(a)"),
        ("`linalg.eigh`", "jnp.linalg.eigh(a)"),
        ("`linalg.svd` of a square matrix", "jnp.linalg.svd(a)"),
    ],
    "Loops": [
        ("`lax.scan` over rows, with a small carry", "lax.scan(lambda c, r: (c / 2 + r, c), x[0], x)[1]"),
        ("A loop that each row runs for itself", "lax.fori_loop(0, 99, lambda _, u: jnp.sin(u), x)"),
        ("Steps of a stencil", "lax.fori_loop(0, 99, lambda _, u: u + jnp.roll(u, 1, 0), a)"),
        ("Any other loop: a pass for each step", "lax.fori_loop(0, 9, lambda _, u: u / u.max(), x)"),
    ],
}


def cost(call):
    """The bytes that a call reads and writes, over those of one array."""
    used = [name for name in ARRAYS if name in compile(call, "", "eval").co_names]
    f = eval(f"lambda {', '.join(used)}: {call}", NAMES)
    plan = oz.jit(f, budget=BUDGET).explain(*map(ARRAYS.get, used))
    return plan.bytes_read / (4 * SIDE**2), plan.bytes_written / (4 * SIDE**2)


def _figure(ratio):
    return f"{ratio:,.0f}" if ratio >= 10 else f"{round(ratio, 1):g}"


def table():
    lines = ["| Functions | For example | Reads | Writes |", "|---|---|--:|--:|"]
    for title, rows in SECTIONS.items():
        lines.append(f"| **{title}** | | | |")
        lines += [f"| {names} | `{call}` | {' | '.join(map(_figure, cost(call)))} |" for names, call in rows]
    return "\n".join(lines)
