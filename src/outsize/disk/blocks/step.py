"""One method of a `CustomOp` as an external operation, which plain JAX can also run, map and compile."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

from outsize.disk.blocks.base import UserOp
from outsize.disk.blocks.boxes import BoxReader, BoxWriter
from outsize.disk.blocks.schedule import BlockError
from outsize.engine import settings
from outsize.errors import UnsupportedError
from outsize.external.base import ExternalOp, Stage, Traffic
from outsize.ir.graph import Value
from outsize.machine import Machine
from outsize.runtime.arrays import readable
from outsize.storage import MemorySink, MemorySource, Sink, Source


@dataclass(frozen=True, eq=False)
class CustomStep(ExternalOp):
    """A single task, in which ``call(op, operands, results)`` calls the user's ``method``."""

    name = "custom_op"
    op: UserOp
    options: Mapping[str, object]  # with the method's code, these tell a resumed run which operation it is
    declared: int  # bytes
    method: Callable[..., None]
    call: Callable[..., object]
    results: tuple[ShapedArray, ...]

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}.{self.method.__name__}"

    @property
    def label(self) -> str:
        return repr(self)

    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        return self.results

    def least_memory(self) -> int:
        return -(-self.declared * 8 // 7)

    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic:
        return Traffic([value.nbytes for value in operands])

    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]:
        # The task may read back what it wrote. It can still run again, since it never sees older contents.
        run = functools.partial(self._run, [value.dtype for value in operands], memory)
        return [Stage(run, 1, [*operands, *results], results)]

    def _run(
        self,
        dtypes: Sequence[np.dtype],
        memory: int,
        task: int,
        sources: Sequence[Source],
        sinks: Sequence[Sink],
    ) -> None:
        op: Any = copy.copy(self.op)  # so that calls share no attributes
        budget = memory * 7 // 8  # the rest is for converting what it writes
        object.__setattr__(op, "budget", budget)  # it may be a frozen dataclass
        operands = [BoxReader(x, dtype, f"an input of {self}", budget) for x, dtype in zip(sources, dtypes)]
        results = [
            BoxWriter(x, sink, f"a result of {self}", budget)
            for x, sink in zip(sources[len(dtypes) :], sinks)
        ]
        if (returned := self.call(op, operands, results)) is not None:
            raise BlockError(
                f"{self} returned a {type(returned).__name__}. Write into its first argument instead, "
                "as in out[i:j] = block."
            )
        for result in results:
            result.fill_gaps()

    def in_memory(self, available: int, *operands: jax.Array | np.ndarray) -> list[np.ndarray]:
        """Return the results for arrays in memory, with no plan."""
        arrays = list(map(np.asarray, operands))
        sinks = [MemorySink(aval.shape, aval.dtype) for aval in self.results]
        sources = [*(MemorySource(array, "An array in memory") for array in arrays), *map(readable, sinks)]
        dtypes = [jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays]
        self._run(dtypes, max(available, self.least_memory()), 0, sources, sinks)
        return [sink.array for sink in sinks]


def _available() -> int:
    return Machine(settings.current().budget).working


def _evaluate(*operands: jax.Array, op: CustomStep) -> list[jax.Array]:
    return jax.device_put(op.in_memory(_available(), *operands))


def _call_back(*operands: jax.Array, op: CustomStep) -> list[jax.Array]:
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in op.results]
    return jax.pure_callback(functools.partial(op.in_memory, _available()), types, *operands)


def _batch(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, op: CustomStep
) -> tuple[list[jax.Array], list[int]]:
    mapped = {i: jax.numpy.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    results = lax.map(lambda rows: op(*(rows.get(i, x) for i, x in enumerate(operands))), mapped)
    return results, [0] * len(results)


def _refuse_jvp(primals: object, tangents: object, *, op: CustomStep) -> None:
    raise UnsupportedError(
        f"{op} cannot be differentiated: a CustomOp has first derivatives only. For higher ones, write it as "
        "a BlockParallelOp or in plain JAX."
    )


CustomStep.primitive.def_impl(_evaluate)
mlir.register_lowering(CustomStep.primitive, mlir.lower_fun(_call_back), cacheable=False)
batching.primitive_batchers[CustomStep.primitive] = _batch
ad.primitive_jvps[CustomStep.primitive] = _refuse_jvp
