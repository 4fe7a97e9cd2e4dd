"""A flow as a graph, which answers which nodes can be reached, and which run before which."""

from collections.abc import Iterator, Set
from typing import Any

from msgspec import Struct

from supervisor.bundle.limits import WorkBudget


class GraphNode(Struct, frozen=True):
    """One node of a flow whose shape has been checked. `path` is its place in the document."""

    id: str
    path: str
    fields: dict[str, Any]

    def transitions(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each of the node's transitions with its place, in order. "stay" becomes {}."""
        written = {"next": self.fields.get("next")}
        for index, route in enumerate(self.fields.get("routes", ())):
            written[f"routes.{index}.to"] = route["to"]
        written["otherwise"] = self.fields.get("otherwise")
        for branch in ("onConfirm", "onDecline", "onAmbiguous"):
            written[f"confirmGate.{branch}"] = self.fields.get("confirmGate", {}).get(branch)
        for key, transition in written.items():
            if transition is not None:
                yield f"{self.path}.{key}", {} if transition == "stay" else transition


class FlowGraph:
    """A flow's nodes, and the "goto" edges between them.

    `by_id` has the first node with each id. `rank` numbers the ids that can be reached from the
    start, in breadth-first order.

    `_upstream` has for each node a bit set, by rank, of the nodes that reach it along edges which
    only go up in rank. Such a path has no cycle, which settles nearly every `comes_before` at once.
    """

    def __init__(self, flow: dict[str, Any], budget: WorkBudget) -> None:
        self.nodes = [GraphNode(n["id"], f"nodes.{i}", n) for i, n in enumerate(flow["nodes"])]
        self.by_id = {node.id: node for node in reversed(self.nodes)}
        self.start: str = flow["start"]
        self._budget = budget
        self._successors: dict[str, list[str]] = {}
        self._predecessors: dict[str, list[str]] = {name: [] for name in self.by_id}
        queue = [self.start] if self.start in self.by_id else []
        self.rank = dict.fromkeys(queue, 0)
        for name in queue:
            gotos = [transition.get("goto", "") for _, transition in self.by_id[name].transitions()]
            self._successors[name] = [goto for goto in dict.fromkeys(gotos) if goto in self.by_id]
            for target in self._successors[name]:
                self._predecessors[target].append(name)
                if target not in self.rank:
                    self.rank[target] = len(queue)
                    queue.append(target)
        self._upstream = {name: 1 << rank for name, rank in self.rank.items()}
        for name in self.rank:
            for earlier in self.visited_predecessors(name):
                self._upstream[name] |= self._upstream[earlier]

    def visited_predecessors(self, name: str) -> list[str]:
        """The nodes with an edge to `name` that come before it in breadth-first order."""
        return [other for other in self._predecessors[name] if self.rank[other] < self.rank[name]]

    def comes_before(self, earlier: str, here: str) -> bool:
        """Whether `earlier` is visited first and lies on a cycle-free path from start to `here`."""
        if self.rank.get(earlier, len(self.rank)) >= self.rank[here]:
            return False
        is_upstream = self._upstream[here] & (1 << self.rank[earlier]) != 0
        return is_upstream or self._has_path_through(earlier, here)

    def _has_path_through(self, middle: str, here: str) -> bool:
        """Whether a cycle-free path leads from the start through `middle` to `here`.

        This grows a path backwards from `middle` towards the start, and backtracks whenever no path
        from `middle` on to `here` is left that avoids it. The question is NP-hard in general, so
        the search may run out of budget.
        """
        onward = self._shortest_path(middle, here, {self.start})
        if onward is None:
            return False
        taken = {self.start, middle}
        trail = [(middle, iter(self._predecessors[middle]), onward)]
        while trail:
            self._budget.spend(1)
            name, candidates, onward = trail[-1]
            if (candidate := next(candidates, None)) is None:
                trail.pop()
                taken.remove(name)
            elif candidate == self.start:
                return True
            elif candidate != here and candidate not in taken:
                taken.add(candidate)
                detour = self._shortest_path(middle, here, taken) if candidate in onward else onward
                if detour is None:
                    taken.remove(candidate)
                else:
                    trail.append((candidate, iter(self._predecessors[candidate]), detour))
        return False

    def _shortest_path(self, source: str, goal: str, avoided: Set[str]) -> set[str] | None:
        """The nodes after `source` on a shortest path to `goal` that keeps off `avoided`."""
        came_from, queue = {source: source}, [source]
        for name in queue:
            if name == goal:
                route = set()
                while name != source:
                    route.add(name)
                    name = came_from[name]
                return route
            self._budget.spend(1 + len(self._successors[name]))
            for target in self._successors[name]:
                if target not in came_from and target not in avoided:
                    came_from[target] = name
                    queue.append(target)
        return None
