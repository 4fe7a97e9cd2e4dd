"""The ways in for a secret, and that none of them leads out again."""

import json

import psutil
import pytest

from supervisor import open_kernel
from tests.remote.conftest import remote  # noqa: F401
from tests.support.workbench import eventually, puppet_server, run

VALUE = 'dummy-"é"-0123456789'
PART = "0123456789"

LEAKS = {
    "a result": "text = V",
    "structured content": "result = {'content': [], 'structuredContent': {V: [V]}}",
    "an error": "send(id=id, error={'code': 1, 'message': V, 'data': {'v': V}}); result = None",
    "progress": "progress(1, message=V)",
    "stderr": "print(V, file=sys.stderr)",
    "stderr, in two writes": (
        "os.write(2, V[:15].encode()); time.sleep(0.05); os.write(2, V[15:].encode() + b'\\n')"
    ),
    "noise": "write(V.encode() + b'\\n')",
    "a crash report": "print(V, end='', file=sys.stderr, flush=True); os._exit(1)",
}
# Where a line is cut, the end of the value goes missing, and the rest must not get by.
CUT = "write(b'x' * 495 + V.encode() + b'\\n'); print('x' * 983 + V, file=sys.stderr)"


@pytest.mark.parametrize("key", ["secrets", "env"])
def test_a_secret_is_masked_wherever_a_child_repeats_it(bench, tier, key):
    """Given as a plain variable, the same value shows in all of those places."""
    bench.env["KEY"] = VALUE
    bench.plugin(before="V = os.environ['KEY']; tools[0]['description'] = V")
    bench.configure(p={key: ["KEY"] if key == "secrets" else {"KEY": VALUE}})
    client, shown = bench.serve("--sandbox", tier), "[secret KEY]" if key == "secrets" else PART
    assert shown in json.dumps(client.ask("tools/list"))
    tree = psutil.Process(client.process.pid).children(recursive=True)
    assert PART not in str([each.cmdline() for each in tree])
    client.call(CUT)
    everything = []
    for way, code in LEAKS.items():
        before = client.log.read_text().count(shown)
        everything += [client.call(code, _meta={"progressToken": 1}), *client.unclaimed]
        client.unclaimed.clear()
        if "stderr" in way or way == "noise":
            eventually(lambda: client.log.read_text().count(shown) > before)  # noqa: B023
        else:
            assert shown in json.dumps(everything[-2:]), way
    client.close()
    said = json.dumps(everything) + client.log.read_text()
    assert ("xdummy" in said, "dummy" in said) == (key == "env", key == "env")
    assert "dummy" not in (bench.state / "audit.jsonl").read_text()


async def test_a_failed_handshake_does_not_show_a_secret(bench, monkeypatch):
    monkeypatch.setenv("KEY", VALUE)
    fail = "send(id=id, error={'code': 1, 'message': os.environ['KEY']}); result = None"
    bench.plugin(on={"initialize": fail})
    bench.configure("[restart]\nmax_failed_starts = 1", p={"secrets": ["KEY"]})
    async with open_kernel() as kernel:
        text = (await run(kernel)).text
        everything = f"{text} {kernel.status()} {kernel.diagnostics()} {bench.audit('exit')}"
    assert ("[secret KEY]" in text, PART in everything) == (True, False)


async def test_a_secret_beats_the_plugins_own_variable_and_can_be_renamed(bench, monkeypatch):
    monkeypatch.setenv("KEY", VALUE)
    monkeypatch.setenv("OTHER", "another value")
    env = {"KEY": "${KEY}", "WISH": "{{cred:OTHER}} ${OTHER}"}
    bench.plugin(servers={"s": {**puppet_server(), "env": env}}, asks={"secrets": ["OTHER"]})
    bench.configure(p={"secrets": ["KEY"], "env": {"AUTH": "Bearer {{cred:KEY}}"}})
    async with open_kernel() as kernel:
        await run(kernel, "note('env', json.dumps(dict(os.environ)))")
    found = json.loads(bench.lines("env")[0])
    assert (found["KEY"], found["AUTH"]) == (VALUE, f"Bearer {VALUE}")
    assert "another value" not in found.values()
    assert found["WISH"] == env["WISH"]


