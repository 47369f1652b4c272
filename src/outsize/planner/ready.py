"""The materialized nodes that are still to be scheduled, and what each of them waits for."""

from collections import defaultdict
from collections.abc import Collection

from outsize.ir.graph import Node, Policy
from outsize.planner.estimates import Estimator


class ReadyQueue:
    """A node is ready once the values that it reads are computed, and the effects before it have happened."""

    def __init__(self, estimator: Estimator) -> None:
        effects = [node for node in estimator.graph.nodes if node.has_effects]
        previous_effect = dict(zip(effects[1:], effects))
        self.unmet: dict[Node, set[Node]] = {}  # the dependencies of each pending node that are pending too
        self._followers: dict[Node, set[Node]] = defaultdict(set)
        for node in sorted(estimator.materialized):
            makers = [previous_effect.get(node), *(value.node for value in estimator.estimate(node).reads)]
            self.unmet[node] = {maker for maker in makers if maker}
            for maker in self.unmet[node]:
                self._followers[maker].add(node)
        self.ready = {node for node, unmet in self.unmet.items() if not unmet}

    def __contains__(self, node: object) -> bool:
        return node in self.unmet

    def followers(self, node: Node) -> list[Node]:
        return [follower for follower in self._followers[node] if follower in self]

    def finish(self, nodes: Collection[Node]) -> None:
        """Mark nodes as scheduled."""
        for node in nodes:
            del self.unmet[node]
            self.ready.discard(node)
        for node in nodes:
            for follower in self.followers(node):
                self.unmet[follower].discard(node)
                if not self.unmet[follower]:
                    self.ready.add(follower)


def ends_its_pass(node: Node) -> bool:
    """Return True if the users of a node must wait for a later step."""
    return node.policy in (Policy.STORE, Policy.STEP)
