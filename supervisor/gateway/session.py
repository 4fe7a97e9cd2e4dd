"""One client's MCP conversation with the kernel."""

from typing import NoReturn, Protocol

import msgspec
from msgspec import Raw, Struct, field

from supervisor.gateway import asking, eras
from supervisor.ipc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Error,
    Id,
    Lost,
    Request,
    is_object,
    parse,
)
from supervisor.kernel import Call, Caller, Kernel, Progress
from supervisor.kernel.protocol import (
    CAPABILITIES_KEY,
    IDENTITY,
    LEGACY_VERSIONS,
    META,
    MODERN_VERSION,
    UNSUPPORTED_VERSION,
    VERSION_KEY,
)

CAPABILITIES = {"tools": {"listChanged": True}}
TOOLS_CHANGED = "notifications/tools/list_changed"

_NULL, _NO_ARGUMENTS = Raw(b"null"), Raw(b"{}")


class Client(Protocol):
    def notify(self, method: str, params: object, *, droppable: bool = False) -> None: ...

    async def request(self, method: str, params: object) -> Raw | Error | Lost: ...


class _Filter(Struct, rename="camel"):
    tools_list_changed: bool = False


class _Params(Struct, rename="camel"):
    """The parameters of every method that we serve, read in one pass."""

    meta: dict[str, Raw] | None = field(name="_meta", default=None)
    name: str | None = None
    arguments: Raw = _NULL
    protocol_version: str = ""
    cursor: str | None = None
    notifications: _Filter | None = None
    capabilities: Raw = _NO_ARGUMENTS
    request_state: str | None = None
    input_responses: dict[str, Raw] | None = None


class Session:
    def __init__(self, kernel: Kernel, caller: Caller, client: Client) -> None:
        self._kernel = kernel
        self._caller = caller
        self._client = client
        self._notify = client.notify
        self._can_ask = False
        self._questions = asking.OpenQuestions()
        self._negotiated = LEGACY_VERSIONS[0]
        self._initialized = False
        # How often the tools had changed when a legacy client last listed them.
        self._listed_at: int | None = None

    async def answer(self, request: Request) -> object:
        """The result or the `Error` for a request."""
        params = parse(request.params, _Params)
        if isinstance(params, Error):
            return params
        version = self._version_of(params.meta) if params.meta else self._negotiated
        if isinstance(version, Error):
            return version
        match request.method:
            case "tools/call":
                return await self._call(params, version)
            case "tools/list":
                return await self._list(params, version)
            case "initialize":
                return self._initialize(params.protocol_version, params.capabilities)
            case "server/discover":
                versions = [MODERN_VERSION, *LEGACY_VERSIONS]
                return eras.complete({"supportedVersions": versions, "capabilities": CAPABILITIES})
            case "subscriptions/listen":
                return await self._listen(request.id, params.notifications or _Filter())
            case "ping":
                return {"resultType": "complete"} if version == MODERN_VERSION else {}
        return Error(METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")

    async def announce_changes(self) -> NoReturn:
        """Tell a legacy client of changes. Tools arriving before its first list are no news."""
        offers, withdrawals = self._kernel.offers, 0
        while True:
            await self._next_change()
            outdated = self._listed_at not in (None, offers.changed.rings)
            if outdated or (self._initialized and offers.withdrawals != withdrawals):
                self._notify(TOOLS_CHANGED, {})
            withdrawals = offers.withdrawals

    async def _next_change(self) -> None:
        await self._kernel.offers.changed.wait()
        # Changes that come while the client is behind are told as one.
        await self._kernel.intake.wait()

    def _version_of(self, meta: dict[str, Raw]) -> str | Error:
        if VERSION_KEY not in meta:
            return self._negotiated
        version = parse(meta[VERSION_KEY], str)
        if isinstance(version, Error) or CAPABILITIES_KEY not in meta:
            return Error(INVALID_PARAMS, f"_meta needs {VERSION_KEY} and {CAPABILITIES_KEY}")
        if version != MODERN_VERSION and version not in LEGACY_VERSIONS:
            data = {"supported": [MODERN_VERSION, *LEGACY_VERSIONS], "requested": version}
            raw = Raw(msgspec.json.encode(data))
            return Error(UNSUPPORTED_VERSION, "Unsupported protocol version", raw)
        return version

    def _initialize(self, wanted: str, capabilities: Raw) -> object:
        self._can_ask = asking.can_ask(capabilities)
        self._initialized = True
        self._negotiated = wanted if wanted in LEGACY_VERSIONS else LEGACY_VERSIONS[0]
        return {
            "protocolVersion": self._negotiated,
            "capabilities": CAPABILITIES,
            "serverInfo": IDENTITY,
        }

    async def _list(self, params: _Params, version: str) -> object:
        if params.cursor:
            return Error(INVALID_PARAMS, "Unknown cursor: the tool list is a single page")
        tools = [eras.tool_for(version, tool) for tool in await self._kernel.list_tools()]
        if version == MODERN_VERSION:
            return eras.complete({"tools": tools})
        self._listed_at = self._kernel.offers.changed.rings
        return {"tools": tools}

    async def _call(self, params: _Params, version: str) -> object:
        arguments = _NO_ARGUMENTS if params.arguments == _NULL else params.arguments
        if params.name is None or not is_object(arguments):
            return Error(INVALID_PARAMS, "tools/call needs a name, and an object as arguments")
        call = Call(params.name, arguments, self._caller, ask=self._ask if self._can_ask else None)
        if params.meta:
            call = self._with_meta(call, params.meta)
            if version == MODERN_VERSION:
                return await self._call_statelessly(call, params, params.meta[CAPABILITIES_KEY])
        result = await self._kernel.dispatch(call)
        return result.error or eras.result_for(version, result)

    async def _ask(self, question: str) -> bool | None:
        return asking.read_answer(await self._client.request(asking.METHOD, asking.form(question)))

    async def _call_statelessly(self, call: Call, params: _Params, capabilities: Raw) -> object:
        unanswered = None

        async def ask(question: str) -> bool | None:
            nonlocal unanswered
            questions = self._questions
            answer = questions.answer(call, params.request_state, params.input_responses or {})
            if answer is None:
                unanswered = questions.put(call, question)
            return answer

        asks = ask if asking.can_ask(capabilities) else None
        result = await self._kernel.dispatch(msgspec.structs.replace(call, ask=asks))
        return unanswered or result.error or eras.result_for(MODERN_VERSION, result)

    def _with_meta(self, call: Call, given: dict[str, Raw]) -> Call:
        # Our conversation with the child has protocol fields and a progress token of its own.
        meta = {key: value for key, value in given.items() if not key.startswith(META)}
        token = meta.pop("progressToken", None)

        def on_progress(progress: Progress) -> None:
            note = {**msgspec.to_builtins(progress), "progressToken": token}
            self._notify("notifications/progress", note, droppable=True)

        return msgspec.structs.replace(call, meta=meta, on_progress=on_progress if token else None)

    async def _listen(self, id: Id, wanted: _Filter) -> NoReturn:
        tag = {"_meta": {META + "subscriptionId": id}}
        honoured = {"toolsListChanged": True} if wanted.tools_list_changed else {}
        self._notify("notifications/subscriptions/acknowledged", {**tag, "notifications": honoured})
        while True:
            await self._next_change()
            if honoured:
                self._notify(TOOLS_CHANGED, tag)
