"""One agent's conversation, kept so that it can go on with the next daemon. No I/O.

A request is in `queue` until its first byte is written, and in `_pending` from then to its reply.
When a daemon is lost, what is queued goes to the next one, and what is pending fails.
"""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from supervisor.connect.lines import Id, Line, decode, encode, id_and_method, skim

INITIALIZE, INITIALIZED = "initialize", "notifications/initialized"
SET_LEVEL, LISTEN = "logging/setLevel", "subscriptions/listen"
SUBSCRIBE, UNSUBSCRIBE = "resources/subscribe", "resources/unsubscribe"
CANCELLED, ACKNOWLEDGED = "notifications/cancelled", "notifications/subscriptions/acknowledged"
UPDATED = "notifications/resources/updated"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
LISTS = ("tools", "prompts", "resources")
# These do nothing that would matter if it were done twice.
HARMLESS = {INITIALIZE, SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE, LISTEN, "ping", "server/discover"}
HARMLESS |= {f"{kind}/list" for kind in (*LISTS, "resources/templates")}

INTERRUPTED = (
    "The plugsup daemon stopped. The outcome of this call is unknown, and it was not sent again."
)
UNSENT = "The plugsup daemon is not available, so this call was not made. See `plugsup status`."


class QueuedMessage:
    """One for the daemon. Only a request has an `id`, and only an answer has no `method`."""

    is_replay = is_repeated = is_acknowledged = False

    def __init__(self, line: Line, id: Id | None, method: str | None, params: Any = None) -> None:
        self.line, self.id, self.method, self.params = line, id, method, params
        self.since = time.monotonic()


