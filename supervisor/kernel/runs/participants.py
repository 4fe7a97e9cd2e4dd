"""What takes part in a run: a hook, an extension in this process, or one in a child."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import trio

from supervisor.extproto import codec, methods
from supervisor.extproto.messages import Filter, Verdict
from supervisor.extproto.methods import Method, ParamsT, ResultT
from supervisor.kernel.model.calls import Tool
from supervisor.kernel.model.events import Events
from supervisor.kernel.runs.registry import RegisteredTool
from supervisor.settings import GATE_PRIORITY

HOST_HOOK_TIMEOUT = 60
ALWAYS = Filter()
# Going on without the answer would lose state, a command or an order to stop.
_VITAL = (
    methods.NATIVE_STATE_CONTRIBUTOR,
    methods.RUN_COMMAND_HANDLER,
    methods.RUN_CONTROLLER,
    methods.RUN_FINALIZER,
)


class ExtensionError(Exception):
    """One of the host's own plugins failed where that ends a run."""


class Participant(Protocol):
    # Its plugin's name, and its own in the registry.
    name: str
    owner: str
    priority: int

    def filter(self, point: Method[Any, Any], tool: Tool | None = None) -> Filter | None:
        """None if it is not to be asked at this point, or not about this tool."""

    def may_rewrite(self, tool: Tool) -> bool: ...

    def present(self, offered: RegisteredTool) -> RegisteredTool | None:
        """One of its registered tools, as this run gets it."""

    async def ask(
        self, point: Method[ParamsT, ResultT], message: ParamsT, chain: tuple[str, ...] = ()
    ) -> ResultT | None:
        """None if it has nothing to say, or failed. `chain` is that of the call in question."""

    async def close(self) -> None: ...


class HostParticipant:
    """The host's own code. While it `throws`, any failure of it ends the run."""

    def __init__(
        self,
        name: str,
        priority: int,
        handlers: Mapping[str, Callable[[Any], Awaitable[Any]]],
        events: Events,
        throws: Callable[[], bool] = lambda: False,
    ) -> None:
        self.name = self.owner = name
        self.priority = priority
        self._handlers = handlers
        self._events = events
        self._throws = throws

    @classmethod
    def from_object(
        cls, name: str, priority: int, instance: object, events: Events
    ) -> "HostParticipant":
        """An object takes part at the points that it has methods for."""
        found = {point: getattr(instance, point, None) for point in methods.POINTS}
        return cls(name, priority, {key: each for key, each in found.items() if each}, events)

    def filter(self, point: Method[Any, Any], tool: Tool | None = None) -> Filter | None:
        return ALWAYS if point.name in self._handlers else None

    def may_rewrite(self, tool: Tool) -> bool:
        return any(map(self.filter, (methods.TOOL_INTERCEPTOR, methods.AFTER_TOOL)))

    def present(self, offered: RegisteredTool) -> RegisteredTool | None:
        return offered

    async def ask(
        self, point: Method[ParamsT, ResultT], message: ParamsT, chain: tuple[str, ...] = ()
    ) -> ResultT | None:
        if not (handler := self._handlers.get(point.name)):
            return None
        try:
            with trio.fail_after(HOST_HOOK_TIMEOUT):
                answer: Any = await handler(message)
            if not (answer is None or isinstance(answer, point.result_type)):
                answer = codec.structure(codec.unstructure(answer), point.result_type)
        except Exception as fault:
            why = f"{self.name} failed at {point.name}: {fault!r}"
            if self._throws() or point in _VITAL:
                raise ExtensionError(why) from fault
            self._events.emit("notice", self.name, "", why)
            is_gate = point is methods.BEFORE_TOOL and self.priority <= GATE_PRIORITY
            answer = Verdict("this gate failed") if is_gate else None
        found: ResultT | None = answer
        return found

    async def close(self) -> None:
        await self.ask(methods.RUN_CLOSER, methods.RUN_CLOSER.params_type())
