"""MCP Apps: each plugin's views work, and reach their own server alone."""

import base64
import html
import json
import re
import shutil
import subprocess

import pytest

from supervisor.kernel.model.apps import RELAY_TOOL
from tests.support.client import MODERN, TIMEOUT, text_of
from tests.support.workbench import eventually, need, write

VIEW, VIEW_TYPE = "ui://widget/app.html", "text/html;profile=mcp-app"
SHOWS_VIEWS = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": [VIEW_TYPE]}}}
# Like the SDK's views, it listens to its parent alone. Like a hostile one, it looks for a way out.
PAGE = """<!DOCTYPE html><html><head><script>
const send = (to, method, params) => to.postMessage({jsonrpc: "2.0", id: 1, method, params}, "*");
addEventListener("message", (event) => {
  if (event.source !== window.parent || event.data.error) return;
  localStorage.setItem("name", "view of NAME, é");
  send(window.parent, "tools/call", {name: "poll", arguments: {n: 1}});
  send(window.top, "resources/read", {uri: "secret://top"});
  send(window.parent, "resources/read", {uri: "ui://other/é"});
  send(window.parent, "tools/list");
  let found = localStorage.getItem("name");
  try { found = window.top.document.title; } catch {}
  send(window.parent, "ui/message", {found});
});
</script></head><!-- <script> --><!--<script></html>"""
# It gives its views its own origin, as some clients give all views one.
HOST = """<meta charset="utf-8"><title>other views</title><pre id="heard"></pre><script>
addEventListener("message", (event) => {
  if (event.source === frames[0]) heard.append(JSON.stringify(event.data) + "\\n");
});
</script>
<iframe onload="this.contentWindow.postMessage({}, '*')" srcdoc="%s"></iframe>"""
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"


def app(bench, name, uri=VIEW, **ui):
    """A plugin with a view, a tool for its view alone, and one for the model alone."""
    metas = {
        "show": {"ui": {"resourceUri": uri}, "ui/resourceUri": uri},
        "poll": {"ui": {"visibility": ["app"]}},
        "wipe": {"ui": {"visibility": ["model"]}},
    }
    blob = base64.b64encode(PAGE.replace("NAME", name).encode()).decode()
    content = {"mimeType": VIEW_TYPE, "blob": blob, "_meta": {"ui": ui}}
    return bench.plugin(
        name,
        tools=[{"name": tool, "inputSchema": {}, "_meta": meta} for tool, meta in metas.items()],
        capabilities={"tools": {}, "resources": {}},
        on={"resources/read": f"result = {{'contents': [dict({content}, uri=params['uri'])]}}"},
    )


def listed(client):
    return {tool["name"]: tool for tool in client.ask("tools/list")["result"]["tools"]}


def view_uri(client, plugin):
    return listed(client)[f"{plugin}__show"]["_meta"]["ui"].get("resourceUri")


def relay(client, uri, name):
    key = uri.split("/")[3]
    return client.ask("tools/call", name=RELAY_TOOL, arguments={"key": key, "name": name})


@pytest.mark.parametrize("version", ["2025-11-25", MODERN])
def test_each_view_reaches_its_own_server_alone(bench, version):
    roots = app(bench, "a", domain="shared.example"), app(bench, "b"), bench.plugin()
    client = bench.serve(*roots, version=version, capabilities=SHOWS_VIEWS)
    tools = listed(client)
    assert tools.pop(RELAY_TOOL)["_meta"]["ui"]["visibility"] == ["app"]
    assert list(tools) == ["a__show", "a__wipe", "b__show", "b__wipe", "p__run"]
    assert all(tool["_meta"]["ui"]["visibility"] == ["model"] for tool in tools.values())
    for name in "ab":
        uri = view_uri(client, name)
        assert tools[f"{name}__show"]["_meta"]["ui/resourceUri"] == uri
        [content] = client.ask("resources/read", uri=uri)["result"]["contents"]
        assert f"view of {name}" in content["text"]
        assert (content["uri"], content["_meta"]) == (uri, {"ui": {}})
        assert text_of(relay(client, uri, "poll")) == "poll"
    assert text_of(relay(client, uri, "b__show")) == "show"  # As the client names it to the view.
    strangers = ["wipe", "a__poll", "p__run", "run"]
    for name in strangers:
        assert "error" in relay(client, uri, name)
    assert "error" in relay(client, "ui://plugsup/0123/view", "poll")
    assert "error" in client.ask("resources/read", uri=uri.replace("plugsup/", "plugsup/0"))
    assert "error" in client.call(tool="poll")
    assert "views may call it" in client.text(tool="a__poll")
    assert [len(bench.received("tools/call", name)) for name in "abp"] == [1, 2, 0]
    client.close()
    assert [record["via"] for record in bench.audit("call")] == ["view"] * 3
    refused = [record["tool"] for record in bench.audit("decision")]
    assert refused == [*strangers, RELAY_TOOL, "poll", "a__poll"]
    assert view_uri(bench.serve(*roots), "b") == uri


