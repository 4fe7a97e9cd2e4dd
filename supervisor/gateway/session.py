"""One client's MCP conversation with the kernel, in either era and over any transport."""

import functools
from typing import NoReturn

import msgspec
import trio
from msgspec import Raw, Struct, field

from supervisor.gateway import eras, skills
from supervisor.gateway.changes import ChangeNotifier, ListenFilter
from supervisor.gateway.clients import ClientChannel, LegacyClient, approve, usable_capabilities
from supervisor.gateway.parking import TICKET_PREFIX, ModernClient, ParkedRequests
from supervisor.gateway.router import GatewayRouter
from supervisor.gateway.tool_view import ToolView
from supervisor.ipc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Error,
    Notification,
    Request,
    is_object,
    parse,
)
from supervisor.kernel import (
    LIST_KINDS,
    RESOURCES,
    TOOLS,
    Ask,
    Call,
    Caller,
    Kernel,
    ListKind,
    Progress,
    can_elicit,
)
from supervisor.kernel.model.calls import Client
from supervisor.kernel.model.protocol import (
    CAPABILITIES_KEY,
    IDENTITY,
    LEGACY_VERSIONS,
    LEVELS,
    LOG_LEVEL_KEY,
    META,
    MODERN_VERSION,
)

CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}

_LISTS = {kind.method: kind for kind in LIST_KINDS}
_NULL, _NOTHING = Raw(b"null"), Raw(b"{}")
_BAD_LEVEL = Error(INVALID_PARAMS, f"a log level is one of {', '.join(LEVELS)}")


class _RequestParams(Struct, rename="camel"):
    """The parameters of every method that we serve, read in one pass."""

    meta: dict[str, Raw] | None = field(name="_meta", default=None)
    name: str | None = None
    uri: str | None = None
    arguments: Raw = _NULL
    protocol_version: str = ""
    capabilities: Raw = _NOTHING
    cursor: str | None = None
    level: str | None = None
    notifications: ListenFilter | None = None
    request_state: str | None = None
    input_responses: Raw = Raw()


