"""Which primitives are tiled. Run this module to write the manual's page of costs."""

from pathlib import Path

from outsize.ir.compat import CALLS
from outsize.planner import pipeline  # noqa: F401  It loads every rule and rewrite.
from outsize.rewrites.registry import REWRITES
from outsize.tiling.rules import RULES
from tests import functions

PAGE = Path(__file__).parents[1] / "docs" / "primitives.md"
SURVEYED_JAX = (0, 12, 2)  # the newest release whose primitives are all known
WHOLE = {
    "Collectives outside `shard_map` and `xmap`": "all_gather all_to_all axis_index pmax pmin ppermute "
    "psum psum_invariant ragged_all_to_all",
    "Callbacks and foreign code": "debug_callback debug_print ffi_call io_callback",
    "Random numbers that are no function of position": "rng_bit_generator rng_uniform",
    "Tokens": "after_all create_token dce_sink empty2",
    "Others": "custom_lin select_and_scatter",
}
INTRODUCTION = """# What functions cost

Reads and writes are multiples of the array's size, as `explain` gives them for 4 GiB in a budget of 256 MiB.
`x` has 64 columns, `v` is a vector, `a` is square, and `i` holds an index for each row of `x`. Functions that
follow each other usually share a pass, so a program costs less than the sum of its parts.
"""
LEFT_WHOLE = """Callbacks, foreign code and random numbers from `rbg` keys run only if they fit.
Otherwise the error gives your line, a way round, and a budget that would do.
"""


def tiled():
    """The names of the primitives that have a rule or a rewrite, or that the planner itself drives."""
    return {*REWRITES, *RULES, *CALLS, "get", "swap", "cond", "while"}


if __name__ == "__main__":
    PAGE.write_text("\n".join([INTRODUCTION, functions.table(), "", LEFT_WHOLE]))
