"""How evenly workers share a job, and a model of a far larger cluster."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import outsize as oz
from benchmarks import harness
from outsize.external.shuffles import TakeRows
from outsize.external.sort import SortRows
from outsize.planner.plan import ExternalStep
from outsize.runtime.dask import splitting

# Each takes a table and a row number for each of its rows.
JOBS = {
    "Gradient": lambda x, rows: harness.logistic_gradient(x, rows % 2),
    "Sort": lambda x, rows: jnp.sort(x.ravel()),
    "Shuffle of rows": lambda x, rows: x[rows],
}
COLUMNS = 256


def counting_plugin():
    from distributed import WorkerPlugin

    class Counting(WorkerPlugin):
        name = "counting"

        def setup(self, worker):
            self.worker, worker.work = worker, collections.Counter()

        def transition(self, key, start, finish, **details):
            if (start, finish) == ("executing", "memory") and key.startswith("outsize_run_"):
                counts = self.worker.data[key].counts
                self.worker.work.update(tasks=1, nbytes=counts["bytes_read"] + counts["bytes_written"])

    return Counting()


def shares_on(workers, paths):
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster) as client:
        for name, job in JOBS.items():
            client.register_plugin(counting_plugin())  # in place of the last job's
            got = oz.jit(job, budget="16MiB", cluster=client)(*map(oz.open, paths))
            want = oz.jit(job, budget=harness.BUDGET)(*map(oz.open, paths))
            harness.require_agreement(harness.readable(got)[::999], harness.readable(want)[::999], name, 1e-4)
            work = client.run(lambda dask_worker: dask_worker.work).values()
            tasks = ", ".join(str(share["tasks"]) for share in work)
            print(name, workers, tasks, flush=True)
            yield [name, workers, tasks, ", ".join(str(share["nbytes"] // harness.MIB) for share in work)]


def sharing():
    with harness.folder() as where:
        table, _ = harness.write_table(where, 2**19, COLUMNS)
        np.save(where / "rows.npy", np.random.default_rng(0).permutation(2**19).astype(np.int32))
        rows = [row for workers in (2, 8) for row in shares_on(workers, [table, where / "rows.npy"])]
    return harness.table(["Job", "Workers", "Tasks of each", "MiB read and written by each"], *sorted(rows))


# The cluster of the model. These are assumptions, which the manual repeats.
DATA, THREADS, BUDGET = 10**14, 100 * 8, "4GiB"
BYTES_A_SECOND, REQUESTS_A_SECOND, TASKS_A_SECOND = 100e9, 1e6, 1e3


def requests_of(step):
    """The reads and writes that a step asks of the file system."""
    if not isinstance(step, ExternalStep):
        return int(np.prod(step.counts)) * (len(step.inputs) + len(step.outputs))
    length = step.inputs[-1].shape[-1]
    if isinstance(step.op, SortRows):  # a merge holds two blocks of each run
        runs = step.op.run_lengths(step.inputs, step.task_memory)
        return sum(length // runs[0] * 2 * (merged // run + 1) for run, merged in itertools.pairwise(runs))
    assert isinstance(step.op, TakeRows)  # each batch writes to each bucket: two arrays, there and back
    batches = step.op.stages(step.inputs, step.outputs, step.task_memory)[-1].tasks
    return 4 * min(length, batches**2)


def model():
    length, rows = DATA // (4 * COLUMNS), []
    with jax.enable_x64(True):
        types = jax.ShapeDtypeStruct((length, COLUMNS), "f4"), jax.ShapeDtypeStruct((length,), "i8")
        plans = {name: oz.jit(job, budget=BUDGET).explain(*types) for name, job in JOBS.items()}
    for name, plan in plans.items():
        steps = splitting.with_places(plan, THREADS, splitting.small_bytes(plan)).passes
        moved = plan.bytes_read + plan.bytes_written
        seconds = [
            moved / BYTES_A_SECOND,
            sum(map(requests_of, steps)) / REQUESTS_A_SECOND,
            sum(step.tasks or 0 for step in steps) / TASKS_A_SECOND,
        ]
        rows.append([name, f"{moved / 1e12:.0f} TB", *(f"{time / 60:,.1f}" for time in seconds)])
    return harness.table(["Job", "Moves", "Minutes for bytes", "For requests", "For scheduling"], *rows)
