"""Who provides what. Every registration belongs to a plugin, so unloading one undoes it all."""

import bisect
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

from attrs import frozen

from supervisor.kernel.calls import Call, Tool, ToolResult

GATE, DEFAULT, LATE = -100, 0, 100

Invoke: TypeAlias = Callable[[Call], Awaitable[ToolResult]]


class RegistrationError(Exception):
    pass


class Registrant(Protocol):
    """The one interface of whatever is composed: a child, the skills, a host's own plugin."""

    @property
    def name(self) -> str: ...

    def register(self, registry: "Registry") -> None: ...


@frozen
class Offered:
    owner: str
    tool: Tool
    invoke: Invoke
    # Whether the person must approve each call, and the secrets that a call may name.
    asks: bool
    secrets: tuple[str, ...]


@frozen(eq=False)
class Hook:
    owner: str
    priority: int
    run: Callable[..., Awaitable[Any]]


class Registry:
    """Seams take one provider; tools, hooks and extensions add up."""

    def __init__(self) -> None:
        self.tools: dict[str, Offered] = {}
        self.hooks: dict[str, tuple[Hook, ...]] = {}
        self.seams: dict[str, tuple[str, object]] = {}
        self.extensions: list[tuple[str, object]] = []
        self._undo: dict[str, list[Callable[[], object]]] = {}
        self._loading: str | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._undo

    def load(self, plugin: Registrant) -> None:
        """Let a plugin register. If that fails, nothing of it stays."""
        if not plugin.name or plugin.name in self:
            raise RegistrationError(f"a plugin needs a name of its own, not {plugin.name!r}")
        self._undo[plugin.name], self._loading = [], plugin.name
        try:
            plugin.register(self)
        except BaseException:
            self.unload(plugin.name)
            raise
        finally:
            self._loading = None

    def unload(self, name: str) -> None:
        if name not in self:
            raise RegistrationError(f"no plugin named {name!r} is loaded")
        for undo in reversed(self._undo.pop(name)):
            undo()

    def claim(self, seam: str, provider: object) -> None:
        owner = self._owner()
        if seam in self.seams:
            raise RegistrationError(f"{self.seams[seam][0]} and {owner} both claim {seam}")
        self.seams[seam] = owner, provider
        self._undo[owner].append(lambda: self.seams.pop(seam))

    def add_tool(
        self, tool: Tool, invoke: Invoke, *, asks: bool = False, secrets: tuple[str, ...] = ()
    ) -> None:
        owner = self._owner()
        if taken := self.tools.get(tool.name):
            raise RegistrationError(f"{taken.owner} and {owner} both offer {tool.name}")
        self.tools[tool.name] = Offered(owner, tool, invoke, asks, secrets)
        self._undo[owner].append(lambda: self.tools.pop(tool.name))

    def add_hook(
        self, point: str, run: Callable[..., Awaitable[Any]], priority: int = DEFAULT
    ) -> None:
        """Hooks run by ascending priority, then in the order of their registration."""
        hook = Hook(self._owner(), priority, run)
        hooks = list(self.hooks.get(point, ()))
        bisect.insort(hooks, hook, key=lambda each: each.priority)
        # A new tuple each time, so that a call under way keeps the hooks that it began with.
        self.hooks[point] = tuple(hooks)

        def remove() -> None:
            self.hooks[point] = tuple(each for each in self.hooks[point] if each is not hook)

        self._undo[hook.owner].append(remove)

    def add_extension(self, factory: object) -> None:
        entry = self._owner(), factory
        self.extensions.append(entry)
        self._undo[entry[0]].append(lambda: self.extensions.remove(entry))

    def describe(self) -> dict[str, object]:
        return {
            "plugins": sorted(self._undo),
            "seams": {seam: owner for seam, (owner, _) in self.seams.items()},
            "extensions": [owner for owner, _ in self.extensions],
            "tools": {name: self.tools[name].owner for name in sorted(self.tools)},
            "hooks": {point: len(hooks) for point, hooks in self.hooks.items() if hooks},
        }

    def _owner(self) -> str:
        if self._loading is None:
            raise RegistrationError("registrations are made inside a plugin's register()")
        return self._loading
