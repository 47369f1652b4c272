"""What `set_memory_budget` costs calls that involve no `DiskArray`: python benchmarks/mode_overhead.py"""

import contextlib
import functools
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

import outsize as oz

CALLS, ROUNDS = 200, 25


def microseconds(call: Callable[[], object]) -> tuple[float, float]:
    """With the mode off and on. The rounds alternate, so that a busy machine slows both alike."""
    modes = [contextlib.nullcontext, functools.partial(oz.memory_budget, "1GB")]
    best = [float("inf")] * len(modes)
    for _ in range(ROUNDS):
        for i, mode in enumerate(modes):
            with mode():
                jax.block_until_ready(call())
                best[i] = min(best[i], timeit.timeit(call, number=CALLS) / CALLS * 1e6)
    return best[0], best[1]


def main() -> None:
    x, matrix = jnp.ones(8), jnp.ones((256, 256))
    tree = [jnp.ones(8) for _ in range(20)]
    double, square = jax.jit(lambda t: jax.tree.map(lambda x: 2 * x, t)), jax.jit(lambda m: m @ m)
    cases = {
        "jitted, 1 array": lambda: double(x),
        "jitted, 20 arrays": lambda: double(tree),
        "jitted 256 x 256 matmul": lambda: square(matrix).block_until_ready(),
        "x + x": lambda: x + x,
        "lax.sin(x)": lambda: jax.lax.sin(x),
    }
    print(f"JAX {jax.__version__}\n{'call':<26}{'off, us':>9}{'on, us':>9}{'ratio':>7}")
    for name, call in cases.items():
        off, on = microseconds(call)
        print(f"{name:<26}{off:>9.1f}{on:>9.1f}{on / off:>7.1f}")


if __name__ == "__main__":
    main()
