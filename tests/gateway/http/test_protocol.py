"""MCP over the HTTP front, in each era."""

import json

import pytest
from mcp import Client
from trio.testing import wait_all_tasks_blocked

from supervisor.gateway.http.sessions import IDLE_SECONDS
from tests.support.client import MODERN
from tests.support.workbench import until

# Read as numbers and written again, these would change.
ODD = b'{"content":[],"invented":[1e999,1.10,12345678901234567890123,null]}'
HOLD = "note('calls', id); result = None"
ROUTED = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}


async def code_of(response):
    return response.status, (await response.message()).get("error", {}).get("code")


async def test_bytes_pass_untouched_and_progress_comes_first(bench, front):
    answer = f"""progress(1); result = None
write(b'{{"jsonrpc":"2.0","id":%d,"result":%s}}\\n' % (id, {ODD!r}))"""
    async with front() as web:
        for client in web, await web.session():
            response = await client.call(answer, id="1", _meta={"progressToken": 0})
            assert (await response.message())["params"] == {"progress": 1, "progressToken": 0}
            line = await response.line()
            assert ODD[:-1] in line
            assert json.loads(line)["id"] == "1"
            assert not await response.is_cut()
            # A line break in a body is no end of a message for the child.
            body, headers = client.compose("tools/call", name="p__run", arguments={"n": "N"})
            body = body.replace(b'"N"', b"[\n1.10\r\n]")
            assert await (await client.fetch("POST", body, **headers)).text() == "run"
            assert "[ 1.10  ]" in bench.lines("heard")[-1]


async def test_the_python_sdk_is_served_in_both_eras_on_kept_connections(front):
    async with front(require_token=False) as web:
        for mode in "legacy", MODERN:
            async with Client(web.url, mode=mode) as client:
                assert [tool.name for tool in (await client.list_tools()).tools] == ["p__run"]
                for number in range(3):
                    result = await client.call_tool("p__run", {"code": f"text = {number}"})
                    assert result.content[0].text == str(number)


