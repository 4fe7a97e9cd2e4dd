"""MCP Apps: let each plugin's views work through the gateway, and keep them to their own server.

A client takes plugsup for one server. So it would let any view call any plugin's tools, under names
that no view knows, and it does not say which view is calling. To tell, each server has a secret
*key*, which only the client and that server's views learn:

1. In the list, a view's URI holds the key. All tools are marked as for the model alone, so that the
   client refuses them to views. Those that are for views alone are left out.
2. A view is served with a script at its head (view_relay.js), which turns each of the view's calls
   into one of RELAY_TOOL, with the key and the server's own name for the tool.
3. That call is dispatched like any other, but only to the server whose key it has.

While only one server has views, there is no doubt who calls, and its own names work without a key.
"""

import hmac
import re
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec
from attrs import evolve
from msgspec import Raw, Struct
from msgspec.structs import replace

from supervisor.ipc import Error, is_object, members_of, parse, to_raw
from supervisor.kernel import Call, Kernel, ServerViews, Tool, ToolResult
from supervisor.kernel.model.apps import FLAT_URI_KEY, RELAY_TOOL
from supervisor.kernel.model.calls import Rejected, unknown_tool
from supervisor.store.view_key import view_secret

URI_START = "ui://plugsup/"

# After the start: the key; "view", or "own" for what a view reads itself; and the server's URI.
_URI = re.compile(r"([0-9a-f]+)/(view|own)/(.*)", re.DOTALL)
# Our script goes after as much of this as there is. Before the doctype it would change the layout.
_PAGE_START = re.compile(
    r"(?:\ufeff|\s|<!--.*?-->|<(?:!doctype|html|head)\b[^>]*>)*", re.IGNORECASE | re.DOTALL
)
_MAX_PAGE_START = 4096
_RELAY_DESCRIPTION = "Carries the calls of a plugin's view to that plugin. Not for the model."
_RELAY = Tool(
    RELAY_TOOL,
    plugin="",
    description=_RELAY_DESCRIPTION,
    raw=msgspec.json.encode(
        {
            "name": RELAY_TOOL,
            "description": _RELAY_DESCRIPTION,
            "inputSchema": {"type": "object", "additionalProperties": True},
            "_meta": {"ui": {"visibility": ["app"]}},
        }
    ),
)


class _RelayArguments(Struct):
    """The arguments of RELAY_TOOL."""

    key: str
    name: str
    arguments: Raw = Raw(b"{}")


class Apps(Struct, frozen=True):
    """Serves the views to a client, and finds the tools that they call."""

    kernel: Kernel

    def present(self, tools: list[Tool], *, shows_views: bool) -> list[Tool]:
        """The list for a client. One that doesn't show views would give RELAY_TOOL to its model."""
        if not (servers := self.kernel.views.servers()):
            return tools
        uris = {
            (server.plugin, server.server, name): self._uri(server, "view") + quote(uri, safe="")
            for server in servers
            for name, uri in server.uris.items()
        }
        shown = [
            _for_model(tool, uris.get((tool.plugin, tool.server, tool.name))) for tool in tools
        ]
        return sorted([*shown, _RELAY], key=lambda tool: tool.name) if shows_views else shown

    async def resolve(self, call: Call) -> Call | Rejected:
        """The call to dispatch for a client that shows views, which may be a view's."""
        if self.kernel.registered_tool(call.tool) and call.tool != RELAY_TOOL:
            return call
        await self.kernel.wait_for_lists(call.caller, 0)
        if call.tool != RELAY_TOOL:
            match self.kernel.views.servers():
                case [server] if call.tool in server.tools:
                    return replace(call, tool=server.tools[call.tool], view_of=server.owner)
            return call
        relayed = parse(call.arguments, _RelayArguments)
        if isinstance(relayed, Error) or not (owner := await self._server_for(relayed.key, call)):
            return unknown_tool(call.tool)
        arguments = Raw(b"{}") if relayed.arguments == Raw(b"null") else relayed.arguments
        if relayed.name not in owner.tools or not is_object(arguments):
            return unknown_tool(relayed.name)
        tool = owner.tools[relayed.name]
        return replace(call, tool=tool, arguments=arguments, view_of=owner.owner)

    async def read(self, call: Call) -> ToolResult | dict[str, object] | Error | None:
        """Serve a URI that begins with URI_START. None if it is no server's."""
        match = _URI.fullmatch(call.tool.removeprefix(URI_START))
        if not match:
            return None
        key, kind, quoted = match.groups()
        if not (server := await self._server_for(key, call)):
            return None
        if kind == "own":
            return await server.read(unquote(quoted), call)
        if isinstance(view := await server.read_view(unquote(quoted), call), Error):
            return view
        arguments = msgspec.json.encode([RELAY_TOOL, key, self._uri(server, "own")]).decode()
        start = _PAGE_START.match(view.html, endpos=_MAX_PAGE_START)
        at = start.end() if start else 0
        html = f"{view.html[:at]}<script>({_script()})(...{arguments})</script>{view.html[at:]}"
        content = {"uri": call.tool, "mimeType": view.mime_type, "text": html}
        return {"contents": [{**content, "_meta": {"ui": view.ui}}]}

    async def _server_for(self, key: str, call: Call) -> ServerViews | None:
        """The server that has this key. After a restart of plugsup, it may still be starting."""
        if not (server := self._find(key)):
            await self.kernel.wait_for_lists(call.caller)
        return server or self._find(key)

    def _find(self, key: str) -> ServerViews | None:
        for server in self.kernel.views.servers():
            if hmac.compare_digest(self._key(server).encode(), key.encode()):
                return server
        return None

    def _uri(self, server: ServerViews, kind: str) -> str:
        return f"{URI_START}{self._key(server)}/{kind}/"

    def _key(self, server: ServerViews) -> str:
        identity = server.identity.encode(errors="backslashreplace")
        return hmac.digest(view_secret(self.kernel.state), identity, "sha256").hex()[:32]


def _for_model(tool: Tool, view_uri: str | None) -> Tool:
    """The tool, marked as one that no view may call, with this view or with none."""
    members = members_of(tool.raw)
    meta = members_of(members.get("_meta", b""))
    ui = {**members_of(meta.get("ui", b"")), "visibility": to_raw(["model"])}
    ui.pop("resourceUri", None)
    had_flat_uri = meta.pop(FLAT_URI_KEY, None)
    if view_uri:
        ui["resourceUri"] = to_raw(view_uri)
        if had_flat_uri:
            meta[FLAT_URI_KEY] = ui["resourceUri"]
    return evolve(tool, raw=msgspec.json.encode({**members, "_meta": {**meta, "ui": ui}}))


@cache
def _script() -> str:
    return Path(__file__).with_name("view_relay.js").read_text()
