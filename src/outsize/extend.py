"""The kit that Outsize's transformations are built from, for writing your own."""

from outsize.ir.arguments import split_static
from outsize.ir.functions import Transformed, transformation, transformation_with_aux
from outsize.ir.interpreter import Interpreter, bind, source_line
from outsize.ir.pruning import Split, dce, partial_eval
from outsize.ir.tracing import Program, trace
from outsize.planner.custom_rules import register_tiling_rule

__all__ = [
    "Interpreter",
    "Program",
    "Split",
    "Transformed",
    "bind",
    "dce",
    "partial_eval",
    "register_tiling_rule",
    "source_line",
    "split_static",
    "trace",
    "transformation",
    "transformation_with_aux",
]
