"""The kit that Outsize's transformations are built from, for writing your own."""

from outsize import external as _external  # noqa: F401  Its rewrites are registered before a user's.
from outsize.ir.arguments import split_static
from outsize.ir.functions import Transformed, merge_aux, transformation, transformation_with_aux
from outsize.ir.graph import Node, Replacement, Value
from outsize.ir.interpreter import Interpreter, bind, source_line
from outsize.ir.memoizing import memoize
from outsize.ir.pruning import Split, dce, partial_eval
from outsize.ir.tracing import Program, trace
from outsize.planner.custom_rules import register_tiling_rule
from outsize.rewrites.registry import Declined, RewriteContext, rewrite

__all__ = [
    "Declined",
    "Interpreter",
    "Node",
    "Program",
    "Replacement",
    "RewriteContext",
    "Split",
    "Transformed",
    "Value",
    "bind",
    "dce",
    "memoize",
    "merge_aux",
    "partial_eval",
    "register_tiling_rule",
    "rewrite",
    "source_line",
    "split_static",
    "trace",
    "transformation",
    "transformation_with_aux",
]
