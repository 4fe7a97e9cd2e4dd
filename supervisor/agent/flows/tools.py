"""Find the kernel's tool that an action node names, and turn the tool's result into a value."""

import msgspec

from supervisor.agent.flows.context import TOO_LARGE, NodeError
from supervisor.agent.flows.scope import within_limits
from supervisor.agent.flows.store import ActionResult
from supervisor.bundle.diagnostics import quote
from supervisor.kernel import ConfiguredPlugin, Kernel, Tool, ToolResult
from supervisor.settings import MIB
from supervisor.text import printable

INVOKE_POWER = "invoke"
MAX_RESULT_BYTES = MIB


def find_tool(kernel: Kernel, config: ConfiguredPlugin, written: str) -> Tool:
    """The tool that a flow of this plugin means by the name `written`. Raises `NodeError`.

    The plugin's own tools come first: by their server's name for them, then by a qualified name,
    then by the name of a server with one tool. Any other tool needs the power "invoke". A tool
    that policy denies is still found, and is refused when it is called.
    """
    plugin, quoted = config.plugin.name, quote(written)
    servers = kernel.servers_of(plugin)
    listed = [pair for server in servers for pair in server.tools or ()]
    matches = (
        [tool for tool, name in listed if name == written]
        or [tool for tool, name in listed if written in (f"{tool.server}__{name}", tool.name)]
        or [tool for tool, _ in listed if tool.server == written]
    )
    if len(matches) > 1:
        raise NodeError(f"{quoted} fits {len(matches)} of its tools; write SERVER__TOOL")
    if match := next(iter(matches), None):
        tool = kernel.known_tool(match.name)
        if tool and (tool.plugin, tool.server) == (plugin, match.server):
            return tool
        raise NodeError(f"its tool {quoted} has lost its name to another; give the plugin a prefix")
    may_invoke = INVOKE_POWER in config.settings.powers
    if may_invoke and (tool := kernel.known_tool(written)):
        return tool
    if down := next((server for server in servers if server.tools is None), None):
        child = f"{down.noun} {quote(down.name)}"
        raise NodeError(f"{quoted} is not found, and its {child} is down; see its errors")
    if may_invoke:
        raise NodeError(f"there is no tool {quoted}; name one that `plugsup tools` lists")
    raise NodeError(
        f"{quoted} is no tool of {plugin}. To let its flows call other plugins' tools: "
        f"plugsup grant {config.cli_name} --power {INVOKE_POWER}"
    )


def to_action_result(result: ToolResult) -> ActionResult:
    """The result's structured content, else its text: decoded, if that is an object or array.

    Only the tool's own error is recoverable. A refusal or a loss that the kernel reports says
    nothing about the arguments, and a lost call may have taken effect.
    """
    if len(result.raw) > MAX_RESULT_BYTES:
        return ActionResult("failed", f"the tool's result is over {MAX_RESULT_BYTES:,} bytes")
    text = result.text
    if result.is_error:
        error = printable(" ".join(text[:4000].split()), 1000) or "The tool failed."
        is_from_kernel = result.is_lost or result.is_refusal
        return ActionResult("failed" if is_from_kernel else "recoverable", error)
    value = _decode_container(result.summary.structured_content)
    value = _decode_container(text) if value is None else value
    if not within_limits(value):
        return ActionResult("failed", f"the tool's result {TOO_LARGE}")
    return ActionResult("ok", text if value is None else value)


def _decode_container(text: msgspec.Raw | str) -> object:
    """The JSON object or array in the text, or None."""
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
