"""Fourier transforms."""

import math

from outsize.ir.graph import Node
from outsize.tiling.rules import TRANSCENDENTAL, Tiling, batched, rule

_LARGEST_RADIX = 100


@rule("fft")
def fft(node: Node) -> Tiling:
    """Parallel along batch axes; whole along the transformed ones."""
    lengths = node.params["fft_lengths"]
    count = node.inputs[0].ndim - len(lengths)
    # A length with a large prime factor is padded to over twice its size, in several complex buffers.
    padded = 4.5 if node.inputs[0].dtype == node.outputs[0].dtype else 9
    workspace = padded if any(map(_has_large_factor, lengths)) else 1
    return batched(node, count, cost=4 * TRANSCENDENTAL * math.prod(lengths), workspace=workspace)


def _has_large_factor(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length > 1 and length % factor == 0:
            length //= factor
    return length > 1
