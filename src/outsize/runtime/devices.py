"""The device that kernels run on, and arrays in its memory."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

import jax
import numpy as np
from jax import lax

from outsize.storage import Layout, Source
from outsize.storage.boxes import WINDOW, fit
from outsize.storage.chunked import digest

T = TypeVar("T")
Device: TypeAlias = Any  # `jax.Device`, which is not declared as a type


def current() -> Device:
    """JAX's default device."""
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


@contextlib.contextmanager
def following(operands: Sequence[object]) -> Iterator[Callable[[list[T]], list[T]]]:
    """Run on the one device that operands are committed to, if there is such, as `jax.jit` does.

    It gives a function that commits the results there.
    """
    held = {device for x in operands if _is_committed(x) for device in x.devices()}
    if len(held) != 1:
        yield lambda results: results
        return
    [device] = held

    def committed(result: Any) -> Any:
        is_free = isinstance(result, jax.Array) and not result.committed
        return jax.device_put(result, device) if is_free else result

    with contextlib.nullcontext() if device == current() else jax.default_device(device):
        yield lambda results: list(map(committed, results))


def _is_committed(x: object) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


def is_accelerator(device: Device) -> bool:
    return device.platform != "cpu"


def default_budget(device: Device) -> int | None:
    """At most three quarters of what is free, in steps so coarse that plans are seldom made anew."""
    figures = device.memory_stats() if is_accelerator(device) else None
    if not figures or "bytes_limit" not in figures:
        return None
    share = max(figures["bytes_limit"] - figures["bytes_in_use"], 2) * 3 // 4
    step = 1 << max(share.bit_length() - 2, 0)
    return share // step * step


def is_in_host_memory(array: jax.Array) -> bool:
    """Whether NumPy can see ``array`` without a copy."""
    return len(array.devices()) == 1 and not any(map(is_accelerator, array.devices()))


def part(array: jax.Array, start: Sequence[int], size: Sequence[int]) -> jax.Array:
    """A box of an array, on its own device. The start is an argument, so all boxes of a size compile once."""
    with jax.enable_x64(True):  # for starts past 2**31, and so that a 64-bit array stays one
        return lax.dynamic_slice(array, [np.int64(at) for at in start], size)


class DeviceSource(Source):
    """An array on an accelerator or on several devices, which reaches the host a box at a time."""

    def __init__(self, array: jax.Array) -> None:
        self.array, self.shape, self.dtype, self.name = (
            array,
            array.shape,
            array.dtype,
            "An array on a device",
        )
        self.layout = Layout(tuple(range(array.ndim)))

    def read(self, start: Sequence[int], out: np.ndarray) -> None:
        out[...] = np.asarray(part(self.array, start, out.shape))

    def check(self) -> None:
        """A JAX array cannot change."""

    def identity(self) -> Hashable:
        return digest(self, fit(self.shape, WINDOW // self.dtype.itemsize))
