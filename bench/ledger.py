"""The soak's account of every request, and what counts as a fault."""

from collections import Counter
from collections.abc import Iterable

CONTROL = "control"


class Ledger:
    """A request's text is its id, so a reply and an effect each say whose they are."""

    def __init__(self) -> None:
        self.pending: dict[int, str] = {}
        self.sent = 0
        self.succeeded: set[int] = set()
        self.failed = 0
        self.faults: Counter[str] = Counter()

    def open(self, plugin: str) -> int:
        self.sent += 1
        self.pending[self.sent] = plugin
        return self.sent

    def settle(self, reply: dict) -> None:
        plugin = self.pending.pop(reply["id"], None)
        result = reply.get("result", {})
        text = result["content"][0]["text"] if result else ""
        if plugin is None:
            self.faults["doubled replies"] += 1
        elif not result.get("isError") and text == str(reply["id"]):
            self.succeeded.add(reply["id"])
        elif not result.get("isError") or not text.startswith(f"Plugin {plugin},"):
            self.faults["wrong replies"] += 1
        elif plugin == CONTROL:
            self.faults["errors in the control plugin"] += 1
        elif "timed out" in text or "not sent." in text:
            # A killed child fails its calls at once, and is back long before a timeout.
            self.faults["calls left waiting"] += 1
        else:
            self.failed += 1

    def close(self, effects: Iterable[int]) -> None:
        counts = Counter(effects)
        self.faults["lost replies"] += len(self.pending)
        self.faults["effects that ran twice"] += sum(count > 1 for count in counts.values())
        self.faults["successes with no effect"] += len(self.succeeded - counts.keys())
