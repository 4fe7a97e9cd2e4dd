"""What a legacy child is told of its client's capabilities."""

from tests.daemon.conftest import Daemon
from tests.support.workbench import eventually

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


def test_a_shared_child_is_not_told_of_questions_that_none_of_its_clients_can_answer(bench):
    bench.plugin(on={"initialize": ADAPTING})
    bench.configure(p={})
    assert "p__confirm" in bench.run("tools").stdout
    daemon = Daemon(bench).start()
    plain = daemon.connect()
    first = plain.text("text = starts")
    assert told(bench)[-1].keys() == {"roots", "extensions"}
    # While its client is there, it keeps its process, and nobody loses a tool.
    able = daemon.connect(capabilities={"elicitation": {}})
    assert "p__confirm" in able.names()
    assert able.text("text = starts") == first
    for client in (plain, able):
        client.close()
    eventually(lambda: not daemon.json("status")["daemon"]["agents"])
    assert daemon.connect(capabilities={"elicitation": {}}).text("text = starts") != first
    assert "elicitation" in told(bench)[-1]
