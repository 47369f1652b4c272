"""Unchanged libraries, with parameters and optimiser state on disk."""

import re
import runpy
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import outsize as oz
from tests.disk.support import assert_close, disk, in_memory, normal, values

pytestmark = pytest.mark.usefixtures("scratch")

X = normal((8, 200), 1)


def to_disk(tree):
    return jax.tree.map(lambda x: oz.DiskArray.from_numpy(x) if eqx.is_array(x) else x, tree)


def train(loss, optimiser, wrap, params):
    @wrap
    def step(params, state):
        updates, state = optimiser.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for _ in range(2):
        params, state = step(params, state)
    return params, state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimiser", "wrap"), [(optax.sgd(0.1, 0.9), jax.jit), (optax.adam(0.01, eps=1e-3), lambda f: f)]
)
def test_flax_and_optax(optimiser, wrap):
    model = nn.Dense(400)
    params = to_disk(model.init(jax.random.key(0), X))

    def run(params):
        return train(lambda p: jnp.tanh(model.apply(p, X)).sum(), optimiser, wrap, params)

    got = run(params)
    assert all(isinstance(leaf, oz.DiskArray) for leaf in jax.tree.leaves(got) if leaf.ndim)
    assert_close(got, in_memory(run, params), 1e-3)


@pytest.mark.slow
def test_equinox():
    model = to_disk(eqx.nn.MLP(200, 2, 400, 1, key=jax.random.key(0)))
    arrays, rest = eqx.partition(model, eqx.is_array)
    gradient = eqx.filter_grad(lambda model: (jax.vmap(model)(X) ** 2).sum())
    got = eqx.filter_jit(gradient)(model)
    assert isinstance(got.layers[0].weight, oz.DiskArray)
    assert_close(got, in_memory(lambda arrays: gradient(eqx.combine(arrays, rest)), arrays))


def test_fresh_optimiser_state_of_medium_weights_is_not_in_memory():
    with oz.memory_budget("8MiB"):
        state = optax.adam(0.1).init(disk((200, 100)))
        assert isinstance(state[0].mu, oz.DiskArray)
        assert not isinstance(jnp.zeros((100, 200)), oz.DiskArray)


def test_many_steps_keep_one_plan_and_one_file(scratch, plans):
    w = disk((16, 16))
    step = jax.jit(jax.value_and_grad(lambda w: (w**2).sum() / 2))
    for _ in range(150):  # more than any limit on lazy work or on cached programs
        w.update_(w - 0.001 * step(w)[1])
    assert len(scratch()) == 1 and len(set(map(id, plans))) == 2
    assert_close(values(w), normal((16, 16)) * 0.999**150, 1e-4)


@pytest.mark.slow
def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train_on_disk.py", "--budget-mib", "4", "--steps", "3"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_on_disk.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, second, third = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert first > second > third and "4.0 times the budget" in printed
