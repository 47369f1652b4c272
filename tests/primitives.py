"""The manual's table of primitives, made from the registry. Run this module to write the page."""

import inspect
from collections import defaultdict
from pathlib import Path

from outsize.ir.compat import CALLS, FUSED_CALL
from outsize.planner import pipeline  # noqa: F401  It loads every rule and rewrite.
from outsize.rewrites.registry import REWRITES
from outsize.tiling.rules import RULES
from tests import functions

PAGE = Path(__file__).parents[1] / "docs" / "primitives.md"
SURVEYED_JAX = (0, 12, 2)  # the newest release whose primitives are all on the page
DRIVEN = {
    "Inlined.": CALLS - {FUSED_CALL},
    "Reads and writes of a function's own `jax.new_ref` become slices and updates.": ["get", "swap"],
    "Driven from Python if its operands are large, with each body planned once.": ["cond", "while"],
}
WHOLE = {
    "Collectives outside `shard_map` and `xmap`": "all_gather all_to_all axis_index pmax pmin ppermute "
    "psum psum_invariant ragged_all_to_all",
    "Callbacks and foreign code": "debug_callback debug_print ffi_call io_callback",
    "Random numbers that are no function of position": "rng_bit_generator rng_uniform",
    "Tokens": "after_all create_token dce_sink empty2",
    "Others": "custom_lin select_and_scatter",
}
FUNCTIONS = """# Functions and primitives

## What each function costs

Reads and writes are multiples of the array's size, as `explain` gives them for 4 GiB in a budget of 256 MiB.
`x` has 64 columns, `v` is a vector, `a` is square, and `i` holds an index for each row of `x`. Functions that
follow each other usually share a pass, so a program costs less than the sum of its parts.
"""
INTRODUCTION = """## How each primitive is cut

JAX's functions, and `grad`, `jvp` and `vmap` of them, all come down to these primitives.

| An axis that is | Means |
|---|---|
| Parallel | Tiles are independent. |
| Windowed | A tile of the result needs a range of the operand. |
| Reduced | Tiles give partial results, which are combined. |
| Carried | Tiles run in order, and hand on a state. |
| Whole | It is never cut. |
"""
LEFT_WHOLE = """## Left whole

These, and any primitive that is not on this page, run if they fit in the budget. Otherwise the call is an
`UnsupportedError` that gives your line, a way round, and a budget that would do. Another library's
primitive is inlined if it is JAX code inside, and one of your own can have a
[tiling rule](extending.md#tiling-rules).
"""


def tiled():
    """The names of primitives by how they tile. Outsize's own have no docstring."""
    described = defaultdict(list)
    for registry in (REWRITES, {name: [rule] for name, rule in RULES.items()}):
        for name, function in [(name, function) for name, listed in registry.items() for function in listed]:
            if function.__doc__ and function.__module__ != "outsize.planner.custom_rules":
                described[name].append(inspect.getdoc(function).splitlines()[0])
    groups = defaultdict(list, {how: list(names) for how, names in DRIVEN.items()})
    for name, sentences in described.items():
        groups[" ".join(reversed(sentences))].append(name)
    return groups


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def primitives_part():
    rows = sorted(f"| {_listed(names)} | {how} |" for how, names in tiled().items())
    whole = [f"| {kind} | {_listed(names.split())} |" for kind, names in WHOLE.items()]
    first, second = ["| Primitives | How |", "|---|---|"], ["| Kind | Primitives |", "|---|---|"]
    return "\n".join([INTRODUCTION, *first, *rows, "", LEFT_WHOLE, *second, *whole, ""])


if __name__ == "__main__":
    PAGE.write_text("\n".join([FUNCTIONS, functions.table(), "", primitives_part()]))
