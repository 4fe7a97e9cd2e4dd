"""The MCP client for one process: listing, calling, progress and cancellation."""

import math
from collections.abc import Callable, Mapping

import trio
from attrs import frozen
from msgspec import Raw, Struct, field

from supervisor.ipc import (
    METHOD_NOT_FOUND,
    Caps,
    Deadline,
    Error,
    Id,
    Lost,
    Notification,
    Peer,
    Request,
    Unreadable,
    Valve,
    Wire,
    parse,
)
from supervisor.kernel.calls import Call, Progress
from supervisor.kernel.catalogue import Catalogue
from supervisor.kernel.events import Bell
from supervisor.kernel.handshake import Agreement, Era, shake_hands
from supervisor.kernel.output import Output
from supervisor.kernel.protocol import MODERN_META
from supervisor.kernel.rate import Rate
from supervisor.kernel.secrets import Secrets
from supervisor.text import has_more_values, printable

MAX_PAGES = 1000
MAX_PAGE_VALUES = 500_000
MAX_PROGRESS_BYTES = 64 * 1024
PROGRESS_A_SECOND = 1000

# A deadline, and the signs of life counted when it was set.
_NO_DOUBT = math.inf, -1
_UNMASKABLE = Lost("its reply is withheld: it holds a secret, and is too large to mask.", True)


@frozen
class Allowance:
    """One server's share of its plugin's limits on tools."""

    tools: int
    size: int


class _Page(Struct, rename="camel"):
    tools: list[Raw]
    next_cursor: str | None = None


class _ProgressNote(Progress, frozen=True):
    token: int = field(name="progressToken", default=0)


