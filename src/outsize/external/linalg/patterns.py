"""Recognising what JAX wraps around its factorisations, each of which would cost a pass over the matrix."""

from typing import NamedTuple

from outsize.ir.graph import Value


def _operands(value: Value, name: str) -> list[Value] | None:
    return value.node.inputs if value.node and value.node.name == name else None


def _equals(value: Value, number: int) -> bool:
    while inner := _operands(value, "broadcast_in_dim"):
        value = inner[0]
    return value.literal is not None and bool(value.literal == number)


class Unwrapped(NamedTuple):
    """The matrix behind a value, and whether the value is its transpose and its conjugate."""

    value: Value
    is_transposed: bool = False
    is_conjugated: bool = False


def unwrapped(value: Value) -> Unwrapped:
    swapped = (*range(value.ndim - 2), value.ndim - 1, value.ndim - 2)
    if value.node and value.node.name == "transpose" and tuple(value.node.params["permutation"]) == swapped:
        inner = unwrapped(value.node.inputs[0])
        return inner._replace(is_transposed=not inner.is_transposed)
    if (operands := _operands(value, "conj")) and operands[0].dtype == value.dtype:
        inner = unwrapped(operands[0])
        return inner._replace(is_conjugated=not inner.is_conjugated)
    return Unwrapped(value)


def _double_of(value: Value) -> Value | None:
    """Return ``x`` if the value is ``x / 2``, which JAX may do to each part of a complex number."""
    if quotient := _operands(value, "div"):
        return quotient[0] if _equals(quotient[1], 2) else None
    parts = [_double_of(part) for part in _operands(value, "complex") or ()]
    wholes = [part and _operands(part, name) for part, name in zip(parts, ("real", "imag"))]
    return wholes[0][0] if wholes and wholes[0] and wholes[0] == wholes[1] else None


def unsymmetrized(value: Value) -> Value | None:
    """Return ``x`` if the value is ``(x + x.conj().mT) / 2``."""
    total = _double_of(value)
    if not (total and (terms := _operands(total, "add"))):
        return None
    first, second = map(unwrapped, terms)
    adjoint = first.value, not first.is_transposed, first.is_conjugated != (value.dtype.kind == "c")
    return terms[0] if second == adjoint else None


def is_lower_mask(mask: Value) -> bool:
    """Return True if a mask is that of `jnp.tril`: true on and under the diagonal of the last two axes."""
    if mask.node and mask.node.name == "broadcast_in_dim":
        (inner,), axes = mask.node.inputs, tuple(mask.node.params["broadcast_dimensions"])
        is_last = axes[-2:] == (mask.ndim - 2, mask.ndim - 1) and inner.shape[-2:] == mask.shape[-2:]
        return is_last and is_lower_mask(inner)
    sides = _operands(mask, "ge")
    return sides is not None and all(_counts(x, mask, axis) for x, axis in zip(sides, (-2, -1)))


def _counts(value: Value, mask: Value, axis: int) -> bool:
    """Return True if a value holds the index along an axis of the mask."""
    if (terms := _operands(value, "add")) and _equals(terms[1], 0):
        value = terms[0]
    if not (value.node and value.node.name == "iota" and value.shape == mask.shape):
        return False
    is_exact = value.dtype.kind == "i" and value.dtype.itemsize >= 4
    return is_exact and value.node.params["dimension"] == mask.ndim + axis


def is_zero(value: Value) -> bool:
    return _equals(value, 0)
