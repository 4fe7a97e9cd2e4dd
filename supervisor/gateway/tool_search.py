"""Find tools by words, for `search_tools`. It runs on the event loop, so all input is bounded."""

import re
from collections.abc import Iterable

from supervisor.kernel import Tool
from supervisor.text import printable

# In characters.
MAX_QUERY, MAX_SEARCHED, MAX_SUMMARY = 200, 1000, 120
MAX_WORDS = 8
PAGE_SIZE = 20


def summary(tool: Tool) -> str:
    """A description's beginning, on one line so that it cannot pose as another tool's entry."""
    return printable(" ".join(tool.description[: 4 * MAX_SUMMARY].split()), MAX_SUMMARY)


def search(tools: Iterable[Tool], query: str, offset: int) -> str:
    """A page of the matching tools, best first, as text for a model."""
    words = list(dict.fromkeys(re.findall(r"[^\W_]+", query[:MAX_QUERY].lower())))[:MAX_WORDS]
    ranked = sorted((-_score(tool, words), tool.name, tool) for tool in tools)
    matches = [tool for score, _, tool in ranked if score or not words]
    lines = [f"{tool.name}: {summary(tool)}" for tool in matches[offset : offset + PAGE_SIZE]]
    if (left := len(matches) - offset - PAGE_SIZE) > 0:
        lines.append(f"({left} more: repeat with offset {offset + PAGE_SIZE})")
    return "\n".join(lines) or "No tool matches. Try other words, or leave `query` out."


def _score(tool: Tool, words: list[str]) -> int:
    """Two points for a word in the name, one in the description. Repeating it gains nothing."""
    # The description of our own `load_skill` is the index of all skills.
    text = tool.description[:MAX_SEARCHED] if tool.plugin else tool.description
    name, text = tool.name.lower(), text.lower()
    return sum(2 for word in words if word in name) + sum(1 for word in words if word in text)
