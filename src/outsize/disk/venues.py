"""Where one call runs and what keeps its state. Most calls never import the code for clusters or resuming."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from outsize.disk.means import Options
from outsize.disk.results import Destination, Spaces
from outsize.planning.places import Resources
from outsize.planning.plan import Plan
from outsize.program.graph import Graph
from outsize.running.arrays import Stored
from outsize.running.runner import Runner

if TYPE_CHECKING:
    from outsize.running.cluster.workers import Workers
    from outsize.running.resuming.journal import Journal, Record


class Venue(contextlib.ExitStack):
    """A call's cluster and its folder to resume from, if it has them. A run enters it; `explain` need not."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.workers: Workers | None = None
        self._journal: Journal | None = None
        self._call: Record = {}
        if options.cluster is not None:
            from outsize.running.cluster import workers

            self.workers = workers.Workers(options.cluster)

    def peek(self) -> "Record | None":
        """The saved state, read without taking the folder."""
        if self.options.resume is None:
            return None
        from outsize.running.resuming.journal import read_record

        return read_record(self.options.resume)

    def claim(self, graph: Graph, operands: Sequence[Stored]) -> "Record | None":
        """Take the folder, and give its saved state. Raises if that is another call's."""
        if self.options.resume is None:
            return None
        from outsize.running.resuming import journal, matching

        self._journal = self.enter_context(journal.Journal(self.options.resume))
        self._call = matching.identify(self._journal, graph, operands, bool(self.workers))
        return self._journal.saved

    def reclaim_published(self, spaces: Spaces) -> None:
        """Allow a resumed run to replace the files that it wrote itself before it was killed."""
        if not self._journal:
            return
        from outsize.running.resuming.matching import was_published

        for file in {space for space in spaces if isinstance(space, Destination)}:
            if was_published(self._journal, file.path, file.positions):
                file.options["overwrite"] = True

    def explained(self, plan: Plan) -> Plan:
        if not self.workers:
            return plan
        from outsize.running.cluster.splitting import explained

        return explained(plan, len(self.workers.known), self.workers.threads)

    def runner(self, plan: Plan, resources: Resources) -> Runner:
        extras: dict[str, Any] = {"workers": self.workers} if self.workers else {}
        if self._journal:
            planned_for = {"budget": resources.budget, "cores": resources.cores, "cache": resources.cache}
            extras |= {"journal": self._journal, "header": self._call | planned_for}
        return self._kind()(plan, self.options.scratch, self.options.progress, **extras)

    def _kind(self) -> type[Runner]:
        if self.workers:
            from outsize.running.cluster.runner import ClusterRunner, ResumingClusterRunner

            return ResumingClusterRunner if self._journal else ClusterRunner
        if self._journal:
            from outsize.running.resuming.runner import ResumingRunner

            return ResumingRunner
        return Runner
