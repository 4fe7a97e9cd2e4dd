"""One turn's calls."""

from collections.abc import Iterator

import msgspec
import trio
from attrs import evolve, frozen
from msgspec import Raw

from supervisor.agent import arguments, records, results
from supervisor.agent.call_handler import LoopCallHandler
from supervisor.agent.child_runs import ChildRuns
from supervisor.agent.prompt import PromptPrefix
from supervisor.agent.state import RunState
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import RunError
from supervisor.extproto import codec
from supervisor.extproto.values import Json, ToolUse, Trace
from supervisor.gateway.tool_view import DESCRIBE_TOOL
from supervisor.kernel import Call, ToolResult
from supervisor.kernel.model.calls import CallEffects, refusal, text_block
from supervisor.kernel.model.hints import hints_of
from supervisor.kernel.runs.participants import ExtensionError
from supervisor.kernel.runs.run import Run
from supervisor.text import printable

MAX_PARALLEL = 16
WAITING = "The question has been put to the user. Their answer will be the next message."


@frozen
class ToolBatch:
    state: RunState
    run: Run
    conductor: LoopCallHandler
    children: ChildRuns
    prefix: PromptPrefix

    async def make(self) -> tuple[list[Trace], bool]:
        """The open calls' traces in the model's order, and whether one of them ends the run."""
        state, heard = self.state, dict[str, CallEffects]()
        waiting = [call.use for call in state.session.open.values() if not call.answer]

        async def make(use: ToolUse) -> None:
            try:
                heard[use.id] = await self._make(use)
            except (ExtensionError, OSError) as fault:
                state.fault = RunError(str(fault))

        for group in self._groups(waiting):
            async with trio.open_nursery() as nursery:
                for use in group:
                    nursery.start_soon(make, use)
            state.traces += [heard[use.id].trace for use in group if use.id in heard]
            if state.fault:
                raise state.fault
        traces = [heard[use.id].trace for use in waiting]
        return traces, any(each.terminates for each in heard.values())

    def _groups(self, uses: list[ToolUse]) -> Iterator[list[ToolUse]]:
        """No group is larger than the budget, so that the earlier calls are the ones to get it."""
        while uses:
            most = min(len(uses), MAX_PARALLEL, self.state.calls_left)
            size = next((at for at in range(most) if not self._is_parallel(uses[at].tool)), most)
            group, uses = uses[: max(size, 1)], uses[max(size, 1) :]
            yield group

    def _is_parallel(self, name: str) -> bool:
        if not (found := self.run.find(name)) or found.registered.needs_approval:
            return False
        offered = found.registered
        if offered.is_parallel or offered.extension:
            return offered.is_parallel
        return bool((hints := hints_of(offered.tool)) and hints.read_only_hint)

    async def _make(self, use: ToolUse) -> CallEffects:
        state, session, given = self.state, self.state.session, arguments.decode(use.arguments)
        if isinstance(given, str):
            self.conductor.malformed[use.id], given = given, {"invalid_arguments": use.arguments}
        # Encoded anew, so that the tool can't read other arguments than those that were checked.
        raw = Raw(msgspec.json.encode(given))
        call = Call(use.tool, raw, self.run.caller, ask=state.setup.approve, id=use.id)
        state.emit("call", use.arguments, use.tool, use.id)
        if use.tool == DESCRIBE_TOOL and not self.run.find(DESCRIBE_TOOL):
            result = self._describe(call, str(given.get("name")))
        else:
            result = await state.setup.kernel.dispatch(call)
        self.conductor.malformed.pop(use.id, None)
        aftermath = result.aftermath
        assert aftermath
        if use.id in self.children.suspended:
            return aftermath
        if self.conductor.is_parked(call):
            result = ToolResult.of(text_block(WAITING))
        limit = state.setup.seams.limits.max_tool_result_len
        message = evolve(results.to_message(use.id, result, limit), turn=session.turn)
        contexts = (
            evolve(m, text=replace_surrogates(m.text), turn=session.turn)
            for m in aftermath.contexts
        )
        session.write(records.Answered(message, tuple(contexts), _logged(aftermath.trace)))
        state.emit("result", message.text, use.tool, use.id, message.is_error)
        return aftermath

    def _describe(self, call: Call, name: str) -> ToolResult:
        """A deferred tool's definition. As under the gateway, no plugin hears of this."""
        if why := self.conductor.closed():
            result = refusal(DESCRIBE_TOOL, why)
        elif tool := self.prefix.tools.get(name):
            result = self.conductor.shorten(ToolResult.of(text_block(tool.raw.decode())))
        else:
            result = ToolResult.failure(f"No plugin offers a tool named {printable(name, 100)!r}.")
        self.state.calls += not why
        trace = Trace(
            call.id, DESCRIBE_TOOL, "", Json(call.arguments), not why, why, result.is_error
        )
        return msgspec.structs.replace(result, aftermath=CallEffects(trace, [], False))


def _logged(trace: Trace) -> dict[str, object]:
    """Its arguments are in the log already."""
    members: dict[str, object] = codec.unstructure(evolve(trace, result_meta={}))
    members["result_meta"] = msgspec.to_builtins(trace.result_meta, enc_hook=repr, str_keys=True)
    return {key: value for key, value in members.items() if key not in ("args", "call_id")}
