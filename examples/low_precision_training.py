"""Train a classifier in float16 and FP8, on a loss so small that its gradients underflow in both.

Casting to those dtypes learns nothing. `autoscale` matches float32, with no loss scaling.
Needs scikit-learn, for its images of digits.
"""

import argparse
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import outsize as oz

LOSS_WEIGHT = 1e-6
LEARNING_RATE = 0.1 / LOSS_WEIGHT
WIDTHS = (64, 128, 128, 128, 10)
TRAINING_ROWS, BATCH_SIZE = 1408, 128


def logits(params, images, store=lambda x: x):
    for w, b in params[:-1]:
        images = store(jax.nn.relu(store(images @ w + b)))
    w, b = params[-1]
    return store(images @ w + b)


def loss(params, images, labels, store=lambda x: x):
    log_probabilities = jax.nn.log_softmax(logits(params, images, store))
    return -LOSS_WEIGHT * jnp.take_along_axis(log_probabilities, labels[:, None], 1).mean()


def cast_gradient(dtype, params, images, labels):
    """The baseline: weights, activations and their gradients are stored in ``dtype``, with no scale."""

    def store(x):
        return x.astype(dtype).astype(jnp.float32)

    return jax.grad(lambda params: loss(jax.tree.map(store, params), store(images), labels, store))(params)


def rounded(tree, dtype):
    return jax.tree.map(lambda x: oz.as_scaled(x, dtype), tree)


def scaled_gradient(dtype, params, images, labels):
    grads = oz.autoscale(jax.grad(loss))(*rounded((params, images), dtype), labels)
    return jax.tree.map(lambda _, grad: grad.to_array(), params, grads)


def train(gradient, params, images, labels, steps):
    """Plain SGD. The master weights stay in float32, so that small updates are not rounded away."""

    @jax.jit
    def step(params, images, labels):
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradient(params, images, labels))

    for rows in np.random.default_rng(2).integers(TRAINING_ROWS, size=(steps, BATCH_SIZE)):
        params = step(params, images[rows], labels[rows])
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps

    rng = np.random.default_rng(1)
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(images))
    images, labels = (images[order] / 16).astype(np.float32), labels[order]
    start = [
        (rng.normal(0, (2 / m) ** 0.5, (m, n)).astype(np.float32), np.zeros(n, np.float32))
        for m, n in pairwise(WIDTHS)
    ]

    gradients = {"float32": jax.grad(loss)}
    for dtype in (jnp.float16, jnp.float8_e4m3fn):
        gradients[f"{dtype.__name__}, cast"] = partial(cast_gradient, dtype)
        gradients[f"{dtype.__name__}, autoscale"] = partial(scaled_gradient, dtype)
    for name, gradient in gradients.items():
        params = train(gradient, start, images, labels, steps)
        right = logits(params, images[TRAINING_ROWS:]).argmax(1) == labels[TRAINING_ROWS:]
        print(f"{name:26}{right.mean():6.1%} of held-out digits")

    print("\nWhere the first FP8 gradient is rounded:")
    batch = rounded((start, images[:BATCH_SIZE]), jnp.float8_e4m3fn)
    print(oz.autoscale(jax.grad(loss)).report(*batch, labels[:BATCH_SIZE]))


if __name__ == "__main__":
    main()
