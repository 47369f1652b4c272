"""Primitives that treat each slot of a dynamic axis by itself, so that nothing need move."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from outsize.bounded.interpreter import Padding
from outsize.bounded.layout import Padded, SlotLayout, common, is_differentiable, slots_of
from outsize.bounded.symbols import shape_of
from outsize.ir.interpreter import bind
from outsize.ir.primitives import ELEMENTWISE


def aligned(operands: Sequence[Padded], shape: Sequence[Any]) -> tuple[list[Padded], tuple[SlotLayout, ...]]:
    """Operands that broadcast to ``shape``, brought to the same layouts; and those layouts."""
    layouts = tuple(
        common([x.layouts[axis] for x in operands if x.layouts and x.layouts[axis].dim == dim])
        for axis, dim in enumerate(shape)
    )

    def align(x: Padded) -> Padded:
        x = x.arranged([layout if own.is_dynamic else own for own, layout in zip(x.layouts, layouts)])
        stretched = [
            axis for axis, each in enumerate(layouts) if each.is_dynamic and axis not in x.dynamic_axes
        ]
        if not stretched or not is_differentiable(x.data):
            return x
        # The transpose of a broadcast is a sum, which must not take in the padding.
        return Padded(jnp.broadcast_to(x.data, slots_of(layouts)), layouts).masked(0, stretched)

    return [align(x) for x in operands], layouts


@Padding.rule(*ELEMENTWISE, "random_seed", "random_fold_in", "random_clone")
def _elementwise(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    inputs, layouts = aligned(operands, shape_of(eqn.outvars[0]))
    return [Padded(data, layouts) for data in bind(eqn, [x.data for x in inputs])]


@Padding.rule("optimization_barrier", "device_put")
def _identities(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    return [Padded(data, x.layouts) for data, x in zip(bind(eqn, [x.data for x in operands]), operands)]


def _windowed_axes(params: Mapping[str, Any], rank: int) -> Iterable[int]:
    idle = {"window_dimensions": 1, "window_strides": 1, "padding": (0, 0), "base_dilation": 1}
    return [
        axis for axis in range(rank) if any(params[key][axis] != idle[key] for key in idle if key in params)
    ]


# The axes along which each of these mixes elements. Its other axes keep their places in all its
# operands and results.
_MIXED_AXES: dict[str, Callable[[Mapping[str, Any], int], Iterable[int]]] = {
    **dict.fromkeys(("bitcast_convert_type", "random_wrap", "random_unwrap"), lambda params, rank: ()),
    **dict.fromkeys(
        ("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"),
        lambda params, rank: (rank - 2, rank - 1),
    ),
    **dict.fromkeys(
        (
            *("reduce_window_sum", "reduce_window_max", "reduce_window_min"),
            *("select_and_scatter_add", "select_and_gather_add"),
        ),
        _windowed_axes,
    ),
    "fft": lambda params, rank: range(rank - len(params["fft_lengths"]), rank),
    "top_k": lambda params, rank: [params["axis"]],
}


@Padding.rule(*_MIXED_AXES)
def batched(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    """Apply a primitive for which every dynamic axis is a batch axis."""
    first = operands[0]
    mixed = _MIXED_AXES[eqn.primitive.name](eqn.params, len(first.layouts))
    if any(x.dynamic_axes != first.dynamic_axes for x in operands) or set(mixed) & set(first.dynamic_axes):
        padding.refuse(eqn)

    def layouts(shape: Sequence[Any]) -> tuple[SlotLayout, ...]:
        return tuple(
            first.layouts[i] if is_symbolic_dim(dim) else SlotLayout.static(dim)
            for i, dim in enumerate(shape)
        )

    inputs = [x.arranged(layouts(shape_of(atom))).masked().data for x, atom in zip(operands, eqn.invars)]
    return [Padded(data, layouts(shape_of(var))) for data, var in zip(bind(eqn, inputs), eqn.outvars)]


@Padding.rule("random_bits", "random_split")
def _random(padding: Padding, eqn: JaxprEqn, keys: Padded) -> list[Padded]:
    shape = eqn.params["shape"]
    if any(map(is_symbolic_dim, shape)):
        # These bits depend on the flat index alone, so padding at the end does not change them.
        by_index = jax.config.jax_threefry_partitionable and str(keys.dtype) == "key<fry>"
        if not by_index or any(map(is_symbolic_dim, shape[1:])):
            padding.refuse(eqn, "needs partitionable threefry keys, and only its first axis may be dynamic")
    elif keys.dynamic_axes and str(keys.dtype) != "key<fry>":
        padding.refuse(eqn, "needs threefry keys")
    layouts = tuple(map(padding.packed, shape))
    return [Padded(data, keys.layouts + layouts) for data in bind(eqn, [keys.data], shape=slots_of(layouts))]
