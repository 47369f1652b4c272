"""Running a NumPy function block by block, inside a plan."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outsize.labelled.expression import Apply, ArrayOp, Expression, carrier, expression
from outsize.storage import boxes
from outsize.storage.boxes import Shape

# The function's own temporaries are unknown to the planner, so it sees no more elements than this at a time.
_BLOCK = 2**18

_failures: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("failures")


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise what a function that is lowered and run inside raised, which XLA would turn into text."""
    failures: list[Exception] = []
    token = _failures.set(failures)
    try:
        yield
    except Exception:
        if failures:
            raise failures[0] from None
        raise
    finally:
        _failures.reset(token)


@dataclass(frozen=True)
class Core:
    """What a function takes or gives for each element of the axes that it is applied along."""

    shape: Shape
    dtype: np.dtype

    @property
    def is_wide(self) -> bool:
        """JAX narrows such values in callbacks, unless x64 is on for every thread. So they cross as words."""
        return self.dtype.itemsize >= 8 and self.dtype != np.complex64

    def crossing(self) -> jax.ShapeDtypeStruct:
        if self.is_wide:
            return jax.ShapeDtypeStruct((*self.shape, self.dtype.itemsize // 4), np.uint32)
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def send(self, x: Array) -> Array:
        if not self.is_wide:
            return x
        if self.dtype.kind == "c":
            return jnp.concatenate([lax.bitcast_convert_type(p, np.uint32) for p in (x.real, x.imag)], -1)
        return lax.bitcast_convert_type(x, np.uint32)

    def receive(self, words: Array) -> Array:
        if not self.is_wide:
            return words
        if self.dtype.kind == "c":
            return lax.complex(*(lax.bitcast_convert_type(p, np.float64) for p in jnp.split(words, 2, -1)))
        return lax.bitcast_convert_type(words, carrier(self.dtype))

    def values(self, words: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(words).view(self.dtype)[..., 0] if self.is_wide else words


@dataclass(frozen=True)
class Blockwise(ArrayOp):
    """A generalised ufunc. It lowers to a tuple of results, so its own shape is that of its loop."""

    function: Callable[..., Any]
    takes: tuple[Core, ...]
    gives: tuple[Core, ...]

    def lower(self, shape: Shape, *operands: Array) -> Any:
        ranks = [x.ndim for x in operands]
        host = functools.partial(self._on_host, _failures.get(), len(shape), ranks)

        def call(*cores: Array) -> list[Array]:
            sent = [core.send(x) for core, x in zip(self.takes, cores)]
            types = [core.crossing() for core in self.gives]
            results = jax.pure_callback(host, types, *sent, vmap_method="expand_dims")
            return [core.receive(x) for core, x in zip(self.gives, results)]

        loops = [x.shape[: x.ndim - len(core.shape)] for x, core in zip(operands, self.takes)]
        for axis in range(-1, -len(shape) - 1, -1):
            call = jax.vmap(
                call,
                [0 if loop[axis:][:1] == shape[axis:][:1] and len(loop) >= -axis else None for loop in loops],
            )
        repeated = [[k for k, n in enumerate(loop) if n != shape[k - len(loop)]] for loop in loops]
        return call(*(lax.squeeze(x, axes) for x, axes in zip(operands, repeated)))

    def _on_host(
        self, failures: list[Exception], loop_rank: int, ranks: list[int], *sent: Array
    ) -> list[np.ndarray]:
        try:
            arrays = [core.values(np.asarray(x)) for core, x in zip(self.takes, sent)]
            loop = np.broadcast_shapes(
                *(x.shape[: x.ndim - len(c.shape)] for x, c in zip(arrays, self.takes))
            )
            results = [np.empty(loop + c.crossing().shape, c.crossing().dtype) for c in self.gives]
            lane = max(1, *(math.prod(core.shape) for core in (*self.takes, *self.gives)))
            groups = len(loop) - loop_rank  # the axes of a `Batched`, which the function must not see
            size = (*[1] * groups, *boxes.fit(loop[groups:], max(1, _BLOCK // lane)))
            for _, place in boxes.tiles(loop, size):
                parts = [_part(x, place[:-1], rank) for x, rank in zip(arrays, ranks)]
                outs = [c.values(x)[place].squeeze(tuple(range(groups))) for c, x in zip(self.gives, results)]
                self._fill(parts, outs)
            return results
        except Exception as error:
            failures.append(error)
            raise

    def _fill(self, parts: list[np.ndarray], outs: list[np.ndarray]) -> None:
        with np.errstate(all="ignore"):
            given = self.function(*parts)
        name = getattr(self.function, "__name__", "The function")
        for result, out in zip(map(np.asarray, given if len(outs) > 1 else [given]), outs, strict=True):
            if result.shape != out.shape:
                raise ValueError(
                    f"{name} gave the shape {result.shape} for a block that needs {out.shape}. "
                    "Name the axes that it reduces or adds as core dimensions."
                )
            if not np.can_cast(result.dtype, out.dtype, "same_kind") and not _is_exact(result, out.dtype):
                raise TypeError(f"{name} gave {result.dtype}, not {out.dtype}. Correct output_dtypes.")
            np.copyto(out, result, casting="unsafe")


def _part(array: np.ndarray, place: Sequence[slice], rank: int) -> np.ndarray:
    """Return a copy, which the function may write to, of an operand's share of a block."""
    part = np.asarray(array[tuple(at if n > 1 else slice(None) for at, n in zip(place, array.shape))])
    return part.reshape(part.shape[part.ndim - rank :]).copy()


def _is_exact(values: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return values.dtype.kind != "c" and np.array_equal(values.astype(dtype), values)


def _pick(results: Sequence[Array], position: int) -> Array:
    return results[position]


def blockwise(
    function: Callable[..., Any],
    operands: Sequence[Expression],
    gives: Sequence[Core],
    core_ranks: Sequence[int] | None = None,
) -> list[Expression]:
    """Return the results of a function that sees the last ``core_ranks`` axes of its operands whole."""
    splits = [x.ndim - rank for x, rank in zip(operands, core_ranks or [0] * len(operands))]
    loop = np.broadcast_shapes(*(x.shape[:k] for x, k in zip(operands, splits)))
    takes = tuple(Core(x.shape[k:], x.dtype) for x, k in zip(operands, splits))
    call = expression(Blockwise(function, takes, tuple(gives)), operands, loop, bool)
    return [expression(Apply(_pick, (k,)), [call], loop + c.shape, c.dtype) for k, c in enumerate(gives)]
