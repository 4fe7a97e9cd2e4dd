"""Make the tool calls of one turn, and log their results.

Calls run in the model's order, except that neighbours that are safe to overlap run in parallel.
"""

from collections.abc import Iterator
from itertools import takewhile

import msgspec
import trio
from attrs import evolve

from supervisor.agent import arguments, records, results
from supervisor.agent.call_handler import LoopCallHandler
from supervisor.agent.prompt import PromptPrefix
from supervisor.agent.state import RunState
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import RunError
from supervisor.extproto import codec
from supervisor.extproto.values import Json, Message, ToolUse, Trace
from supervisor.gateway.tool_view import DESCRIBE_TOOL
from supervisor.kernel import Call, ToolResult
from supervisor.kernel.model.calls import CallEffects, refusal, text_block
from supervisor.kernel.model.hints import hints_of
from supervisor.kernel.runs.participants import ExtensionError
from supervisor.kernel.runs.run import Run
from supervisor.text import printable

MAX_PARALLEL = 16
_PARKED_TEXT = "The question has been put to the user. Their answer will be the next message."


class ToolBatch:
    """Sends the model's calls to the kernel's dispatch, which calls back into `handler`."""

    def __init__(
        self, state: RunState, run: Run, handler: LoopCallHandler, prefix: PromptPrefix
    ) -> None:
        self._state, self._run, self._handler, self._prefix = state, run, handler, prefix

    async def make_open_calls(self) -> tuple[list[Trace], bool]:
        """Make each call that has no result yet.

        Returns the calls' traces in the model's order, and whether a call terminates the run.
        """
        state, effects = self._state, dict[str, CallEffects]()
        uses = [call.use for call in state.session.open_calls.values() if not call.result]

        async def make(use: ToolUse) -> None:
            try:
                effects[use.id] = await self._make_call(use)
            except (ExtensionError, OSError) as error:
                state.error = RunError(str(error))

        for group in self._groups(uses):
            async with trio.open_nursery() as nursery:
                for use in group:
                    nursery.start_soon(make, use)
            state.traces += [effects[use.id].trace for use in group if use.id in effects]
            if state.error:
                raise state.error
        traces = [effects[use.id].trace for use in uses]
        return traces, any(effect.terminates for effect in effects.values())

    def _groups(self, uses: list[ToolUse]) -> Iterator[list[ToolUse]]:
        """Split the calls into groups that run in parallel.

        No group has more calls than the run has left, so the last ones go to the earliest calls.
        """
        while uses:
            candidates = uses[: min(MAX_PARALLEL, max(self._state.calls_left, 0))]
            group = list(takewhile(self._is_parallel, candidates)) or uses[:1]
            yield group
            uses = uses[len(group) :]

    def _is_parallel(self, use: ToolUse) -> bool:
        """An extension's tool may overlap others if it says so, and a server's if it only reads."""
        if not (route := self._run.find(use.tool)) or route.registered.needs_approval:
            return False
        tool = route.registered
        if tool.is_parallel or tool.extension:
            return tool.is_parallel
        return bool((hints := hints_of(tool.tool)) and hints.read_only_hint)

    async def _make_call(self, use: ToolUse) -> CallEffects:
        state, handler = self._state, self._handler
        if isinstance(decoded := arguments.decode(use.arguments), str):
            # It is still dispatched, so that it is refused and traced like any other call.
            handler.malformed[use.id] = decoded
            decoded = {"invalid_arguments": use.arguments}
        # Encoded anew, so that the tool can't read other arguments than those that were checked.
        raw = msgspec.Raw(msgspec.json.encode(decoded))
        call = Call(use.tool, raw, self._run.caller, ask=state.setup.approve, id=use.id)
        state.emit("call", use.arguments, source=use.tool, call=use.id)
        if use.tool == DESCRIBE_TOOL and not self._run.find(DESCRIBE_TOOL):
            result = self._describe_tool(call, str(decoded.get("name")))
        else:
            result = await state.setup.kernel.dispatch(call)
        handler.malformed.pop(use.id, None)
        effects = result.effects
        assert effects
        if use.id not in handler.children.suspended:
            result = ToolResult.of(text_block(_PARKED_TEXT)) if handler.is_parked(call) else result
            self._log_result(use, result, effects)
        return effects

    def _log_result(self, use: ToolUse, result: ToolResult, effects: CallEffects) -> None:
        state, session = self._state, self._state.session

        def stamped(message: Message) -> Message:
            return evolve(message, text=replace_surrogates(message.text), turn=session.turn)

        message = results.to_message(use.id, result, state.seams.limits.max_tool_result_len)
        contexts = tuple(map(stamped, effects.contexts))
        session.write(records.CallAnswered(stamped(message), contexts, _trace_json(effects.trace)))
        state.emit("result", message.text, source=use.tool, call=use.id, is_error=message.is_error)

    def _describe_tool(self, call: Call, name: str) -> ToolResult:
        """Answer with a deferred tool's definition. As under the gateway, no plugin is told."""
        if reason := self._handler.closed_reason():
            result = refusal(DESCRIBE_TOOL, reason)
        elif tool := self._prefix.tools.get(name):
            result = self._handler.shorten(ToolResult.of(text_block(tool.raw.decode())))
        else:
            result = ToolResult.failure(f"No plugin offers a tool named {printable(name, 100)!r}.")
        if not reason:
            self._state.calls += 1
        trace = Trace(call.id, DESCRIBE_TOOL, plugin="", args=Json(call.arguments))
        trace = evolve(trace, allowed=not reason, reason=reason, error=result.is_error)
        effects = CallEffects(trace, contexts=[], terminates=False)
        return evolve(result, effects=effects)


def _trace_json(trace: Trace) -> dict[str, object]:
    """The trace for the log, without the call's id and arguments, which are there already."""
    members: dict[str, object] = codec.unstructure(evolve(trace, result_meta={}))
    members["result_meta"] = msgspec.to_builtins(trace.result_meta, enc_hook=repr, str_keys=True)
    return {key: value for key, value in members.items() if key not in ("args", "call_id")}