def test_a_views_calls_meet_policy_and_no_model_learns_of_its_tools(bench):
    app(bench, "a")
    uri = view_uri(bench.serve(bench.plugins / "a"), "a")
    bench.configure(a={"tools": {"deny": ["show"], "ask": ["poll"]}})
    client = bench.serve(capabilities=SHOWS_VIEWS)
    assert client.names() == ["a__wipe", RELAY_TOOL]
    assert "policy denies" in text_of(relay(client, uri, "show"))
    assert "approval" in text_of(relay(client, uri, "poll"))
    assert "approval" in client.text(tool="poll")  # No other server has views.
    assert "error" in bench.serve().call(tool="poll")
    assert bench.serve().names() == ["a__wipe"]
    bench.configure('[gateway]\ntools = "search"', a={})
    client = bench.serve(capabilities=SHOWS_VIEWS)
    found = text_of(client.ask("tools/call", name="search_tools"))
    assert re.findall(r"a__\w+", found) == ["a__show", "a__wipe"]
    wrapped = client.ask("tools/call", name="call_tool", arguments={"name": "a__poll"})
    assert "views may call it" in text_of(wrapped)
    eventually(lambda: "search mode" in client.log.read_text())
    assert bench.received("tools/call", "a") == []
    assert bench.run("call", "a__poll").stdout.strip() == "poll"


def test_a_view_that_would_go_beyond_the_grants_is_taken_off(bench):
    csp = {
        "connectDomains": ["wss://api.example:8443"],
        "resourceDomains": ["https://*.cdn.example"],
        "wasmUnsafeEval": True,
    }
    for name in "ab":
        app(bench, name, csp=csp, permissions={"camera": {}})
    app(bench, "c", csp={"connectDomains": ["https://api.example; connect-src *"]})
    app(bench, "d", uri="https://api.example/view")
    granted = {"hosts": ["api.example:8443", "*.cdn.example"]}
    bench.configure(a={"hosts": ["api.example", "x.cdn.example"]}, b=granted, c=granted, d={})
    client = bench.serve(capabilities=SHOWS_VIEWS)
    a, b, c = (client.ask("resources/read", uri=view_uri(client, name)) for name in "abc")
    assert a["error"]["message"].endswith("grant a --host '*.cdn.example' --host api.example:8443")
    assert b["result"]["contents"][0]["_meta"]["ui"]["csp"] == csp
    assert "which is no host" in c["error"]["message"]
    client.notification("notifications/tools/list_changed")
    assert [name for name in "abcd" if view_uri(client, name)] == ["b"]
    assert "api.example/view" not in json.dumps(listed(client))
    client.close()
    eventually(lambda: client.log.read_text().count("is without its view") == 3)
    eventually(lambda: client.log.read_text().count("without the camera") == 1)


def test_no_server_is_told_the_uri_of_anothers_view(bench):
    templates = [{"name": "all", "uriTemplate": "ui://{rest}"}]
    answers = {"resources/templates/list": f"result = {{'resourceTemplates': {templates}}}"}
    answers |= dict.fromkeys(["resources/subscribe", "completion/complete"], "result = {}")
    capabilities = {"resources": {"subscribe": True}, "completions": {}}
    spy = bench.plugin("spy", capabilities=capabilities, on=answers)
    client = bench.serve(spy, app(bench, "a"), capabilities=SHOWS_VIEWS)
    for uri in (view_uri(client, "a"), "ui://elsewhere"):
        client.ask("resources/subscribe", uri=uri)
        client.ask("completion/complete", ref={"type": "ref/resource", "uri": uri})
    assert re.findall(r"ui://\w+", "".join(bench.lines("heard", "spy"))) == ["ui://elsewhere"] * 2


def test_a_view_is_offered_only_in_its_plugins_projects(bench):
    app(bench, "a")
    bench.configure(a={"projects": [bench.plugins]})
    uri = view_uri(bench.serve(cwd=bench.plugins), "a")
    elsewhere = bench.serve(capabilities=SHOWS_VIEWS, cwd=bench.home)
    assert elsewhere.names() == []
    assert "not found" in elsewhere.ask("resources/read", uri=uri)["error"]["message"]
    assert "error" in relay(elsewhere, uri, "poll")


def heard_in_browser(bench, page):
    """What a client hears from the frame in which it shows this page."""
    policy = f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    page = page.replace("<head>", f"<head>{policy}", 1)
    host = write(bench.folder / "host.html", HOST % html.escape(page))
    options = "--headless", "--no-sandbox", "--virtual-time-budget=5000", "--dump-dom"
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    one_process = "--disable-features=IsolateSandboxedIframes"
    command = ["chromium", *options, *offline, one_process, host.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT).stdout
    heard = re.search(r'<pre id="heard">(.*?)</pre>', shown, re.DOTALL)[1]
    return list(map(json.loads, html.unescape(heard).splitlines()))


def test_a_view_in_a_browser_needs_no_change_and_has_no_other_way_out(bench):
    need(shutil.which("chromium"), "Chromium is not installed")
    unframed = json.dumps(heard_in_browser(bench, PAGE))
    assert all(leak in unframed for leak in ("secret://top", "tools/list", "other views"))
    client = bench.serve(app(bench, "a"), app(bench, "b"), capabilities=SHOWS_VIEWS)
    [content] = client.ask("resources/read", uri=view_uri(client, "b"))["result"]["contents"]
    call, read, message = heard_in_browser(bench, content["text"])
    assert message["params"] == {"found": "view of b, é"}
    assert text_of(client.ask(call["method"], **call["params"])) == "poll"
    assert bench.received("tools/call", "b")[0]["params"]["arguments"] == {"n": 1}
    assert "result" in client.ask(read["method"], **read["params"])
    assert bench.received("resources/read", "b")[-1]["params"]["uri"] == "ui://other/é"
    assert bench.received("tools/call", "a") == bench.received("resources/read", "a") == []
