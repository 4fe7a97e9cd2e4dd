"""Noise, floods, and big or odd replies."""

import json

import pytest
import trio
from msgspec import Raw

from supervisor import Caller, open_kernel
from supervisor.kernel import Call
from supervisor.kernel.client import mcp_client
from tests.support.workbench import puppet_server, run, until

MIB = 2**20


async def test_noise_on_stdout_is_logged_and_skipped(bench):
    noise = r"""write(b'starting\n\n42\n\xff\xfe\n{"jsonrpc":"2.0","id":999,"result":{}}\n')"""
    async with open_kernel(bench.plugin()) as kernel:
        await kernel.list_tools(wait=60)
        with kernel.watch() as events:
            assert (await run(kernel, noise)).text == "run"
        assert [event.message async for event in events] == [
            f"skipped on stdout: {line}" for line in ("starting", "42", "\ufffd\ufffd")
        ]


async def test_megabytes_on_stderr_before_the_handshake_go_to_a_bounded_log(bench):
    root = bench.plugin(before="os.write(2, b'line\\n' * 10**6 + b'x' * 10**6)")
    async with open_kernel(root) as kernel:
        with kernel.watch() as events:
            report = (await run(kernel, "os._exit(1)")).text
        said = [event.message async for event in events if event.kind == "output"]
    assert "exit status 1" in report
    assert len(report) < 2000
    assert any("lines a second" in line for line in said)
    assert len(said) <= 512


@pytest.mark.parametrize("size", [70 * 1024, 10 * MIB])
async def test_a_big_reply_is_delivered(bench, size):
    async with open_kernel(bench.plugin()) as kernel:
        assert (await run(kernel, f"text = 'x' * {size}")).text == "x" * size


async def test_each_odd_reply_is_a_prompt_error_for_its_call_alone(bench):
    line = r"""write(b'{"result":%%s,"jsonrpc":"2.0","id":%%d}\n' %% (%s, id)); result = None"""
    odd = {
        f"text = 'x' * {32 * MIB}": "longer than 33554432 bytes",
        line % "b'[' * 200 + b']' * 200": "deeper than 200",
        line % r"""b'{"a":"\xff"}'""": "utf-8",
        line % "b'{\"a\":NaN}'": "malformed",
        "result = 7": "no tool result",
        "send(id=id, error='oops'); result = None": "refused",
        "send(id=id); result = None": "neither",
    }
    async with open_kernel(bench.plugin()) as kernel:
        for code, cause in odd.items():
            result = await run(kernel, code)
            assert (result.is_error, cause in result.text) == (True, True), result.text
        assert ((await run(kernel)).text, kernel.status()[0].restarts) == ("run", 0)


