"""What an executable extension is shown, and what of its answers counts. Pure."""

from collections.abc import Iterable
from typing import Any

from attrs import evolve
from msgspec import Struct

from supervisor.extproto import messages as m
from supervisor.extproto import methods
from supervisor.extproto.methods import Method
from supervisor.extproto.values import RunInfo, ToolCall, Trace

MAX_PATTERNS = 64
MAX_PATTERN_LENGTH = 100
MAX_ADDED_BYTES = 64 * 1024
MAX_ADDED_TEXTS = 64
# It is kept for each run.
MAX_INTEREST_BYTES = 64 * 1024


class Powers(Struct, frozen=True):
    plugin: str
    granted: frozenset[str]
    is_gate: bool

    def lacks(self, method: Method[Any, Any]) -> list[str]:
        return [power for power in method.powers if power not in self.granted]

    def sees(self, plugin: str, point: Method[Any, Any] | None = None) -> bool:
        """Whether it may know of a call to this plugin."""
        is_guarded = self.is_gate and point is methods.BEFORE_TOOL
        return plugin == self.plugin or "calls" in self.granted or is_guarded

    def rewrites(self, plugin: str) -> bool:
        return plugin == self.plugin or {"calls", "rewrite"} <= self.granted

    def info(self, info: RunInfo) -> RunInfo:
        services = (name for name in info.services if not self.lacks(methods.SERVICES[name]))
        delegates = info.delegates if "fork" in self.granted else ()
        goal = info.goal if self._knows_goal else ""
        return evolve(info, goal=goal, services=tuple(services), delegates=delegates)

    def shown(self, point: Method[Any, Any], message: Any, wanted: m.Filter) -> Any:
        """None if nothing is left that it wants."""
        reads = "transcript" in self.granted
        match message:
            case m.Batch():
                calls = self._traces(c for c in message.calls if filter_matches(wanted, c.tool))
                return m.Batch(calls) if calls else None
            case m.Observation() if wanted.phases is not None and (
                message.phase not in wanted.phases
            ):
                return None
            case m.Observation() | m.View() if not (reads or point is methods.SUMMARISE):
                return evolve(message, messages=())
            case m.Finish():
                final = message.final if reads else ""
                return evolve(message, final=final, tools=self._traces(message.tools))
            case m.Outcome() if not reads:
                return evolve(message, final="", failure="failed" if message.failure else "")
            case m.Goal() if not self._knows_goal:
                return m.Goal()
        return message

    def heeded(self, message: Any, answer: Any) -> tuple[Any, set[str]]:
        """What counts of an answer, and the powers that the rest would have taken."""
        kept, missing = answer, set[str]()

        def unless(is_allowed: bool, power: str, **blank: object) -> None:
            nonlocal kept
            if not is_allowed and any(getattr(kept, key) != value for key, value in blank.items()):
                kept = evolve(kept, **blank)
                missing.add(power)

        has = self.granted.__contains__
        match answer:
            case m.Verdict():
                call: ToolCall = message
                unless(self.is_gate or call.plugin == self.plugin, "gate", deny=None)
            case m.Interception():
                rewrites = self.rewrites(message.call.plugin)
                unless(rewrites, "rewrite", result=None, meta={}, result_ref="")
                unless(has("context"), "context", additional_contexts=())
                unless(has("control"), "control", terminate=False)
            case m.Reopening():
                unless(has("context"), "context", inject=())
            case m.NewView():
                unless(has("transcript"), "transcript", messages=None)
                unless(has("rewrite"), "rewrite", messages=None)
            case m.Interest():
                unless(has("self_gated"), "self_gated", self_gated=())
                points = {name: methods.POINTS.get(name) for name in answer.wants}
                missing.update(p for each in points.values() if each for p in self.lacks(each))
                wants = {
                    name: answer.wants[name]
                    for name, point in points.items()
                    if point and not self.lacks(point)
                }
                kept = evolve(kept, wants=wants)
        return kept, missing

    @property
    def _knows_goal(self) -> bool:
        return bool(self.granted & {"transcript", "seam:goal"})

    def _traces(self, traces: Iterable[Trace]) -> tuple[Trace, ...]:
        return tuple(trace for trace in traces if self.sees(trace.plugin))


def filter_matches(wanted: m.Filter, tool: str) -> bool:
    def any_of(patterns: tuple[str, ...]) -> bool:
        return any(_fits(tool, pattern) for pattern in patterns)

    return any_of(wanted.tools) and not any_of(wanted.exclude)


def _fits(name: str, pattern: str) -> bool:
    """Only `*` is special. fnmatch would compile a plugin's character classes, for seconds."""
    first, *rest = pattern.split("*")
    if not (rest and name.startswith(first)):
        return name == pattern
    position = len(first)
    for piece in rest[:-1]:
        if (found := name.find(piece, position)) < 0:
            return False
        position = found + len(piece)
    return name.endswith(rest[-1], position)


def size_error(answer: object, size: int) -> str | None:
    """Why an answer of this size is too much, if it is. What takes a place may be any size."""
    match answer:
        case m.Interest():
            lists = [each for f in answer.wants.values() for each in (f.tools, f.exclude)]
            if any(len(each) > MAX_PATTERNS for each in lists) or any(
                len(pattern) > MAX_PATTERN_LENGTH for each in lists for pattern in each
            ):
                return f"a filter takes {MAX_PATTERNS} patterns of {MAX_PATTERN_LENGTH} characters"
            return f"it is over {MAX_INTEREST_BYTES} bytes" if size > MAX_INTEREST_BYTES else None
        case m.Interception():
            texts, rest = answer.additional_contexts, [answer.result_ref, str(answer.meta or "")]
        case m.NewView():
            texts, rest = answer.append, []
        case m.Contexts():
            texts, rest = answer.additional_contexts, []
        case m.Reopening():
            texts, rest = answer.inject, [answer.note, answer.stop_reason]
        case _:
            most = MAX_ADDED_BYTES * (16 if isinstance(answer, m.Saved) else 4)
            return f"it is over {most} bytes" if size > most else None
    added = sum(len(text.encode()) for text in (*texts, *rest))
    if len(texts) > MAX_ADDED_TEXTS or added > MAX_ADDED_BYTES:
        return f"it adds over {MAX_ADDED_TEXTS} texts or {MAX_ADDED_BYTES} bytes"
    return None
