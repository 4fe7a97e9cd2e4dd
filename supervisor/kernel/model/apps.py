"""Read what a tool's definition says by MCP Apps, the extension that gives tools a web page.

That page is the tool's *view*. The client shows it, and passes on its calls to the server's tools.
"""

from msgspec import Struct

from supervisor.ipc import Error, members_of, parse
from supervisor.kernel.model.calls import Tool

# The gateway's tool that carries the calls of views.
RELAY_TOOL = "plugsup_view_call"
# How the URIs begin under which the gateway serves views. Each holds its server's secret key.
URI_START = "ui://plugsup/"
# The older place for a view's URI, beside `ui` in `_meta`.
FLAT_URI_KEY = "ui/resourceUri"


class ToolUi(Struct, frozen=True):
    """Who may call a tool, and the URI of its view: None for no view, and "" for a bad URI."""

    view: str | None = None
    is_for_model: bool = True
    is_for_views: bool = True


_PLAIN = ToolUi()


def ui_of(tool: Tool) -> ToolUi:
    if b'"ui' not in tool.raw:
        return _PLAIN
    meta = members_of(members_of(tool.raw).get("_meta", b""))
    ui = members_of(meta.get("ui", b""))
    callers = parse(ui.get("visibility", b""), list[str])
    if isinstance(callers, Error):
        callers = ["model", "app"]
    uri = None
    if (raw := ui.get("resourceUri") or meta.get(FLAT_URI_KEY)) and bytes(raw) != b"null":
        text = parse(raw, str)
        uri = text if isinstance(text, str) and text.startswith("ui://") else ""
    return ToolUi(uri, is_for_model="model" in callers, is_for_views="app" in callers)
