"""The kit that Outsize's transformations are built from, for writing your own."""

from outsize.program.arguments import split_static
from outsize.program.functions import Transformed, transformation, transformation_with_aux
from outsize.program.interpreter import Interpreter, bind, source_line
from outsize.program.pruning import Split, dce, partial_eval
from outsize.program.tracing import Program, trace
from outsize.tiling.custom import register_tiling_rule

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
