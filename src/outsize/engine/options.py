"""How one call runs, and the machine that this comes to."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from outsize.engine import settings
from outsize.engine.placement import MemorySpace, Target
from outsize.errors import BudgetError, format_bytes
from outsize.ir.graph import Value
from outsize.machine import Machine
from outsize.planner.locations import IN_MEMORY, share_memory
from outsize.runtime import devices
from outsize.runtime.backend import Backend, ThreadBackend
from outsize.runtime.monitors import shows_progress
from outsize.runtime.state import Checkpointer
from outsize.storage import Scratch
from outsize.storage.files import PathLike
from outsize.system import resources

if TYPE_CHECKING:
    from distributed import Client

    from outsize.runtime.dask.workers import Workers

_cores, _cache_bytes = functools.cache(resources.cores), functools.cache(resources.cache_bytes)
_ACCELERATOR_THREADS = range(3, 9)  # enough to read, copy and compute at once


@dataclass(frozen=True)
class CallOptions:
    """How one call runs. Most calls never import the code for clusters or for resuming."""

    budget: int
    scratch: Scratch
    progress: bool | None = None
    resume: PathLike | None = None  # the folder that keeps the state of the run
    cluster: "Client | None" = None
    budget_is_default: bool = False  # the user named no budget
    device_budget: int | None = None  # if the user named one

    @classmethod
    def within(cls, budget: int | None = None, chosen: settings.Settings | None = None) -> "CallOptions":
        """Return the options of some settings, by default the current ones, with another budget if given."""
        chosen = chosen or settings.current()
        return cls(
            budget or chosen.budget, chosen.scratch, budget_is_default=not (budget or chosen.chosen_budget)
        )

    @functools.cached_property
    def workers(self) -> "Workers | None":
        if self.cluster is None:
            return None
        from outsize.runtime.dask.workers import Workers

        return Workers(self.cluster)

    def backend(self) -> Backend:
        if not self.workers:
            return ThreadBackend()
        from outsize.runtime.dask.backend import DaskBackend

        return DaskBackend(self.workers, shows_progress(self.progress))

    def checkpointer(self) -> Checkpointer:
        if self.resume is None:
            return Checkpointer()
        from outsize.runtime.checkpoint.checkpointer import FolderCheckpointer

        return FolderCheckpointer(self.resume)


class Allowance(NamedTuple):
    """What a call may use."""

    machine: Machine
    streamed: frozenset[int] = (
        frozenset()
    )  # results that fill the host's memory tile by tile, outside its budget
    caveat: str = ""  # how the sizes in a refusal relate to those that the user named


def allowance_for(
    options: CallOptions, asked: Sequence[Target | None], results: Sequence[Value]
) -> Allowance:
    """Return what to plan for. On a cluster that is one thread, so that tiles never depend on its size."""
    device, workers = devices.current(), options.workers
    if workers:
        budget = workers.share(None if options.budget_is_default else options.budget)
        budget = min(budget, workers.share(options.device_budget)) if options.device_budget else budget
        caveat = (
            f"These sizes are for each of a worker's {workers.most_threads} threads, "
            "which share its budget equally."
        )
        return Allowance(
            Machine(budget, 1, _cache_bytes(), device.platform), caveat=caveat * (workers.most_threads > 1)
        )
    is_accelerator, cores = devices.is_accelerator(device), _cores()
    if is_accelerator:
        cores = min(max(cores, _ACCELERATOR_THREADS[0]), _ACCELERATOR_THREADS[-1])
    machine = Machine(options.budget, cores, _cache_bytes(), device.platform, is_accelerator)
    device_budget = options.device_budget or devices.default_budget(device)
    return _on_both_sides(machine, device_budget, asked, results) if device_budget else Allowance(machine)


def _on_both_sides(
    host: Machine, device_budget: int, asked: Sequence[Target | None], results: Sequence[Value]
) -> Allowance:
    """Return a budget that holds on the host and on a device, since an array may be on both at once.

    Large results for the host are never on the device whole, so they come out of the host's budget alone.
    """
    on_host = [
        i
        for i, space in enumerate(asked)
        if space is MemorySpace.HOST and isinstance(results[i].dtype, np.dtype)
    ]
    locations = share_memory([results[i].nbytes for i in on_host], Machine(device_budget).buffer)
    streamed = frozenset(i for i, location in zip(on_host, locations) if location is not IN_MEMORY)
    kept = sum(results[i].nbytes for i in streamed)
    if kept >= host.budget:
        raise BudgetError(
            f"The results that out_spaces keeps on the host take {format_bytes(kept)}, and the budget is "
            f'{format_bytes(host.budget)}. Send them to "disk", or add their size to the budget.'
        )
    caveat = "That holds for device_budget, and for budget"
    caveat += f" besides the {format_bytes(kept)} of results on the host." if kept else "."
    return Allowance(replace(host, budget=min(host.budget - kept, device_budget)), streamed, caveat)