async def test_a_stateless_request_must_agree_with_its_headers(front):
    async with front(plugin={"tools": [{"name": "run", "inputSchema": ROUTED}]}) as web:
        call = {"method": "tools/call", "name": "p__run", "arguments": {"region": "north"}}
        fitting = {"mcp_param_region": "north"}
        for change, expected in [
            ({"mcp_param_region": "south"}, (400, -32020)),
            ({}, (200, None)),
            ({"mcp_param_region": None}, (400, -32020)),
            ({"mcp_name": "other"}, (400, -32020)),
            ({"mcp_method": "tools/list"}, (400, -32020)),
            ({"mcp_protocol_version": None}, (400, -32020)),
            ({"accept": "text/html"}, (406, -32600)),
            ({"content_type": "text/plain"}, (415, -32600)),
        ]:
            assert await code_of(await web.ask(**call, headers=fitting | change)) == expected, (
                change
            )
        future = {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
        response = await web.ask(_meta=future, headers={"mcp_protocol_version": "2099-01-01"})
        assert await code_of(response) == (400, -32022)
        assert await code_of(await web.ask("initialize")) == (404, -32601)
        assert await code_of(await web.ask("tools/call", name="absent")) == (200, -32602)
        assert await web.status("GET", mcp_protocol_version="2026-07-28") == 405


async def test_a_member_of_another_method_is_ignored(front):
    async with front() as web:
        for client in web, await web.session():
            assert await (await client.call(level=3, uri=3, cursor=3)).text() == "run"
            listing = await client.ask("tools/list", name=3, uri=3, headers={"mcp_name": None})
            assert await code_of(listing) == (200, None)
        refused = await web.ask("tools/call", name=3, headers={"mcp_name": "3"})
        assert await code_of(refused) == (400, -32602)


async def test_closing_a_stateless_request_cancels_it(bench, front):
    async with front() as web:
        kept, closed = await web.begin(HOLD), await web.begin(HOLD + "# closed")
        await until(lambda: len(bench.lines("calls")) == 2)
        await closed.stream.aclose()
        (note,) = await until(lambda: bench.received("notifications/cancelled"))
        calls = {each["id"]: each["params"]["arguments"] for each in bench.received("tools/call")}
        assert "closed" in calls[note["params"]["requestId"]]["code"]
        await kept.stream.aclose()


async def test_a_legacy_request_is_cancelled_only_by_name(bench, front):
    async with front() as web:
        legacy = await web.session()
        lost, named = await legacy.call(HOLD, id=1), await legacy.call(HOLD + "# named", id="1")
        await until(lambda: len(bench.lines("calls")) == 2)
        await lost.stream.aclose()
        assert (await legacy.ask("ping", id=1)).status == 400
        await legacy.post(method="notifications/cancelled", params={"requestId": "1"})
        assert await code_of(named) == (200, -32800)
        (note,) = await until(lambda: bench.received("notifications/cancelled"))
        calls = {each["id"]: each["params"]["arguments"] for each in bench.received("tools/call")}
        assert "named" in calls[note["params"]["requestId"]]["code"]


@pytest.mark.parametrize("retype", [int, str])
async def test_questions_and_changes_reach_a_legacy_client(front, retype):
    asking = """send(id='q', method='elicitation/create',
     params={'message': 'Who?', 'requestedSchema': {'type': 'object', 'properties': {}}})
while 'q' not in answers: time.sleep(0.01)
text = answers['q']['result']['action']"""
    async with front() as web:
        legacy = await web.session(elicitation={})
        standing = await legacy.fetch("GET")
        assert await legacy.status("GET") == 409
        call = await legacy.call(asking)
        question = await call.message()
        assert "Who?" in question["params"]["message"]
        assert (
            await legacy.post(id=retype(question["id"]), result={"action": "decline"})
        ).status == 202
        assert await call.text() == "decline"
        await (await legacy.ask("tools/list")).body()
        web.kernel.eject("p")
        assert (await standing.message())["method"] == "notifications/tools/list_changed"


async def test_sessions_are_bounded_in_number(front, monkeypatch):
    monkeypatch.setattr("supervisor.gateway.http.sessions.SESSIONS_PER_TOKEN", 2)
    async with front() as web:
        assert (await web.session(roots={"padding": "x" * 300_000})).initialize_result == 413
        busy, unused = await web.session(), await web.session()
        await busy.fetch("GET")
        third = await web.session()
        assert [(await each.ask("ping")).status for each in (busy, unused, third)] == [
            200,
            404,
            200,
        ]
        await third.fetch("GET")
        assert (await web.session()).initialize_result == 503


async def test_an_idle_session_ends_and_one_with_a_stream_does_not(front, mock_clock):
    mock_clock.rate = 1
    async with front() as web:
        sessions = await web.session(), await web.session()
        await sessions[0].fetch("GET")
        await wait_all_tasks_blocked(0.05)
        mock_clock.jump(IDLE_SECONDS + 1)
        await wait_all_tasks_blocked(0.05)
        assert [(await each.ask("ping")).status for each in sessions] == [200, 404]


async def test_a_call_is_answered_when_its_session_ends(front):
    async with front() as web:
        legacy = await web.session()
        held = await legacy.call(HOLD)
        assert held.headers["content-type"] == "text/event-stream"
        assert await legacy.status("DELETE") == 200
        assert await code_of(held) == (200, -32800)
        assert (await legacy.ask("ping")).status == 404


@pytest.mark.parametrize("secrets", [[], ["KEY"]])
async def test_a_childs_error_without_data_arrives_by_either_front(
    bench, front, monkeypatch, secrets
):
    error = {"code": -32602, "message": "no"}
    code = f"send(id=id, error={error}); result = None"
    bench.env["KEY"] = "a long value"
    monkeypatch.setenv("KEY", "a long value")
    async with front(settings={"secrets": secrets}) as web:
        for client in web, await web.session():
            assert (await (await client.call(code)).message())["error"] == error
    assert (
        bench.serve().ask("tools/call", name="p__run", arguments={"code": code})["error"] == error
    )
