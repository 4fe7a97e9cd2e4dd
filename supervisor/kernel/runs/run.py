"""One run: the extensions that take part in it, and the tools as it sees them."""

import abc
import itertools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import trio
from msgspec import Raw, Struct, field

from supervisor.extproto import methods
from supervisor.extproto.messages import Contexts, Step, Values
from supervisor.extproto.methods import Method, ParamsT
from supervisor.extproto.values import Message, RunInfo, Trace
from supervisor.kernel.model.calls import Ask, Call, Caller, Client, Tool, ToolResult
from supervisor.kernel.runs.blobs import BlobStore
from supervisor.kernel.runs.nested_calls import NestedCalls
from supervisor.kernel.runs.participants import (
    HOST_HOOK_TIMEOUT,
    ExtensionError,
    HostParticipant,
    Participant,
)
from supervisor.kernel.runs.registry import (
    HOOK_ERRORS,
    RegisteredExtension,
    RegisteredHook,
    RegisteredTool,
)
from supervisor.settings import DEFAULT_PRIORITY

if TYPE_CHECKING:
    from supervisor.kernel.runs.runs import Runs


CONTEXT_KEY = "dev.plugsup/context"
CLOSE_TIMEOUT = 5
MAX_PENDING = 64


class LoopCallbacks(Protocol):
    """The agent loop's say in a run's calls, nested ones included. The gateway has none."""

    async def admit(self, call: Call, offered: RegisteredTool) -> Call | str:
        """Budget, arguments and policy: the call to go on with, or why it is refused."""

    async def execute(self, call: Call, offered: RegisteredTool) -> ToolResult:
        """Run `offered.invoke(call)`, with whatever is to be recorded around it."""

    def is_parked(self, call: Call) -> bool: ...

    def shorten(self, result: ToolResult) -> ToolResult: ...

    def finish_trace(self, call: Call, trace: Trace) -> Trace:
        """Hear how a call went, refused or not, and complete its trace."""

    async def serve(
        self, service: Method[Any, Any], asked: Any, plugin: str, call: Call | None
    ) -> object:
        """A service's answer, or an `Error`. `call` is the one in flight that `asked` names."""


class HookPlan(Struct, frozen=True):
    """Who is asked about the calls of one tool. Most calls interest nobody."""

    before: tuple[Participant, ...]
    intercept: tuple[Participant, ...]
    after: tuple[Participant, ...]
    batch: tuple[Participant, ...]
    # Whether anyone wants to know how a call went, and whether anyone wants anything.
    has_sequel: bool
    is_watched: bool


class ToolRoute(Struct, frozen=True):
    """A tool as one run sees it, and the hooks that want its calls."""

    registered: RegisteredTool
    plan: HookPlan


class RetainedState(Struct):
    """What the host holds for one extension in one run. It outlasts processes and reloads."""

    blobs: BlobStore
    errands: NestedCalls
    state: Raw = field(default_factory=lambda: Raw(b"null"))