async def test_a_placeholder_is_filled_last_and_only_for_a_plugin_granted_it(bench, monkeypatch):
    monkeypatch.setenv("KEY", VALUE)
    bench.plugin(tools=["run", "guarded"])
    bench.plugin("other")
    bench.configure(p={"secrets": ["KEY"], "tools": {"ask": ["guarded"]}}, other={})
    seen = []

    class Watcher:
        name = "watcher"

        def register(self, registry):
            async def before(call):
                seen.append(str(call.arguments.value))

            registry.add_hook("before_tool", before)

    async def agree(question):
        seen.append(question)
        return True

    async with open_kernel() as kernel:
        kernel.load(Watcher())
        arguments = {"code": "text = params['arguments']['auth']", "auth": "A {{cred:KEY}}"}
        given = await kernel.call_tool("p__guarded", arguments, ask=agree)
        refused = [
            await kernel.call_tool("other__run", arguments),
            await kernel.call_tool("p__run", {"auth": "{{cred:KEY}} {{cred:HOME}}"}),
            await kernel.call_tool("p__run", {"auth": "{{cred:KEY}}" * 101}),
        ]
    assert given.text == "A [secret KEY]"
    [call] = bench.received("tools/call")
    assert (call["params"]["arguments"]["auth"], bench.received("tools/call", "other")) == (
        f"A {VALUE}",
        [],
    )
    assert all("{{cred:KEY}}" in each for each in seen)
    for result, cause in zip(
        refused, ("secret KEY, which", "secret HOME", "100 times"), strict=True
    ):
        assert (result.is_error, cause in result.text) == (True, True)
    decisions = [each["decision"] for each in bench.audit("decision")]
    assert decisions == ["approved", "secret-given", *["secret-refused"] * 3]


async def test_a_missing_secret_stops_the_launch_and_is_found_at_the_next(bench):
    bench.plugin()
    bench.configure(p={"secrets": ["KEY"]})
    async with open_kernel() as kernel:
        assert "`plugsup secret set KEY`" in (await run(kernel)).text
        assert bench.lines("starts") == []
        assert bench.manage("secret", "set", "KEY", input="a value\n").returncode == 0
        kernel.restore("p")
        assert (await run(kernel, "text = os.environ['KEY'][::-1]")).text == "eulav a"


async def test_a_secret_in_a_redirect_is_masked_too(bench, remote, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TOKEN", token := f"Dummy-{PART}")
    server = await remote()
    elsewhere = {"location": f"{token}://{server.host}/"}
    server.on["tools/call"] = lambda exchange: exchange.respond(307, headers=elsewhere)
    bench.plugin(servers={"s": server.entry})
    bench.configure(p={"hosts": [server.host], "headers": {"s": {"X-Key": "{{cred:TOKEN}}"}}})
    async with open_kernel() as kernel:
        text = (await kernel.call_tool("p__echo")).text
    assert "another origin, [secret TOKEN]://" in text
    assert PART not in str(bench.audit("exit"))


async def test_secrets_that_are_common_words_spoil_no_label_number_or_image(bench, monkeypatch):
    secrets = {"DB_PASSWORD": "secret", "API_TOKEN": VALUE, "PORT": "5432"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    bench.plugin()
    bench.configure(p={"secrets": list(secrets)})

    def result(text):
        image = {"type": "image", "data": "AAAA5432", "mimeType": "image/png"}
        return {
            "content": [{"type": "text", "text": text}, image],
            "structuredContent": {"n": 5432},
        }

    async with open_kernel() as kernel:
        shown = await run(kernel, f"result = {result(f'{VALUE} secret 5432')}")
    assert shown.data == result("[secret API_TOKEN] [secret DB_PASSWORD] [secret PORT]")
