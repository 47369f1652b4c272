"""Train a model whose weights and Adam state are four times the memory budget, with only `jax.jit`.

python examples/train_on_disk.py [--budget-mib 64] [--steps 8]
"""

import argparse
import functools
import resource
import sys
import time

import jax
import optax

import outsize as oz

FEATURES, CLASSES, BATCH = 1024, 16, 64
optimiser = optax.adam(1e-4)


@functools.partial(jax.jit, static_argnums=1)
def initialise(key, hidden):
    first, second = jax.random.split(key)
    return {
        "up": jax.random.normal(first, (FEATURES, hidden)) / FEATURES**0.5,
        "down": jax.random.normal(second, (hidden, CLASSES)) / hidden**0.5,
    }


def loss(params, x, labels):
    logits = jax.nn.gelu(x @ params["up"]) @ params["down"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def step(params, state, x, labels):
    value, gradient = jax.value_and_grad(loss)(params, x, labels)
    updates, state = optimiser.update(gradient, state)
    return optax.apply_updates(params, updates), state, value


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget-mib", type=int, default=64)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    budget = arguments.budget_mib * 2**20
    oz.set_memory_budget(budget)

    x = jax.random.normal(jax.random.key(0), (BATCH, FEATURES))
    labels = x[:, :CLASSES].argmax(1)
    before = peak_mib()

    # Adam keeps two more float32 numbers for each weight.
    params = initialise(jax.random.key(1), 4 * budget // (3 * 4 * FEATURES) + 1)
    state = optimiser.init(params)
    on_disk = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)) if isinstance(leaf, oz.DiskArray))
    print(f"{on_disk / 2**20:.0f} MiB of weights and Adam state, {on_disk / budget:.1f} times the budget")

    for number in range(arguments.steps):
        start = time.perf_counter()
        params, state, value = step(params, state, x, labels)
        print(f"step {number}: loss {value:.4f}, {time.perf_counter() - start:.1f} s")
    print(f"Peak memory grew by {peak_mib() - before:.0f} MiB, the compiler's included")


if __name__ == "__main__":
    main()
