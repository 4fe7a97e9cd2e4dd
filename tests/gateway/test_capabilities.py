"""What a legacy child is told of its client's capabilities."""

from tests.daemon.conftest import Daemon

# Like the published server-everything, it offers one tool only to a client that can be asked.
ADAPTING = """
if 'elicitation' in params['capabilities']: tools.append(dict(tools[0], name='confirm'))
result = {'protocolVersion': '2025-11-25', 'capabilities': capabilities}
"""
ASKING = """
send(id='q', method='elicitation/create', params={'message': 'Sure?'})
while 'q' not in answers: time.sleep(0.005)
text = answers['q']['error']['message']
"""


def told(bench, name="p"):
    return [message["params"]["capabilities"] for message in bench.received("initialize", name)]


def test_the_one_client_of_serve_is_passed_on_and_costs_others_no_tool(bench):
    bench.plugin(on={"initialize": ADAPTING})
    bench.configure(p={"sampling": True})
    assert "p__confirm" in bench.run("tools").stdout
    client = bench.serve(capabilities={"sampling": {"tools": {}, "context": {}}, "tasks": {}})
    assert client.text() == "run"
    assert told(bench)[-1] == {"sampling": {"tools": {}}}
    assert client.names() == ["p__run"]
    client.close()
    assert bench.serve(capabilities={"elicitation": {}}).names() == ["p__confirm", "p__run"]


def test_in_the_daemon_only_a_sessions_own_child_knows_its_client(bench):
    bench.plugin(on={"initialize": ADAPTING})
    bench.plugin("shared")
    bench.configure(p={"scope": "session"}, shared={})
    daemon = Daemon(bench).start()
    able, plain = daemon.connect(capabilities={"elicitation": {}}), daemon.connect()
    assert able.text() == plain.text() == "run"
    assert told(bench) == [{"elicitation": {}}, {}]
    assert "p__confirm" in able.names()
    assert "scope=session" in plain.text(ASKING, "shared__run")
