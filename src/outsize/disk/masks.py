"""Indexing a `DiskArray` with boolean masks, which gives a size that depends on the data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outsize.disk.array import DiskArray, is_mask
from outsize.disk.lazy import bind_call
from outsize.engine.options import CallOptions
from outsize.engine.placement import MemorySpace
from outsize.ir.tracing import trace


def select(x: DiskArray, index: Any) -> DiskArray:
    """``x[index]``. Counting each mask first gives the result its true size."""
    parts = list(index) if isinstance(index, tuple) else [index]
    masks = {
        i: part if hasattr(part, "shape") else np.asarray(part)
        for i, part in enumerate(parts)
        if is_mask(part)
    }
    stand_ins = [
        np.broadcast_to(False, masks[i].shape) if i in masks else part for i, part in enumerate(parts)
    ]
    if not any(isinstance(part, DiskArray) for part in stand_ins):
        np.broadcast_to(False, x.shape)[tuple(stand_ins)]  # NumPy says whether the shapes match
    for mask in masks.values():  # it is used twice, and computing it again might flip an element
        if isinstance(mask, DiskArray):
            mask.block_until_ready()
    counts = {i: int(_run(jnp.count_nonzero, None, mask)) for i, mask in masks.items()}

    def pick(x: Any, masks: dict[int, Any]) -> Any:
        spread = [
            jnp.nonzero(masks[i], size=counts[i]) if i in masks else [part] for i, part in enumerate(parts)
        ]
        return x[tuple(entry for entries in spread for entry in entries)]

    return _run(pick, MemorySpace.DISK, x, masks)


def _run(f: Callable[..., Any], space: MemorySpace | None, *args: Any) -> Any:
    return bind_call(trace(f, *args), jax.tree.leaves(args), [space]).run(CallOptions.within())[0]


DiskArray._select = select
