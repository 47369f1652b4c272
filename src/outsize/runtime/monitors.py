"""What watches a run: the progress bar, the trimming of the heap, and the profiler."""

import itertools
import sys
import time
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

from outsize.planner.plan import ExternalStep, HostLoop, Plan, Step
from outsize.system.resources import Trimmer

if TYPE_CHECKING:
    from tqdm import tqdm

_DELAY = 2.0  # seconds before a bar appears


class Monitor:
    """Hears of every step, those inside loops and branches too."""

    def enter(self, step: Step) -> None: ...

    def advance(self, step: Step, share: float) -> None: ...

    def turn(self, step: Step, done: int) -> None:
        """Hear that a loop has ``done`` so many iterations."""

    def leave(self, step: Step) -> None: ...

    def close(self) -> None: ...


class HeapMonitor(Monitor):
    """Hands freed memory back to the system between tiles and between steps."""

    def __init__(self, budget: int) -> None:
        self._trim = Trimmer(budget)
        self._seen: set[int] = set()
        self._kept = 0

    def enter(self, step: Step) -> None:
        if id(step) not in self._seen:  # later turns of a loop do reuse the buffers of the first
            self._seen.add(id(step))
            self._trim.make_room(step.memory + max(step.resident - self._kept, 0))
        self._kept = step.resident
        self.leave(step)

    def leave(self, step: Step) -> None:
        # Each thread has a heap of its own, so an external operation and the kernels cannot reuse what the
        # other has freed.
        if isinstance(step, ExternalStep) and step.bytes_read > self._trim.budget:
            self._trim.now()
        self._trim()

    def advance(self, step: Step, share: float) -> None:
        self._trim()

    def close(self) -> None:
        self._trim()


class Profiler(Monitor):
    """Shares out the counts of a meter, and the time, among the steps."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self.by_step: dict[Step, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def enter(self, step: Step) -> None:
        self._add(step, -1)

    def leave(self, step: Step) -> None:
        self._add(step, 1)

    def _add(self, step: Step, sign: int) -> None:
        for name, amount in {**self._counts, "seconds": time.perf_counter(), "runs": sign > 0}.items():
            self.by_step[step][name] += sign * amount


def shows_progress(wanted: bool | None) -> bool:
    """Return ``wanted``, or by default whether a person is looking on."""
    if wanted is not None:
        return wanted
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())


class Progress(Monitor):
    """Counts the bytes that a plan moves, or the turns of a while loop, whose end nobody knows.

    ``wanted`` is True, False, or None for where a person looks on.
    """

    def __init__(self, plan: Plan, wanted: bool | None) -> None:
        self.is_on = shows_progress(wanted)
        self._due = time.monotonic() + (0 if wanted else _DELAY)
        self._passes = {step: number for number, step in enumerate(plan.passes, 1)} if self.is_on else {}
        self._total = sum(map(_weight, self._passes))
        self._offsets = dict(zip(self._passes, itertools.accumulate(map(_weight, self._passes), initial=0)))
        self._step: Step | None = None
        self._before, self._within = 0, 0.0
        self._loop: Step | None = None  # the outermost while loop that is running
        self._turns = 0
        self._bar: tqdm | None = None

    def enter(self, step: Step) -> None:
        if step in self._passes:
            self._step, self._before, self._within = step, self._offsets[step], 0
        if self._loop is None and isinstance(step, HostLoop) and step.condition:
            self.close()
            self._loop, self._turns = step, 0

    def leave(self, step: Step) -> None:
        if step is self._loop:
            self.close()
            self._loop = None

    def turn(self, step: Step, done: int) -> None:
        if step is self._loop:
            self._turns = done
            self.advance(step, 0)

    def advance(self, step: Step, share: float) -> None:
        """Count a share of a step, which may be inside the current one."""
        if self._step is None:
            return
        self._within += share * _weight(step)
        if self._bar is None and time.monotonic() < self._due:
            return
        done = self._turns if self._loop else int(self._before + min(self._within, _weight(self._step)))
        if self._bar is None:
            from tqdm import auto

            in_bytes = {"total": self._total, "unit": "B", "unit_scale": True, "unit_divisor": 1024}
            unit: dict[str, Any] = {"unit": " iterations"} if self._loop else in_bytes
            self._bar = auto.tqdm(initial=done, leave=False, **unit)
        self._bar.set_description(f"pass {self._passes[self._step]}/{len(self._passes)}", refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _weight(step: Step) -> int:
    return step.bytes_read + step.bytes_written or step.touched
