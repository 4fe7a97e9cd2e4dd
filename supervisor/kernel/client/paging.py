"""Fetch all pages of one of a child's lists, within limits on their number and size."""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Raw, Struct

from supervisor.ipc import METHOD_NOT_FOUND, Error, NoReply, parse
from supervisor.kernel.model.calls import Reply
from supervisor.text import has_more_values, printable

MAX_PAGES = 1000
MAX_PAGE_VALUES = 500_000


class ListKind(Struct, frozen=True):
    """One of MCP's four lists. A page holds it under `member`; its servers declare `capability`."""

    noun: str
    method: str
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
    """One page of any kind of list."""

    tools: list[Raw] | None = None
    prompts: list[Raw] | None = None
    resources: list[Raw] | None = None
    resource_templates: list[Raw] | None = None
    next_cursor: str | None = None


class FetchedList(Struct, frozen=True):
    """A list's entries. `error` says why it is incomplete, and `failed` that no page came."""

    entries: list[Raw]
    error: str | None = None
    failed: bool = False


async def fetch_list(
    query: Callable[..., Awaitable[Reply]], kind: ListKind, limits: ListLimits, timeout: float
) -> FetchedList:
    """Fetch page after page, with `timeout` seconds for each.

    An empty cursor is followed like any other. But some servers mean "the end" by it, and then
    refuse it or begin again, which is no fault.
    """
    entries: list[Raw] = []
    seen_cursors: set[str | None] = set()
    cursor: str | None = None
    bytes_left, its_list = limits.size, f"its {kind.noun} list"
    while cursor not in seen_cursors and len(seen_cursors) < MAX_PAGES:
        seen_cursors.add(cursor)
        reply: Reply = NoReply(f"no reply within {timeout:g} s", reached=True)
        with trio.move_on_after(timeout):
            reply = await query(kind.method, **({} if cursor is None else {"cursor": cursor}))
        page = _parse_page(reply, kind, bytes_left)
        if isinstance(page, str):
            if cursor == "" and isinstance(reply, Error):
                return FetchedList(entries)
            if cursor is None:
                return FetchedList([], f"its {kind.noun}s could not be listed: {page}", failed=True)
            return FetchedList(entries, f"{its_list} is cut short: {page}")
        page_entries, next_cursor = page
        if cursor == "" and page_entries == entries[: len(page_entries)] and page_entries:
            return FetchedList(entries)
        cursor = next_cursor
        # Without a copy, an entry would keep alive the whole line that it came in.
        entries += (entry.copy() for entry in page_entries)
        bytes_left -= len(reply) if isinstance(reply, Raw) else 0
        if len(entries) > (most := limits.entries):
            return FetchedList(entries[:most], f"{its_list} is cut at {most} (limits.tools)")
        if cursor is None or (cursor == "" and cursor in seen_cursors):
            return FetchedList(entries)
    return FetchedList(entries, f"{its_list} is cut short: the pages never end")


def _parse_page(
    reply: Reply, kind: ListKind, bytes_left: int
) -> tuple[list[Raw], str | None] | str:
    """Return a page's entries and the next cursor, or why the reply is no usable page."""
    if isinstance(reply, NoReply):
        return reply.reason
    if isinstance(reply, Error):
        return ([], None) if reply.code == METHOD_NOT_FOUND else printable(reply.message, 300)
    if len(reply) > bytes_left:
        return "it is too large (limits.tool_list_bytes)"
    if has_more_values(bytes(reply), MAX_PAGE_VALUES):
        return f"a page holds more than {MAX_PAGE_VALUES} values"
    page = parse(reply, _ListPage)
    if isinstance(page, Error):
        return page.message
    entries = page.resource_templates if kind is TEMPLATES else getattr(page, kind.member)
    return f"it lacks `{kind.member}`" if entries is None else (entries, page.next_cursor)
