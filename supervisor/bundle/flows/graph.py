"""A flow's nodes and `goto` edges."""

from collections.abc import Iterator, Set
from typing import Any

import attrs

from supervisor.bundle.limits import WorkBudget

_CONFIRM_BRANCHES = ("onConfirm", "onDecline", "onAmbiguous")


@attrs.frozen
class GraphNode:
    """One node of a document whose shape has been checked, and its path there."""

    path: str
    fields: dict[str, Any]

    @property
    def id(self) -> str:
        return str(self.fields["id"])

    @property
    def has_result(self) -> bool:
        return bool(self.fields["kind"] != "reply")

    def transitions(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each written transition with its path, in edge order. "stay" is an empty dict."""
        gate = self.fields.get("confirmGate", {})
        routes = enumerate(self.fields.get("routes", ()))
        for key, transition in (
            ("next", self.fields.get("next")),
            *((f"routes.{index}.to", route["to"]) for index, route in routes),
            ("otherwise", self.fields.get("otherwise")),
            *((f"confirmGate.{on}", gate.get(on)) for on in _CONFIRM_BRANCHES),
        ):
            if transition is not None:
                yield f"{self.path}.{key}", {} if transition == "stay" else transition


class FlowGraph:
    """`by_id` holds the first node of each id; `rank`, the reachable ids in breadth-first order."""

    def __init__(self, flow: dict[str, Any], budget: WorkBudget) -> None:
        self.nodes = [
            GraphNode(f"nodes.{index}", fields) for index, fields in enumerate(flow["nodes"])
        ]
        self.by_id = {node.id: node for node in reversed(self.nodes)}
        self.start: str = flow["start"]
        self._budget = budget
        self._successors: dict[str, list[str]] = {}
        self._predecessors: dict[str, list[str]] = {name: [] for name in self.by_id}
        order = [self.start] if self.start in self.by_id else []
        self.rank = dict.fromkeys(order, 0)
        for name in order:
            targets = dict.fromkeys(
                move.get("goto", "") for _, move in self.by_id[name].transitions()
            )
            self._successors[name] = [target for target in targets if target in self.by_id]
            for target in self._successors[name]:
                self._predecessors[target].append(name)
                if target not in self.rank:
                    self.rank[target] = len(order)
                    order.append(target)
        # For each node, a bit for every node that reaches it along edges that only go forward in
        # rank. Such a path has no cycle, which settles nearly every `comes_before` at once.
        self._upstream: dict[str, int] = {}
        for name in order:
            bits = 0
            for earlier in self.visited_predecessors(name):
                bits |= self._upstream[earlier]
            self._upstream[name] = bits | 1 << self.rank[name]

    def visited_predecessors(self, name: str) -> list[str]:
        return [other for other in self._predecessors[name] if self.rank[other] < self.rank[name]]

    def comes_before(self, earlier: str, here: str) -> bool:
        """Whether `earlier` is visited first and lies on a cycle-free path from start to `here`."""
        if self.rank.get(earlier, len(self.rank)) >= self.rank[here]:
            return False
        return bool(self._upstream[here] >> self.rank[earlier] & 1) or self._search(earlier, here)

    def _search(self, middle: str, here: str) -> bool:
        """Grow a path back from `middle` to the start while a disjoint one on to `here` remains.

        The question is NP-hard in general, so this is exact only as far as the budget lasts.
        """
        onward = self._route(middle, here, {self.start})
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
                detour = self._route(middle, here, taken) if candidate in onward else onward
                if detour is None:
                    taken.remove(candidate)
                else:
                    trail.append((candidate, iter(self._predecessors[candidate]), detour))
        return False

    def _route(self, source: str, goal: str, avoided: Set[str]) -> set[str] | None:
        """The nodes of a shortest path, after `source`."""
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
