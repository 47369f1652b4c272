"""Attention and cross-entropy, whose scores are computed block by block and never stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import outsize as oz
from outsize.tiling import blocks
from tests.engine.helpers import check, normal, on_disk

BUDGET = "512KiB"


def heads(length=301, count=3, depth=8):
    return [normal(count, length, depth, seed=seed) for seed in range(3)]


def attend(q, k, v, allowed=None, fill=-jnp.inf, bias=0):
    scores = jnp.einsum("hqd,hkd->hqk", q, k) / 3 + bias
    if allowed:
        scores = jnp.where(allowed(jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])), scores, fill)
    return jax.nn.softmax(scores) @ v


def causal(i, j):
    return i >= j


def with_gradient(f, count=3):
    def both(*args):
        result, pull = jax.vjp(lambda *first: f(*first, *args[count:]), *args[:count])
        return result, pull(jnp.cos(result))

    return both


def stores_no_scores(plan, scores):
    return all(value.size < scores for step in plan.steps for value in step.outputs)


def sweeps(plan):
    return [node.params["sweep"] for node in plan.graph.nodes if node.name == "sweep"]


def test_attention_and_its_gradient_take_one_pass_where_a_head_fits():
    q, k, v = heads()
    plan = check(with_gradient(functools.partial(attend, allowed=causal)), q, k, v, budget=BUDGET)
    assert plan.bytes_read == 3 * q.nbytes and not plan.scratch_bytes
    assert len(sweeps(plan)) == 2


MASKS = {
    "none": {},
    "causal": {"allowed": causal},
    "banded": {"allowed": lambda i, j: abs(i - j) < 40, "fill": -1e30},
    "empty_rows": {"allowed": lambda i, j: i - 200 > j},
    "empty_rows_of_a_finite_fill": {"allowed": lambda i, j: i - 200 > j, "fill": -1e9},
    "documents": {"allowed": lambda i, j: (i // 170 == j // 170) & (i >= j)},
    "wrapping": {"allowed": lambda i, j: (i - j) * 2**23 >= 0},
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", MASKS)
def test_long_attention_and_its_gradient_store_no_scores(name):
    q, k, v = heads(length=1003, count=2)
    plan = check(with_gradient(functools.partial(attend, **MASKS[name])), q, k, v, budget="256KiB")
    assert stores_no_scores(plan, 1003**2) and len(sweeps(plan)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-np.inf, -1e30])
def test_a_skipped_block_still_spreads_nan(fill):
    q, k, v = heads(count=6)
    v[0, -1, 2], v[1, -1, 3], k[2, -1, 0], q[3, 0, 0], k[4, 100, 1] = np.nan, np.inf, np.nan, np.nan, np.inf
    f = with_gradient(functools.partial(attend, allowed=causal, fill=fill))
    assert all(sweep.gates for sweep in sweeps(check(f, q, k, v, budget=BUDGET)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("causal", 0.6), ("banded", 0.25), ("documents", 0.25)])
def test_blocks_that_a_mask_empties_are_skipped(name, share, monkeypatch):
    computed, compute = [], blocks.Block._compute

    def counting(block, op):
        held = compute(block, op)
        if op.node.name == "dot_general":
            jax.debug.callback(lambda size=held.array.size: computed.append(size))
        return held

    monkeypatch.setattr(blocks.Block, "_compute", counting)
    f = oz.jit(functools.partial(attend, **MASKS[name]), budget=BUDGET)
    f(*on_disk(heads(length=1111, count=1)))
    jax.effects_barrier()
    assert 0 < sum(computed) < share * 1111**2


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_the_attention_of_jax_with_grouped_heads_a_bias_and_lengths(dtype, tolerance):
    def f(q, k, v, bias, lengths):
        return jax.nn.dot_product_attention(
            q, k, v, bias, is_causal=True, key_value_seq_lengths=lengths, local_window_size=(150, 0)
        )

    q, k, v = (normal(2, 333, n, 8, seed=i).astype(jnp.dtype(dtype)) for i, n in enumerate([4, 2, 2]))
    extras = normal(1, 1, 333, 333), np.array([333, 250], np.int32)
    plan = check(with_gradient(f), q, k, v, *extras, budget=BUDGET, tolerance=tolerance)
    assert stores_no_scores(plan, 333**2)


@pytest.mark.slow
def test_the_attention_of_flax_with_dropout():
    linen = pytest.importorskip("flax.linen")

    def f(q, k, v):
        mask = linen.make_causal_mask(q[:, :, 0, 0])
        noise = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.2, "broadcast_dropout": False}
        return linen.dot_product_attention(q, k, v, mask=mask, **noise)

    plan = check(with_gradient(f), *(normal(1, 403, 4, 8, seed=i) for i in range(3)), budget=BUDGET)
    assert stores_no_scores(plan, 403**2) and all(sweep.gates for sweep in sweeps(plan))


def picked(logits, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1)


LOSSES = {
    "integer_labels": optax.softmax_cross_entropy_with_integer_labels,
    "one_hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, z.shape[-1])),
    "picked": picked,
    "indexed": lambda z, y: jax.nn.logsumexp(z, -1) - z[jnp.arange(2)[:, None], jnp.arange(700), y],
    "accuracy": lambda z, y: picked(z, y)[..., 0] * (1 + (z.argmax(-1) % 2 == 0)),
    "reshaped": lambda z, y: picked(z.reshape(-1, z.shape[-1]), y.ravel()),
    "shifted": lambda z, y: picked(z[:, :-1], y[:, 1:]),
    "shifted and reshaped": lambda z, y: picked((z / 2)[:, :-1].reshape(-1, z.shape[-1]), y[:, 1:].ravel()),
    "capped and reshaped": lambda z, y: picked(jnp.tanh(z / 9).reshape(-1, z.shape[-1]) * 9, y.ravel()),
    "one_hot and reshaped": lambda z, y: LOSSES["one_hot"](z.reshape(-1, z.shape[-1]), y.ravel()),
    "padded vocabulary": lambda z, y: picked(z[..., :-5], y % 1496),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_and_its_gradient_store_no_logits(name):
    def loss(h, w, b, y):
        return LOSSES[name](h @ w + b, y).mean()

    y = np.random.default_rng(0).integers(0, 1501, (2, 700), np.int32)
    args = normal(2, 700, 260), normal(260, 1501, seed=1) / 16, normal(1501, seed=2), y
    plan = check(jax.value_and_grad(loss, (0, 1, 2)), *args, budget="2MiB")
    assert stores_no_scores(plan, 1300 * 1501), plan


def test_attention_over_128k_tokens_is_planned_without_scores():
    def loss(q, k, v):
        return jnp.square(jax.nn.dot_product_attention(q, k, v, is_causal=True)).sum()

    q = jax.ShapeDtypeStruct((1, 131_072, 32, 128), np.float32)
    plan = oz.jit(jax.grad(loss, (0, 1, 2)), budget="1GiB").explain(q, q, q)
    assert plan.scratch_bytes <= 3 * 4 * q.size and plan.bytes_read < 20 * 4 * q.size, plan
