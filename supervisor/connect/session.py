"""An agent's MCP session, remembered so that it can go on with the next daemon. No I/O.

A request is in `queue` until its first byte is written, and in `_pending` from then to its reply.
When the daemon is lost:

- What the agent had set up (the handshake, the log level, subscriptions) is *replayed* to the next
  daemon, under ids of our own. The agent sees none of the replies.
- A pending request is sent again if it is idempotent, and fails otherwise.
- A queued message simply goes to the next daemon.
"""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from supervisor.connect.lines import Id, Line, decode, encode, id_and_method, skim

INITIALIZE, INITIALIZED = "initialize", "notifications/initialized"
SET_LEVEL, LISTEN = "logging/setLevel", "subscriptions/listen"
SUBSCRIBE, UNSUBSCRIBE = "resources/subscribe", "resources/unsubscribe"
CANCELLED, ACKNOWLEDGED = "notifications/cancelled", "notifications/subscriptions/acknowledged"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
LISTS = ("tools", "prompts", "resources")
SETUP = {INITIALIZE, SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE}
IDEMPOTENT = SETUP | {LISTEN, "ping", "server/discover"}
IDEMPOTENT |= {f"{kind}/list" for kind in (*LISTS, "resources/templates")}

INTERRUPTED = (
    "The plugsup daemon stopped. The outcome of this call is unknown, and it was not sent again."
)
UNSENT = "The plugsup daemon is not available, so this call was not made. See `plugsup status`."


class QueuedMessage:
    """A message for the daemon.

    Only a request has an `id`. The `method` is None for an answer to one of the daemon's requests,
    and empty for a line that is no valid message. `queued_at` is infinite if it never expires.
    """

    is_replay = is_repeated = is_acknowledged = False

    def __init__(self, line: Line, method: str | None, id: Id | None = None, params: Any = None):
        self.line, self.method, self.id, self.params = line, method, id, params
        self.queued_at = time.monotonic()


