"""GPT-2 from an FP8 copy of its checkpoint, with its perplexity beside float32's.

pip install ".[examples]" && python examples/gpt2_fp8.py
"""

import tempfile
from pathlib import Path

import jax.numpy as jnp
from gpt2 import MIB, download, loss

import outsize as oz

TEXT = (
    "The river rises in the hills to the north of the town and flows south for about forty miles before it "
    "reaches the sea. In the nineteenth century its water drove more than a dozen mills, and most of the "
    "people who lived along its banks worked in one of them. When the railway arrived, coal became cheap, "
    "and the owners moved their factories closer to the station. The old buildings stood empty for many "
    "years. Today some of them have been turned into flats and offices, and one is a museum, where visitors "
    "can watch the great wheel turn on Sunday afternoons. The fish have come back as well. A survey last "
    "spring found trout in places where none had been seen for a hundred years, and the council now plans "
    "to remove two of the weirs so that salmon can swim further upstream."
)


def narrowed(name, weight):
    """Matrices get a scale for each output feature. Vectors are small, and stay as they are."""
    if weight.ndim < 2 or name == "wpe.weight":
        return weight
    return oz.as_scaled(weight, jnp.float8_e4m3fn, axis=1 if name == "wte.weight" else 0)


def main():
    weights, _, tokens = download(TEXT)
    with tempfile.TemporaryDirectory(dir=".") as folder, oz.memory_budget("128MiB"):
        path = Path(folder, "gpt2-fp8.safetensors")
        oz.save(path, {name: narrowed(name, weight) for name, weight in weights.items()})
        wide, narrow = oz.jit(loss)(weights, tokens), oz.jit(oz.autoscale(loss))(oz.open(path), tokens)
        sizes = sum(weight.nbytes for weight in weights.values()), path.stat().st_size
    print(f"Perplexity on {len(tokens)} tokens")
    for name, size, value in zip(("float32", "float8_e4m3fn"), sizes, (wide, narrow.to_array())):
        print(f"{name:14}{size / MIB:5.0f} MiB {float(jnp.exp(value)):8.2f}")


if __name__ == "__main__":
    main()
