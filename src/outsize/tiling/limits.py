"""Refusals of integer results that would wrap."""

import numpy as np

from outsize.errors import UnsupportedError
from outsize.ir.graph import DType, Node, Value


def require_index_fits(node: Node, largest: int, dtype: DType) -> None:
    """Refuse an index or a count that JAX's default integer might not hold."""
    if dtype == np.int32 and largest > np.iinfo(np.int32).max:
        raise UnsupportedError(
            f"`{node.name}` at {node.source} gives an index or a count of up to {largest:,}, which int32 "
            'cannot hold. Switch on 64-bit types: jax.config.update("jax_enable_x64", True).'
        )


def require_count_fits(node: Node, terms: Value, count: int) -> None:
    """Refuse a sum of ``count`` truth values or ones that might wrap."""
    origin = terms
    while origin.node and origin.node.name in (
        "broadcast_in_dim",
        "convert_element_type",
        "reshape",
        "transpose",
    ):
        origin = origin.node.inputs[0]
    if origin.dtype == np.bool_ or origin.literal == 1:
        require_index_fits(node, count, terms.dtype)
