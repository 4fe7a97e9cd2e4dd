"""Which server has which view, and whether a view stays within its plugin's grants.

A view runs in the client, outside the sandbox, and may reach the hosts that it declares. So one
that declares a host which its plugin is not granted is not served, and is taken off its tools.
"""

import base64
import os
import re
import shlex
from contextlib import suppress

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from supervisor.egress.allowlist import Allowlist, DeniedError
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, Error, members_of, parse
from supervisor.kernel.client.catalogue import MAX_PROBLEMS, ServerCatalogue
from supervisor.kernel.model.apps import ui_of
from supervisor.kernel.model.calls import Call, Caller, ToolResult
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.routing.resources import deliver_audited
from supervisor.kernel.servers.pool import ServerPool
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.text import has_more_values, printable

MAX_VIEW_BYTES, MAX_VIEW_VALUES = 16 * 1024 * 1024, 2000

# One source of a content security policy. Anything else might add a directive to the client's.
_SOURCE = re.compile(
    r"(?:(?P<scheme>https?|wss?)://)?(?P<host>\*|(?:\*\.)?[A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\])"
    r"(?::(?P<port>[0-9]{1,5}))?(?:/[A-Za-z0-9._~%/@+-]*)?"
)
_LOCAL_SOURCES = "data:", "blob:", "'self'"
_DEVICES = re.compile(rb'"(camera|microphone|geolocation)"')
_NO_DEVICES = (
    "its view is shown without the camera, microphone or location, which no sandboxed frame can "
    "have. For those, add the server to your client itself"
)


class _ViewContent(Struct, rename="camel"):
    """One of the `contents` of a resource that is a view."""

    mime_type: str = ""
    text: str = ""
    blob: str = ""
    meta: Raw = field(name="_meta", default=Raw())


class _ViewResource(Struct):
    """The result of reading a view."""

    contents: list[_ViewContent]


class AppView(Struct, frozen=True):
    """A view that may be shown: its page, and what it says under `_meta.ui`."""

    html: str
    mime_type: str
    ui: dict[str, Raw]


class ServerViews:
    """One server's views, as of one catalogue.

    identity  What stays the same about it for as long as its plugin's data does.
    uris      The URI of each tool's view, by the tool's published name. Refused views are left out.
    """

    def __init__(self, pool: ServerPool, catalogue: ServerCatalogue) -> None:
        self._pool, self.catalogue = pool, catalogue
        self.plugin, self.server = pool.spec.plugin, pool.spec.name
        self.identity = f"{pool.spec.config.identity}\0{self.server}"
        self.uris: dict[str, str] = {}
        # The tools that a view may call. It knows the server's name for each, or has heard ours.
        self.tools: dict[str, str] = {}
        for tool, own_name in catalogue.tools.values():
            ui = ui_of(tool)
            if ui.is_for_views:
                self.tools[own_name] = tool.name
                self.tools.setdefault(tool.name, tool.name)
            if ui.view is not None:
                self.uris[tool.name] = ui.view
        self.has_any = bool(self.uris)
        self._take_off({uri: self._problem_as_listed(uri) for uri in set(self.uris.values())})

    def call_from_view(self, name: str, call: Call) -> Call | Error:
        """The call to dispatch when one of its views calls `name`. A refusal is audited."""
        call = replace(call, view_of=self._pool.spec.id)
        if name in self.tools:
            return replace(call, tool=self.tools[name])
        name = printable(name, 100)
        self._pool.reporter.audit("decision", tool=name, **call.origin(), decision="unknown")
        return Error(INVALID_PARAMS, f"Unknown tool: {name}")

    def warn(self, message: str) -> None:
        self._pool.reporter.warn("view-refused", message)

    async def read_view(self, uri: str, call: Call) -> AppView | Error:
        """Read a view from its own server, whoever else lists that URI, and check it."""
        result = await self.read(uri, replace(call, resumption=None))
        if result.is_error:
            return result.error or Error(INTERNAL_ERROR, result.text)
        listed = self._pool.resources_for(call.caller).get(uri)
        view = _parse_view(result.raw, _ui_as_listed(listed))
        problem = view if isinstance(view, str) else _ungranted_source(view.ui, self._pool.spec)
        if isinstance(view, AppView) and not problem:
            if _DEVICES.search(bytes(view.ui.get("permissions", b""))):
                self.warn(_NO_DEVICES)
            return view
        if uri in self.uris.values():
            self._take_off({uri: problem})
            self._pool.context.list_changes.note("tools", is_withdrawal=True)
        return Error(INTERNAL_ERROR, f"{self._pool.spec.label}: its view is not shown: {problem}")

    async def read(self, uri: str, call: Call) -> ToolResult:
        """Read any resource from this server."""
        return await deliver_audited(self._pool, "resources/read", {"uri": uri}, call)

    def _problem_as_listed(self, uri: str) -> str:
        if not uri:
            return "its URI must begin with ui://"
        if "resources" not in self.catalogue.capabilities:
            return "its server offers no resources"
        return _ungranted_source(_ui_as_listed(self.catalogue.resources.get(uri)), self._pool.spec)

    def _take_off(self, problems: dict[str, str]) -> None:
        """Take each view that has a problem, by its URI, off its tools."""
        tools = sorted(tool for tool, uri in self.uris.items() if problems.get(uri))
        for tool in tools[:MAX_PROBLEMS]:
            self.warn(f"tool {tool} is without its view: {problems[self.uris[tool]]}")
        for tool in tools:
            del self.uris[tool]


