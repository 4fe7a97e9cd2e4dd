"""Pass what a server says to the kernel, and give each request exactly one outcome."""

from collections.abc import Callable

import trio
from mcp_types.jsonrpc import HEADER_MISMATCH
from msgspec import Raw

from supervisor.ipc import Error, Id, Notification, Request, Wire, messages
from supervisor.remote.headers import ProtocolHeaders
from supervisor.remote.outgoing import OutgoingMessage
from supervisor.remote.subscriptions import ACKNOWLEDGED, RemoteSubscription
from supervisor.text import NestingMeter

# Among the codes that speak of one connection, so the kernel reports it as a failed call.
EXCHANGE_FAILED = -32099
# For all but replies. The kernel would quote in its log a message that it finds too deep.
MAX_ASIDE_BYTES = 1024 * 1024
MAX_ASIDE_NESTING = 64

_LIST_CHANGED = messages.encode_notification("notifications/tools/list_changed", {})


class Inbox:
    def __init__(self, wire: Wire, stamps: ProtocolHeaders, note: Callable[[str], None]) -> None:
        self.subscriptions: dict[Id, RemoteSubscription] = {}
        self._wire = wire
        self._stamps = stamps
        self._note = note
        self._errands: dict[Id, OutgoingMessage] = {}

    def expect(self, errand: OutgoingMessage) -> None:
        if errand.id is not None:
            self._errands[errand.id] = errand

    def abandon(self, id: Id) -> None:
        if subscription := self.subscriptions.pop(id, None):
            subscription.renewing.cancel()
        if errand := self._errands.pop(id, None):
            errand.abandon()

    async def take(self, text: bytes, errand: OutgoingMessage) -> None:
        """Waits while the kernel is behind, which holds the server back."""
        for message in messages.decode(text.replace(b"\n", b" ")):
            await trio.lowlevel.checkpoint()
            if isinstance(message, messages.Reply):
                await self.answer(message.id, message.outcome)
            elif isinstance(message, Request | Notification):
                await self._pass_aside(message, errand)
            elif message.id in self._errands and not message.is_request:
                await self.fail(message.id, "its reply is not valid JSON-RPC, or nests too deeply")
            else:
                self._note("skipped something that is no JSON-RPC message")

    async def fail(self, id: Id | None, reason: str) -> None:
        if errand := self._errands.get(id) if id is not None else None:
            if errand.method == "tools/call":
                reason += ". The outcome of this call is unknown, and it was not sent again."
            assert id is not None
            await self.answer(id, Error(EXCHANGE_FAILED, reason))

    async def answer(self, id: Id, outcome: Raw | Error) -> None:
        if not (errand := self._errands.pop(id, None)):
            return
        errand.is_over = True
        if subscription := self.subscriptions.get(id):
            if subscription.has_worked:
                subscription.lapsed.set()
                return
            self.abandon(id)
        if isinstance(outcome, Error):
            if outcome.code == HEADER_MISMATCH and errand.method == "tools/call":
                await self._send(_LIST_CHANGED)
        elif errand.method == "initialize":
            self._stamps.learn_version(outcome)
        elif errand.method == "tools/list" and errand.is_modern:
            outcome = await self._stamps.learn_tools(outcome)
        await self._send(messages.encode_reply(id, outcome))

    async def _pass_aside(self, message: Request | Notification, errand: OutgoingMessage) -> None:
        if isinstance(message, Request):
            line = messages.encode_request(message.id, message.method, message.params)
        else:
            line = messages.encode_notification(message.method, message.params)
        if len(line) > MAX_ASIDE_BYTES or NestingMeter().feed(line) > MAX_ASIDE_NESTING:
            self._note("skipped a request or notification that is too large or too deep")
            return
        await self._send(line)
        if message.method == ACKNOWLEDGED and errand.id in self.subscriptions:
            for missed in self.subscriptions[errand.id].acknowledge():
                await self._send(missed)

    async def _send(self, line: bytes) -> None:
        await self._wire.send_valve.wait()
        self._wire.send(line)