class ResumableSession:
    """Is shown every line in both directions, and decides what each side is sent.

    Lines for the agent go to `to_agent`, and those for the daemon wait in `queue`. Nothing more may
    be sent while `barrier` is unanswered, because the daemon serves requests side by side.

    Every daemon numbers its requests from 1, so the agent gets our numbers, and `_daemon_requests`
    maps ours to theirs. `_setup` has the parameters of what the agent has set up, by method and
    URI, in the order to do it again.
    """

    def __init__(self, to_agent: Callable[[Line], None]) -> None:
        self.queue: deque[QueuedMessage] = deque()
        self.barrier: QueuedMessage | None = None
        self._to_agent = to_agent
        self._pending: dict[Id, QueuedMessage] = {}
        self._ids = itertools.count(1)
        self._daemon_requests: dict[Id, Id] = {}
        self._setup: dict[tuple[str, str], Any] = {}
        self._capabilities: dict[str, Any] = {}

    def from_agent(self, line: Line) -> None:
        message = skim(line)
        if isinstance(message, dict):
            self._enqueue(line, message)
        elif message and isinstance(message, list) and all(type(m) is dict for m in message):
            for member in message:
                self._enqueue(encode(**member), member)
        elif not line.isspace():  # The daemon says what is wrong with it.
            self.queue.append(QueuedMessage(line, method=""))

    def mark_sent(self) -> None:
        """Note that the first message of the queue has begun to go out."""
        message = self.queue.popleft()
        if message.method not in IDEMPOTENT:
            message.line = b""  # It is never sent again, and may be large.
        if message.id is not None:
            self._pending.setdefault(message.id, message)
            if message.is_replay and message.method != SUBSCRIBE:
                self.barrier = message
        elif message.method == INITIALIZED:
            self._setup[INITIALIZED, ""] = {}

    def from_daemon(self, line: Line) -> None:
        id, method = id_and_method(line)
        if method is not None:
            self._forward(line, id, method)
            return
        request = None if id is None else self._pending.pop(id, None)
        if request and request.method in SETUP:
            self._on_setup_reply(request, line)
        if not (request and request.is_replay):
            self._to_agent(line)

    def lose_daemon(self) -> None:
        """Tell the agent what is lost, and queue what the next daemon must be sent first."""
        for id in self._daemon_requests:
            self._notify(CANCELLED, requestId=id, reason="The plugsup daemon stopped.")
        first = [self._replay(method, params) for (method, _), params in self._setup.items()]
        for request in self._pending.values():
            if request.is_replay:
                continue
            # Only once, in case it is what brought the daemon down.
            may_repeat = request.is_acknowledged or not request.is_repeated
            if request.method in IDEMPOTENT and may_repeat:
                request.is_repeated = True
                request.queued_at = math.inf if request.is_acknowledged else time.monotonic()
                first.append(request)
            else:
                self._fail(request, INTERRUPTED)
        unsent = [m for m in self.queue if m.method is not None and not m.is_replay]
        self.queue = deque(first + unsent)
        self._pending, self._daemon_requests, self.barrier = {}, {}, None

    def expire(self, before: float, reason: str = UNSENT) -> None:
        """Give up on the messages that were queued before this time."""
        queued, self.queue = self.queue, deque()
        for message in queued:
            if message.queued_at < before and message.id is not None:
                self._fail(message, reason)
            elif message.queued_at >= before or message.method == INITIALIZED:
                self.queue.append(message)

    @property
    def is_awaited(self) -> bool:
        """Whether the agent waits for the reply to something queued."""
        return any(m.id is not None and m.queued_at < math.inf for m in self.queue)

    def _enqueue(self, line: Line, message: dict[str, Any]) -> None:
        id, method, params = message.get("id"), message.get("method"), message.get("params")
        if isinstance(method, str):
            if method == CANCELLED and isinstance(params, dict):
                target = _valid_id(params.get("requestId"))
                if target is not None and not self._pending.pop(target, None):
                    self.queue = deque(queued for queued in self.queue if queued.id != target)
            kept_params = params if method in SETUP else None
            self.queue.append(QueuedMessage(line, method, _valid_id(id), kept_params))
        elif "result" not in message and "error" not in message:
            self.queue.append(QueuedMessage(line, method=""))
        elif ours := next((n for n in self._daemon_requests if _is_echo(id, n)), None):
            answer = encode(**message | {"id": self._daemon_requests.pop(ours)})
            self.queue.append(QueuedMessage(answer, method=None))

    def _forward(self, line: Line, id: Id | None, method: str) -> None:
        """Pass on a request or notification of the daemon's, with our numbers for its requests."""
        if id is not None:
            self._daemon_requests[ours := next(self._ids)] = id
            line = encode(id=ours).removesuffix(b"}\n") + line[line.index(b',"method":') :]
        elif method == CANCELLED:
            params = decode(line)["params"]
            for number, theirs in list(self._daemon_requests.items()):
                if theirs == params["requestId"]:
                    del self._daemon_requests[number]
                    self._notify(CANCELLED, **params | {"requestId": number})
            return
        elif method == ACKNOWLEDGED:
            params = decode(line)["params"]
            if listen := self._pending.get(params["_meta"][SUBSCRIPTION_ID]):
                if listen.is_acknowledged:  # By an earlier daemon.
                    self._catch_up(params["notifications"], _meta={SUBSCRIPTION_ID: listen.id})
                    return
                listen.is_acknowledged = True
        self._to_agent(line)

    def _on_setup_reply(self, request: QueuedMessage, line: Line) -> None:
        """Remember what the agent has set up, or after a replay tell it what may have changed."""
        if request is self.barrier:
            self.barrier = None
        method = request.method or ""
        if (result := decode(line).get("result")) is None:
            return
        uri = request.params["uri"] if method in (SUBSCRIBE, UNSUBSCRIBE) else ""
        if request.is_replay and method == INITIALIZE:
            self._catch_up({f"{kind}ListChanged": kind in self._capabilities for kind in LISTS})
        elif request.is_replay:
            self._catch_up({"resourceSubscriptions": [uri] if uri else []})
        elif method == UNSUBSCRIBE:
            self._setup.pop((SUBSCRIBE, uri), None)
        else:
            self._setup[method, uri] = request.params
            self._capabilities = result.get("capabilities", self._capabilities)

    def _catch_up(self, wanted: dict[str, Any], **tag: object) -> None:
        for line in every_change(wanted, **tag):
            self._to_agent(line)

    def _replay(self, method: str, params: Any) -> QueuedMessage:
        id = None if method == INITIALIZED else f"plugsup-{os.urandom(8).hex()}"
        line = encode(method=method, params=params, **({"id": id} if id else {}))
        message = QueuedMessage(line, method, id, params)
        message.is_replay, message.queued_at = True, math.inf
        return message

    def _fail(self, request: QueuedMessage, reason: str) -> None:
        if request.method == "tools/call":  # As a result, so that the model reads it.
            content = [{"type": "text", "text": reason}]
            result = {"content": content, "isError": True, "resultType": "complete"}
            self._to_agent(encode(id=request.id, result=result))
        else:
            self._to_agent(encode(id=request.id, error={"code": -32603, "message": reason}))

    def _notify(self, method: str, /, **params: object) -> None:
        self._to_agent(encode(method=method, params=params))


def every_change(wanted: Mapping[str, Any], **tag: object) -> list[bytes]:
    """Notifications that all in the filter `wanted` has changed, for a client who missed some."""
    kinds = [kind for kind in LISTS if wanted.get(f"{kind}ListChanged")]
    lines = [encode(method=f"notifications/{kind}/list_changed", params=tag) for kind in kinds]
    for uri in wanted.get("resourceSubscriptions") or ():
        lines.append(encode(method="notifications/resources/updated", params={**tag, "uri": uri}))
    return lines


def _is_echo(id: object, ours: Id) -> bool:
    """Whether an agent's `id` is ours. It may answer 1 as "1" or as 1.0, but not as true."""
    return id is not True and id in (ours, str(ours))


def _valid_id(value: Any) -> Id | None:
    return value if type(value) in (int, str) else None
