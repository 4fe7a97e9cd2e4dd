"""MCP Apps: let each plugin's views work through the gateway, and keep them to their own server.

A client takes plugsup for one server. So it would let any view call any plugin's tools, under names
that no view knows, and it does not say which view is calling. To tell, each server has a secret
*key*:

1. In the list, a view's URI holds the key. All tools are marked as for the model alone, and those
   that are for views alone are left out.
2. In place of the view, the client gets a page of ours (view_relay.js), which shows the view in a
   sandboxed frame. The client hears only that page, which turns each of the view's calls into one
   of RELAY_TOOL, and puts the key on it and on each read.
3. That call is dispatched like any other, but only to the server whose key it has.

While only one server has views, a client that shows views may also call that server's tools by
their own names, as it would for a view that it had from the server itself.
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
from supervisor.kernel import Call, Caller, Kernel, ServerViews, Tool, ToolResult
from supervisor.kernel.model.apps import FLAT_URI_KEY, RELAY_TOOL, URI_START
from supervisor.store.view_key import view_secret

# After the start: the key; "view", or "own" for what a view reads itself; and the server's URI.
_URI = re.compile(r"([0-9a-f]+)/(view|own)/(.*)", re.DOTALL)
_PAGE = """<!DOCTYPE html><html><head><meta charset="utf-8"><style>
html, body, iframe {{ display: block; width: 100%; height: 100%; margin: 0; border: 0 }}
html {{ color-scheme: light dark }}
</style></head><body><script>({script})(...{arguments})</script></body></html>"""
_NO_ARGUMENTS = Raw(b"{}")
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
    arguments: Raw = _NO_ARGUMENTS


class Apps(Struct, frozen=True):
    """Serves the views to one client, and finds the tools that they call."""

    kernel: Kernel
    caller: Caller

    def servers(self) -> list[ServerViews]:
        return self.kernel.views.servers(self.caller)

    def present(self, tools: list[Tool], *, shows_views: bool) -> list[Tool]:
        """The list for a client. One that doesn't show views would give RELAY_TOOL to its model."""
        if not (servers := self.servers()):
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

    async def resolve(self, call: Call) -> Call | Error:
        """The call to dispatch for one of RELAY_TOOL, or of a client that shows views."""
        if call.tool != RELAY_TOOL:
            return call if self.kernel.known_tool(call.tool) else await self._by_own_name(call)
        relayed = parse(call.arguments, _RelayArguments)
        if not isinstance(relayed, Error):
            arguments = _NO_ARGUMENTS if relayed.arguments == Raw(b"null") else relayed.arguments
            if is_object(arguments) and (server := await self._server_for(relayed.key)):
                return server.call_from_view(relayed.name, replace(call, arguments=arguments))
        # It is refused and audited as an unknown tool. Hooks must not see a key.
        return replace(call, arguments=_NO_ARGUMENTS)

    async def read(self, call: Call) -> ToolResult | dict[str, object] | Error | None:
        """Serve a URI that begins with URI_START. None if it is no server's."""
        match = _URI.fullmatch(call.tool.removeprefix(URI_START))
        if not match:
            return None
        key, kind, quoted = match.groups()
        if not (server := await self._server_for(key)):
            return None
        if kind == "own":
            return await server.read(unquote(quoted), call)
        if isinstance(view := await server.read_view(unquote(quoted), call), Error):
            return view
        arguments = msgspec.json.encode([RELAY_TOOL, key, self._uri(server, "own"), view.html])
        # Neither the browser nor a client that edits pages may find a tag of the view's in ours.
        escaped = arguments.replace(b"<", rb"\x3c").decode()
        html = _PAGE.format(script=_script(), arguments=escaped)
        content = {"uri": call.tool, "mimeType": view.mime_type, "text": html}
        return {"contents": [{**content, "_meta": {"ui": view.ui}}]}

    async def _by_own_name(self, call: Call) -> Call | Error:
        await self.kernel.wait_for_lists(self.caller, 0)
        match self.servers():
            case [server] if call.tool in server.tools and not self.kernel.known_tool(call.tool):
                return server.call_from_view(call.tool, call)
        return call

    async def _server_for(self, key: str) -> ServerViews | None:
        """The server that has this key. After a restart of plugsup, it may still be starting."""
        if not (server := self._find(key)):
            await self.kernel.wait_for_lists(self.caller)
        return server or self._find(key)

    def _find(self, key: str) -> ServerViews | None:
        for server in self.servers():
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
