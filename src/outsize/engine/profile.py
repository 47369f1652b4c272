"""What one call really did, beside what its plan forecast."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from outsize import meter
from outsize.errors import Listing, format_bytes
from outsize.planner.plan import Plan, Step
from outsize.runtime.monitors import Monitor, Profiler
from outsize.system.peak import PeakMemory


@dataclass(frozen=True, repr=False)
class Profile:
    """The measurements of one call. Print it for a table of its passes, with the forecasts in brackets.

    The bytes are counted where files are read, mapped and written, so they include scratch files and every
    iteration of a loop. A compressed chunk counts for its decoded size. ``peak_memory`` is how far this
    process's resident memory grew, which on a first call includes the compiler's.

    Scattered rows of a cached file may count for their whole pages, which a plan does not foresee.
    """

    result: Any
    plan: Plan
    bytes_read: int
    bytes_written: int
    kernel_calls: int
    seconds: float
    peak_memory: int
    _by_step: Mapping[Step, Mapping[str, float]]

    def _row(self, step: Step) -> list[str]:
        measured = self._by_step[step]
        runs = int(measured["runs"])  # the forecast of a step inside a loop is for one iteration
        return [
            step.how,
            f"{format_bytes(measured['bytes_read'])} ({format_bytes(runs * step.bytes_read)})",
            f"{format_bytes(measured['bytes_written'])} ({format_bytes(runs * step.bytes_written)})",
            f"{measured['kernel_calls']:.0f} ({runs * step.kernel_calls})",
            f"{measured['seconds']:.3f}",
            step.source,
        ]

    def __repr__(self) -> str:
        return self._listing().as_text()

    def _repr_html_(self) -> str:
        return self._listing().as_html()

    def _listing(self) -> Listing:
        plan = self.plan
        summary = (
            f"{self.seconds:.3g} s: {format_bytes(self.bytes_read)} read ({format_bytes(plan.bytes_read)}), "
            f"{format_bytes(self.bytes_written)} written ({format_bytes(plan.bytes_written)}), "
            f"memory grew by {format_bytes(self.peak_memory)} ({format_bytes(plan.peak_memory)})"
        )
        header = [
            "pass",
            "how",
            "read (forecast)",
            "written (forecast)",
            "kernels (forecast)",
            "seconds",
            "source",
        ]
        rows = [[number, *self._row(step)] for number, step, _ in plan.numbered()]
        return Listing([summary], [header, *rows], (2, 3, 4, 5))


def profiled(run: Callable[[Callable[[Plan], Monitor]], Any]) -> Profile:
    """Measure ``run(watch)``, which hands ``watch`` on to `Executable.run`."""
    plans: list[Plan] = []
    with meter.metering() as counts, PeakMemory() as peak:
        profiler, began = Profiler(counts), time.perf_counter()

        def watch(plan: Plan) -> Monitor:
            plans.append(plan)
            return profiler

        result = run(watch)
        seconds = time.perf_counter() - began
    read, written, calls = (counts[name] for name in ("bytes_read", "bytes_written", "kernel_calls"))
    return Profile(result, plans[0], read, written, calls, seconds, max(peak.growth, 0), profiler.by_step)