class ViewDirectory:
    """Finds the servers that have views."""

    def __init__(self, publisher: ToolPublisher) -> None:
        self._publisher = publisher
        self._known: dict[ServerPool, ServerViews] = {}

    def servers(self, caller: Caller) -> list[ServerViews]:
        """Those that declare a view, even if it is refused or they are down: one may be open."""
        before, self._known = self._known, {}
        for pool in self._publisher.pools:
            if catalogue := pool.catalogue:
                views = before.get(pool)
                if not views or views.catalogue != catalogue:
                    views = ServerViews(pool, catalogue)
                self._known[pool], views.catalogue = views, catalogue
        known = self._known.items()
        return [views for pool, views in known if views.has_any and pool.is_offered_to(caller)]


def _ui_as_listed(entry: Raw | None) -> dict[str, Raw]:
    """The `_meta.ui` of a resource's entry in the list."""
    return members_of(members_of(members_of(entry or b"").get("_meta", b"")).get("ui", b""))


def _parse_view(result: Raw, listed_ui: dict[str, Raw]) -> AppView | str:
    """The view in a resource, or why there is none."""
    if len(result) > MAX_VIEW_BYTES or has_more_values(bytes(result), MAX_VIEW_VALUES):
        return "its resource is too large"
    if isinstance(resource := parse(result, _ViewResource), Error) or not resource.contents:
        return "its resource is malformed"
    content, *_ = resource.contents
    html = content.text
    with suppress(ValueError):
        html = html or base64.b64decode(content.blob).decode()
    if not (html and content.mime_type.startswith("text/html")):
        return "its resource is no HTML page"
    ui = members_of(members_of(content.meta).get("ui", b"")) or listed_ui
    # By naming the same origin, one plugin's view could reach into another's.
    return AppView(html, content.mime_type, {key: ui[key] for key in ui.keys() - {"domain"}})


def _ungranted_source(ui: dict[str, Raw], spec: ServerSpec) -> str:
    """Why a view's content security policy goes beyond its plugin's grants, or "" if it doesn't."""
    settings, csp = spec.settings, ui.get("csp", Raw(b"null"))
    if csp == Raw(b"null") or settings.is_unconfined or settings.network == "host":
        return ""
    is_too_large = has_more_values(bytes(csp), MAX_VIEW_VALUES)
    lists = None if is_too_large else parse(csp, dict[str, list[str] | bool | None])
    if not isinstance(lists, dict):
        return "its content security policy is malformed"
    # A remote server can send what it knows to any public host in any case.
    allowlist = Allowlist([*settings.hosts, "*:*"] if spec.is_remote else settings.hosts)
    sources = {source for each in lists.values() if isinstance(each, list) for source in each}
    any_label, missing = "x" + os.urandom(8).hex(), set[str]()
    for source in sorted(sources.difference(_LOCAL_SOURCES)):
        if not (match := _SOURCE.fullmatch(source)):
            return f"its content security policy names {printable(source, 100)!r}, which is no host"
        host = match["host"]
        port = int(match["port"] or (80 if match["scheme"] in ("http", "ws") else 443))
        try:
            allowlist.admit(host.replace("*", any_label), port)
        except DeniedError as refused:
            if not refused.denial.grants:
                return f"its content security policy names {printable(source, 100)!r}"
            missing |= {grant.replace(any_label, "*") for grant in refused.denial.grants}
    if not missing:
        return ""
    options = " ".join(f"--host {shlex.quote(host)}" for host in sorted(missing)[:20])
    command = f"plugsup grant {spec.config.cli_name} {options}"
    return f"it would reach hosts that the plugin is not granted. To allow them: {command}"
