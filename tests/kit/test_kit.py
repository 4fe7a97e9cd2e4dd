"""The kit in a real process, with the test as its host."""

import ast
import itertools
import json
import re
import subprocess
import sys

import pytest

from tests.support.client import TIMEOUT, Client, text_of
from tests.support.workbench import PROJECT

KIT = PROJECT / "supervisor/kit"
SCRIPT = """
import os, subprocess, sys, threading
from plugsup import Cancelled, Extension, Refused

print("early")
ext = Extension(options={"extra": {"type": "boolean", "default": False}})

@ext.setup
def setup(options):
    if options["extra"]:
        ext.tool("Extra.", name="extra", self_gated=True, parallel=True)(lambda run: "extra")

@ext.begin_run
def begin(run):
    exec(run.info.get("code", ""))

@ext.on("before_tool", tools=["a*"])
@ext.on("run_observer")
def point(run, event):
    names = {**globals(), "run": run, "answer": None}
    exec(event["code"], names)
    return names["answer"]

@ext.tool("Runs code.", {"code": {"type": "string"}}, bookkeeping=True)
def do(run, code):
    return point(run, {"code": "answer = 'done'\\n" + code})

ROW = {"type": "object", "properties": {"k": {"enum": ["a", "b"]}}, "required": ["k"]}

@ext.tool("Checks.", {
    "n": {"type": "integer", "minimum": 1, "maximum": 9},
    "rows": {"type": "array", "items": ROW, "maxItems": 2, "default": []},
    "async": {"type": ["string", "boolean"], "minLength": 2},
}, title="Typed")
def typed(run, n, *, rows, **rest):
    return repr((n, rows, rest))

ext.serve()
"""


class FakeHost(Client):
    """Runs an extension's script in a process, and speaks the host's side of the protocol to it."""

    def __init__(self, folder, script=SCRIPT):
        log, pipe = folder / "log", subprocess.PIPE
        with log.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, "-S", "-c", script],
                env={"PYTHONPATH": str(KIT)},
                stdin=pipe,
                stdout=pipe,
                stderr=file,
            )
        super().__init__(process, log, None)
        self._runs = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.__exit__(None, None, None)

    def initialize(self, **options):
        return self.ask("initialize", protocols=[1, 2], powers=[], options=options)

    def open(self, state=None, **info):
        self.run = f"r{next(self._runs)}"
        return self.ask("begin_run", run=self.run, info=info, state=state)

    def start(self, code, **params):
        return self.begin(code, "do", run=self.run, **params)

    def do(self, code, **params):
        return text_of(self.reply(self.start(code, **params)))

    def answer(self, request, **reply):
        self.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode() + b"\n")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with FakeHost(tmp_path_factory.mktemp("kit")) as host:
        assert host.initialize(extra=True)["result"] == {"protocol": 1}
        yield host


@pytest.fixture
def host(shared):
    shared.open()
    shared.unclaimed.clear()
    return shared


def test_it_is_python_3_9_and_imports_nothing_heavy(host):
    ast.parse((KIT / "plugsup.py").read_text(), feature_version=(3, 9))
    loaded = host.do("answer = ' '.join(sys.modules)").split()
    assert not {"typing", "inspect", "dataclasses", "asyncio", "logging"}.intersection(loaded)


def test_options_are_checked_by_name_and_decide_the_tools(tmp_path):
    with FakeHost(tmp_path) as host:
        assert host.initialize(extra=1)["error"]["message"] == "options.extra must be true or false"
        assert "options.extar is unknown" in host.initialize(extar=True)["error"]["message"]
        assert "protocol 1" in host.ask("initialize", protocols=[2])["error"]["message"]
        host.initialize()
        assert host.names() == ["do", "typed"]


