"""A progress bar for long runs."""

import sys
import time
from typing import Any

from outsize.planning.plan import Plan, Step

_DELAY = 2.0


def _is_watched() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())


class Progress:
    """Counts the bytes that a plan moves. ``wanted`` is True, False, or None for where a person looks on."""

    def __init__(self, plan: Plan, wanted: bool | None) -> None:
        self.is_on = _is_watched() if wanted is None else wanted
        self._due = time.monotonic() + (0 if wanted else _DELAY)
        self._passes = {step: number for number, step in enumerate(plan.passes, 1)} if self.is_on else {}
        self._total = sum(map(_weight, self._passes))
        self._step: Step | None = None
        self._before, self._within = 0, 0.0
        self._bar: Any = None

    def enter(self, step: Step) -> None:
        if step in self._passes:
            self._before += _weight(self._step) if self._step else 0
            self._step, self._within = step, 0

    def advance(self, step: Step, share: float) -> None:
        """Count a share of a step, which may be inside the current one."""
        if self._step is None:
            return
        self._within += share * _weight(step)
        if self._bar is None and time.monotonic() < self._due:
            return
        done = int(self._before + min(self._within, _weight(self._step)))
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                total=self._total, initial=done, unit="B", unit_scale=True, unit_divisor=1024, leave=False
            )
        self._bar.set_description(f"pass {self._passes[self._step]}/{len(self._passes)}", refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _weight(step: Step) -> int:
    return step.bytes_read + step.bytes_written or step.touched
