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
from tests.support.workbench import need, write

VIEW, VIEW_TYPE = "ui://widget/app.html", "text/html;profile=mcp-app"
SHOWS_VIEWS = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": [VIEW_TYPE]}}}
# Like the SDK's views, it listens to its parent alone.
PAGE = """<!-- NAME --><!DOCTYPE html><html><head><script>
addEventListener("message", (event) => {
  if (event.source !== window.parent) return;
  window.parent.postMessage({method: "tools/call", params: {name: "poll", arguments: {n: 1}}}, "*");
  window.parent.postMessage({method: "resources/read", params: {uri: "ui://other/é"}}, "*");
  window.parent.postMessage({method: document.compatMode}, "*");
});
</script></head></html>"""
HOST = """<body><pre id="heard"></pre><script>
addEventListener("message", (event) => heard.append(JSON.stringify(event.data) + "\\n"));
</script>
<iframe sandbox="allow-scripts" onload="this.contentWindow.postMessage({}, '*')" srcdoc="%s">
</iframe>"""


def app(bench, name, uri=VIEW, **ui):
    """A plugin with a view, a tool for its view alone, and one for the model alone."""
    metas = {
        "show": {"ui": {"resourceUri": uri}, "ui/resourceUri": uri},
        "poll": {"ui": {"visibility": ["app"]}},
        "wipe": {"ui": {"visibility": ["model"]}},
    }
    blob = base64.b64encode(PAGE.replace("NAME", f"view of {name}").encode()).decode()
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
        assert content["text"].startswith(f"<!-- view of {name} -->")
        assert (content["uri"], content["_meta"]) == (uri, {"ui": {}})
        assert text_of(relay(client, uri, "poll")) == "poll"
    for name in ("wipe", "a__poll", "p__run", "run"):
        assert "error" in relay(client, uri, name)
    assert "error" in relay(client, "ui://plugsup/0123/view", "poll")
    assert "error" in client.ask("resources/read", uri=uri.replace("plugsup/", "plugsup/0"))
    assert "error" in client.call(tool="poll")
    assert "views may call it" in client.text(tool="a__poll")
    assert [len(bench.received("tools/call", name)) for name in "abp"] == [1, 1, 0]
    client.close()
    assert [record["via"] for record in bench.audit("call")] == ["view", "view"]
    assert view_uri(bench.serve(*roots), "b") == uri


def test_a_views_calls_meet_policy_and_no_model_learns_of_its_tools(bench):
    app(bench, "a")
    bench.configure(a={"tools": {"deny": ["show"], "ask": ["poll"]}})
    client = bench.serve(capabilities=SHOWS_VIEWS)
    assert client.names() == ["a__wipe", RELAY_TOOL]
    assert "policy denies" in client.text(tool="show")
    assert "approval" in client.text(tool="poll")
    assert bench.serve().names() == ["a__wipe"]
    bench.configure('[gateway]\ntools = "search"', a={})
    client = bench.serve(capabilities=SHOWS_VIEWS)
    found = text_of(client.ask("tools/call", name="search_tools"))
    assert re.findall(r"a__\w+", found) == ["a__show", "a__wipe"]
    wrapped = client.ask("tools/call", name="call_tool", arguments={"name": "a__poll"})
    assert "views may call it" in text_of(wrapped)
    assert bench.received("tools/call", "a") == []
    assert bench.run("call", "a__poll").stdout.strip() == "poll"


def test_a_view_that_would_go_beyond_the_grants_is_taken_off(bench):
    csp = {
        "connectDomains": ["wss://api.example:8443"],
        "resourceDomains": ["https://*.cdn.example"],
    }
    for name in "ab":
        app(bench, name, csp=csp)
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
    assert client.log.read_text().count("is without its view") == 3


def test_a_view_in_a_browser_needs_no_change(bench):
    need(shutil.which("chromium"), "Chromium is not installed")
    client = bench.serve(app(bench, "a"), app(bench, "b"), capabilities=SHOWS_VIEWS)
    [content] = client.ask("resources/read", uri=view_uri(client, "b"))["result"]["contents"]
    page = write(bench.folder / "host.html", HOST % html.escape(content["text"]))
    options = "--headless", "--no-sandbox", "--virtual-time-budget=5000", "--dump-dom"
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    one_process = "--disable-features=IsolateSandboxedIframes"
    command = ["chromium", *options, *offline, one_process, page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT).stdout
    heard = re.search(r'<pre id="heard">(.*?)</pre>', shown, re.DOTALL)[1]
    call, read, mode = map(json.loads, html.unescape(heard).splitlines())
    assert mode == {"method": "CSS1Compat"}
    assert text_of(client.ask(call["method"], **call["params"])) == "poll"
    assert bench.received("tools/call", "b")[0]["params"]["arguments"] == {"n": 1}
    assert "result" in client.ask(read["method"], **read["params"])
    assert bench.received("resources/read", "b")[-1]["params"]["uri"] == "ui://other/é"
    assert bench.received("tools/call", "a") == bench.received("resources/read", "a") == []
