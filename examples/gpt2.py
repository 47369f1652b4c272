"""GPT-2's logits and gradient from its checkpoint, in a fraction of the checkpoint's size.

    pip install ".[examples]" && python examples/gpt2.py

The model is plain jax.numpy. Each result is then compared with jax.jit's in memory.
"""

import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import outsize as oz
from outsize.system.peak import PeakMemory

MODEL, LAYERS, HEADS = "openai-community/gpt2", 12, 12
MIB = 2**20
COMPILER = (256 if jax.__version_info__ < (0, 12) else 192) * MIB
PROMPT = (
    "The archive was far too large for the memory of any machine in the laboratory, so the students "
    "read it from the disk one small piece at a time, and by the end of the week they had their answer."
)


def download(text):
    """The checkpoint's weights, as DiskArrays; its tokenizer; and the tokens of ``text``."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tensors = oz.open(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(".attn.bias")}
    return weights, tokenizer, np.array(tokenizer.encode(text).ids, np.int32)


def logits(weights, tokens):
    def normalise(h, name):
        h = (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
        return h * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(h, name):
        return h @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(h, name):
        parts = jnp.split(linear(h, f"{name}.c_attn"), 3, -1)
        q, k, v = (part.reshape(len(h), HEADS, -1) for part in parts)
        scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        shares = jax.nn.softmax(jnp.where(jnp.tri(len(h), dtype=bool), scores, -jnp.inf))
        return linear(jnp.einsum("hqk,khd->qhd", shares, v).reshape(h.shape), f"{name}.c_proj")

    h = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{i}" for i in range(LAYERS)):
        h += attend(normalise(h, f"{layer}.ln_1"), f"{layer}.attn")
        wide = jax.nn.gelu(linear(normalise(h, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        h += linear(wide, f"{layer}.mlp.c_proj")
    return normalise(h, "ln_f") @ weights["wte.weight"].T


def next_logits(weights, tokens):
    return logits(weights, tokens)[-1]


def loss(weights, tokens):
    predicted = jax.nn.log_softmax(logits(weights, tokens)[:-1])
    return -jnp.take_along_axis(predicted, tokens[1:, None], 1).mean()


def measured(title, f, *args, budget, **options):
    jitted, start = oz.jit(f, budget=budget, **options), time.perf_counter()
    with PeakMemory() as peak:
        result = jitted(*args)
    seconds = time.perf_counter() - start
    print(f"{title}: {seconds:.1f} s with compiling; memory grew by {peak.growth / MIB:.0f} MiB")
    print(f"  {str(jitted.explain(*args)).splitlines()[0]}")
    if peak.growth > budget + COMPILER:
        sys.exit("That is more than the budget and the compiler's own memory.")
    return result


def compare(title, got, want):
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    error = max(float(np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b)) for a, b in pairs)
    print(f"{title}: largest relative difference from jax.jit in any tensor {error:.1e}")
    if not error < 1e-3:
        sys.exit("That is more than rounding.")


def main():
    weights, tokenizer, tokens = download(PROMPT)
    tokens = jnp.asarray(tokens[:32])
    print(f"{len(weights)} tensors, {sum(w.nbytes for w in weights.values()) / MIB:.0f} MiB")

    scores = measured("Logits", next_logits, weights, tokens, budget=128 * MIB)
    print(f"  {tokenizer.decode(tokens.tolist())} ->{tokenizer.decode([int(scores.argmax())])}")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder, "gradient.safetensors")
        gradient = measured("Gradient", jax.grad(loss), weights, tokens, budget=256 * MIB, out_spaces=path)

        loaded = jax.tree.map(np.asarray, weights)
        compare("Logits", scores, jax.jit(next_logits)(loaded, tokens))
        compare("Gradient", gradient, jax.jit(jax.grad(loss))(loaded, tokens))


if __name__ == "__main__":
    main()
