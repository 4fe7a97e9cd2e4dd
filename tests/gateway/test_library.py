"""Prompts, resources, completion and subscriptions, for a child and a client of each era."""

import os

import pytest

from tests.support.client import MODERN
from tests.support.workbench import eventually

LEGACY = "2025-11-25"
UPDATED = "notifications/resources/updated"
CAPABILITIES = {
    "tools": {},
    "prompts": {"listChanged": True},
    "resources": {"subscribe": True, "listChanged": True},
    "completions": {},
}
READ = """
if params['uri'].endswith('gone'):
    send(id=id, error={'code': -32602 if era == 'modern' else -32002, 'message': 'no'})
    result = None
else:
    result = {'contents': [{'uri': params['uri'], 'text': DATA[-1]}], 'invented': 1}
"""
LISTEN = """
send(method='notifications/subscriptions/acknowledged', params=params)
result = None
"""


def library(bench, name="p", scheme="notes", era="legacy"):
    template = {"uriTemplate": f"db://{name}/{{id}}", "name": "t"}
    on = {
        "prompts/list": "result = {'prompts': prompts}",
        "prompts/get": "result = {'messages': [], 'description': json.dumps(params['arguments'])}",
        "resources/list": f"result = {{'resources': [{{'uri': '{scheme}://a', 'name': 'a'}}]}}",
        "resources/templates/list": f"result = {{'resourceTemplates': [{template}]}}",
        "resources/read": READ,
        "completion/complete": "result = {'completion': {'values': [json.dumps(params['ref'])]}}",
        "resources/subscribe": "result = {}",
        "resources/unsubscribe": "result = {}",
        "subscriptions/listen": LISTEN,
    }
    before = "prompts = [{'name': 'greet', 'title': None}, {'name': 7}]"
    return bench.plugin(name, era=era, capabilities=CAPABILITIES, on=on, before=before)


@pytest.fixture(
    params=[(v, era) for v in (LEGACY, MODERN) for era in ("legacy", "modern")], ids=str
)
def pairing(request):
    return request.param


def test_each_request_reaches_the_one_server_that_it_belongs_to(bench, pairing):
    version, era = pairing
    roots = library(bench, era=era), library(bench, "q", "mail", era)
    client = bench.serve(*roots, version=version)

    def result(method, **params):
        found = client.ask(method, **params)["result"]
        assert version == LEGACY or found["resultType"] == "complete"
        if method.endswith(("list", "read")):
            assert ("ttlMs" in found, "cacheScope" in found) == (version == MODERN,) * 2
        return found

    def reader(uri):
        return result("resources/read", uri=uri)["contents"][0]["text"]

    assert [reader(uri) for uri in ("mail://a", "db://p/1", "db://q/1", "notes://b")] == [*"qpqp"]
    assert result("resources/read", uri="mail://a")["invented"] == 1
    assert result("prompts/list")["prompts"] == [{"name": "p__greet"}, {"name": "q__greet"}]
    assert len(result("resources/list")["resources"]) == 2
    assert len(result("resources/templates/list")["resourceTemplates"]) == 2
    got = result("prompts/get", name="q__greet", arguments={"who": "ada"})
    assert got["description"] == '{"who": "ada"}'
    assert [each["params"]["name"] for each in bench.received("prompts/get", "q")] == ["greet"]
    ref, argument = {"type": "ref/prompt", "name": "p__greet"}, {"name": "who", "value": ""}
    [value] = result("completion/complete", ref=ref, argument=argument)["completion"]["values"]
    assert value == '{"type": "ref/prompt", "name": "greet"}'
    for uri in ("notes://gone", "nobodys://x"):
        error = client.ask("resources/read", uri=uri)["error"]
        assert (error["code"], error["data"]) == (
            -32602 if version == MODERN else -32002,
            {"uri": uri},
        )
    assert error["message"] == "Resource not found"
    assert "nobodys" not in str(bench.lines("heard") + bench.lines("heard", "q"))
    assert client.ask("prompts/get", name="p__no")["error"]["code"] == -32602


def test_a_subscription_is_restored_after_a_restart_and_ends_with_its_request(bench, pairing):
    version, era = pairing
    client, uri = bench.serve(library(bench, era=era), version=version), "notes://a"

    def subscriptions():
        listens = [
            each["params"]["notifications"] for each in bench.received("subscriptions/listen")
        ]
        return len(bench.received("resources/subscribe")) + listens.count(
            {"resourceSubscriptions": [uri]}
        )

    client.ask("prompts/list")
    if version == LEGACY:
        assert client.ask("resources/subscribe", uri=uri)["result"] == {}
    else:
        wanted = {"resourceSubscriptions": [uri], "promptsListChanged": True}
        listening = client.send("subscriptions/listen", notifications=wanted)
        acknowledged = client.notification("notifications/subscriptions/acknowledged")
        assert acknowledged["params"]["notifications"] == wanted
    update = f"send(method='{UPDATED}', params={{'uri': %r}})"
    client.call(update % "notes://other" + "\n" + update % f"{uri}/part")
    assert client.notification(UPDATED)["params"]["uri"] == f"{uri}/part"
    client.call("prompts.pop(0); send(method='notifications/prompts/list_changed')")
    client.notification("notifications/prompts/list_changed")
    assert client.ask("prompts/list")["result"]["prompts"] == []

    client.call("os._exit(1)")
    assert client.notification(UPDATED)["params"]["uri"] == uri
    assert subscriptions() == 2
    if version == LEGACY:
        client.ask("resources/unsubscribe", uri=uri)
    else:
        client.notify("notifications/cancelled", requestId=listening)
    eventually(
        lambda: bench.received(
            "resources/unsubscribe" if era == "legacy" else "notifications/cancelled"
        )
    )
    client.call(update % uri)
    assert not any(each.get("method") == UPDATED for each in client.unclaimed)


def test_a_uri_that_two_plugins_list_stays_with_the_first_and_a_secret_in_it_is_masked(bench):
    bench.env["KEY"] = value = os.urandom(8).hex()
    library(bench), library(bench, "q")
    bench.configure(p={"secrets": ["KEY"]}, q={})
    client = bench.serve()
    assert len(client.ask("resources/list")["result"]["resources"]) == 1
    assert client.ask("resources/read", uri="notes://a")["result"]["contents"][0]["text"] == "p"
    [content] = client.ask("resources/read", uri=f"db://p/{value}")["result"]["contents"]
    assert content["uri"] == "db://p/[secret KEY]"
    assert [each["method"] for each in bench.audit("request")] == ["resources/read"] * 2
    eventually(lambda: "'notes://a' is another plugin's" in client.log.read_text())
