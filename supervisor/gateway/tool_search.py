"""Find tools by words. Pure. It runs on the event loop, so every input is cut to a size."""

import re
from collections.abc import Iterable

from supervisor.kernel import Tool
from supervisor.text import printable

MAX_QUERY = 200
MAX_WORDS = 8
SEARCHED = 1000
SUMMARY = 120
PAGE = 20


def summary(tool: Tool) -> str:
    """On one line, so that a description cannot pose as another tool's entry."""
    return printable(" ".join(tool.description[: 4 * SUMMARY].split()), SUMMARY)


def search(tools: Iterable[Tool], query: str, offset: int) -> str:
    words = list(dict.fromkeys(re.findall(r"[^\W_]+", query[:MAX_QUERY].lower())))[:MAX_WORDS]
    ranked = sorted((-_score(tool, words), tool.name, tool) for tool in tools)
    found = [tool for score, _, tool in ranked if score or not words]
    lines = [f"{tool.name}: {summary(tool)}" for tool in found[offset : offset + PAGE]]
    if (left := len(found) - offset - PAGE) > 0:
        lines.append(f"({left} more: repeat with offset {offset + PAGE})")
    return "\n".join(lines) or "No tool matches. Try other words, or leave `query` out."


def _score(tool: Tool, words: list[str]) -> int:
    """A word counts once, so repeating it gains a plugin nothing."""
    # The description of our own `load_skill` is the index of all skills.
    name, text = tool.name.lower(), tool.description[: SEARCHED if tool.plugin else None].lower()
    return sum(2 * (word in name) + (word in text) for word in words)
