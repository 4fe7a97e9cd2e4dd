"""`Flows`: register the flows of a kernel's plugins, start them and resume them."""

import math
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import Any, TypeVar

import msgspec
import trio
from attrs import evolve

from supervisor.agent.flows.context import TOO_LARGE, NodeContext
from supervisor.agent.flows.record import VERSION, FlowProgress, FlowRun
from supervisor.agent.flows.registration import (
    RegisteredFlow,
    await_tools,
    check_flows,
    dangling_choices,
    flow_diagnostic,
)
from supervisor.agent.flows.runtime import KernelRuntime
from supervisor.agent.flows.scope import within_limits
from supervisor.agent.flows.store import FlowRunStore
from supervisor.agent.flows.values import FINISHED, FlowError, FlowInfo, FlowTurn
from supervisor.agent.flows.walk import FlowWalker
from supervisor.agent.keys import mask_keys
from supervisor.agent.models.interface import Model
from supervisor.agent.utf8 import replace_surrogates
from supervisor.bundle import Diagnostic
from supervisor.bundle.diagnostics import quote
from supervisor.kernel import Caller, Kernel

MAX_MESSAGE = 16 * 1024

Held = TypeVar("Held")


class Flows:
    """`on_say(plugin, text)` hears each text as it is said, ahead of the turn that holds it."""

    def __init__(
        self,
        kernel: Kernel,
        model: Model | None = None,
        *,
        on_say: Callable[[str, str], None] | None = None,
    ) -> None:
        self._kernel, self._model, self._on_say = kernel, model, on_say
        mask_keys(kernel, model)
        self._store = FlowRunStore(kernel.state)
        self._entries: dict[str, RegisteredFlow] = {}
        # A run keeps its thread through a long call, so it takes none that the kernel needs.
        self._threads = trio.CapacityLimiter(math.inf)

    @property
    def registered(self) -> list[FlowInfo]:
        return [entry.info for _, entry in sorted(self._entries.items()) if not entry.fault]

    async def register(self, *plugins: str, replace: bool = False) -> dict[str, list[Diagnostic]]:
        """Register the flows of these plugins, or of all. Return the refusals, by plugin."""
        kernel = self._kernel
        if unknown := set(plugins) - kernel.plugins.keys():
            raise FlowError(f"there is no plugin {quote(min(unknown))}. Name a loaded one")
        members = [kernel.plugins[name] for name in plugins or kernel.plugins]
        members = [member for member in members if member.plugin.flows]
        with kernel.session(caller := Caller("flow", secrets.token_hex(6), kernel.workspace)):
            await await_tools(kernel, members, caller)
        examined = [entry for member in members for entry in await check_flows(kernel, member)]
        faults, entries = dict[str, list[Diagnostic]](), self._entries
        for entry in examined:
            name, fault = entry.info.name, entry.fault
            if (holder := entries.get(name)) and not replace:
                message = f"The name {quote(name)} is taken by {holder.info.plugin}; rename one"
                fault = flow_diagnostic(entry.flow, "flow-name-taken", message)
            elif not (holder and not holder.fault and fault):
                entries[name] = entry
            if fault:
                faults.setdefault(entry.info.plugin, []).append(fault)
        for name, fault in list(dangling_choices(entries)):
            entries[name] = evolve(entries[name], fault=fault)
            faults.setdefault(entries[name].info.plugin, []).append(fault)
        return faults

    async def start(
        self,
        name: str,
        message: str | None = None,
        *,
        input: Mapping[str, Any] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> FlowTurn:
        """Run a flow until it pauses or finishes. `context` is its `requestContext` until then."""
        entry, message = self._entry(name), checked_message(message)
        given, context = _plain("input", input), _plain("context", context)
        progress = FlowProgress(entry.flow.definition["start"], given, dict(given))
        for path in (entry.root, self._kernel.workspace or ""):
            if path != replace_surrogates(path):
                raise FlowError(f"a run stores the path {path}, which is not UTF-8. Rename it")
        pins = entry.info.plugin, entry.root, entry.info.digest, self._kernel.workspace
        async with _entered(self._store.fresh()) as id:
            run = FlowRun(VERSION, id, name, *pins, progress)
            return await self._advance(entry, run, context, message, None)

    async def resume(
        self,
        id: str,
        message: str | None = None,
        *,
        approve: bool | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> FlowTurn:
        """Answer a paused run. With no answer, one that was interrupted goes on; no other moves."""
        message, context = checked_message(message), _plain("context", context)
        async with _entered(self._store.held(id)) as run:
            _check_answer(run, message, approve)
            if run.status in FINISHED:
                return run.as_turn()
            entry = self._entry(run.flow)
            if (entry.info.plugin, entry.root) != (run.plugin, run.root):
                raise FlowError(f"run {id} belongs to the plugin at {run.root}. Load that one")
            if entry.info.digest != run.digest:
                change = f"{entry.flow.origin} has changed since run {id} began"
                raise FlowError(f"{change}. Restore the file, or start the flow anew")
            if message is None and approve is None and run.status != "interrupted":
                return run.as_turn()
            return await self._advance(entry, run, context, message, approve)

    async def unfinished(self) -> list[FlowTurn]:
        """The stored runs that can be resumed. One that is under way shows as interrupted."""
        return await trio.to_thread.run_sync(list, (r.as_turn() for r in self._store.unfinished()))

    def _entry(self, name: str) -> RegisteredFlow:
        if not (entry := self._entries.get(name)):
            raise FlowError(f"there is no flow {quote(name)}. `plugsup flow list` has the names")
        if entry.fault:
            raise FlowError(f"{entry.info.plugin}: {entry.fault.origin}: {entry.fault.message}")
        return entry

    async def _advance(
        self,
        entry: RegisteredFlow,
        run: FlowRun,
        context: Mapping[str, Any],
        message: str | None,
        approve: bool | None,
    ) -> FlowTurn:
        # A session of its own: the last turn's may still be closing, and would take its children.
        caller = Caller("flow", f"{run.id}.{secrets.token_hex(2)}", run.workspace)
        world = KernelRuntime(self._kernel, self._model, self._store, run, caller, self._on_say)
        walk = FlowWalker(entry.flow.definition, NodeContext(run, world, context))
        with self._kernel.session(caller):
            return await trio.to_thread.run_sync(
                walk.advance, message, approve, limiter=self._threads
            )


@asynccontextmanager
async def _entered(blocking: AbstractContextManager[Held]) -> AsyncIterator[Held]:
    with ExitStack() as stack:
        yield await trio.to_thread.run_sync(stack.enter_context, blocking)


def _check_answer(run: FlowRun, message: str | None, approve: bool | None) -> None:
    if approve is not None and not isinstance(approve, bool):
        raise FlowError("approve must be True, False or None")
    wants_yes = run.status in ("approval", "escalated")
    if (message is not None and run.status != "waiting") or (approve is not None and not wants_yes):
        state = {
            "waiting": "waits for a message, not an approval",
            "interrupted": "was interrupted. Resume it without an answer first",
        }.get(run.status, "waits for a yes or no" if wants_yes else "has finished")
        raise FlowError(f"run {run.id} {state}")


def checked_message(message: str | None) -> str | None:
    if message is None:
        return None
    if not 0 < len(message.strip()) <= len(message) <= MAX_MESSAGE:
        raise FlowError(f"a message must have some text, and at most {MAX_MESSAGE:,} characters")
    return replace_surrogates(message)


def _plain(noun: str, values: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy that holds nothing but JSON."""
    try:
        copy = msgspec.json.decode(msgspec.json.encode(dict(values or {})), type=dict[str, Any])
    except (TypeError, ValueError, RecursionError) as fault:
        raise FlowError(f"the {noun} must be a JSON object: {fault}") from None
    if not within_limits(copy):
        raise FlowError(f"the {noun} {TOO_LARGE}. Pass less")
    return copy
