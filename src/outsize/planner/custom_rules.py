"""Tiling rules for users' own primitives, written as einsum subscripts."""

import re
from collections.abc import Callable

import jax
from jax.extend.core import Primitive

from outsize.ir.functions import ArgumentError
from outsize.ir.graph import Node, Value
from outsize.rewrites.registry import REWRITES
from outsize.tiling.reductions import COMBINERS, accumulator_dtype, combining
from outsize.tiling.rules import RULES, TRANSCENDENTAL, Factor, Kind, TileContext, Tiling

_TERM = r"(?:\.\.\.)?[a-zA-Z]*"
_SUBSCRIPTS = re.compile(rf"{_TERM}(,{_TERM})*->{_TERM}(,{_TERM})*")


def register_tiling_rule(
    primitive: Primitive,
    subscripts: str | Callable[..., str],
    *,
    combine: str | None = None,
    whole: str = "",
    workspace: float = 1,
    override: bool = False,
) -> None:
    """Say how a primitive splits, so that it can run on arrays that do not fit.

    The primitive is applied to tiles with its parameters unchanged, so it must not depend on position.

    Args:
        primitive: One that has abstract evaluation and a lowering.
        subscripts: A letter for each axis of each operand and result, as in ``"...ij,j->...i"``; or a
            function of the operands' types and the parameters that gives such text. A letter that every
            result has is parallel.
        combine: How results from tiles combine along letters that no result has: ``"sum"``, ``"prod"``,
            ``"max"``, ``"min"``, ``"and"``, ``"or"`` or ``"xor"``. By default those axes are not cut.
        whole: Letters that must not be cut.
        workspace: The memory that it needs besides its operands and results, relative to them.
        override: Whether an existing rule may be replaced.

    >>> from jax.extend.core import Primitive
    >>> register_tiling_rule(Primitive("column_norms"), "ij->j", combine="sum")
    """
    if not isinstance(primitive, Primitive):
        raise ArgumentError(f"register_tiling_rule takes a jax.extend.core.Primitive, not {primitive!r}.")
    if (primitive.name in RULES or primitive.name in REWRITES) and not override:
        raise ArgumentError(
            f"`{primitive.name}` has a tiling rule already. Pass override=True to replace it."
        )
    if combine is not None and combine not in COMBINERS:
        raise ArgumentError(f"combine={combine!r} must be None or one of {', '.join(COMBINERS)}.")
    if not callable(subscripts):
        _terms(subscripts)

    def rule(node: Node) -> Tiling:
        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in node.inputs]
        text = subscripts(*types, **node.params) if callable(subscripts) else subscripts
        return _tiling(node, text, combine, whole, workspace)

    RULES[primitive.name] = rule
    REWRITES.pop(primitive.name, None)


def _terms(text: object) -> list[list[str]]:
    if not (isinstance(text, str) and _SUBSCRIPTS.fullmatch(text.replace(" ", ""))):
        raise ArgumentError(
            f'The subscripts {text!r} must be like "ij,j->i", with "..." only at the start of a term.'
        )
    return [
        side.split(",") if side or i else [""] for i, side in enumerate(text.replace(" ", "").split("->"))
    ]


def _tiling(node: Node, text: str, combine: str | None, whole: str, workspace: float) -> Tiling:
    lengths: dict[str | int, int] = {}
    misfit = ArgumentError(
        f"The subscripts {text!r} do not fit `{node.name}` at {node.source}, which takes {node.inputs} and "
        f"gives {node.outputs}. Give each axis one letter, and each letter one length."
    )

    def letters(term: str, value: Value) -> list[str | int]:
        named: list[str | int] = list(term.removeprefix("..."))
        axes = [*range(len(named) - value.ndim, 0), *named] if term.startswith("...") else named
        if not len(axes) == len(set(axes)) == value.ndim:
            raise misfit
        if any(lengths.setdefault(axis, n) != n for axis, n in zip(axes, value.shape)):
            raise misfit
        return axes

    sides = list(zip(_terms(text), (node.inputs, node.outputs)))
    if any(len(terms) != len(values) for terms, values in sides):
        raise misfit
    operands, results = (list(map(letters, terms, values)) for terms, values in sides)

    def kind(letter: str | int) -> Kind:
        given = [letter in axes for axes in results]
        if letter in set(whole) or not any(letter in axes for axes in operands):
            return Kind.WHOLE
        return Kind.PARALLEL if all(given) else Kind.REDUCED if combine and not any(given) else Kind.WHOLE

    def partial(tile: TileContext, *tiles: jax.Array) -> list[jax.Array]:
        return [part.astype(accumulator_dtype(part.dtype)) for part in tile.bind(*tiles)]

    order = list(lengths)
    return Tiling(
        [Factor(lengths[letter], kind(letter)) for letter in order],
        [[order.index(letter) for letter in axes] for axes in operands],
        [[order.index(letter) for letter in axes] for axes in results],
        reduction=combining(combine, partial, node.outputs[0].dtype) if combine else None,
        cost=TRANSCENDENTAL,
        workspace=workspace,
        maskable=False,
    )