@pytest.mark.parametrize(
    "line",
    [
        b"x\n",
        b"[[[[",
        b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n',
        b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n',
    ],
)
async def test_a_flood_from_one_child_stays_bounded_while_its_sibling_answers(bench, line):
    bench.configure("[limits]\nbacklog_bytes = 10_000", flood={"stop_timeout": 0.05})
    flood = f"note('began', 1)\nfor _ in range(10**4): write({line!r} * 10**4)"
    async with (
        open_kernel(bench.plugin("flood", serial=True), bench.plugin()) as kernel,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(run, kernel, flood, "flood__run")
        await until(lambda: bench.lines("began", "flood"))
        for _ in range(50):
            assert (await run(kernel)).text == "run"
        assert kernel.budget.used < 100_000
        nursery.cancel_scope.cancel()


async def test_a_child_that_asks_when_nobody_can_answer_gets_a_prompt_error(bench):
    ask = (
        "send(id='q', method='elicitation/create', params={}); send(id='r', method='ping')\n"
        "while len(answers) < 2: time.sleep(0.01)\n"
        "text = answers['q']['error']['code'], answers.pop('r')['result']"
    )
    asked = {"a": {"method": "roots/list"}}
    modern = f"result = {{'resultType': 'input_required', 'inputRequests': {asked}}}"
    async with open_kernel(bench.plugin(), bench.plugin("m", era="modern")) as kernel:
        for _ in range(2):
            assert (await run(kernel, ask)).text == "(-32603, {})"
        assert "the client has no roots" in (await run(kernel, modern, "m__run")).text
    assert list(bench.received("initialize")[0]["params"]["capabilities"]) == [
        "elicitation",
        "roots",
        "extensions",
    ]


async def test_progress_is_passed_on_up_to_a_rate(bench, monkeypatch):
    steps = []
    async with open_kernel(bench.plugin()) as kernel:
        for allowed in (1000, 2):
            monkeypatch.setattr(mcp_client, "NOTIFICATIONS_A_SECOND", allowed)
            steps.append(heard := [])
            code = "for step in range(200): progress(step)"
            await kernel.call_tool("p__run", {"code": code}, on_progress=heard.append)
    assert len(steps[1]) < len(steps[0]) == 200


@pytest.mark.parametrize("spelling", ["int", "str", "float"])
async def test_progress_counts_however_the_child_echoes_its_token(bench, spelling):
    token = f"{spelling}(params['_meta']['progressToken'])"
    code = f"send(method='notifications/progress', params=dict(progressToken={token}, progress=7))"
    updates = []
    async with open_kernel(bench.plugin()) as kernel:
        await kernel.call_tool("p__run", {"code": code}, on_progress=updates.append)
    assert [update.progress for update in updates] == [7]


async def test_one_plugins_children_cannot_hoard_what_another_plugin_needs(bench):
    bench.configure(f"[limits]\nmessage_bytes = {MIB}\nbuffered_bytes = {4 * MIB}")
    hoard = f"write(b'x' * {MIB}); note('hoarded', 1); result = None"
    hoarder = bench.plugin("h", {name: puppet_server() for name in "abcd"})
    async with open_kernel(hoarder, bench.plugin()) as kernel, trio.open_nursery() as nursery:
        for name in "abcd":
            nursery.start_soon(run, kernel, hoard, f"h__{name}__run")
        await until(lambda: len(bench.lines("hoarded", "h")) == 4)
        assert len((await run(kernel, "text = 'x' * 900_000")).text) == 900_000
        assert kernel.budget.used <= MIB + 4 * 65536
        nursery.cancel_scope.cancel()


async def test_replies_left_in_a_dead_childs_pipe_outlast_a_slow_client(bench):
    async with open_kernel(bench.plugin()) as kernel, trio.open_nursery() as nursery:
        await kernel.list_tools(wait=60)

        async def fall_behind_again():
            await until(lambda: not bench.plugin_processes())
            kernel.intake.open()
            await trio.sleep(1)
            kernel.intake.open()

        kernel.intake.shut()
        nursery.start_soon(fall_behind_again)
        code = {"code": "progress(1); send(id=id, result={}); os._exit(0)"}
        result = await kernel.call_tool("p__run", code, on_progress=lambda _: kernel.intake.shut())
        assert result.data == {}


async def test_valid_json_that_python_refuses_is_an_error_and_no_exception(bench):
    code = r"""write(b'{"id":%d,"result":{"n":%s}}\n' % (id, b'9' * 5000)); result = None"""
    async with open_kernel(bench.plugin()) as kernel:
        assert (await run(kernel, code)).data["isError"]


async def test_a_notification_is_not_held_to_the_parameters_of_another_kind(bench):
    code = """
send(id='q', method='elicitation/create', params={'message': '?'})
while not os.path.exists(os.environ['PLUGIN_DATA'] + '/asked'): time.sleep(0.01)
send(method='notifications/cancelled', params={'requestId': 'q', 'uri': 3})
"""
    is_cancelled = trio.Event()

    class SilentClient:
        capabilities, log_level = {"elicitation": Raw(b"{}")}, None

        async def ask(self, questions):
            (bench.data() / "asked").touch()
            try:
                await trio.sleep_forever()
            finally:
                is_cancelled.set()

    async with open_kernel(bench.plugin()) as kernel:
        arguments = Raw(json.dumps({"code": code}))
        await kernel.dispatch(Call("p__run", arguments, Caller(), client=SilentClient()))
        await until(is_cancelled.is_set)
