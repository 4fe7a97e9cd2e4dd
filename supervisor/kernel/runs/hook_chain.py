"""One call's way through the parts of its run that want to hear of it."""

import time
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from supervisor.extproto import methods
from supervisor.extproto.messages import Batch, Executed, Interception
from supervisor.extproto.methods import Method
from supervisor.extproto.values import Json, Message, ToolCall, Trace
from supervisor.ipc import Error, parse
from supervisor.kernel.model.calls import (
    Call,
    CallEffects,
    ResultSummary,
    Tool,
    ToolResult,
    text_block,
)
from supervisor.kernel.runs.participants import Participant
from supervisor.kernel.runs.run import HookPlan, Run, attributed_messages
from supervisor.text import has_more_values, printable

MAX_MEMBERS = 50_000


class HookChain:
    def __init__(
        self, run: Run, plan: HookPlan, call: Call, tool: Tool, is_bookkeeping: bool
    ) -> None:
        self._run, self._plan, self._call, self._tool = run, plan, call, tool
        self._began = time.perf_counter()
        self._shown = ToolCall(
            call.id or f"call-{next(run.calls_made)}",
            tool.name,
            tool.plugin,
            Json(call.arguments),
            is_bookkeeping,
            bool(call.chain),
        )
        self._meta: dict[str, Any] = {}
        self._asked: tuple[Participant, ...] = ()
        self._ref = ""
        self._contexts: list[Message] = []
        self._terminates = False
        self._was_replaced = False

    async def ask_before_hooks(self, plan: HookPlan) -> tuple[str, str] | None:
        """Who refuses the call, and why. Those who have let it pass are not asked again."""
        asked, self._asked, self._plan = self._asked, plan.before, plan
        for part in (each for each in self._others(plan.before) if each not in asked):
            verdict = await part.ask(methods.BEFORE_TOOL, self._shown, self._call.chain)
            if verdict and verdict.deny is not None:
                return part.name, printable(verdict.deny, 2000).rstrip(".") or "no reason was given"
        return None

    async def intercept(self, result: ToolResult) -> ToolResult:
        run, agent = self._run, self._run.agent
        # An extension may have been reloaded while the tool ran.
        await run.refresh()
        found = run.find(self._tool.name)
        self._plan = (
            found.plan
            if found and found.registered.tool is self._tool
            else run.plan_for(self._tool)
        )
        if agent and agent.is_parked(self._call):
            return result
        result = await self._offer(methods.TOOL_INTERCEPTOR, self._plan.intercept, result)
        if agent and not self._was_replaced:
            result = agent.shorten(result)
        return await self._offer(methods.AFTER_TOOL, self._plan.after, result)

    async def finish(self, result: ToolResult, refusal: str = "") -> ToolResult:
        """The loop gets the aftermath as it is. A client gets the contexts in its result."""
        run, call, shown = self._run, self._call, self._shown
        if not (self._plan.has_sequel or self._contexts or run.pending_contexts or call.chain):
            return result
        trace = Trace(
            *(shown.id, shown.tool, shown.plugin, shown.arguments, not refusal, refusal),
            error=result.is_error,
            bookkeeping=shown.bookkeeping,
            latency_ms=round((time.perf_counter() - self._began) * 1000, 2),
            result_meta=self._meta,
            result_ref=self._ref,
        )
        trace = run.agent.finish_trace(call, trace) if run.agent else trace
        if call.chain:
            run.pending_contexts = [*run.take_pending_contexts(), *self._contexts]
            run.must_terminate |= self._terminates
            return result
        if run.agent:
            return replace(result, aftermath=CallEffects(trace, self._contexts, self._terminates))
        added = [*self._contexts, *run.take_pending_contexts()]
        for part in self._plan.batch:
            if answer := await part.ask(methods.BATCH_INTERCEPTOR, Batch((trace,))):
                added += attributed_messages(part, answer.additional_contexts)
        added += await run.collect_contexts(methods.STEP_INTERCEPTOR, run.step())
        return _with_texts(result, [each.text for each in added]) if added else result

    def _others(self, parts: tuple[Participant, ...]) -> tuple[Participant, ...]:
        chain = self._call.chain
        return tuple(part for part in parts if part.owner != chain[-1]) if chain else parts

    async def _offer(
        self,
        point: Method[Executed, Interception],
        parts: tuple[Participant, ...],
        result: ToolResult,
    ) -> ToolResult:
        for part in self._others(parts):
            wanted = part.filter(point)
            if not wanted or len(result.raw) < wanted.min_result_bytes:
                continue
            executed = Executed(self._shown, Json(result.raw), result.is_error)
            if not (answer := await part.ask(point, executed, self._call.chain)):
                continue
            self._meta, self._ref = answer.meta or self._meta, answer.result_ref or self._ref
            self._contexts += attributed_messages(part, answer.additional_contexts)
            self._terminates |= answer.terminate
            # That a call crashed or timed out is not for an extension to hide.
            if answer.result is not None and not result.is_lost:
                text, self._was_replaced = answer.result, True
                result = (
                    ToolResult.failure(text) if result.is_error else ToolResult.of(text_block(text))
                )
        return result


def _with_texts(result: ToolResult, texts: list[str]) -> ToolResult:
    """More blocks at the end, with the child's own left unread."""
    error = result.error and replace(
        result.error, message="\n\n".join([result.error.message, *texts])
    )
    if has_more_values(bytes(result.raw), MAX_MEMBERS) and not _has_few_members(result.raw):
        return result
    members = parse(result.raw, dict[str, Raw])
    content = b"" if isinstance(members, Error) else bytes(members.get("content", b"[]"))
    if isinstance(members, Error) or not content.startswith(b"["):
        return result
    blocks, more = content[:-1].rstrip(), msgspec.json.encode([*map(text_block, texts)])[1:]
    members["content"] = Raw(b"".join((blocks, b"" if blocks == b"[" else b",", more)))
    return replace(result, raw=Raw(msgspec.json.encode(members)), error=error)


class _StandardResult(ResultSummary, frozen=True, forbid_unknown_fields=True, rename="camel"):
    content: Raw = Raw()
    meta: Raw = msgspec.field(name="_meta", default=Raw())


def _has_few_members(raw: Raw) -> bool:
    return not isinstance(parse(raw, _StandardResult), Error)
