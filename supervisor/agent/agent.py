"""The agent, as a host uses it."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import trio
from attrs import asdict, evolve

from supervisor.agent.arguments import SchemaChecker
from supervisor.agent.journal import DiskJournalStore, Journal, MemoryJournal
from supervisor.agent.loop import AgentLoop, RunRequest
from supervisor.agent.models.interface import Model
from supervisor.agent.models.retry import Retry
from supervisor.agent.session import AgentSession
from supervisor.agent.setup import AgentSetup, MessageSource, Policy, call_seam, resolve_seams
from supervisor.agent.state import RunState
from supervisor.agent.values import FAILED, AgentEvent, Result, RunError
from supervisor.extproto.values import RunLimits, Usage
from supervisor.kernel import Ask, Kernel
from supervisor.text import printable


class Agent:
    """A model with a kernel's tools. How a run went comes back as a value.

    An option that a plugin of the host's also claims, as a seam, raises RegistrationError.
    """

    def __init__(
        self,
        kernel: Kernel,
        model: Model | None = None,
        *,
        system: str | None = None,
        goal: str | None = None,
        limits: RunLimits | None = None,
        token_budget: int | None = None,
        fallbacks: Iterable[Model] = (),
        retry: Retry | None = None,
        policy: Policy | None = None,
        durable: bool = True,
        approve: Ask | None = None,
        can_park: bool = False,
        delegates: Mapping[str, "Agent"] | None = None,
        on_event: Callable[[AgentEvent], object] | None = None,
    ) -> None:
        def is_exhausted(usage: Usage) -> bool:
            return usage.input_tokens + usage.output_tokens >= (token_budget or 0)

        self._options = {
            "model": model,
            "definition": system,
            "goal": goal,
            "limits": limits,
            "retry": retry,
            "policy": policy,
            "budget": None if token_budget is None else is_exhausted,
        }
        self._kernel, self._fallbacks, self._is_durable = kernel, tuple(fallbacks), durable
        self._approve, self._can_park, self._on_event = approve, can_park, on_event
        self._delegates = dict(delegates or {})
        self._steering: list[str] = []
        self._follow_ups: list[str] = []
        self._asking = trio.Lock()
        self._is_running = False
        self._setup()

    def steer(self, text: str) -> None:
        """Say this before the next request to the model."""
        self._steering.append(text)

    def follow_up(self, text: str) -> None:
        """Say this when the model has finished."""
        self._follow_ups.append(text)

    async def describe(self) -> dict[str, object]:
        """The kernel's description, with the settings in effect and the tools that skip gates."""
        setup = self._setup()
        state = RunState(
            setup, AgentSession("", MemoryJournal()), lambda event: None, SchemaChecker()
        )
        loop = AgentLoop(state, RunRequest(None))
        return {
            **self._kernel.describe(),
            "model": setup.seams.model.name,
            "fallbacks": [each.name for each in setup.fallbacks],
            "retry": asdict(setup.seams.retry),
            "limits": asdict(setup.seams.limits),
            "goal": setup.seams.goal,
            "durable": self._is_durable,
            "can_park": setup.can_park,
            "delegates": list(setup.delegates),
            "self_gated": await loop.self_gated(),
        }

    async def run(
        self,
        prompt: str | None = None,
        *,
        resume: str | Result | None = None,
        commands: Mapping[str, Any] | None = None,
        control_only: bool = False,
        accept_unknown: bool = False,
    ) -> Result:
        """Start a run, or go on with one. Cancelling it leaves a log that can be resumed.

        `accept_unknown` goes on after a call of unknown outcome, and tells the model of it.
        """
        if prompt is not None and (control_only or not prompt.strip()):
            raise ValueError("a prompt can't be blank, and control_only takes none")
        if self._is_running:
            raise RuntimeError("an agent runs one run at a time")
        setup, faults = self._setup(), list[Exception]()
        id, journal = self._log(setup, resume)

        def report(event: AgentEvent) -> None:
            # This may run in a task of the kernel's, which is not to blame for an exception.
            try:
                if self._on_event and not faults:
                    self._on_event(event)
            except Exception as fault:
                faults.append(fault)
                running.cancel()

        self._is_running = True
        try:
            with trio.CancelScope() as running, journal as opened:
                if not find_spec("jsonschema"):
                    raise RunError(
                        "the loop needs jsonschema. Install plugsup again, with its extra [agent]"
                    )
                state = RunState(setup, AgentSession(id, opened), report, SchemaChecker())
                if resume is not None and not state.session.has_header:
                    raise RunError(f"there is no run {printable(id, 80)!r} to resume")
                state.accepts_unknown = accept_unknown
                try:
                    result = await AgentLoop(
                        state, RunRequest(prompt, None, commands or {}, control_only)
                    ).run()
                finally:
                    await state.checker.close()
        except (RunError, OSError) as fault:
            result = Result("", FAILED, failure=str(fault))
        finally:
            self._is_running = False
        if faults:
            raise faults[0]
        return result

    def _log(
        self, setup: AgentSetup, resume: str | Result | None
    ) -> tuple[str, AbstractContextManager[Journal]]:
        if isinstance(resume, Result) and not resume.id:
            return "", nullcontext(MemoryJournal(resume._lines))
        if resume is None and not self._is_durable:
            return "", nullcontext(MemoryJournal())
        id = resume.id if isinstance(resume, Result) else resume
        id = secrets.token_hex(6) if id is None else id
        assert setup.seams.session
        return id, setup.seams.session.open(id, resume is None)

    def _setup(self) -> AgentSetup:
        """Anew for each run, since plugins may have come or gone."""
        seams = resolve_seams(self._kernel, self._options)
        seams = evolve(
            seams,
            session=seams.session or DiskJournalStore(self._kernel.state),
            steering=_both("steering", self._steering, seams.steering),
            follow_up=_both("follow_up", self._follow_ups, seams.follow_up),
        )
        delegates = {name: each._setup for name, each in self._delegates.items()}
        approve = self._ask if self._approve else None
        return AgentSetup(self._kernel, seams, self._fallbacks, approve, self._can_park, delegates)

    async def _ask(self, question: str) -> bool | None:
        """One question at a time, though children and background calls may have several."""
        assert self._approve
        async with self._asking:
            return await self._approve(question)


def _both(seam: str, queued: list[str], claimed: MessageSource | None) -> MessageSource:
    async def drain() -> list[str]:
        more = await call_seam(seam, claimed) if claimed else ()
        texts, queued[:] = [*queued, *(more or ())], []
        return texts

    return drain