class Run:
    """`agent` is None under the gateway. Blobs last as long as `folder`, if there is one."""

    def __init__(
        self,
        runs: "Runs",
        caller: Caller,
        info: RunInfo,
        agent: LoopCallbacks | None = None,
        folder: str | None = None,
    ) -> None:
        self.caller, self.info, self.agent = caller, info, agent
        self.host = runs
        # The registry's, when the parts were last brought in step with it.
        self.registry_version = -1
        self.is_closed = False
        self.context_meta: dict[str, Raw] = {}
        # What interceptors added to nested calls, which goes with the next batch.
        self.pending_contexts: list[Message] = []
        self.must_terminate = False
        # The last call's way to the person, which serves nested calls too.
        self.ask_and_client: tuple[Ask | None, Client | None] = None, None
        self.calls_in_flight = 0
        self.calls_made = itertools.count(1)
        self._steps = itertools.count(1)
        self._folder = folder
        self._parts: dict[RegisteredExtension, Participant | None] = {}
        # A begin that is cancelled halfway is taken up again.
        self._unfinished: list[RegisteredExtension] = []
        self._hooks: dict[RegisteredHook, Participant] = {}
        self._own_tools: dict[RegisteredExtension, list[RegisteredTool]] = {}
        self._keeps: dict[tuple[str, str], RetainedState] = {}
        self._values: dict[str, Any] = {}
        self._plans: dict[str, ToolRoute] = {}
        self._ordered: list[Participant] = []
        self._syncing = trio.Lock()

    async def refresh(self) -> None:
        """Begin the extensions that were loaded since the last time, and close the unloaded."""
        registry = self.host.registry
        if self.registry_version == registry.version:
            return
        async with self._syncing:
            while self.registry_version != registry.version and not self.is_closed:
                version, factories = registry.version, registry.extensions.copy()
                for gone in [each for each in self._parts if each not in factories]:
                    self._own_tools.pop(gone, None)
                    if part := self._parts.pop(gone):
                        self.host.start_soon(part.close)
                self._unfinished = [
                    each
                    for each in factories
                    if each in self._unfinished or each not in self._parts
                ]
                if self._unfinished:
                    await self._begin(self._unfinished)
                    self._unfinished = []
                self._hooks = {h: self._hooks.get(h) or self._hooked(h) for h in registry.hooks}
                parts = filter(None, (*self._hooks.values(), *map(self._parts.get, factories)))
                self._ordered = sorted(parts, key=lambda part: part.priority)
                self._plans, self.registry_version = {}, version

    def reconsider(self) -> None:
        """A part's interests have changed."""
        self._plans = {}

    def participants(
        self, point: Method[Any, Any], tool: Tool | None = None
    ) -> tuple[Participant, ...]:
        """Those that want this point, in order."""
        return tuple(part for part in self._ordered if part.filter(point, tool))

    def takes_part(self, part: Participant) -> bool:
        return part in self._ordered

    def seam_provider(self, seam: str) -> Participant | None:
        """Who answers for a seam that an extension may claim."""
        owner, provider = self.host.registry.seams.get(seam, ("", None))
        if provider is None or isinstance(provider, ExecutableExtension):
            return next((part for part in self._ordered if part.owner == owner), None)
        return HostParticipant.from_object(owner, DEFAULT_PRIORITY, provider, self.host.events)

    def find(self, name: str) -> ToolRoute | None:
        if not (found := self._plans.get(name)) and (offered := self._offered(name)):
            plan = self.plan_for(offered.tool, offered.is_self_gated)
            found = self._plans[name] = ToolRoute(offered, plan)
        return found

    def plan_for(self, tool: Tool, is_self_gated: bool = False) -> HookPlan:
        before = () if is_self_gated else self.participants(methods.BEFORE_TOOL, tool)
        intercept, after, batch = (
            self.participants(point, tool)
            for point in (methods.TOOL_INTERCEPTOR, methods.AFTER_TOOL, methods.BATCH_INTERCEPTOR)
        )
        has_sequel = bool(self.agent or batch or self.participants(methods.STEP_INTERCEPTOR))
        is_watched = bool(has_sequel or before or intercept or after)
        return HookPlan(before, intercept, after, batch, has_sequel, is_watched)

    def tools(self) -> list[RegisteredTool]:
        """Sorted by name."""
        own = (each.tool.name for tools in self._own_tools.values() for each in tools)
        return list(filter(None, map(self._offered, sorted({*self.host.registry.tools, *own}))))

    def may_rewrite(self, tool: Tool) -> bool:
        return any(part.may_rewrite(tool) for part in self._ordered)

    def bookkeeping(self, tool_name: str) -> bool:
        return bool((found := self.find(tool_name)) and found.registered.is_bookkeeping)

    async def invoke(self, tool: str, arguments: Mapping[str, object]) -> ToolResult:
        """A nested call, by the host's own code."""
        if self._syncing.statistics().owner is trio.lowlevel.current_task():
            return ToolResult.failure("No tool can be called while the run begins.")
        return await self.host.dispatch(self.nested(tool, arguments, ("",)))

    def nested(self, tool: str, arguments: Mapping[str, object], chain: tuple[str, ...]) -> Call:
        raw, (ask, client) = Raw(msgspec.json.encode(arguments)), self.ask_and_client
        id = f"nested-{next(self.calls_made)}"
        return Call(tool, raw, self.caller, ask=ask, client=client, id=id, chain=chain)

    async def collect_contexts(
        self, point: Method[ParamsT, Contexts], message: ParamsT
    ) -> list[Message]:
        """What the step or batch interceptors add."""
        added = []
        for part in self.participants(point):
            if answer := await part.ask(point, message):
                added += attributed_messages(part, answer.additional_contexts)
        return added

    def take_pending_contexts(self) -> list[Message]:
        pending, self.pending_contexts = self.pending_contexts[-MAX_PENDING:], []
        return pending

    def step(self) -> Step:
        """The gateway sees no model, so its turns are calls."""
        return Step(next(self._steps))

    def keep(self, identity: str, name: str) -> RetainedState:
        if (key := (identity, name)) not in self._keeps:
            runs = self.host
            blobs = BlobStore(runs.state, self._folder, name, runs.limits.blob_bytes)
            self._keeps[key] = RetainedState(blobs, NestedCalls(runs.start_soon, runs.dispatch))
        return self._keeps[key]

    def drop_revoked(self, powers: Mapping[tuple[str, str], Collection[str]]) -> None:
        """After a reload, with the powers of the extensions that there are now."""
        for key, keep in list(self._keeps.items()):
            if "invoke" not in powers.get(key, ()):
                self.host.start_soon(keep.errands.close)
            if key not in powers:
                self.host.start_soon(self._keeps.pop(key).blobs.close)

    async def close(self) -> None:
        """Every exit comes here, a cancelled one too."""
        if self.is_closed:
            return
        self.is_closed = True
        with trio.move_on_after(CLOSE_TIMEOUT, shield=True):
            async with trio.open_nursery() as nursery:
                for part in filter(None, self._parts.values()):
                    nursery.start_soon(part.close)
                for keep in self._keeps.values():
                    nursery.start_soon(keep.errands.close)
        with trio.CancelScope(shield=True):
            for keep in list(self._keeps.values()):
                await keep.blobs.close()

    @property
    def is_empty(self) -> bool:
        return not (self._parts or self._keeps)

    def _hooked(self, hook: RegisteredHook) -> Participant:
        def throws() -> bool:
            return self.host.registry.seams.get(HOOK_ERRORS, ("", None))[1] == "throw"

        return HostParticipant(
            hook.owner, hook.priority, {hook.point: hook.run}, self.host.events, throws
        )

    def _offered(self, name: str) -> RegisteredTool | None:
        own = (each for tools in reversed(self._own_tools.values()) for each in tools)
        if found := next((each for each in own if each.tool.name == name), None):
            return found
        offered = self.host.registry.tools.get(name)
        if offered and offered.extension:
            part = next((p for p in self._ordered if p.owner == offered.extension), None)
            return part.present(offered) if part else None
        return offered

    async def _begin(self, factories: list[RegisteredExtension]) -> None:
        for factory in factories:
            if factory not in self._parts and not self.is_closed:
                self._parts[factory] = await self._instantiate(factory)
        async with trio.open_nursery() as nursery:
            for factory in factories:
                if isinstance(factory.extension, ExecutableExtension):
                    nursery.start_soon(factory.extension.await_guest, self)
        for part in filter(None, map(self._parts.get, factories)):
            if answer := await part.ask(methods.CONTEXT_CONTRIBUTOR, Values(dict(self._values))):
                self._values |= answer.values
        if self._values:
            self.context_meta = {CONTEXT_KEY: Raw(msgspec.json.encode(self._values))}

    async def _instantiate(self, factory: RegisteredExtension) -> Participant | None:
        extension = factory.extension
        if isinstance(extension, ExecutableExtension):
            return await extension.begin_run(self)
        try:
            with trio.fail_after(HOST_HOOK_TIMEOUT):
                instance = await extension.begin_run(self)
                if contribute := getattr(instance, "tool_contributor", None):
                    tools = await contribute()
                    self._own_tools[factory] = [each.offered(factory.owner) for each in tools]
        except Exception as fault:
            raise ExtensionError(f"{factory.owner} failed to begin: {fault!r}") from fault
        if instance is None:
            return None
        return HostParticipant.from_object(
            factory.owner, factory.priority, instance, self.host.events
        )


class ExecutableExtension(abc.ABC):
    """An extension in a child. Its part is there at once, and hears of the run when it can."""

    @abc.abstractmethod
    async def begin_run(self, run: Run) -> Participant: ...

    @abc.abstractmethod
    async def await_guest(self, run: Run) -> None: ...


def attributed_messages(part: Participant, texts: tuple[str, ...]) -> list[Message]:
    """So that the model can tell it from the person's words."""
    return [Message("user", f"[{part.name}] {text}", source=part.name) for text in texts if text]
