"""Arithmetic on JAX's symbolic dimensions, such as ``size1 - 1``, by way of their printed form."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
from jax.export import is_symbolic_dim

Dim = Any  # An int, or an expression in symbols.
Range = tuple[int, int]
Algebra = Mapping[str, Callable[..., Any]]


def shape_of(atom: Any) -> tuple[Dim, ...]:
    """The shape of a variable of a jaxpr; none for a token."""
    return getattr(atom.aval, "shape", ())


def symbols_in(text: object) -> list[str]:
    """The sizes that a dimension, a shape or a message mentions, in order."""
    return list(dict.fromkeys(re.findall(r"\bsize\d+\b", str(text))))


def choices_in(text: str) -> Iterator[tuple[str, str, str]]:
    """Each ``min(a, b)`` or ``max(a, b)`` of sizes in a message, as the function and its operands."""
    for match in re.finditer(r"\b(min|max)\(", text):
        depth, comma = 0, 0
        for at, character in enumerate(text[match.end() :], match.end()):
            depth += (character == "(") - (character == ")")
            if character == "," and depth == 0:
                comma = at
            elif depth < 0:
                if comma and symbols_in(text[match.end() : at]):
                    yield match[1], text[match.end() : comma], text[comma + 1 : at].strip()
                break


def _at_corners(operation: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    def on_ranges(left: Range, right: Range) -> Range:
        corners = [operation(a, b) for a in left for b in right]
        return min(corners), max(corners)

    return on_ranges


def _floordiv_range(left: Range, right: Range) -> Range:
    if right[0] > 0 or right[1] < 0:
        return _at_corners(operator.floordiv)(left, right)
    largest = max(map(abs, left))
    return -largest, largest


_RING: Algebra = {"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Pow": operator.pow}
_INTS: Algebra = {
    **_RING,
    "int": int,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}
_ARRAYS: Algebra = {**_INTS, "max": jnp.maximum, "min": jnp.minimum}
_RANGES: Algebra = {
    **{name: _at_corners(_INTS[name]) for name in (*_RING, "max", "min")},
    "int": lambda value: (value, value),
    "floordiv": _floordiv_range,
    "mod": lambda _, divisor: (min(0, divisor[0] + 1), max(0, divisor[1] - 1)),
}


@lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


def _evaluate(dim: Dim, symbols: Mapping[str, Any], algebra: Algebra) -> Any:
    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name):
                return symbols[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return algebra["Sub"](algebra["int"](0), visit(operand))
            case ast.BinOp(left=left, op=operation, right=right):
                return algebra[type(operation).__name__](visit(left), visit(right))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return algebra[name](*map(visit, arguments))
        return algebra["int"](ast.literal_eval(node))

    return visit(_parse(str(dim)))


def evaluate(dim: Dim, counts: Mapping[str, Any]) -> Any:
    """The value of ``dim``, given each symbol's as a scalar array."""
    return _evaluate(dim, counts, _ARRAYS) if is_symbolic_dim(dim) else dim


def evaluate_at(dim: Dim, symbol: str, count: int) -> int:
    """The value of an expression in one symbol."""
    return _evaluate(dim, {symbol: count}, _INTS)


def extent(dim: Dim, bounds: Mapping[str, int]) -> Range:
    """Limits below and above ``dim``, when each symbol lies between 0 and its bound."""
    return _evaluate(dim, {name: (0, bound) for name, bound in bounds.items()}, _RANGES)
