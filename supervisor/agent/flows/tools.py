"""Which of the kernel's tools a flow means, whether it may call it, and what came of the call."""

from collections.abc import Mapping
from typing import Any

import msgspec

from supervisor.agent.flows.context import TOO_LARGE, NodeError, ProposedCall
from supervisor.agent.flows.record import ActionResult
from supervisor.agent.flows.scope import within_limits
from supervisor.bundle.diagnostics import quote
from supervisor.kernel import (
    Call,
    Caller,
    ConfiguredPlugin,
    Kernel,
    Tool,
    ToolResult,
    approval_question,
    secrets_named_in_arguments,
)
from supervisor.text import printable

INVOKE_POWER = "invoke"
MAX_RESULT_BYTES = 1024 * 1024


def find_tool(kernel: Kernel, member: ConfiguredPlugin, written: str) -> Tool:
    """Raises `NodeError`. A tool that policy denies is found, and refused when it is called."""
    plugin = member.plugin.name
    servers = kernel.servers_of(plugin)
    own = [pair for each in servers for pair in each.tools or ()]
    found = (
        [tool for tool, name in own if name == written]
        or [tool for tool, name in own if written in (f"{tool.server}__{name}", tool.name)]
        or [tool for tool, _ in own if tool.server == written]
    )
    if len(found) > 1:
        raise NodeError(f"{quote(written)} fits {len(found)} of its tools; write SERVER__TOOL")
    tool = kernel.known_tool(found[0].name if found else written)
    if found and not (tool and (tool.plugin, tool.server) == (plugin, found[0].server)):
        raise NodeError(f"its tool {quote(written)} has lost its name; give the plugin a prefix")
    if tool and (found or INVOKE_POWER in member.settings.powers):
        return tool
    if down := next((each for each in servers if each.tools is None), None):
        child = f"{down.noun} {quote(down.name)}"
        raise NodeError(f"{quote(written)} is not found, and its {child} is down; see its errors")
    if INVOKE_POWER in member.settings.powers:
        raise NodeError(f"there is no tool {quote(written)}; name one that `plugsup tools` lists")
    raise NodeError(
        f"{quote(written)} is no tool of {plugin}. To let its flows call other plugins' tools: "
        f"plugsup grant {member.cli_name} --power {INVOKE_POWER}"
    )


def propose(
    kernel: Kernel, member: ConfiguredPlugin, written: str, arguments: Mapping[str, Any]
) -> ProposedCall:
    tool, raw = find_tool(kernel, member, written), msgspec.Raw(msgspec.json.encode(arguments))
    if tool.plugin != member.plugin.name and secrets_named_in_arguments(raw):
        raise NodeError("a flow may not name another plugin's secrets in its arguments")
    offered = kernel.registered_tool(tool.name)
    asks = bool(offered and offered.needs_approval)
    return ProposedCall(
        tool.name, arguments, approval_question(Call(tool.name, raw, Caller())), asks
    )


def to_action_result(result: ToolResult) -> ActionResult:
    if len(result.raw) > MAX_RESULT_BYTES:
        return ActionResult("failed", f"the tool's result is over {MAX_RESULT_BYTES:,} bytes")
    text = result.text
    if result.is_error:
        # What the kernel reports is no verdict on the arguments, and the call may have had effect.
        is_ours = result.is_lost or result.is_refusal
        shown = printable(" ".join(text[:4000].split()), 1000) or "The tool failed."
        return ActionResult("failed" if is_ours else "recoverable", shown)
    value = _container(result.outline.structured_content)
    value = _container(text) if value is None else value
    if not within_limits(value):
        return ActionResult("failed", f"the tool's result {TOO_LARGE}")
    return ActionResult("ok", text if value is None else value)


def _container(text: msgspec.Raw | str) -> object:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
