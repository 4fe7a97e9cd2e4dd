"""The prefix of every request: the system prompt and the tools. Each is logged when it changes."""

import re
from collections.abc import Iterable
from typing import Any

from supervisor.agent import records
from supervisor.agent.checkpoint import was_delivered
from supervisor.agent.setup import call_seam
from supervisor.agent.state import RunState
from supervisor.agent.utf8 import replace_surrogates, truncate
from supervisor.extproto import methods
from supervisor.extproto.messages import Goal, Recall
from supervisor.extproto.values import Memory
from supervisor.gateway.tool_view import ToolView
from supervisor.kernel import Tool
from supervisor.kernel.runs.run import Run, attributed_messages
from supervisor.text import printable

MEMORIES, MEMORY_BYTES, ALL_MEMORY_BYTES = 8, 600, 6000
# The share of their words that two near-duplicates have in common.
ALIKE = 0.85
_RECALLED = "Memories from earlier runs, each after its id. They may be out of date:"


class _UnsearchedToolView(ToolView):
    """The loop defers a server that is over its budget, but has no search mode."""

    @property
    def is_fixed(self) -> bool:
        return False


class PromptPrefix:
    def __init__(self, state: RunState, run: Run) -> None:
        self._state, self._run = state, run
        self._memories = state.session.system.memories
        self._goal = self._unclaimed = ""
        # By extension: its text, and the goal that it was for.
        self._sections: dict[str, str] = {}
        self._heard: dict[str, str] = {}
        self._shown: list[Tool] | None = None
        # Those that the policy lets the model know of, in full.
        self.tools: dict[str, Tool] = {}

    async def recall(self, task: str) -> None:
        store = self._run.seam_provider("memory")
        found = await store.ask(methods.RECALL, Recall(task, MEMORIES)) if store else None
        self._memories = _listed(found.entries) if found else ""

    async def renew(self) -> None:
        await self._renew_system()
        await self._renew_tools()

    async def _renew_tools(self) -> None:
        setup, session = self._state.setup, self._state.session
        policy = setup.seams.policy
        self.tools = {}
        for each in self._run.tools():
            gate = None if each.is_self_gated else policy
            if gate is None or not await call_seam("policy", gate, each.tool, None):
                self.tools[each.tool.name] = each.tool
        shown = _UnsearchedToolView(setup.kernel).present(list(self.tools.values()))
        if shown == self._shown:
            return
        self._shown, definitions = shown, tuple(filter(None, map(_definition, shown)))
        if definitions != session.tools:
            if gone := {each["name"] for each in session.tools} - {each.name for each in shown}:
                self._state.note(f"no longer offered: {printable(', '.join(sorted(gone)), 200)}")
            session.write(records.Tools(definitions))

    async def _renew_system(self) -> None:
        session, run = self._state.session, self._run
        goal = session.goal
        # One that is down keeps the text that it gave before, and is asked again in the next turn.
        for part in (
            each
            for each in run.participants(methods.PROMPT_CONTRIBUTOR)
            if self._heard.get(each.owner) != goal
        ):
            if answer := await part.ask(methods.PROMPT_CONTRIBUTOR, Goal(goal)):
                self._sections[part.owner] = "".join(
                    m.text for m in attributed_messages(part, (answer.text,))
                )
            if was_delivered(part, answer):
                self._heard[part.owner] = goal
        if self._goal != goal:
            self._goal, self._unclaimed = goal, ""
            if goal and not (
                run.participants(methods.STOP_INTERCEPTOR) and run.seam_provider("goal")
            ):
                self._unclaimed = f"Your goal: {goal}"
                self._state.note("the goal is in the prompt, but no plugin holds the model to it")
        parts = session.begin.definition, self._memories, self._unclaimed, *self._sections.values()
        system = records.System(
            replace_surrogates("\n\n".join(filter(None, parts))), self._memories
        )
        if system != session.system:
            session.write(system)


def _definition(tool: Tool) -> dict[str, Any] | None:
    """Only what a model is told. None for valid JSON that Python refuses, such as 1e999."""
    try:
        full = tool.definition
    except (ValueError, RecursionError):
        return None
    return {key: full[key] for key in ("name", "description", "inputSchema") if key in full}


def _listed(entries: Iterable[Memory]) -> str:
    lines: list[str] = []
    seen: list[set[str]] = []
    for entry in entries:
        text = truncate(" ".join(replace_surrogates(entry.text).split()), MEMORY_BYTES)
        words, line = (
            set(re.findall(r"\w+", text.casefold())),
            f"- [{printable(entry.id, 64)}] {text}",
        )
        if not words or any(len(words & each) >= ALIKE * len(words | each) for each in seen):
            continue
        if len(lines) == MEMORIES or len("\n".join([*lines, line]).encode()) > ALL_MEMORY_BYTES:
            break
        lines.append(line)
        seen.append(words)
    return "\n".join([_RECALLED, *lines]) if lines else ""
