"""What runs the tiles of a pass and the tasks of a stage. The default is this process's own threads."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from outsize.external.base import ExternalOp, Stage
from outsize.ir.graph import Value
from outsize.planner.locations import Medium
from outsize.planner.plan import ExternalStep, Pass, Plan
from outsize.runtime import arrays
from outsize.runtime.arrays import ScratchFiles, Stored
from outsize.runtime.grid import grid_of
from outsize.runtime.kernels import kernels_of
from outsize.runtime.state import StageState, TileState
from outsize.runtime.tile_loop import TileLoop
from outsize.storage import Sink, Source


class Hooks(NamedTuple):
    """How a back end tells the executor of its progress through a step."""

    advance: Callable[[float], None]  # by a share of the step
    save_point: Callable[[], None]  # the step's state is whole


class Backend(Protocol):
    def described(self, plan: Plan) -> Plan:
        """Return a plan whose steps say where they would run."""

    def begin(
        self,
        plan: Plan,
        inputs: Sequence[Stored],
        sinks: Sequence[Sink],
        scratch: ScratchFiles,
        folder: Path | None,
    ) -> None:
        """Prepare to run a plan, whose intermediates go to ``folder`` if given. Raise if it cannot run."""

    def medium(self, value: Value, planned: Medium) -> Medium:
        """Return where a step must put one of its results."""

    def operation(self, step: ExternalStep) -> ExternalOp:
        """Return a step's operation, cut into tasks that suit this back end."""

    def run_tiles(
        self,
        step: Pass,
        operands: Sequence[Stored],
        sinks: Mapping[int, Sink],
        state: TileState,
        hooks: Hooks,
    ) -> None:
        """Run a pass from ``state`` to its end."""

    def run_tasks(
        self,
        step: ExternalStep,
        stage: Stage,
        sources: Sequence[Stored],
        sinks: Sequence[Sink],
        state: StageState,
        hooks: Hooks,
    ) -> None:
        """Run a stage from ``state`` to its end."""

    def copy(self, array: Stored, sink: Sink, start: Sequence[int] | None = None) -> None: ...

    def close(self) -> None: ...


class ThreadBackend:
    """Runs tiles on a pool of threads, and tasks one after the other, since each may take all the memory."""

    def described(self, plan: Plan) -> Plan:
        return plan

    def begin(
        self,
        plan: Plan,
        inputs: Sequence[Stored],
        sinks: Sequence[Sink],
        scratch: ScratchFiles,
        folder: Path | None,
    ) -> None:
        self._buffer = plan.machine.buffer

    def medium(self, value: Value, planned: Medium) -> Medium:
        return planned

    def operation(self, step: ExternalStep) -> ExternalOp:
        return step.op

    def run_tiles(
        self,
        step: Pass,
        operands: Sequence[Stored],
        sinks: Mapping[int, Sink],
        state: TileState,
        hooks: Hooks,
    ) -> None:
        grid = grid_of(step)

        def on_tile() -> None:
            hooks.advance(1 / grid.total)
            if state.tile < grid.total:
                hooks.save_point()

        if state.tile:
            hooks.advance(state.tile / grid.total)
        TileLoop(grid, kernels_of(step), operands, sinks, state).run(
            grid.total, step.tiles.workers, on_tile, step.tiles.helpers
        )

    def run_tasks(
        self,
        step: ExternalStep,
        stage: Stage,
        sources: Sequence[Stored],
        sinks: Sequence[Sink],
        state: StageState,
        hooks: Hooks,
    ) -> None:
        readable: list[Source] = [arrays.as_source(source) for source in sources]
        watched = [
            WatchedSink(sink, lambda n: hooks.advance(n / max(step.bytes_written, n, 1))) for sink in sinks
        ]
        while state.task < stage.tasks:
            stage.run(state.task, readable, watched)
            state.task += 1
            hooks.save_point()

    def copy(self, array: Stored, sink: Sink, start: Sequence[int] | None = None) -> None:
        arrays.copy(array, sink, self._buffer, start)

    def close(self) -> None:
        """Nothing outlasts a step."""


class WatchedSink(Sink):
    """Tells of the bytes of each write, so that a long task shows progress and can be stopped."""

    def __init__(self, sink: Sink, on_write: Callable[[int], None]) -> None:
        self.shape, self.dtype, self.layout = sink.shape, sink.dtype, sink.layout
        self._sink, self._on_write = sink, on_write

    def buffer(self, start: Sequence[int], size: Sequence[int]) -> np.ndarray:
        return self._sink.buffer(start, size)

    def write(self, start: Sequence[int], block: np.ndarray) -> None:
        self._sink.write(start, block)
        self._on_write(block.nbytes)

    def sync(self) -> None:
        self._sink.sync()