def test_threads_start_only_for_a_wait_and_none_holds_up_the_exit(tmp_path):
    with FakeHost(tmp_path) as host:
        host.initialize()
        host.open()
        count = "answer = {'deny': threading.active_count()}"
        assert host.ask("before_tool", run=host.run, code=count)["result"] == {"deny": 1}
        for _ in range(5):
            host.do("with run.blocking(): pass")
        assert host.ask("before_tool", run=host.run, code=count)["result"] == {"deny": 2}
        host.start("run.ask('tools/wait')")
        host.notification("tools/wait")
        assert host.close() == 0


def test_a_run_gets_the_declared_interest_unless_it_is_changed_or_declined(host):
    changed = "run.tools.remove('extra'); run.wants['before_tool']['exclude'] = ['ab']"
    assert host.open(code=f"{changed}; del run.wants['run_observer']")["result"] == {
        "wants": {"before_tool": {"tools": ["a*"], "exclude": ["ab"]}},
        "tools": ["do", "typed"],
        "self_gated": [],
        "bookkeeping": ["do"],
        "parallel": [],
    }
    assert host.ask("tools/call", run=host.run, name="extra")["result"]["isError"]
    assert host.open(code="run.decline()")["result"] == {"decline": True}
    usual = host.open()["result"]
    assert usual["wants"] == {"run_observer": {}, "before_tool": {"tools": ["a*"]}}
    assert (usual["self_gated"], usual["parallel"]) == (["extra"], ["extra"])
    host.notify("end_run", run=host.run)
    assert host.do("") == "that run has ended"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"n": 2.0, "rows": None, "async": True}, "(2, [], {'async': True})"),
        ({}, "arguments.n is missing"),
        ({"n": None}, "arguments.n must be a whole number"),
        ({"n": True}, "arguments.n must be a whole number"),
        ({"n": 0}, "arguments.n must be at least 1"),
        ({"n": 1, "m": 1}, "arguments.m is unknown; known are: n, rows, async"),
        ({"n": 1, "async": 1}, "arguments.async must be a string or true or false"),
        ({"n": 1, "async": "x"}, "arguments.async must have at least 2 characters"),
        ({"n": 1, "rows": [{}] * 3}, "arguments.rows must have at most 2 items"),
        ({"n": 1, "rows": [{"k": "a"}, {}]}, "arguments.rows[1].k is missing"),
        ({"n": 1, "rows": [{"k": []}]}, 'arguments.rows[0].k must be one of "a", "b"'),
        ([1], "arguments must be an object"),
    ],
)
def test_arguments_are_checked(host, arguments, text):
    reply = host.ask("tools/call", run=host.run, name="typed", arguments=arguments)
    assert text_of(reply) == text
    assert reply["result"].get("isError", False) == text.startswith("arguments")


def test_a_tool_is_defined_by_its_function(host):
    typed = host.ask("tools/list")["result"]["tools"][1]
    assert (typed["title"], typed["inputSchema"]["required"]) == ("Typed", ["n"])
    assert host.do("answer = run.call + run.meta['k']", call="c1", _meta={"k": "v"}) == "c1v"
    host.do("run.progress('busy')", _meta={"progressToken": 7})
    params = host.notification("notifications/progress")["params"]
    assert params == {"progressToken": 7, "progress": 1, "message": "busy"}


def test_state_is_handed_over_when_it_changed_and_before_the_reply(host):
    host.open(state={"n": [1]})
    assert host.do("answer = str(run.state)") == "{'n': [1]}"
    assert host.unclaimed == []
    host.do("run.state['n'].append(2); 1 / 0")
    assert host.unclaimed.pop()["params"] == {"run": host.run, "state": {"n": [1, 2]}}
    host.notify("run_observer", run=host.run, code="run.state = 3")
    assert host.notification("state")["params"]["state"] == 3
    for bad in ("{1}", "float('nan')", "'x' * 300_000"):
        assert "was put back" in host.do(f"run.state = {bad}")
    assert (host.do("answer = str(run.state)"), host.unclaimed) == ("3", [])


