"""The extension protocol with one process. Its tools are listed and called as MCP has it."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import msgspec
import trio
from msgspec import Raw, Struct

from supervisor.extproto import codec, methods
from supervisor.extproto.messages import Hello
from supervisor.extproto.methods import PROTOCOL_VERSION, Method, ParamsT, ResultT
from supervisor.ipc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    OVER_BUDGET,
    Deadline,
    Error,
    NoReply,
    Notification,
    Request,
    parse,
)
from supervisor.kernel.client.handshake import Era, Negotiated
from supervisor.kernel.client.mcp_client import ChildConnection, McpClient
from supervisor.kernel.client.server_requests import PendingCall
from supervisor.kernel.extensions import services
from supervisor.kernel.extensions.powers import size_error
from supervisor.kernel.secrets.masking import Mask
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.kernel.extensions.extension_run import ExtensionRun
    from supervisor.kernel.extensions.pool import ExtensionPool
    from supervisor.kernel.servers.child import Child


MAX_STATE_BYTES = 256 * 1024
_SILENCE = Raw(b"{}"), Raw(b"null")
_AT_EACH_CALL = methods.BEFORE_TOOL, methods.TOOL_INTERCEPTOR, methods.AFTER_TOOL
_SAID = frozenset(
    {
        *("arguments", "args", "result", "result_meta", "result_ref", "reason", "_meta"),
        *("text", "final", "failure", "task", "goal", "values", "command", "inputResponses"),
    }
)
_ITS_OWN = frozenset({"options", "state", "saved"})
_UNMASKABLE = "it holds a secret, and is too large to mask"


class _StateParams(Struct):
    """Its state is kept unread."""

    run: str
    state: Raw = Raw(b"null")


class ExtensionClient(McpClient):
    def __init__(self, line: ChildConnection, child: "Child", family: "ExtensionPool") -> None:
        super().__init__(line, child)
        # By the ids of the runs that this process has been told of.
        self.guests: dict[str, ExtensionRun] = {}
        self.child = child
        self._family = family
        self._wire = line.wire
        self._send_call = self._send_masked
        self._unanswered = 0
        # A few bytes ask for a whole page, so the next is read only once there is room for it.
        self._paging = trio.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    async def open(self, remembered: Era | None) -> Negotiated | str:
        family, settings = self._family, self._family.spec.settings
        powers = (*settings.powers, *["gate"] * settings.gate)
        hello = Hello(
            (PROTOCOL_VERSION,), family.spec.plugin, family.spec.name, powers, settings.options
        )
        welcome = await self.put(methods.INITIALIZE, hello, None, float("inf"))
        if isinstance(welcome, NoReply):
            return f"its handshake failed: {welcome.reason}"
        assert welcome
        if welcome.protocol != PROTOCOL_VERSION:
            return f"it speaks protocol {welcome.protocol}, and plugsup {PROTOCOL_VERSION}"
        self.negotiated = Negotiated("legacy", frozenset({"tools"}), ())
        return self.negotiated

    async def after_handshake(self) -> None:
        """Tell this process of the runs that are open."""
        if await self.child.wait_for_client() is self:
            for guest in self._family.guests_of(self.child):
                guest.attendance.tell(self)

    async def call(
        self, method: str, params: Mapping[str, object], flight: PendingCall
    ) -> Raw | Error | NoReply:
        if not (guest := self._family.guests.get(flight.call.caller)):
            return NoReply("it takes no part in this run.", reached=False)
        if lost := await guest.attendance.meet(self, flight.deadline.at):
            return NoReply(f"{lost.reason}.", reached=False, closed=lost.closed)
        if not guest.offers(str(params["name"])):
            return NoReply("it does not offer this tool in this run.", reached=False)
        with guest.serving(flight.call) as id:
            return await super().call(
                method, {**params, "run": guest.attendance.id, "call": id}, flight
            )

    async def put(
        self, method: Method[ParamsT, ResultT], message: ParamsT, run: str | None, deadline: float
    ) -> ResultT | NoReply | None:
        """None for a notification, and for an empty answer about a call, which saves time."""
        params = codec.unstructure(message)
        params |= {"run": run} if run else {}
        if method.is_notification:
            if (masked := self._masked_params(params)) is not None:
                self.notify(method.name, masked)
            return None
        reply = await self._send_masked(method.name, params, Deadline(deadline))
        if isinstance(reply, NoReply):
            if reply.timed_out:
                self.expect_activity_by(deadline)
            return reply
        if isinstance(reply, Error):
            return NoReply(f"it answered with an error: {printable(reply.message, 300)}", True)
        if method in _AT_EACH_CALL and reply in _SILENCE:
            return None
        try:
            answer = codec.structure(codec.decode(reply), method.result_type)
        except (ValueError, RecursionError) as fault:
            return NoReply(f"its answer is malformed: {printable(str(fault), 300)}", True)
        why = size_error(answer, len(reply))
        return NoReply(f"its answer is refused: {why}", True) if why else answer

    async def on_request(self, request: Request) -> object:
        if not (service := methods.SERVICES.get(request.method)):
            return Error(METHOD_NOT_FOUND, f"there is no service {printable(request.method, 80)}")
        try:
            members = codec.decode(request.params)
            asked = codec.structure(members, service.params_type)
        except (ValueError, RecursionError) as fault:
            return Error(INVALID_PARAMS, str(fault))
        if not (guest := self.guests.get(str(members.get("run")))):
            return Error(INVALID_PARAMS, "`run` names no open run")
        del members  # The budget counts only the bytes, and a service may take an hour.
        if self.child.current_client() is not self:
            return Error(INVALID_REQUEST, "this process is being stopped")
        async with self._paging if service is methods.READ_BLOB else nullcontext():
            answer = await services.serve(guest, service, asked)
            # Encoded only once there is room, or many large answers would all be held at once.
            await self._wire.send_valve.wait()
        if isinstance(answer, Error):
            return Error(answer.code, self._family.context.secrets.mask.text(answer.message))
        if (masked := self._masked_params(codec.unstructure(answer))) is None:
            return Error(INTERNAL_ERROR, _UNMASKABLE)
        raw = Raw(msgspec.json.encode(masked))
        return raw if self._wire.budget.allows(len(raw)) else Error(INTERNAL_ERROR, OVER_BUDGET)

    def on_notification(self, notification: Notification) -> None:
        if notification.method in ("notifications/progress", "notifications/cancelled"):
            super().on_notification(notification)
        elif notification.method == methods.HAND_OVER_STATE.name:
            handed = parse(notification.params, _StateParams)
            if isinstance(handed, Error) or len(handed.state) > MAX_STATE_BYTES:
                why = f"a state is dropped: it is malformed, or over {MAX_STATE_BYTES} bytes"
                self._family.reporter.warn("extension-failed", why)
            elif guest := self.guests.get(handed.run):
                guest.keep.state = handed.state.copy()

    async def _send_masked(
        self, method: str, params: object, deadline: Deadline
    ) -> Raw | Error | NoReply:
        if (masked := self._masked_params(params)) is None:
            await trio.lowlevel.checkpoint()
            return NoReply(f"the request is withheld: {_UNMASKABLE}", reached=False)
        self._unanswered += 1
        try:
            return await self.peer.request(method, masked, deadline)
        finally:
            self._unanswered -= 1

    def _masked_params(self, params: Any) -> object:
        """Against every secret in use, since one plugin's result may hold another's."""
        try:
            mask = self._family.context.secrets.mask
            return _without_secrets(params, mask) if mask else params
        except OverflowError:
            return None


def _without_secrets(value: Any, mask: Mask) -> Any:
    """Only in what was said. A secret may also be a word, which must not cost a tool its name."""
    if isinstance(value, list | tuple):
        return [_without_secrets(each, mask) for each in value]
    if not isinstance(value, dict):
        return value
    found = dict(value)
    for key in value.keys() - _ITS_OWN:
        if key not in _SAID:
            found[key] = _without_secrets(value[key], mask)
        elif (masked := mask.json(Raw(msgspec.json.encode(value[key])))) is None:
            raise OverflowError
        else:
            found[key] = masked
    return found
