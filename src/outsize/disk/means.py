"""What one call may use: its options, and the resources that they come to."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from outsize.disk import settings
from outsize.disk.results import HOST_ALONE, Spaces
from outsize.errors import BudgetError, format_bytes
from outsize.planning.places import IN_MEMORY, Resources, share_memory
from outsize.program.graph import Value
from outsize.running import devices, kernels, memory
from outsize.storage import Scratch

if TYPE_CHECKING:
    from outsize.running.cluster.workers import Workers
    from outsize.running.resuming.journal import Record

_cores, _cache_bytes = functools.cache(memory.cores), functools.cache(memory.cache_bytes)
_ACCELERATOR_THREADS = range(3, 9)  # enough to read, copy and compute at once


@dataclass(frozen=True)
class Options:
    """How one call runs."""

    budget: int
    scratch: Scratch
    progress: bool | None = None
    resume: str | os.PathLike[str] | None = None  # the folder that keeps the state of the run
    cluster: Any = None  # a `dask.distributed.Client`
    budget_is_default: bool = False  # the user named no budget
    device_budget: int | None = None  # if the user named one

    @classmethod
    def within(cls, budget: int | None = None, **others: Any) -> "Options":
        """With the current scratch space, and the current budget unless one is given."""
        current = settings.current()
        is_default = budget is None and current.chosen_budget is None
        return cls(budget or current.budget, current.scratch, budget_is_default=is_default, **others)


class Means(NamedTuple):
    resources: Resources
    spaces: Spaces
    caveat: str  # how the sizes in a refusal relate to those that the user named


def means_of(
    options: Options,
    spaces: Spaces,
    results: Sequence[Value],
    workers: "Workers | None",
    saved: "Record | None",
) -> Means:
    """What to plan for. On a cluster that is one thread, so that no tile depends on how many there are."""
    budget, cores, cache, caveat = options.budget, _cores(), _cache_bytes(), ""
    if workers:
        budget, cores = workers.share(None if options.budget_is_default else budget), 1
        if options.device_budget:
            budget = min(budget, workers.share(options.device_budget))
        if workers.most_threads > 1:
            caveat = (
                f"These sizes are for each of a worker's {workers.most_threads} threads, "
                "which share its budget equally."
            )
    else:
        if device_budget := options.device_budget or devices.default_budget(devices.current()):
            budget, spaces, caveat = _on_both_sides(budget, device_budget, spaces, results)
        if devices.is_accelerator(devices.current()):
            cores, cache = min(max(cores, _ACCELERATOR_THREADS[0]), _ACCELERATOR_THREADS[-1]), 0
    if saved:
        is_named = options.device_budget or not options.budget_is_default
        budget, cores, cache = _stored_resources(saved, budget if is_named else None)
    return Means(Resources(budget, cores, cache, kernels.measure), spaces, caveat)


def _stored_resources(saved: "Record", named_budget: int | None) -> tuple[int, int, int]:
    """The budget, cores and cache from which the planner makes the saved run's plan again."""
    if named_budget is not None and named_budget < saved["budget"]:
        raise BudgetError(
            f"The saved run was planned for a budget of {saved['budget']} bytes "
            f"({format_bytes(saved['budget'])}), and keeps its plan. Give at least that, as device_budget "
            "too if there is a device, "
            f"or another resume folder to start again within {format_bytes(named_budget)}."
        )
    return saved["budget"], saved["cores"], saved["cache"]


def _on_both_sides(
    budget: int, device_budget: int, spaces: Spaces, results: Sequence[Value]
) -> tuple[int, Spaces, str]:
    """A budget that holds on the host and on a device, since what a plan counts may be on both at once.

    Large results for the host are never on the device whole, so they come out of the host's budget alone.
    """
    on_host = [
        i for i, space in enumerate(spaces) if space == "host" and isinstance(results[i].dtype, np.dtype)
    ]
    places = share_memory([results[i].nbytes for i in on_host], device_budget // 16)
    apart = {i for i, place in zip(on_host, places) if place is not IN_MEMORY}
    kept = sum(results[i].nbytes for i in apart)
    if kept >= budget:
        raise BudgetError(
            f"The results that out_spaces keeps on the host take {format_bytes(kept)}, and the budget is "
            f'{format_bytes(budget)}. Send them to "disk", or add their size to the budget.'
        )
    caveat = "That holds for device_budget, and for budget"
    caveat += f" besides the {format_bytes(kept)} of results on the host." if kept else "."
    spaces = [HOST_ALONE if i in apart else space for i, space in enumerate(spaces)]
    return min(budget - kept, device_budget), spaces, caveat
