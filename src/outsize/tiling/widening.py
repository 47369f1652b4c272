"""Narrow operands of float32 products, converted exactly to dtypes that a GPU multiplies rightly.

There, XLA gets thin products of FP8 and float16 wrong, aborts on matmuls of int8, gets their convolutions
wrong, and has few convolutions of FP8.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

T = TypeVar("T")

_THINNEST_NARROW = 32
_FP8 = jnp.float8_e4m3fn, jnp.float8_e5m2

Widen = Callable[[Sequence[Array]], Sequence[Array]]


def for_matmul(sides: Sequence[Array], numbers: lax.DotDimensionNumbers) -> Sequence[Array]:
    summed, batch = numbers
    lengths = [math.prod(sides[0].shape[axis] for axis in summed[0])]
    for x, own_summed, own_batch in zip(sides, summed, batch):
        lengths.append(
            math.prod(n for axis, n in enumerate(x.shape) if axis not in (*own_summed, *own_batch))
        )
    if min(lengths) < _THINNEST_NARROW:
        return [x.astype(np.float32) for x in sides]
    dtypes = [x.dtype for x in sides]
    is_fp8 = all(dtype in _FP8 for dtype in dtypes) and _FP8[0] in dtypes  # no unit multiplies two e5m2
    return sides if is_fp8 and not batch[0] and not any(n % 16 for n in lengths) else to_common_float(sides)


def to_common_float(sides: Sequence[Array]) -> Sequence[Array]:
    """In the narrowest of bfloat16, float16 and float32 that holds them all."""
    wide = {x.dtype for x in sides if x.dtype not in (*_FP8, np.int8)}
    dtype: DTypeLike = jnp.bfloat16 if wide <= {np.dtype(jnp.bfloat16)} else np.float32
    return [x.astype(np.float16 if wide == {np.dtype(np.float16)} else dtype) for x in sides]


def on_any_platform(product: Callable[..., T], sides: Sequence[Array], dtype: DTypeLike, widen: Widen) -> T:
    """``product`` of ``sides``, giving ``dtype``. A cluster's platform may differ from ours."""
    sizes = [x.dtype.itemsize for x in sides]
    if dtype != np.float32 or min(sizes) >= 4 or max(sizes) > 4:
        return product(*sides)
    return lax.platform_dependent(*sides, cpu=product, default=lambda *sides: product(*widen(sides)))
