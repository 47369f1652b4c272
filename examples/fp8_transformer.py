"""Train a small transformer with every matmul in FP8, and plot its loss beside float32's.

Operands are rounded to e4m3 and cotangents to e5m2, each at a measured scale, so there is no loss scaling.
The text is the help that comes with Python, byte by byte. The plot needs matplotlib.
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import outsize as oz

VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT, BATCH_SIZE = 128, 64, 4, 2, 32, 32
HELD_OUT_WINDOWS = 512


def fp8_einsum(subscripts, x, y):
    """The whole recipe: e4m3 on the way forward, and e5m2 on the way back."""
    x, y = oz.cast_forward((x, y), jnp.float8_e4m3fn)
    return oz.cast_backward(jnp.einsum(subscripts, x, y), jnp.float8_e5m2)


def initial_params(rng):
    def weights(*shape, inputs=WIDTH):
        return rng.normal(0, inputs**-0.5, shape).astype(np.float32)

    layers = {
        "qkv": weights(LAYERS, WIDTH, 3, HEADS, WIDTH // HEADS),
        "mix": weights(LAYERS, HEADS, WIDTH // HEADS, WIDTH),
        "up": weights(LAYERS, WIDTH, 4 * WIDTH),
        "down": weights(LAYERS, 4 * WIDTH, WIDTH, inputs=4 * WIDTH),
    }
    return {
        "tokens": weights(VOCABULARY, WIDTH, inputs=1),
        "positions": weights(CONTEXT, WIDTH, inputs=1),
        "layers": layers,
        "head": weights(WIDTH, VOCABULARY),
    }


def loss(einsum, params, windows):
    """The cross-entropy of each next byte, in nats."""

    def layer(h, w):
        q, k, v = einsum("btd,dchk->cbhtk", jax.nn.standardize(h), w["qkv"])
        scores = einsum("bhtk,bhsk->bhts", q, k) / q.shape[-1] ** 0.5
        attention = jax.nn.softmax(jnp.where(jnp.tri(CONTEXT, dtype=bool), scores, -jnp.inf))
        h += einsum("bhtk,hkd->btd", einsum("bhts,bhsk->bhtk", attention, v), w["mix"])
        hidden = jax.nn.gelu(einsum("btd,df->btf", jax.nn.standardize(h), w["up"]))
        return h + einsum("btf,fd->btd", hidden, w["down"]), None

    h, _ = jax.lax.scan(layer, params["tokens"][windows[:, :-1]] + params["positions"], params["layers"])
    logits = einsum("btd,dv->btv", jax.nn.standardize(h), params["head"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def in_float32(transform):
    return transform(partial(loss, jnp.einsum))


def in_fp8(transform):
    """Under `autoscale` the matmuls take the FP8 data itself. Weights and gradients cross in float16."""
    scaled = oz.autoscale(transform(partial(loss, fp8_einsum)))
    return lambda params, windows: oz.as_unscaled(scaled(oz.as_scaled(params, jnp.float16), windows))


def train(precision, params, batches, held_out):
    """Return the loss of each step, and the final loss on held-out text. Adam works in float32."""
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, len(batches)))

    @jax.jit
    def step(params, state, windows):
        value, grads = precision(jax.value_and_grad)(params, windows)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for windows in batches:
        params, state, value = step(params, state, windows)
        losses.append(float(value))
    return losses, float(jax.jit(precision(lambda f: f))(params, held_out))


def plot(curves, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    for (name, losses), colour, width in zip(curves.items(), ["#9aa0a6", "#1a73e8"], [2.5, 0.8]):
        axes.plot(losses, label=name, color=colour, linewidth=width)
    axes.set(xlabel="Step", ylabel="Training loss (nats a byte)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fp8"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def compare(steps, seed=0):
    """Train both ways from one start on the same batches, and return the curves and the final losses."""
    rng = np.random.default_rng(seed)
    text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)
    windows = rng.permutation(text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1))
    held_out, rest = np.split(windows.astype(np.int32), [HELD_OUT_WINDOWS])
    params, batches = initial_params(rng), rest[rng.integers(len(rest), size=(steps, BATCH_SIZE))]
    curves, finals = {}, {}
    for name, precision in {"float32": in_float32, "FP8": in_fp8}.items():
        curves[name], finals[name] = train(precision, params, batches, held_out)
    return curves, finals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="fp8_transformer.svg", help="an .svg or .png file to write")
    arguments = parser.parse_args()

    curves, finals = compare(arguments.steps, arguments.seed)
    for name, final in finals.items():
        print(f"{name:8}{final:.4f} nats a byte on held-out text")
    print(f"FP8 differs by {finals['FP8'] / finals['float32'] - 1:+.2%}")
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
