"""The workers of a cluster: what they can hold, see and run."""

import asyncio
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib

from outsize.errors import OutsizeError, StorageError, UnsupportedError
from outsize.machine import MIB
from outsize.runtime.dask import export
from outsize.runtime.dask.export import ExportedKernels
from outsize.storage import Source
from outsize.storage.files import final_name

_RUNTIME = 256 * MIB  # what JAX and its compiler take, besides the budget
_UNLIMITED = 1024 * MIB  # for each thread of a worker with no limit

Software = dict[str, tuple[str, str]]  # for each worker, its versions of JAX and its platform


class Workers:
    """The workers that a client has now."""

    def __init__(self, client: Any) -> None:
        is_client = isinstance(client, getattr(sys.modules.get("distributed"), "Client", ()))
        if not is_client:
            raise UnsupportedError(
                f"cluster= takes a dask.distributed.Client, not a {type(client).__name__}. "
                'Install "outsize[cluster]" and pass Client(your_cluster).'
            )
        if client.asynchronous or client.status != "running":
            state = "asynchronous" if client.asynchronous else client.status
            raise UnsupportedError(f"The Dask client is {state}. Pass a running client that blocks.")
        self.client = client
        self.known: dict[str, Any] = client.scheduler_info(n_workers=-1)["workers"]
        if not self.known:
            raise UnsupportedError(
                "The cluster has no workers, and the plan depends on their memory. "
                "Call client.wait_for_workers(1) first."
            )
        self.most_threads = max(worker["nthreads"] for worker in self.known.values())
        self.threads = sum(worker["nthreads"] for worker in self.known.values())

    def share(self, budget: int | None) -> int:
        """The budget of each thread, from that of a worker or else from the workers' limits."""
        limits = [(worker["memory_limit"], worker["nthreads"]) for worker in self.known.values()]
        if budget is None:
            return min(_safe_share(*pair) for pair in limits)
        most = min((_most(limit) for limit, _ in limits if limit), default=budget)
        return max(min(budget, most) // self.most_threads, 1)

    def slots(self) -> list[str]:
        """The address of each worker that is alive, once for each of its threads, in turns."""
        threads = self.client.nthreads()
        return [a for turn in range(max(threads.values(), default=0)) for a in threads if threads[a] > turn]

    def ask(
        self, function: Callable[..., Any], *arguments: Any, among: list[str] | None = None
    ) -> dict[str, Any]:
        """Each worker's answer, or the exception that it raised. Workers that have died are left out."""
        import cloudpickle

        call = cloudpickle.dumps((function, arguments))
        answers = self.client.run(_answer, call, workers=among, on_error="return")
        return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}

    def check(self, sources: Sequence[Source], paths: dict[Path, str]) -> Software:
        """Each worker's software. Raises, with a path's advice, unless all see the files as we do."""
        answers = self.ask(_inspect, sources, list(paths))
        for address, answer in answers.items():
            if isinstance(answer, Path):
                raise StorageError(
                    f"The worker at {address} cannot see {final_name(answer)}. {paths[answer]}"
                )
            if isinstance(answer, OutsizeError):
                raise StorageError(f"The worker at {address} does not see what the client does: {answer}")
            if isinstance(answer, BaseException):
                raise UnsupportedError(
                    f"The worker at {address} cannot run Outsize's tasks: {answer!r}. "
                    "Install the client's versions of Outsize and of the formats' libraries on every worker."
                ) from answer
        return answers

    def check_kernels(self, software: Software, kernels: Sequence[ExportedKernels]) -> None:
        """Raise unless the workers whose JAX is not the client's can load these kernels."""
        ours = _versions()
        others = [address for address, (versions, _) in software.items() if versions != ours]
        if not (others and kernels):
            return
        for address, answer in self.ask(_try_loading, kernels, among=others).items():
            if answer is not None:
                raise UnsupportedError(
                    f"The worker at {address} has {software[address][0]}, which cannot load a kernel from "
                    f"the client's {ours}: {answer}. Install the same JAX on the client and on every worker."
                )


def platform_of(software: Software) -> str:
    platforms = {platform for _, platform in software.values()} or {"cpu"}
    if len(platforms) > 1:
        raise UnsupportedError(
            f"The workers run JAX on {' and '.join(sorted(platforms))}. Use workers of one kind."
        )
    return platforms.pop()


def _safe_share(limit: int | None, threads: int) -> int:
    return max(limit // 2 - _RUNTIME, limit // 8) // threads if limit else _UNLIMITED


def _most(limit: int) -> int:
    """Dask pauses a worker at 80% of its limit."""
    return max(limit * 4 // 5 - _RUNTIME, limit // 8)


async def _answer(call: bytes) -> Any:
    """Off the worker's event loop, which has heartbeats to send."""

    def answer() -> Any:
        function, arguments = pickle.loads(call)
        return function(*arguments)

    return await asyncio.to_thread(answer)


def _versions() -> str:
    return f"JAX {jax.__version__} with jaxlib {jaxlib.__version__}"


def _inspect(sources: Sequence[Source], paths: Sequence[Path]) -> Path | tuple[str, str]:
    for path in paths:
        try:
            path.stat()
        except OSError:
            return path
    for source in sources:
        source.check()
    return _versions(), jax.export.default_export_platform()


def _try_loading(kernels: Sequence[ExportedKernels]) -> str | None:
    for exported in kernels:
        if exported.unstable:
            return f"it calls {', '.join(sorted(exported.unstable))}, which may differ between versions"
        legs = [leg.code for legs in exported.tiles.values() for leg in legs]
        for data in (*legs, *exported.merges.values()):
            export.load(data)
    return None
