"""Fetch one of a child's lists, however it pages."""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Raw, Struct

from supervisor.ipc import METHOD_NOT_FOUND, Error, NoReply, parse
from supervisor.text import has_more_values, printable

MAX_PAGES = 1000
MAX_PAGE_VALUES = 500_000


class ListKind(Struct, frozen=True):
    noun: str
    method: str
    # The member of a page, and the capability of a server that has such a list.
    member: str
    capability: str


TOOLS = ListKind("tool", "tools/list", "tools", "tools")
PROMPTS = ListKind("prompt", "prompts/list", "prompts", "prompts")
RESOURCES = ListKind("resource", "resources/list", "resources", "resources")
TEMPLATES = ListKind("template", "resources/templates/list", "resourceTemplates", "resources")
LIST_KINDS = TOOLS, PROMPTS, RESOURCES, TEMPLATES


class ListLimits(Struct, frozen=True):
    """One server's share of its plugin's limits, for each of its lists."""

    entries: int
    size: int


class _ListPage(Struct, rename="camel"):
    tools: list[Raw] | None = None
    prompts: list[Raw] | None = None
    resources: list[Raw] | None = None
    resource_templates: list[Raw] | None = None
    next_cursor: str | None = None


class FetchedList(Struct, frozen=True):
    entries: list[Raw]
    # Why there are no more. If there are none at all, `failed` tells that from an empty list.
    error: str | None = None
    failed: bool = False


async def fetch_list(
    ask: Callable[..., Awaitable[Raw | Error | NoReply]],
    kind: ListKind,
    allowance: ListLimits,
    patience: float,
) -> FetchedList:
    entries: list[Raw] = []
    cursors: set[str | None] = set()
    cursor: str | None = None
    room = allowance.size
    while cursor not in cursors and len(cursors) < MAX_PAGES:
        cursors.add(cursor)
        reply: Raw | Error | NoReply = NoReply(f"no reply within {patience:g} s", reached=True)
        with trio.move_on_after(patience):
            reply = await ask(kind.method, **({"cursor": cursor} if cursor else {}))
        page = _read(reply, kind, room)
        if isinstance(page, str):
            if cursor is None:
                return FetchedList([], f"its {kind.noun}s could not be listed: {page}", failed=True)
            return FetchedList(entries, f"its {kind.noun} list is cut short: {page}")
        # Each would otherwise keep the whole line that it came in, whatever else is on that.
        entries += (entry.copy() for entry in page[0])
        cursor, room = page[1], room - (len(reply) if isinstance(reply, Raw) else 0)
        if len(entries) > (most := allowance.entries):
            return FetchedList(
                entries[:most], f"its {kind.noun} list is cut at {most} (limits.tools)"
            )
        if not cursor:
            return FetchedList(entries)
    return FetchedList(entries, f"its {kind.noun} list is cut short: the pages never end")


def _read(
    reply: Raw | Error | NoReply, kind: ListKind, room: int
) -> tuple[list[Raw], str | None] | str:
    """The entries and the next cursor, or why there are none."""
    if isinstance(reply, NoReply):
        return reply.reason
    if isinstance(reply, Error):
        return ([], None) if reply.code == METHOD_NOT_FOUND else printable(reply.message, 300)
    if len(reply) > room:
        return "it is too large (limits.tool_list_bytes)"
    if has_more_values(bytes(reply), MAX_PAGE_VALUES):
        return f"a page holds more than {MAX_PAGE_VALUES} values"
    page = parse(reply, _ListPage)
    if isinstance(page, Error):
        return page.message
    entries = page.resource_templates if kind is TEMPLATES else getattr(page, kind.member)
    return f"it lacks `{kind.member}`" if entries is None else (entries, page.next_cursor)