class ResumableSession:
    def __init__(self, tell: Callable[[Line], None]) -> None:
        self.queue: deque[QueuedMessage] = deque()
        # The daemon serves requests side by side, so nothing is sent until this one is answered.
        self.barrier: QueuedMessage | None = None
        self._tell = tell
        self._pending: dict[Id, QueuedMessage] = {}
        self._ids = itertools.count(1)
        # Every daemon numbers its own requests from 1, so the agent is given our numbers.
        self._questions: dict[Id, Id] = {}
        # What the agent has set up, in the order to do it again: method and URI -> parameters.
        self._settings: dict[tuple[str, str], Any] = {}
        self._capabilities: dict[str, Any] = {}

    def from_agent(self, line: Line) -> None:
        message = skim(line)
        if isinstance(message, dict):
            self._accept(line, message)
        elif message and isinstance(message, list) and all(type(m) is dict for m in message):
            for member in message:
                self._accept(encode(**member), member)
        elif not line.isspace():
            self.queue.append(
                QueuedMessage(line, None, "")
            )  # The daemon says what is wrong with it.

    def sending(self) -> None:
        """The first of the queue has begun to go out."""
        message = self.queue.popleft()
        if message.method not in HARMLESS:
            message.line = b""
        if message.id is not None:
            self._pending.setdefault(message.id, message)
            if message.is_replay and message.method != SUBSCRIBE:
                self.barrier = message
        elif message.method == INITIALIZED:
            self._settings[INITIALIZED, ""] = {}

    def from_daemon(self, line: Line) -> None:
        id, method = id_and_method(line)
        if method is not None:
            self._hear(line, id, method)
            return
        request = None if id is None else self._pending.pop(id, None)
        if request and request.method in HARMLESS:
            self._learn(request, line)
        if not (request and request.is_replay):
            self._tell(line)

    def lose_daemon(self) -> None:
        """Settle with the agent, and line up what the next daemon must hear first."""
        for id in self._questions:
            self._notify(CANCELLED, requestId=id, reason="The plugsup daemon stopped.")
        again = [self._replay(method, params) for (method, _), params in self._settings.items()]
        for request in self._pending.values():
            if request.is_replay:
                continue
            # Only once, in case it is what brought the daemon down.
            if request.method in HARMLESS and (request.is_acknowledged or not request.is_repeated):
                request.is_repeated = True
                request.since = math.inf if request.is_acknowledged else time.monotonic()
                again.append(request)
            else:
                self._fail(request, INTERRUPTED)
        waiting = [each for each in self.queue if each.method is not None and not each.is_replay]
        self.queue = deque(again + waiting)
        self._pending, self._questions, self.barrier = {}, {}, None

    def expire(self, before: float) -> None:
        """Give up on what has been queued since then."""
        queued, self.queue = self.queue, deque()
        for message in queued:
            if message.since >= before:
                self.queue.append(message)
            elif message.id is not None:
                self._fail(message, UNSENT)
            elif message.method == INITIALIZED:
                self.queue.append(message)

    @property
    def is_awaited(self) -> bool:
        """Whether the agent waits for the reply to something queued."""
        return any(each.id is not None and each.since < math.inf for each in self.queue)

    def _accept(self, line: Line, message: dict[str, Any]) -> None:
        id, method, params = _id(message.get("id")), message.get("method"), message.get("params")
        if not isinstance(method, str):
            if "result" not in message and "error" not in message:
                self.queue.append(QueuedMessage(line, None, ""))
            elif id is not None and id in self._questions:
                answer = encode(**message | {"id": self._questions.pop(id)})
                self.queue.append(QueuedMessage(answer, None, None))
            return
        if method == CANCELLED and isinstance(params, dict):
            target = _id(params.get("requestId"))
            if target is not None and not self._pending.pop(target, None):
                self.queue = deque(each for each in self.queue if each.id != target)
        self.queue.append(QueuedMessage(line, id, method, params if method in HARMLESS else None))

    def _hear(self, line: Line, id: Id | None, method: str) -> None:
        if id is not None:
            self._questions[number := next(self._ids)] = id
            line = encode(id=number)[:-2] + line[line.index(b',"method":') :]
        elif method == CANCELLED:
            params = decode(line)["params"]
            for ours, theirs in list(self._questions.items()):
                if theirs == params["requestId"]:
                    del self._questions[ours]
                    self._notify(CANCELLED, **params | {"requestId": ours})
            return
        elif method == ACKNOWLEDGED:
            params = decode(line)["params"]
            if listen := self._pending.get(params["_meta"][SUBSCRIPTION_ID]):
                if listen.is_acknowledged:
                    self._catch_up(params["notifications"], _meta={SUBSCRIPTION_ID: listen.id})
                    return
                listen.is_acknowledged = True
        self._tell(line)

    def _learn(self, request: QueuedMessage, line: Line) -> None:
        if request is self.barrier:
            self.barrier = None
        method = request.method
        if method not in (INITIALIZE, SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE):
            return
        if (result := decode(line).get("result")) is None:
            return
        uri = request.params["uri"] if method in (SUBSCRIBE, UNSUBSCRIBE) else ""
        if request.is_replay and method == INITIALIZE:
            self._catch_up({f"{kind}ListChanged": kind in self._capabilities for kind in LISTS})
        elif request.is_replay:
            self._catch_up({"resourceSubscriptions": [uri] if uri else []})
        elif method == UNSUBSCRIBE:
            self._settings.pop((SUBSCRIBE, uri), None)
        else:
            self._settings[method, uri] = request.params
            self._capabilities = result.get("capabilities", self._capabilities)

    def _catch_up(self, wanted: dict[str, Any], **tag: object) -> None:
        """Anything may have changed while no daemon was there to say so."""
        for kind in LISTS:
            if wanted.get(f"{kind}ListChanged"):
                self._notify(f"notifications/{kind}/list_changed", **tag)
        for uri in wanted.get("resourceSubscriptions") or ():
            self._notify(UPDATED, uri=uri, **tag)

    def _replay(self, method: str, params: Any) -> QueuedMessage:
        id = None if method == INITIALIZED else f"plugsup-{os.urandom(8).hex()}"
        line = encode(method=method, params=params, **({"id": id} if id else {}))
        message = QueuedMessage(line, id, method, params)
        message.is_replay, message.since = True, math.inf
        return message

    def _fail(self, request: QueuedMessage, why: str) -> None:
        if request.method == "tools/call":  # As a result, so that the model reads it.
            content = [{"type": "text", "text": why}]
            result = {"content": content, "isError": True, "resultType": "complete"}
            self._tell(encode(id=request.id, result=result))
        else:
            self._tell(encode(id=request.id, error={"code": -32603, "message": why}))

    def _notify(self, method: str, /, **params: object) -> None:
        self._tell(encode(method=method, params=params))


def _id(value: Any) -> Id | None:
    return value if type(value) in (int, str) else None
