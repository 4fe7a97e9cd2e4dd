"""Tool calls in the agent loop: refusals, parallel calls, budgets, results and schema checks."""

import json
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from supervisor.agent import RunLimits, arguments
from supervisor.agent.models.interface import ModelReply
from supervisor.agent.utf8 import truncate_middle
from supervisor.extproto import messages as m
from supervisor.extproto.values import Image, Message, ToolUse
from supervisor.kernel import ToolResult
from tests.agent.rig import assert_consistent, hosting, play, plugin, tool, tool_results
from tests.support.workbench import write

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def echo(arguments, meta):
    return json.dumps(arguments)


async def test_refusals_are_results_and_cost_no_budget(bench):
    def policy(tool, arguments):
        if arguments == {"n": 4}:
            raise ValueError
        return "not that" if tool.name in ("hidden", "own") or arguments == {"n": 2} else None

    def gate(call):
        return m.Verdict("a gate" if call.arguments.value in ({"n": 3}, {}) else None)

    tools = [tool("t", echo, NUMBER, normalise=lambda a: {"n": a.get("count", a.get("n"))})]
    tools += [tool("hidden"), tool("own", self_gated=True)]
    calls = {
        "Unknown tool": ("nothing", {}),
        "not a JSON object": ("t", "[1]"),
        "nest deeper": ("t", "[" * 9999),
        "$.n: 'x' is not of type 'integer'": ("t", {"n": "x"}),
        "hidden was refused: not that": ("hidden", {"n": 1}),
        "t was refused: not that": ("t", {"n": 2}),
        "a gate": ("t", {"n": 3}),
        "the policy failed": ("t", {"n": 4}),
        "ok": ("own", ""),
        '{"n": 1}': ("t", '{"count": 2,\n"count": 1}'),
        "used all of its tool calls": ("t", {"n": 1}),
    }
    async with hosting(plugin(tools=tools, hooks={"before_tool": gate})) as kernel:
        options = {"policy": policy, "limits": RunLimits(max_tool_calls=2)}
        result, requests = await play(kernel, [[*calls.values()], "Done."], **options)
    assert all(part in text for part, text in zip(calls, tool_results(result), strict=True))
    assert [each.tool for each in result.traces if each.allowed] == ["own", "t"]
    assert [each["name"] for each in requests[0].tools] == ["own", "t"]
    assert_consistent(bench, result, requests)


async def test_an_unexpected_error_in_preparing_a_call_is_logged_with_its_traceback(bench, caplog):
    def pick_n(arguments):
        return {"n": arguments["n"]}

    async with hosting(plugin(tools=[tool("t", normalise=pick_n)])) as kernel:
        await play(kernel, [("t", {"n": 1}), "Done."])
        assert not caplog.text
        result, _ = await play(kernel, [("t", {}), "Done."])
    assert "could not be prepared" in tool_results(result)[0]
    assert "preparing a call of t failed" in caplog.text
    assert "in pick_n" in caplog.text


async def test_parallel_tools_overlap_and_keep_their_order(bench, autojump_clock):
    ended = []

    async def wait(arguments, meta):
        await trio.sleep(arguments["n"])
        ended.append(arguments["n"])
        return str(arguments["n"])

    tools = [tool("p", wait, parallel=True), tool("s", wait)]
    calls = [(name, {"n": n}) for name, n in zip("ppspppp", range(7, 0, -1), strict=True)]
    async with hosting(plugin(tools=tools)) as kernel:
        options = {"limits": RunLimits(max_tool_calls=6), "durable": False}
        result, _ = await play(kernel, [calls, "Done."], **options)
    assert ended == [6, 7, 5, 2, 3, 4]
    assert tool_results(result)[:6] == list("765432")
    assert [each.args.value["n"] for each in result.traces] == [7, 6, 5, 4, 3, 2, 1]
    assert not result.traces[6].allowed


async def test_nested_calls_share_the_budget_and_each_effect_has_its_own_key(bench):
    runs, keys = [], []

    async def outer(arguments, meta):
        inner = [await runs[0].invoke("t", given) for given in ({}, {"n": 1}, {"n": 1}, {"n": 1})]
        return " ".join(str(each.is_error) for each in inner)

    def keep(arguments, meta):
        return keys.append(meta["dev.plugsup/idempotency_key"]) or "ok"

    host = plugin(tools=[tool("outer", outer), tool("t", keep, NUMBER)], begin=runs.append)
    async with hosting(host) as kernel:
        steps = [("outer", {}), "Done."]
        result, requests = await play(kernel, steps, limits=RunLimits(max_tool_calls=3))
    assert tool_results(result) == ["True False False True"]
    assert [t.idempotency_key for t in result.traces if t.allowed and t.tool == "t"] == keys
    assert len({each.idempotency_key for each in result.traces if each.allowed}) == 3
    assert_consistent(bench, result, requests)


@given(st.text(), st.integers(1, 200))
def test_truncated_text_fits_and_splits_no_character(text, limit):
    short = truncate_middle(text * 5, limit)
    assert len(short.encode()) <= limit
    assert (short == text * 5) == (len(text.encode()) * 5 <= limit)


