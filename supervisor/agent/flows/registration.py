"""Validate a plugin's flows again, now against the tools that there are."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import trio
from attrs import frozen

from supervisor.agent.flows.context import NodeError
from supervisor.agent.flows.scope import compact_json
from supervisor.agent.flows.tools import INVOKE_POWER, find_tool
from supervisor.agent.flows.values import FlowInfo
from supervisor.bundle import Diagnostic
from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flow_files import SECTION, Flow
from supervisor.bundle.flows import KnownReferences, ToolSchemas, validate_flow
from supervisor.bundle.limits import LoadLimits, OverBudget, WorkBudget
from supervisor.kernel import Caller, ConfiguredPlugin, Kernel, Tool
from supervisor.text import printable

_LIMITS = LoadLimits()


@frozen
class RegisteredFlow:
    """A flow that holds its name. One with a `fault` does too, lest it pass to another plugin."""

    info: FlowInfo
    root: str
    flow: Flow
    fault: Diagnostic | None = None


def flow_diagnostic(flow: Flow, rule: str, message: str) -> Diagnostic:
    return Diagnostic(SECTION, rule, flow.origin, printable(message, _LIMITS.message_length))


async def await_tools(kernel: Kernel, members: list[ConfiguredPlugin], caller: Caller) -> None:
    """Until each server that these plugins' flows could call has its list, or has failed once."""
    names = {member.plugin.name for member in members}
    if any(INVOKE_POWER in member.settings.powers for member in members):
        names = set(kernel.plugins)
    await kernel.wait_for_first_starts(names, caller)


async def check_flows(kernel: Kernel, member: ConfiguredPlugin) -> list[RegisteredFlow]:
    steps, entries = WorkBudget(_LIMITS.all_flow_steps), []
    schemas: dict[str, ToolSchemas] = {}
    for flow in member.plugin.flows:
        tools: dict[str, Tool] = {}
        fault = None
        for place, node in enumerate(flow.definition["nodes"]):
            if "tool" in node and node["tool"] not in tools:
                await trio.lowlevel.checkpoint()
                try:
                    tools[node["tool"]] = find_tool(kernel, member, node["tool"])
                except NodeError as why:
                    fault = flow_diagnostic(
                        flow, "missing-reference", f"At nodes.{place}.tool: {why}"
                    )
                    break
        fault = fault or await trio.to_thread.run_sync(_validate, flow, tools, schemas, steps)
        digest = await trio.to_thread.run_sync(digest_of, flow.definition)
        info = FlowInfo(flow.name, member.plugin.name, flow.description, digest)
        entries.append(RegisteredFlow(info, member.identity, flow, fault))
    return entries


def dangling_choices(entries: Mapping[str, RegisteredFlow]) -> Iterator[tuple[str, Diagnostic]]:
    """The flows with a choice that leads to no usable flow, or to one of these in turn."""
    offering: dict[str, set[str]] = {}
    for name, entry in entries.items():
        for node in () if entry.fault else entry.flow.definition["nodes"]:
            for choice in (each for each in node.get("choices", ()) if "flow" in each):
                offering.setdefault(choice["flow"]["flowId"], set()).add(name)
    lacking = [name for name in offering if name not in entries or entries[name].fault]
    refused: set[str] = set()
    for target in lacking:
        for name in sorted(offering.get(target, set()) - refused):
            refused.add(name)
            lacking.append(name)
            message = f"A choice leads to the flow {quote(target)}; name one that is registered"
            yield name, flow_diagnostic(entries[name].flow, "missing-reference", message)


def digest_of(definition: Mapping[str, Any]) -> str:
    return hashlib.sha256(compact_json(definition, sort_keys=True).encode()).hexdigest()


def _validate(
    flow: Flow, tools: Mapping[str, Tool], schemas: dict[str, ToolSchemas], steps: WorkBudget
) -> Diagnostic | None:
    for tool in (tool for tool in tools.values() if tool.name not in schemas):
        definition = tool.definition
        schemas[tool.name] = ToolSchemas(definition["inputSchema"], definition.get("outputSchema"))
    catalogue = KnownReferences({written: schemas[tool.name] for written, tool in tools.items()})
    try:
        issues = validate_flow(
            dict(flow.definition), catalogue, WorkBudget(_LIMITS.flow_steps, steps)
        )
    except (OverBudget, RecursionError):
        return flow_diagnostic(
            flow, "flow-invalid", "It takes too many steps to validate; simplify it"
        )
    if not issues:
        return None
    return flow_diagnostic(flow, issues[0].code, f"At {issues[0].path[:200]}: {issues[0].message}")
