"""What `plugsup connect` remembers of a session in order to resume it. No I/O."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from supervisor.connect import address, default_socket
from supervisor.connect.lines import LARGE_LINE_BYTES, LineSplitter, encode, id_and_method, skim
from supervisor.connect.session import SUBSCRIPTION_ID, ResumableSession
from supervisor.ipc.messages import encode_reply


class BothEnds:
    """Plays the agent and the daemon."""

    def __init__(self):
        self._received = []
        self.session = ResumableSession(lambda line: self._received.append(json.loads(line)))

    def agent(self, **message):
        self.session.from_agent(encode(**message))

    def daemon(self, **message):
        self.session.from_daemon(encode(**message))

    def sent(self):
        lines = []
        while self.session.queue and not self.session.barrier:
            lines.append(json.loads(self.session.queue[0].line))
            self.session.mark_sent()
        return lines

    def received(self):
        received, self._received = self._received, []
        return received

    def exchange(self, method, result=None, **params):
        self.agent(id=1, method=method, params=params)
        self.sent()
        self.daemon(id=1, result=result or {})
        self.received()


@pytest.fixture
def ends():
    return BothEnds()


def test_a_session_is_set_up_again_in_order_and_unseen(ends):
    ends.exchange("initialize", {"capabilities": {"tools": {}}}, protocolVersion="v")
    ends.agent(method="notifications/initialized")
    for level in ("debug", "error"):
        ends.exchange("logging/setLevel", level=level)
    for uri in ("a:", "b:"):
        ends.exchange("resources/subscribe", uri=uri)
    ends.exchange("resources/unsubscribe", uri="a:")
    for _ in range(2):
        ends.session.lose_daemon()
        ends.agent(id=5, method="tools/call", params={})
        (hello,) = ends.sent()
        assert hello["params"] == {"protocolVersion": "v"}
        ends.daemon(id=hello["id"], result={})
        initialized, level = ends.sent()
        assert (initialized["method"], level["params"]) == (
            "notifications/initialized",
            {"level": "error"},
        )
        ends.daemon(id=level["id"], result={})
        subscribe, call = ends.sent()
        assert (subscribe["params"], call["id"]) == ({"uri": "b:"}, 5)
        ends.daemon(id=subscribe["id"], result={})
        ends.daemon(id=5, result={})
        assert [each.get("method") for each in ends.received()] == [
            "notifications/tools/list_changed",
            "notifications/resources/updated",
            None,
        ]


def test_a_listen_is_opened_again_with_one_acknowledgement(ends):
    wanted, tag = {"promptsListChanged": True}, {SUBSCRIPTION_ID: "l"}
    ends.agent(id="l", method="subscriptions/listen", params={"notifications": wanted})
    for expected in ("subscriptions/acknowledged", "prompts/list_changed", "prompts/list_changed"):
        assert [each["id"] for each in ends.sent()] == ["l"]
        ack = {"_meta": tag, "notifications": wanted}
        ends.daemon(method="notifications/subscriptions/acknowledged", params=ack)
        (note,) = ends.received()
        assert (note["method"], note["params"]["_meta"]) == (f"notifications/{expected}", tag)
        ends.session.lose_daemon()
        ends.session.expire(1e18)
    ends.agent(method="notifications/cancelled", params={"requestId": "l"})
    assert [each["method"] for each in ends.sent()] == ["notifications/cancelled"]


def test_only_a_harmless_request_is_sent_again_and_only_once(ends):
    batch = [{"id": 0, "method": "tools/call"}, {"id": "0", "method": "prompts/get"}]
    ends.session.from_agent(json.dumps([*batch, {"id": 2, "method": "tools/list"}]).encode())
    ends.sent()
    ends.session.lose_daemon()
    call, prompt = ends.received()
    assert (call["id"], call["result"]["isError"], prompt["id"]) == (0, True, "0")
    assert "unknown" in prompt["error"]["message"]
    assert [each["id"] for each in ends.sent()] == [2]
    ends.session.lose_daemon()
    assert ([each["id"] for each in ends.received()], ends.sent()) == ([2], [])


def test_a_cancelled_call_is_neither_made_nor_answered(ends):
    for id in (1, 2):
        ends.agent(id=id, method="tools/call")
        if id == 1:
            ends.sent()
        ends.agent(method="notifications/cancelled", params={"requestId": id})
    ends.session.lose_daemon()
    assert {each["method"] for each in ends.sent()} == {"notifications/cancelled"}
    ends.session.expire(math.inf)
    assert ends.received() == []


def test_the_answer_to_one_daemon_never_reaches_the_next(ends):
    ends.daemon(id=1, method="elicitation/create", params={})
    ends.session.lose_daemon()
    ends.daemon(id=1, method="elicitation/create", params={})
    old, withdrawn, new = ends.received()
    assert withdrawn["params"]["requestId"] == old["id"] != new["id"]
    ends.agent(id=old["id"], result={"action": "accept"})
    ends.agent(id=new["id"], result={"action": "decline"})
    assert ends.sent() == [{"jsonrpc": "2.0", "id": 1, "result": {"action": "decline"}}]


@pytest.mark.parametrize("retype", [str, float])
def test_an_answer_counts_though_its_id_has_changed_type(ends, retype):
    ends.daemon(id=7, method="elicitation/create", params={})
    (question,) = ends.received()
    for wrong in (True, "01", "1.0", 1.5, [1]):
        ends.agent(id=wrong, result={"wrong": True})
    ends.agent(id=retype(question["id"]), result={})
    assert ends.sent() == [{"jsonrpc": "2.0", "id": 7, "result": {}}]


@pytest.mark.parametrize(
    "line",
    [b"\xff", b"[]", b"[1]", b"7", b"{}", b'{"id":[],"method":"a"}', b"[" * 5000],
    ids=range(7),
)
def test_nonsense_is_left_for_the_daemon_to_refuse(ends, line):
    ends.session.from_agent(line)
    assert [each.line for each in ends.session.queue] == [line]


@settings(max_examples=30)
@given(st.integers() | st.text(), st.permutations(["jsonrpc", "id", "method", "params"]))
def test_the_id_of_a_large_line_is_never_mistaken(id, order):
    params = {"id": "x" * LARGE_LINE_BYTES, "z": {"method": "ping", "id": 9}}
    members = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
    found = skim(json.dumps({key: members[key] for key in order}).encode() + b"\n")
    assert (found["id"], found["method"]) == (id, "tools/call")
    assert id_and_method(encode_reply(id, params)) == (id, None)


def test_an_endless_line_keeps_only_its_edges():
    lines = LineSplitter()
    lines.limit = 1000
    assert [lines.feed(chunk) for chunk in (b"<", *[b"x" * 999] * 50)] == [[]] * 51
    long, short = lines.feed(b">\nnext\nhalf")
    assert (long[:2], long[-3:], short) == (b"<x", b"x>\n", b"next\n")
    assert 1000 < len(long) < 2000


def test_the_default_socket_is_found_by_the_environment(monkeypatch):
    places = {
        "XDG_RUNTIME_DIR": ("/a", "/a/plugsup/daemon.sock"),
        "PLUGSUP_HOME": ("/b", "/b/daemon.sock"),
        "PLUGSUP_SOCKET": ("/c", "/c"),
    }
    for name in places:
        monkeypatch.delenv(name, raising=False)
    for name, (value, path) in places.items():
        monkeypatch.setenv(name, value)
        assert default_socket() == path


def test_the_system_socket_stands_in_only_for_an_absent_default(monkeypatch, tmp_path):
    own, system = tmp_path / "daemon.sock", tmp_path / "system.sock"
    monkeypatch.delenv("PLUGSUP_SOCKET", raising=False)
    monkeypatch.setenv("PLUGSUP_HOME", str(tmp_path))
    monkeypatch.setattr(address, "SYSTEM_SOCKET", str(system))
    system.touch()
    assert (address.find_socket(None), address.find_socket(str(own))) == (str(system), str(own))
    own.touch()
    assert address.find_socket(None) == str(own)
