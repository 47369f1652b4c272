"""Calling the engine with `DiskArray`s."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from outsize.disk.array import DiskArray
from outsize.engine.executable import Executable, Operand
from outsize.engine.options import CallOptions
from outsize.engine.placement import ResultRequest
from outsize.planner.plan import Plan
from outsize.runtime.monitors import Monitor
from outsize.storage import Source


class BoundCall(NamedTuple):
    """An executable with its arguments, and what is asked of its results."""

    executable: Executable
    arguments: Sequence[Operand]
    request: ResultRequest

    def _operands(self) -> list[Operand]:
        return [
            x._stored() if isinstance(x, DiskArray) else x
            for x in (*self.arguments, *self.executable.closed_over)
        ]

    def explain(self, options: CallOptions) -> Plan:
        return self.executable.explain(self._operands(), self.request, options)

    def run(
        self, options: CallOptions, watch: Callable[[Plan], Monitor] | None = None
    ) -> list[jax.Array | np.ndarray]:
        with jax.core.eval_context():
            results = self.executable.run(self._operands(), self.request, options, watch)
        types = self.executable.graph.outputs
        return [DiskArray(x, value.dtype) if isinstance(x, Source) else x for x, value in zip(results, types)]  # type: ignore[misc]
