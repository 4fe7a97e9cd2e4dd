"""Who provides what. Every registration belongs to a plugin, so unloading one undoes it all."""

import bisect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeAlias

import msgspec
from attrs import field, frozen
from msgspec import Struct

from supervisor.extproto.methods import HOOKS
from supervisor.kernel.model.calls import Call, Tool, ToolResult, text_block
from supervisor.kernel.model.names import tool_name
from supervisor.settings import DEFAULT_PRIORITY

# Whoever claims this seam with "throw" makes every failing hook end its run.
HOOK_ERRORS = "hook_errors"
SEAMS = (
    *("model", "retry", "definition", "limits", "env", "policy", "goal", "budget", "step"),
    *("session", "memory", "compaction", "steering", "follow_up", HOOK_ERRORS),
)

CallHandler: TypeAlias = Callable[[Call], Awaitable[ToolResult]]


class RegistrationError(Exception):
    pass


class Registrant(Protocol):
    """The one interface of whatever is composed: a child, the skills, a host's own plugin."""

    @property
    def name(self) -> str: ...

    def register(self, registry: "Registry") -> None: ...


class ExtensionFactory(Protocol):
    async def begin_run(self, run: Any) -> object:
        """Its part in this run, or None to decline."""


class RegisteredTool(Struct, frozen=True):
    owner: str
    tool: Tool
    invoke: CallHandler
    # Whether the person must approve each call.
    needs_approval: bool = False
    # The secrets that a call may name. With None, its placeholders stay as they are.
    secrets: tuple[str, ...] | None = ()
    # The extension that decides, for each run, whether and how it is offered.
    extension: str = ""
    is_self_gated: bool = False
    is_bookkeeping: bool = False
    is_parallel: bool = False
    normalise: Callable[[dict[str, Any]], dict[str, Any]] | None = None


@frozen
class HostTool:
    """A tool in the host's own process. `run` takes the arguments, and the call's `_meta`."""

    name: str
    description: str
    run: Callable[[dict[str, Any], dict[str, Any]], Awaitable[str | ToolResult]]
    input_schema: Mapping[str, Any] = field(factory=lambda: {"type": "object"})
    self_gated: bool = field(default=False, kw_only=True)
    bookkeeping: bool = field(default=False, kw_only=True)
    parallel: bool = field(default=False, kw_only=True)
    normalise: Callable[[dict[str, Any]], dict[str, Any]] | None = field(default=None, kw_only=True)

    def offered(self, owner: str) -> RegisteredTool:
        if not self.name or tool_name("", self.name) != self.name:
            raise RegistrationError(f"{self.name!r} needs 1 to 50 letters, digits, _ and -")
        definition = {"name": self.name, "description": self.description}
        raw = msgspec.json.encode({**definition, "inputSchema": dict(self.input_schema)})
        flags = self.self_gated, self.bookkeeping, self.parallel, self.normalise
        tool = Tool(self.name, "", self.description, raw)
        return RegisteredTool(owner, tool, self._invoke, False, None, "", *flags)

    async def _invoke(self, call: Call) -> ToolResult:
        try:
            meta = {key: msgspec.json.decode(raw) for key, raw in call.meta.items()}
            result = await self.run(msgspec.json.decode(call.arguments), meta)
            return result if isinstance(result, ToolResult) else ToolResult.of(text_block(result))
        except Exception as fault:
            return ToolResult.failure(f"{self.name} failed: {fault!r}")


class RegisteredHook(Struct, frozen=True, eq=False):
    owner: str
    priority: int
    point: str
    run: Callable[[Any], Awaitable[Any]]


class RegisteredExtension(Struct, frozen=True, eq=False):
    owner: str
    priority: int
    extension: ExtensionFactory


class Registry:
    """Seams take one provider; tools, hooks and extensions add up.

    Hooks and extensions go by ascending priority, then in the order of their registration.
    """

    def __init__(self) -> None:
        # It changes with every load and unload.
        self.version = 0
        self.tools: dict[str, RegisteredTool] = {}
        self.hooks: list[RegisteredHook] = []
        self.seams: dict[str, tuple[str, object]] = {}
        self.extensions: list[RegisteredExtension] = []
        self._undo: dict[str, list[Callable[[], object]]] = {}
        self._loading: str | None = None
        # So that a plugin that is loaded again gets its old place.
        self._ranks: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._undo

    def load(self, plugin: Registrant) -> None:
        """Let a plugin register. If that fails, nothing of it stays."""
        name = plugin.name
        if not name or name in self:
            raise RegistrationError(f"a plugin needs a name of its own, not {name!r}")
        self._undo[name], self._loading = [], name
        self.version += 1
        try:
            plugin.register(self)
        except BaseException:
            self.unload(name)
            raise
        finally:
            self._loading = None

    def unload(self, name: str) -> None:
        if name not in self:
            raise RegistrationError(f"no plugin named {name!r} is loaded")
        self.version += 1
        for undo in reversed(self._undo.pop(name)):
            undo()

    def claim(self, seam: str, provider: object) -> None:
        owner = self._owner()
        if seam not in SEAMS:
            raise RegistrationError(f"{seam!r} is no seam. There are {', '.join(SEAMS)}")
        if seam in self.seams:
            raise RegistrationError(f"{self.seams[seam][0]} and {owner} both claim {seam}")
        self.seams[seam] = owner, provider
        self._undo[owner].append(lambda: self.seams.pop(seam))

    def add_tool(self, tool: HostTool) -> None:
        self.register_tool(tool.offered(self._owner()))

    def register_tool(self, offered: RegisteredTool) -> None:
        owner, name = self._owner(), offered.tool.name
        if taken := self.tools.get(name):
            raise RegistrationError(f"{taken.owner} and {owner} both offer {name}")
        self.tools[name] = offered
        self._undo[owner].append(lambda: self.tools.pop(name))

    def add_hook(
        self, point: str, run: Callable[[Any], Awaitable[Any]], priority: int = DEFAULT_PRIORITY
    ) -> None:
        if point not in HOOKS:
            raise RegistrationError(f"{point!r} takes no hook. These do: {', '.join(HOOKS)}")
        self._insert(self.hooks, RegisteredHook(self._owner(), priority, point, run))

    def add_extension(self, extension: ExtensionFactory, priority: int = DEFAULT_PRIORITY) -> None:
        self._insert(self.extensions, RegisteredExtension(self._owner(), priority, extension))

    def describe(self) -> dict[str, object]:
        points = [hook.point for hook in self.hooks]
        return {
            "plugins": sorted(self._undo),
            "seams": {seam: owner for seam, (owner, _) in self.seams.items()},
            "extensions": [each.owner for each in self.extensions],
            "tools": {name: self.tools[name].owner for name in sorted(self.tools)},
            "hooks": {point: points.count(point) for point in points},
        }

    def _insert(self, entries: list[Any], entry: RegisteredHook | RegisteredExtension) -> None:
        self._ranks.setdefault(entry.owner, len(self._ranks))
        bisect.insort(entries, entry, key=lambda each: (each.priority, self._ranks[each.owner]))
        self._undo[entry.owner].append(lambda: entries.remove(entry))

    def _owner(self) -> str:
        if self._loading is None:
            raise RegistrationError("registrations are made inside a plugin's register()")
        return self._loading
