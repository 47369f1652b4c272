"""Fourier transforms that do not fit in a tile, one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax import lax
from jax.lax import FftType

from outsize.ir.graph import DType, Node, Replacement
from outsize.machine import Machine
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.tiling.fft import INVERSES, AxisTransform, fft_workspace


def footprint(kind: FftType, lengths: Sequence[int], dtype: DType) -> float:
    """Return the bytes that a kernel holds for one transform, whose spectrum has this dtype."""
    is_real = kind in (FftType.RFFT, FftType.IRFFT)
    both_sides = math.prod(lengths) * dtype.itemsize * (1 if is_real else 2)
    return both_sides * (1.5 + fft_workspace(kind, lengths))


def fits_whole(kind: FftType, lengths: Sequence[int], dtype: DType, machine: Machine) -> bool:
    return footprint(kind, lengths, dtype) <= machine.working * 2 // 3


def spectrum_dtype(node: Node) -> DType:
    return np.promote_types(node.outputs[0].dtype, np.complex64)


def fits_in_tile(node: Node, context: RewriteContext) -> bool:
    """Return True if one transform of an ``fft`` node can be done whole."""
    kind, lengths = node.params["fft_type"], node.params["fft_lengths"]
    return context.fits or fits_whole(kind, lengths, spectrum_dtype(node), context.machine)


@rewrite("fft")
def axis_by_axis(node: Node, context: RewriteContext) -> Proposal:
    """One axis at a time, if need be; a long axis in three passes, or else by Bluestein's method."""
    (operand,), kind, lengths = node.inputs, node.params["fft_type"], node.params["fft_lengths"]
    if fits_in_tile(node, context):
        return None
    transform = AxisTransform(operand.ndim - len(lengths), kind, int(lengths[0]), spectrum_dtype(node))
    if len(lengths) > 1:
        if kind in INVERSES:  # a real transform is the first on the way there, and the last on the way back
            return lambda x: lax.fft(replace(transform, kind=FftType.IFFT)(x), kind, lengths[1:])
        return lambda x: replace(transform, kind=FftType.FFT)(lax.fft(x, kind, lengths[1:]))
    # JAX converts the operand and moves the axis to the end. Folding either result would mean storing it.
    maker, order = operand.node, tuple(range(operand.ndim))
    if maker and maker.name == "convert_element_type" and kind != FftType.IRFFT:
        operand = maker.inputs[0]
    if operand.node and operand.node.name == "transpose":
        order, operand = operand.node.params["permutation"], operand.node.inputs[0]
    return Replacement(lambda x: replace(transform, axis=int(order[-1]))(x).transpose(order), [operand])
