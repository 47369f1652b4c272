"""Short filters under ``vmap``, which keep the axes of their array and so fuse with each other."""

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.graph import Node, Replacement
from outsize.rewrites.registry import Proposal, RewriteContext, rewrite
from outsize.tiling.convolution import is_short_filter


@rewrite("conv_general_dilated")
def unmerged_batch(node: Node, context: RewriteContext) -> Proposal:
    # `vmap` merges its axes into the batch, where a range of one of them is no box. As further axes of
    # space, along which the filter has one tap, they stay apart.
    (image, kernel), result, params = node.inputs, node.outputs[0], node.params
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    if image_axes[0] or result_axes[0] or not (context.is_large(image.nbytes) and is_short_filter(node)):
        return None
    source = value = image
    while value.node and value.node.name == "reshape":
        value = value.node.inputs[0]
        if value.ndim > source.ndim and value.shape[1 - image.ndim :] == image.shape[1:]:
            source = value
    more = source.ndim - image.ndim
    if not more:
        return None

    def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
        return 0, *(axis + more for axis in axes[1:]), *range(1, more + 1)

    def convolve(x: Array, taps: Array) -> Array:
        ones = (1,) * more
        changes = {
            **{name: (*params[name], *ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation")},
            "padding": (*params["padding"], *[(0, 0)] * more),
            "dimension_numbers": lax.ConvDimensionNumbers(
                moved(image_axes), (*kernel_axes, *range(kernel.ndim, source.ndim)), moved(result_axes)
            ),
        }
        y = node.primitive.bind(x, taps.reshape(*kernel.shape, *ones), **{**params, **changes})
        return y.reshape(result.shape)

    return Replacement(convolve, [source, kernel])


@rewrite("conv_general_dilated")
def padded_first(node: Node, context: RewriteContext) -> Proposal:
    # As a node of its own, the padding is done once rather than for each tap.
    image, params = node.inputs[0], node.params
    if not (context.is_large(image.nbytes) and is_short_filter(node) and any(map(any, params["padding"]))):
        return None
    config = [(0, 0, 0)] * image.ndim
    for axis, widths, dilation in zip(
        params["dimension_numbers"][0][2:], params["padding"], params["lhs_dilation"]
    ):
        config[axis] = (*widths, dilation - 1)
    changes = {"padding": ((0, 0),) * (image.ndim - 2), "lhs_dilation": (1,) * (image.ndim - 2)}
    return lambda x, taps: node.primitive.bind(
        lax.pad(x, jnp.zeros((), x.dtype), config), taps, **{**params, **changes}
    )