async def test_interceptors_see_the_whole_result_and_the_model_a_cut_one(bench):
    sizes = []

    def intercept(done):
        sizes.append(len(done.result.value["content"][0]["text"]))
        return m.Interception("r" * 500 if done.call.arguments.value else None)

    blocks = [
        {"type": "text", "text": "h" * 500},
        {"type": "image", "mimeType": "image/png", "data": "AAAA"},
        {"type": "audio", "data": "AAAA"},
        {"type": "resource", "resource": {"uri": "a:b", "text": "t" * 500}},
    ]
    host = plugin(tools=[tool("t", ToolResult.of(*blocks))], tool_interceptor=intercept)
    async with hosting(host) as kernel:
        steps = [[("t", {}), ("t", {"replace": 1})], "Done."]
        result, _ = await play(kernel, steps, limits=RunLimits(max_tool_result_len=120))
    assert sizes == [500, 500]
    assert tool_results(result) == [
        f"{'h' * 60}\n[... 930 bytes omitted ...]\n{'t' * 30}",
        "r" * 500,
    ]
    assert result.messages[2].images == (Image("image/png", "AAAA"),)


async def test_the_person_gets_one_question_at_a_time(bench, autojump_clock):
    runs, heard = [], []

    async def approve(question):
        heard.append("asked")
        await trio.sleep(1)
        return heard.append("answered") or True

    def register(registry):
        registry.register_tool(replace(tool("t").owned_by("asking"), needs_approval=True))

    outer = tool("outer", lambda *_: runs[0].invoke("t", {}), parallel=True)
    asking = SimpleNamespace(name="asking", register=register)
    async with hosting(asking, plugin(tools=[outer], begin=runs.append)) as kernel:
        await play(kernel, [[("outer", {})] * 2, "Done."], approve=approve, durable=False)
    assert heard == ["asked", "answered"] * 2


async def test_calls_get_unique_ids(bench):
    uses = [ToolUse(id, "t") for id in ("a", "a", "", "nested-1", "../x")]
    reply = ModelReply(Message("assistant", "\udcff", tuple(uses)))
    async with hosting(plugin(tools=[tool("t")])) as kernel:
        result, requests = await play(kernel, [reply, reply, "Done."], "caf\udce9")
    assert tool_results(result) == ["ok"] * 10
    assert_consistent(bench, result, requests)


@pytest.mark.parametrize("keyword", ["pattern", "$ref"])
async def test_a_bomb_in_a_schema_costs_only_its_own_call(bench, monkeypatch, keyword):
    monkeypatch.setattr(arguments, "CPU_SECONDS", 0.1)
    layers = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    bombs = {"pattern": {"pattern": "^(a+)+$"}, "$ref": {"$ref": "#/$defs/0"}}
    schema = {"properties": {"text": bombs[keyword], "n": {"type": "integer"}}}
    schema |= {"$defs": layers | {"40": {}}} if keyword == "$ref" else {}
    calls = [("t", {"text": "a" * 60 + "!"}), ("t", {"n": "x"}), ("t", {"n": 1})]
    async with hosting(plugin(tools=[tool("t", "ok", schema)])) as kernel:
        result, _ = await play(kernel, [calls, "Done."])
    stalled, wrong, right = tool_results(result)
    assert ("in time" in stalled, "$.n" in wrong, right) == (True, True, "ok")


async def test_no_reference_is_followed_and_a_broken_schema_leaves_the_verdict_to_its_tool(bench):
    outside = write(bench.folder / "schema.json", '{"type": "integer"}').as_uri()
    properties = {"out": {"$ref": outside}, "in": {"$ref": "#/$defs/n"}, "p": {"pattern": "^a"}}
    properties |= {"loop": {"$ref": "#/properties/loop"}, "js": {"pattern": r"\p{L}"}}
    schema = {"properties": properties, "$defs": {"n": {"type": "integer"}}}
    async with hosting(plugin(tools=[tool("t", "ok", schema)])) as kernel:
        result, _ = await play(kernel, [[("t", {name: "x"}) for name in properties], "Done."])
    assert [each.allowed for each in result.traces] == [True, False, False, True, True]


async def test_servers_crash_meet_need_approval_and_are_deferred(bench):
    def define(name, **more):
        return {"name": name, "inputSchema": {"type": "object"}, **more}

    reads = define("read", annotations={"readOnlyHint": True})
    root = bench.plugin(
        tools=["run", "send", reads], before="meet = threading.Barrier(2, None, 20)"
    )
    write(root / "skills/tea/SKILL.md", "---\nname: tea\ndescription: Brewing.\n---\nBoil water.")
    bench.plugin("big", tools=[define("run", inputSchema=NUMBER, description="Long. " * 200)])
    bench.configure(p={"tools": {"ask": ["send"]}}, big={"token_budget": 100})
    answers = [True, False]

    async def approve(question):
        return answers.pop()

    meet = "p__read", {"code": "meet.wait()"}
    steps = [("p__run", {"code": "os._exit(3)"}), [meet, meet], [("p__send", {})] * 2]
    steps += [[("load_skill", {"skill": "p/tea"}), ("describe_tool", {"name": "big__run"})]]
    async with hosting() as kernel:
        result, requests = await play(kernel, [*steps, ("big__run", {}), "Done."], approve=approve)
    crash, *met, declined, sent, skill, described, refused = tool_results(result)
    assert ("outcome of this call is unknown" in crash, met) == (True, ["read", "read"])
    assert ("declined" in declined, sent, skill.strip()) == (True, "send", "Boil water.")
    shown = json.dumps(requests[0].tools)
    assert ("Brewing." in shown, "Boil" in shown, '"n"' in shown) == (True, False, False)
    assert json.loads(described)["inputSchema"] == NUMBER
    assert "'n' is a required property" in refused
    assert all(each.tools == requests[0].tools for each in requests)
    assert_consistent(bench, result, requests)