class GatewaySession:
    """`standing` carries what belongs to no request. Start `run` before the first `answer`."""

    def __init__(self, kernel: Kernel, caller: Caller, standing: ClientChannel) -> None:
        self._kernel = kernel
        self._caller = caller
        self._menu = ToolView(kernel)
        self._skills = skills.SkillsExtension(kernel)
        self._changes = ChangeNotifier(kernel, caller, standing, self._menu)
        routing = GatewayRouter(kernel, self._menu, self._skills)
        self._routes = {
            "tools/call": routing.call_tool,
            "prompts/get": routing.get_prompt,
            "resources/read": routing.read_resource,
            "completion/complete": routing.complete,
        }
        self._negotiated = LEGACY_VERSIONS[0]
        self._client = LegacyClient(standing, {}, None)
        self._ask: Ask | None = None

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> NoReturn:
        """Cancel it to end the session."""
        with self._kernel.session(self._caller):
            async with trio.open_nursery() as self._nursery:
                self._parking = ParkedRequests(self._nursery)
                task_status.started()
                await self._changes.announce()
        raise AssertionError

    async def answer(self, request: Request, channel: ClientChannel | None = None) -> object:
        """The result or the `Error`. `channel` carries what belongs to this request."""
        params = parse(request.params, _RequestParams)
        if isinstance(params, Error):
            return params
        version = (
            eras.version_of(params.meta, self._negotiated) if params.meta else self._negotiated
        )
        if isinstance(version, Error):
            return version
        if route := self._routes.get(request.method):
            call = self._read_call(request, params)
            if isinstance(call, Error):
                return call
            if version == MODERN_VERSION:
                return await self._serve_modern(request.method, call, params, channel)
            if params.meta or channel:
                call = self._for_legacy(call, params.meta or {}, channel)
            return await route(call, version)
        if kind := _LISTS.get(request.method):
            return await self._list(kind, params, version)
        return await self._answer_other(request, params, version, channel or self._client.channel)

    def hear(self, notification: Notification) -> None:
        greetings = "notifications/initialized", "notifications/roots/list_changed"
        if notification.method in greetings and self._changes.is_initialized:
            self._kernel.set_client(self._caller, self._client)

    async def _answer_other(
        self, request: Request, params: _RequestParams, version: str, channel: ClientChannel
    ) -> object:
        match request.method, version == MODERN_VERSION:
            case "server/discover", _:
                versions = [MODERN_VERSION, *LEGACY_VERSIONS]
                found = {"supportedVersions": versions, "capabilities": self._capabilities()}
                return eras.uncacheable_result(MODERN_VERSION, found)
            case "subscriptions/listen", _:
                await self._changes.listen(
                    request.id, params.notifications or ListenFilter(), channel
                )
            case method, _ if method in skills.METHODS:
                answer = await self._skills.answer(method, request.params)
                return (
                    answer
                    if isinstance(answer, Error)
                    else eras.uncacheable_result(version, answer)
                )
            case "initialize", False:
                return self._initialize(params)
            case "ping", False:
                return {}
            case "logging/setLevel", False:
                return self._set_level(params.level)
            case "resources/subscribe", False:
                return await self._changes.subscribe(params.uri or "", self._nursery)
            case "resources/unsubscribe", False:
                return self._changes.unsubscribe(params.uri or "")
        return Error(METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")

    def _capabilities(self) -> dict[str, object]:
        extensions = self._skills.capabilities()
        return {**CAPABILITIES, **({"extensions": extensions} if extensions else {})}

    def _initialize(self, params: _RequestParams) -> object:
        wanted, self._changes.is_initialized = params.protocol_version, True
        self._negotiated = wanted if wanted in LEGACY_VERSIONS else LEGACY_VERSIONS[0]
        self._become(
            LegacyClient(self._client.channel, usable_capabilities(params.capabilities), None)
        )
        return {
            "protocolVersion": self._negotiated,
            "capabilities": self._capabilities(),
            "serverInfo": IDENTITY,
        }

    def _set_level(self, level: str | None) -> object:
        if level not in LEVELS:
            return _BAD_LEVEL
        self._become(LegacyClient(self._client.channel, self._client.capabilities, level))
        self._kernel.set_client(self._caller, self._client)
        return {}

    def _become(self, client: LegacyClient) -> None:
        self._client, self._ask = client, _approver(client)

    async def _list(self, kind: ListKind, params: _RequestParams, version: str) -> object:
        if params.cursor:
            return Error(INVALID_PARAMS, f"Unknown cursor: the {kind.noun} list is a single page")
        if kind is TOOLS:
            tools = (
                [] if self._menu.is_fixed else await self._kernel.list_tools(caller=self._caller)
            )
            entries = [eras.tool_for(version, tool) for tool in self._menu.present(tools)]
        else:
            await self._kernel.wait_for_lists(self._caller, resources=kind is RESOURCES)
            entries = self._kernel.resources.entries(kind, self._caller)
        if version != MODERN_VERSION:
            self._changes.note_listed(kind.capability)
        return eras.uncacheable_result(version, {kind.member: entries})

    def _read_call(self, request: Request, params: _RequestParams) -> Call | Error:
        subject, arguments = (
            params.name,
            _NOTHING if params.arguments == _NULL else params.arguments,
        )
        if request.method == "resources/read":
            subject = params.uri
        elif request.method == "completion/complete":
            subject, arguments = "", request.params
        if subject is None or not is_object(arguments):
            needed = "a uri" if request.method == "resources/read" else "a name"
            return Error(
                INVALID_PARAMS, f"{request.method} needs {needed}, and an object as arguments"
            )
        return Call(subject, arguments, self._caller, ask=self._ask, client=self._client)

    def _for_legacy(self, call: Call, given: dict[str, Raw], channel: ClientChannel | None) -> Call:
        client, ask = self._client, self._ask
        if channel:
            client = LegacyClient(channel, client.capabilities, client.log_level)
            ask = _approver(client)
        token = given.get("progressToken")
        on_progress = functools.partial(_report, client, token) if token else None
        return Call(
            call.tool, call.arguments, call.caller, on_progress, _foreign(given), ask, client
        )

    async def _serve_modern(
        self, method: str, call: Call, params: _RequestParams, channel: ClientChannel | None
    ) -> object:
        given, channel = params.meta or {}, channel or self._client.channel
        state, token = params.request_state, given.get("progressToken")

        def identity() -> bytes:
            return f"{method}\0{call.tool}\0".encode() + bytes(call.arguments)

        if state and state.startswith(TICKET_PREFIX):
            return await self._parking.resume(
                state, params.input_responses, identity(), channel, token
            )
        level = parse(given[LOG_LEVEL_KEY], str) if LOG_LEVEL_KEY in given else None
        if isinstance(level, Error) or level not in (None, *LEVELS):
            return _BAD_LEVEL
        client = ModernClient(channel, usable_capabilities(given[CAPABILITIES_KEY]), level, token)
        resumption = {"inputResponses": params.input_responses} if params.input_responses else {}
        resumption |= {} if state is None else {"requestState": Raw(msgspec.json.encode(state))}

        def on_progress(progress: Progress) -> None:
            _report(client, client.progress_token, progress)

        own = on_progress, _foreign(given), _approver(client), client, resumption
        work = functools.partial(
            self._routes[method], Call(call.tool, call.arguments, call.caller, *own), MODERN_VERSION
        )
        # Nothing can be asked of a client with no capabilities, so its calls need no task.
        return await (
            self._parking.begin(client, identity(), work) if client.capabilities else work()
        )


def _approver(client: Client) -> Ask | None:
    return functools.partial(approve, client) if can_elicit(client.capabilities) else None


def _foreign(meta: dict[str, Raw]) -> dict[str, Raw]:
    """Our conversation with the child has protocol fields and a progress token of its own."""
    return {
        key: raw for key, raw in meta.items() if not key.startswith(META) and key != "progressToken"
    }


def _report(client: Client, token: Raw | None, progress: Progress) -> None:
    if token:
        client.notify(
            "notifications/progress", {**msgspec.to_builtins(progress), "progressToken": token}
        )
