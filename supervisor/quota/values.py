"""The caps, and the words for a breach of one."""

from typing import Literal, TypeAlias

from supervisor.quota.sizes import format_size

Strength: TypeAlias = Literal["hard", "soft"]


class OverQuotaError(Exception):
    """The plugin keeps more on disk than it may, so it is not launched."""


_EXHAUSTED = {"memory": "memory", "temp": "temp space", "disk": "disk space"}


def ran_out(key: str, used: int, cap: int) -> str:
    amount, limit = format_size(used), format_size(cap)
    # A count of files stops as soon as it has passed the cap.
    amount = "" if amount == limit else f"{amount} used, "
    return f"it ran out of {_EXHAUSTED[key]}: {amount}over {key} = {limit} (a soft cap)"


def too_many_processes(count: int, cap: int) -> str:
    return f"it ran too many processes and threads: {count}, over processes = {cap} (a soft cap)"


def killed_for_memory(cap: int) -> str:
    return f"it ran out of memory: Linux killed it at memory = {format_size(cap)} (a hard cap)"
