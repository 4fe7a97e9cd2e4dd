"""Find out which era a child speaks, and open the conversation in it."""

import math
from typing import Literal, Protocol, TypeAlias

import msgspec
import trio
from msgspec import Raw, Struct

from supervisor.ipc import Error, NoReply, parse
from supervisor.kernel.model.protocol import (
    IDENTITY,
    LEGACY_VERSIONS,
    LIST_CHANGED,
    MODERN_META,
    MODERN_VERSION,
)
from supervisor.text import printable

Era: TypeAlias = Literal["legacy", "modern"]

# How long silence may follow `server/discover` before `initialize` is sent as well.
DISCOVER_TIMEOUT = 0.5
MAX_OPENING_BYTES = 1024 * 1024


class HandshakePeer(Protocol):
    async def request(self, method: str, params: object) -> Raw | Error | NoReply: ...

    def notify(self, method: str, params: object) -> None: ...


class _Capability(Struct, rename="camel"):
    list_changed: bool | None = None
    subscribe: bool | None = None


class _Capabilities(Struct):
    tools: _Capability | None = None
    prompts: _Capability | None = None
    resources: _Capability | None = None
    logging: _Capability | None = None
    completions: _Capability | None = None


class _HandshakeResult(Struct, rename="camel"):
    capabilities: _Capabilities | None = None
    protocol_version: str = ""
    supported_versions: tuple[str, ...] = ()


class Negotiated(Struct, frozen=True):
    era: Era
    # By their names in MCP, and "subscribe" for that of resources.
    capabilities: frozenset[str]
    # The lists whose changes it announces.
    announces: tuple[str, ...]


async def negotiate(peer: HandshakePeer, remembered: Era | None, ours: object) -> Negotiated | str:
    """The agreement, or why there is none. The era that worked last time is tried first.

    `ours` are the capabilities that a legacy child is told of.
    """
    if remembered == "legacy":
        outcome = await _initialize(peer, ours)
        if isinstance(outcome, str) and not isinstance(other := await _discover(peer), str):
            return other
        return outcome
    # Silence may mean an old child or a slow one, so the probe stays open beside `initialize`.
    probed: list[Negotiated | str] = []
    probe_ended, waiting = trio.Event(), trio.CancelScope()

    async def probe() -> None:
        probed.append(await _discover(peer))
        probe_ended.set()
        if isinstance(probed[0], Negotiated):
            waiting.relative_deadline = 4 * DISCOVER_TIMEOUT

    async with trio.open_nursery() as nursery:
        nursery.start_soon(probe)
        with trio.move_on_after(math.inf if remembered else DISCOVER_TIMEOUT):
            await probe_ended.wait()
        outcome = probed[0] if probed else ""
        if isinstance(outcome, str):
            # A child that accepts `initialize` is legacy from then on, whatever else it said.
            with waiting:
                outcome = await _initialize(peer, ours)
        if isinstance(outcome, str):
            with trio.move_on_after(4 * DISCOVER_TIMEOUT):
                await probe_ended.wait()
            outcome = next((each for each in probed if isinstance(each, Negotiated)), outcome)
        nursery.cancel_scope.cancel()
    return outcome


async def _discover(peer: HandshakePeer) -> Negotiated | str:
    opening = _read(await peer.request("server/discover", {"_meta": MODERN_META}))
    if isinstance(opening, str):
        return opening
    if MODERN_VERSION not in opening.supported_versions:
        return f"it does not speak MCP {MODERN_VERSION}"
    return _agree("modern", opening)


async def _initialize(peer: HandshakePeer, ours: object) -> Negotiated | str:
    offer = {"protocolVersion": LEGACY_VERSIONS[0], "capabilities": ours, "clientInfo": IDENTITY}
    opening = _read(await peer.request("initialize", offer))
    if isinstance(opening, str):
        return f"its handshake failed: {opening}"
    if opening.protocol_version not in LEGACY_VERSIONS:
        return f"it speaks an unknown MCP version, {printable(opening.protocol_version, 40)!r}"
    peer.notify("notifications/initialized", {})
    return _agree("legacy", opening)


def _read(reply: Raw | Error | NoReply) -> _HandshakeResult | str:
    if isinstance(reply, NoReply):
        return reply.reason
    if isinstance(reply, Raw) and len(reply) > MAX_OPENING_BYTES:
        return f"its reply is longer than {MAX_OPENING_BYTES} bytes"
    opening = reply if isinstance(reply, Error) else parse(reply, _HandshakeResult)
    return printable(opening.message, 300) if isinstance(opening, Error) else opening


def _agree(era: Era, opening: _HandshakeResult) -> Negotiated:
    declared = msgspec.structs.asdict(opening.capabilities or _Capabilities())
    found = {name: each for name, each in declared.items() if each is not None}
    subscribe = ["subscribe"] * bool("resources" in found and found["resources"].subscribe)
    announces = tuple(name for name in LIST_CHANGED if name in found and found[name].list_changed)
    return Negotiated(era, frozenset([*found, *subscribe]), announces)
