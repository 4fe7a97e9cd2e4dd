"""Which of the kernel's tools a flow means, whether it may call it, and what came of the call."""

from collections.abc import Mapping
from typing import Any

import msgspec

from supervisor.agent.flows.record import Effect
from supervisor.agent.flows.scope import fits
from supervisor.agent.flows.stage import TOO_LARGE, Failure, Proposal
from supervisor.bundle.diagnostics import quote
from supervisor.kernel import Call, Caller, Kernel, Member, Tool, ToolResult
from supervisor.kernel.approval import question
from supervisor.kernel.secrets import named_in_arguments
from supervisor.text import printable

POWER = "invoke"
MAX_RESULT_BYTES = 1024 * 1024


def find_tool(kernel: Kernel, member: Member, written: str) -> Tool:
    """Raises `Failure`. A tool that policy denies is found, and refused when it is called."""
    plugin = member.plugin.name
    servers = [each for each in kernel.families if each.plugin == plugin]
    own = [pair for each in servers if each.catalogue for pair in each.catalogue.tools.values()]
    found = (
        [tool for tool, name in own if name == written]
        or [tool for tool, name in own if written in (f"{tool.server}__{name}", tool.name)]
        or [tool for tool, _ in own if tool.server == written]
    )
    if len(found) > 1:
        raise Failure(f"{quote(written)} fits {len(found)} of its tools; write SERVER__TOOL")
    tool = _holder(kernel, found[0].name if found else written)
    if found and not (tool and (tool.plugin, tool.server) == (plugin, found[0].server)):
        raise Failure(f"its tool {quote(written)} has lost its name; give the plugin a prefix")
    if tool and (found or POWER in member.settings.powers):
        return tool
    if down := next((each for each in servers if not each.catalogue), None):
        child = f"{down.noun} {quote(down.name)}"
        raise Failure(f"{quote(written)} is not found, and its {child} is down; see its errors")
    if POWER in member.settings.powers:
        raise Failure(f"there is no tool {quote(written)}; name one that `plugsup tools` lists")
    raise Failure(
        f"{quote(written)} is no tool of {plugin}. To let its flows call other plugins' tools: "
        f"plugsup grant {member.handle} --power {POWER}"
    )


def _holder(kernel: Kernel, name: str) -> Tool | None:
    """The tool that a call by this name is for."""
    if offered := kernel.registry.tools.get(name):
        return offered.tool
    family = kernel.offers.claimant(name)
    listed = family.catalogue.tools.get(name) if family and family.catalogue else None
    return listed[0] if listed else None


def propose(kernel: Kernel, member: Member, written: str, arguments: Mapping[str, Any]) -> Proposal:
    tool, raw = find_tool(kernel, member, written), msgspec.Raw(msgspec.json.encode(arguments))
    if tool.plugin != member.plugin.name and named_in_arguments(raw):
        raise Failure("a flow may not name another plugin's secrets in its arguments")
    offered = kernel.registry.tools.get(tool.name)
    asks = bool(offered and offered.asks)
    return Proposal(tool.name, arguments, question(Call(tool.name, raw, Caller())), asks)


def effect_of(result: ToolResult) -> Effect:
    if len(result.raw) > MAX_RESULT_BYTES:
        return Effect("failed", f"the tool's result is over {MAX_RESULT_BYTES:,} bytes")
    text = result.text
    if result.is_error:
        # What the kernel reports is no verdict on the arguments, and the call may have had effect.
        is_ours = result.is_lost or result.is_refusal
        shown = printable(" ".join(text[:4000].split()), 1000) or "The tool failed."
        return Effect("failed" if is_ours else "recoverable", shown)
    value = _container(result.outline.structured_content)
    value = _container(text) if value is None else value
    if not fits(value):
        return Effect("failed", f"the tool's result {TOO_LARGE}")
    return Effect("ok", text if value is None else value)


def _container(text: msgspec.Raw | str) -> object:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