def test_an_exception_is_an_answer_and_stray_output_is_logged(host):
    assert host.do("1 / 0") == "ZeroDivisionError: division by zero"
    assert host.do("raise Refused('no thanks')") == "no thanks"
    assert "a tool returns a text" in host.do("answer = 3")
    assert host.do("answer = 'é\\ud800'") == "é?"
    for code in ("1 / 0", "answer = {'deny': {1}}"):
        assert host.ask("before_tool", run=host.run, code=code)["error"]["code"] == -32603
    assert host.ask("after_tool", run=host.run)["error"]["code"] == -32601
    host.notify("unheard_of")
    host.do("print('printed'); subprocess.run('cat; echo echoed', shell=True)")
    log = host.log.read_text()
    assert all(word in log for word in ("early", "printed", "echoed", "ZeroDivisionError"))
    assert "no thanks" not in log


def test_others_run_while_a_handler_waits_for_the_host(host):
    code = "run.state['s'] = 1; answer = run.ask('x/{}', a=1)['v'] + run.call"
    first, second = (host.start(code.format(n), call=f"c{n}") for n in (1, 2))
    one, two = host.notification("x/1"), host.notification("x/2")
    assert one["params"] == {"a": 1, "run": host.run}
    assert host.unclaimed.pop()["method"] == "state"
    assert host.do("") == "done"
    host.answer(two, error={"code": 1, "message": "not granted"})
    assert text_of(host.reply(second)) == "not granted"
    host.answer(one, result={"v": "got "})
    assert text_of(host.reply(first)) == "got c1"


@pytest.mark.parametrize("block", ["with run.blocking():", "if True:"])
def test_only_a_blocking_block_lets_others_in(host, block):
    seconds = TIMEOUT if "blocking" in block else 0.05
    host.do("ext.flag = threading.Event()")
    waiting = host.start(f"{block} answer = str(ext.flag.wait({seconds}))")
    host.do("ext.flag.set()")
    assert text_of(host.reply(waiting)) == str("blocking" in block)


def test_a_thread_of_the_author_may_ask_during_a_blocking_block(host):
    code = "t = threading.Thread(target=run.ask, args=['x/y'])\n"
    call = host.start(code + "with run.blocking(): t.start(); t.join()")
    host.answer(host.notification("x/y"), result=None)
    assert text_of(host.reply(call)) == "done"


def test_a_cancelled_call_withdraws_its_request_and_may_clean_up(host):
    call = host.start("try: run.ask('x/slow')\nexcept Cancelled: run.ask('x/tidy'); raise")
    slow = host.notification("x/slow")
    host.notify("notifications/cancelled", requestId=call)
    assert host.notification("notifications/cancelled")["params"] == {"requestId": slow["id"]}
    host.answer(host.notification("x/tidy"), result={})
    host.answer(slow, result={})
    assert (host.do(""), host.unclaimed) == ("done", [])


def test_an_exit_ends_the_process_from_any_thread(tmp_path):
    with FakeHost(tmp_path) as host:
        host.initialize()
        host.open()
        host.do("with run.blocking(): pass")
        host.start("sys.exit(3)")
        assert host.process.wait(TIMEOUT) == 3


def test_the_example_in_the_manual_works(tmp_path):
    script = re.search(r"(?s)```python\n(.*?)```", (PROJECT / "docs/kit.md").read_text())[1]
    with FakeHost(tmp_path, script) as host:
        host.initialize(every=2)
        host.open()
        answers = [host.ask("tool_interceptor", run=host.run, is_error=True) for _ in range(2)]
        assert [bool(each["result"]) for each in answers] == [False, True]
        assert text_of(host.ask("tools/call", run=host.run, name="failures")) == "2"


def test_a_number_that_python_refuses_does_not_end_it(host):
    params = {"run": host.run, "code": "answer = {'deny': 'alive'}", "n": "HUGE"}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "before_tool", "params": params})
    line = line.replace('"HUGE"', "9" * 5000)
    with pytest.raises(ValueError, match="4300 digits"):
        json.loads(line)
    host.write(line.encode() + b"\n")
    assert host.reply(1)["result"] == {"deny": "alive"}
