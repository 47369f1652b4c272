"""Packing four-bit results two to a byte, as part of the program that writes them to a file."""

import weakref
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from outsize.ir.tracing import Program, trace

FOUR_BITS = {dtype.name: dtype for dtype in map(np.dtype, (jnp.float4_e2m1fn, jnp.int4))}

# Kept while the original program lives, so that a second call finds its plan.
_packing: weakref.WeakKeyDictionary[Program, dict[frozenset[int], Program]] = weakref.WeakKeyDictionary()


def _packed(leaves: Sequence[Any], positions: Container[int]) -> list[Any]:
    """Return ``leaves``, with those at ``positions`` as the bytes that a `NibbleSource` reads."""
    return [_pairs(x) if i in positions else x for i, x in enumerate(leaves)]


def _pairs(x: jax.Array) -> jax.Array:
    codes = lax.bitcast_convert_type(x, jnp.uint4).astype(jnp.uint8)
    if not x.ndim:
        return codes
    codes = jnp.pad(codes, [(0, 0)] * (x.ndim - 1) + [(0, padding(x))])
    low, high = (lax.slice_in_dim(codes, min(i, codes.shape[-1]), None, 2, axis=-1) for i in (0, 1))
    return low | (high << 4)


def padding(x: Any) -> int:
    """Return 1 if the last byte of each row of ``x`` holds a single element, and otherwise 0."""
    return x.shape[-1] % 2 if x.shape else 0


def with_packed_results(program: Program, positions: frozenset[int]) -> Program:
    """Return a program of the same flat arguments, whose results at ``positions`` are packed."""
    if not positions:
        return program
    known, jaxpr = _packing.setdefault(program, {}), program.jaxpr
    if positions not in known:
        known[positions] = trace(
            lambda *args: _packed(jaxpr_as_fun(jaxpr)(*args), positions), *jaxpr.in_avals
        )
    return known[positions]