class Conversation:
    def __init__(
        self, wire: Wire, caps: Caps, intake: Valve, output: Output, secrets: Secrets
    ) -> None:
        self.peer = Peer(wire, self, caps, intake)
        self.agreement: Agreement | None = None
        self.has_answered_a_call = False
        # Set when the child says that its list changed.
        self.stale = trio.Event()
        self._doubt = _NO_DOUBT
        self._doubted = Bell()
        self._output = output
        self._secrets = secrets
        self._mask = secrets.mask
        self._meta: Mapping[str, object] = {}
        self._last_token = 0
        self._progress: dict[int, Callable[[Progress], None]] = {}
        self._progress_heard = 0
        self._progress_rate = Rate()

    async def open(self, remembered: Era | None) -> Agreement | str:
        outcome = await shake_hands(self, remembered)
        if isinstance(outcome, str):
            return self._mask.text(outcome)
        self.agreement = outcome
        self._meta = MODERN_META if outcome.era == "modern" else {}
        return outcome

    async def listen(self) -> None:
        """A modern child announces changes only while this request is open."""
        await self._ask("subscriptions/listen", notifications={"toolsListChanged": True})

    async def fill(self, catalogue: Catalogue, allowance: Allowance, patience: float) -> str | None:
        """Fetch every page of tools. Return why not, if not even the first one came."""
        cursors: set[str | None] = set()
        cursor: str | None = None
        count = size = 0
        while cursor not in cursors and len(cursors) < MAX_PAGES:
            cursors.add(cursor)
            page, page_size = await self._page(cursor, allowance.size - size, patience)
            if isinstance(page, str):
                if cursor is None:
                    return f"its tools could not be listed: {page}"
                catalogue.complain(f"its tool list is cut short: {page}")
                return None
            for raw in page.tools[: allowance.tools - count]:
                catalogue.add(raw, self._mask)
                await trio.lowlevel.checkpoint()
            count, size, cursor = count + len(page.tools), size + page_size, page.next_cursor
            if count > allowance.tools:
                catalogue.complain(f"its tool list is cut at {allowance.tools} (limits.tools)")
                return None
            if not cursor:
                return None
        catalogue.complain("its tool list is cut short: the pages never end")
        return None

    async def call(
        self, name: str, call: Call, deadline: Deadline, on_progress: Callable[[Progress], None]
    ) -> Raw | Error | Lost:
        # A token even if the caller wants no progress, since progress extends the timeout.
        token = self._last_token = self._last_token + 1
        meta = {**call.meta, **self._meta, "progressToken": token}
        masking = bool(self._mask)
        arguments = self._secrets.fill_arguments(call.arguments) if masking else call.arguments
        self._progress[token] = on_progress
        try:
            params = {"name": name, "arguments": arguments, "_meta": meta}
            reply = await self.peer.request("tools/call", params, deadline)
        finally:
            del self._progress[token]
        if isinstance(reply, Raw):
            self.has_answered_a_call = True
            return (self._mask.json(reply) or _UNMASKABLE) if masking else reply
        return self._masked(reply)

    async def request(self, method: str, params: object) -> Raw | Error | Lost:
        """For anything but a call. An error is masked here, a result by whoever reads it."""
        reply = await self.peer.request(method, params)
        return reply if isinstance(reply, Raw) else self._masked(reply)

    def notify(self, method: str, params: object) -> None:
        self.peer.notify(method, params)

    def _masked(self, failure: Error | Lost) -> Error | Lost:
        if isinstance(failure, Lost) or not self._mask:
            return failure
        data = self._mask.json(failure.data) if failure.data else None
        return Error(failure.code, self._mask.text(failure.message), data or Raw())

    def doubt(self, deadline: float) -> None:
        """Note a call that ended unanswered. One that was cancelled has its deadline ahead."""
        earlier, signs = self._doubt
        self._doubt = min(deadline, earlier) if signs == self._signs else deadline, self._signs
        self._doubted.ring()

    async def falls_silent(self) -> None:
        """Return when such a call's deadline has passed, with nothing heard since it ended."""
        while True:
            with trio.move_on_at(self._doubt[0]):
                await self._doubted.wait()
                continue
            (_, signs), self._doubt = self._doubt, _NO_DOUBT
            if signs == self._signs:
                return

    async def shows_life(self, seconds: float) -> bool:
        """Probe with `tools/list`: unlike `ping`, both eras have it and no server ignores it."""
        before = self._signs
        with trio.move_on_after(seconds):
            await self._ask("tools/list")
        return self._signs != before

    @property
    def _signs(self) -> int:
        return self.peer.replies_heard + self._progress_heard

    async def on_request(self, request: Request) -> object:
        if request.method == "ping":
            return {}
        method = printable(request.method, 80)
        return Error(METHOD_NOT_FOUND, f"plugsup does not pass {method} on to its clients")

    def on_notification(self, notification: Notification) -> None:
        method, params = notification.method, notification.params
        if method == "notifications/progress" and len(params) <= MAX_PROGRESS_BYTES:
            note = parse(params, _ProgressNote)
            if not isinstance(note, Error) and (listener := self._progress.get(note.token)):
                self._progress_heard += 1
                if self._progress_rate.count() <= PROGRESS_A_SECOND:
                    listener(
                        Progress(
                            note.progress,
                            note.total,
                            note.message and self._mask.text(note.message),
                        )
                    )
        elif method == "notifications/tools/list_changed":
            self.stale.set()

    def on_noise(self, noise: Unreadable) -> None:
        self._output.add_noise(noise.head)

    def on_abandon(self, id: Id) -> None:
        if self.agreement:  # A handshake may not be cancelled.
            self.peer.notify("notifications/cancelled", {"requestId": id})

    async def _page(
        self, cursor: str | None, room: int, patience: float
    ) -> tuple[_Page | str, int]:
        """A page and its size, or why there is none."""
        reply: Raw | Error | Lost = Lost(f"no reply within {patience:g} s", reached=True)
        with trio.move_on_after(patience):
            reply = await self._ask("tools/list", **({"cursor": cursor} if cursor else {}))
        if isinstance(reply, Lost):
            return reply.reason, 0
        if isinstance(reply, Error):
            unsupported = reply.code == METHOD_NOT_FOUND
            return _Page([]) if unsupported else printable(reply.message, 300), 0
        if len(reply) > room:
            return "it is too large (limits.tool_list_bytes)", 0
        if has_more_values(bytes(reply), MAX_PAGE_VALUES):
            return f"a page holds more than {MAX_PAGE_VALUES} values", 0
        page = parse(reply, _Page)
        return page.message if isinstance(page, Error) else page, len(reply)

    async def _ask(self, method: str, **params: object) -> Raw | Error | Lost:
        if self._meta:
            params["_meta"] = self._meta
        return await self.request(method, params)
