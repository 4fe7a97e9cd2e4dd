"""What a child lists, in which era, and what comes of it."""

import pytest

from supervisor import open_kernel
from supervisor.ipc import messages
from supervisor.kernel.client.paging import TOOLS, ListLimits, fetch_list
from tests.kernel.weighing import holding_little
from tests.support.workbench import until

OBJECT = {"type": "object"}
CHANGED = "send(method='notifications/tools/list_changed')"


async def listed(bench, *roots):
    async with open_kernel(*roots) as kernel:
        tools = await kernel.list_tools(wait=60)
        assert {child.state for child in kernel.status()} == {"running"}
        problems = [each.message for found in kernel.diagnostics().values() for each in found]
    return {tool.name: tool.definition for tool in tools}, problems


async def test_clashing_and_illegal_names_each_reach_their_own_tool(bench):
    own = ["search", "a.b", "a_b", "x" * 99, "x" * 100]
    async with open_kernel(bench.plugin(tools=own), bench.plugin("q", tools=own)) as kernel:
        names = [tool.name for tool in await kernel.list_tools(wait=60)]
        assert names == sorted(set(names))
        assert sorted([(await kernel.call_tool(name)).text for name in names]) == sorted(own * 2)


@pytest.mark.parametrize("slow", ["first", "second"])
async def test_a_contested_name_goes_to_the_first_listed_whoever_starts_first(bench, slow):
    bench.configure(first={"prefix": ""}, second={"prefix": ""})
    for name in ("first", "second"):
        bench.plugin(name, tools=["run", name], before="time.sleep(0.4)" if name == slow else "")
    async with open_kernel() as kernel:
        owners = {tool.name: tool.plugin for tool in await kernel.list_tools(wait=60)}
        assert owners == {"first": "first", "run": "first", "second": "second"}
        assert kernel.diagnostics()["second"][0].rule == "tool-name-taken"
        kernel.eject("first")
        assert "Plugin first was ejected by the user" in (await kernel.call_tool("run")).text


async def test_only_a_bad_tool_is_repaired_or_withheld(bench):
    fancy = {"name": "fancy", "inputSchema": OBJECT, "annotations": {"x": 1}, "invented": [None]}
    tools, problems = await listed(
        bench,
        bench.plugin(
            tools=[
                fancy,
                {"name": "untyped", "inputSchema": {"properties": {"a": True}, "required": None}},
                {"name": "bare", "description": None},
                {"name": "array", "inputSchema": {"type": "array"}},
                {"name": "number", "inputSchema": 7},
                {"name": "wordy", "inputSchema": OBJECT, "description": 7},
                {"name": "fancy", "inputSchema": OBJECT},
                {"inputSchema": OBJECT},
                42,
            ]
        ),
    )
    assert tools == {
        "p__bare": {"name": "p__bare", "inputSchema": OBJECT},
        "p__fancy": {**fancy, "name": "p__fancy"},
        "p__untyped": {"name": "p__untyped", "inputSchema": {**OBJECT, "properties": {"a": {}}}},
    }
    assert ["repaired" in each for each in problems] == [True] * 2 + [False] * 6


PAGE = "at = int(params.get('cursor', 0)); result = {'tools': tools[at : at + 30]}; "
EMPTY_CURSOR = (
    "first = {'tools': tools[:30], 'nextCursor': ''}; "
    "result = first if 'cursor' not in params else "
)


@pytest.mark.parametrize(
    ("pager", "count", "problem"),
    [
        (PAGE + "result['nextCursor'] = None if at else '30'", 31, None),
        (EMPTY_CURSOR + "{'tools': tools[30:]}", 31, None),
        (EMPTY_CURSOR + "first", 30, None),
        (PAGE + "result['nextCursor'] = '30'", 31, "the pages never end"),
        (PAGE + "result['nextCursor'] = str(at + 30)", 31, "the pages never end"),
        (PAGE + "result = 7 if at else {**result, 'nextCursor': '30'}", 30, "cut short"),
    ],
)
async def test_every_page_is_fetched_until_the_pager_misbehaves(bench, pager, count, problem):
    root = bench.plugin(tools=[f"t{n}" for n in range(31)], on={"tools/list": pager})
    tools, problems = await listed(bench, root)
    assert len(tools) == count
    assert [problem in each for each in problems] == [True] * bool(problem)


@pytest.mark.parametrize(("offered", "problems"), [(2000, 0), (2001, 1)])
async def test_a_plugin_may_offer_two_thousand_tools(bench, offered, problems):
    many = f"tools = [dict(tools[0], name=f't{{n}}') for n in range({offered})]"
    tools, found = await listed(bench, bench.plugin(before=many))
    assert (len(tools), len(found)) == (2000, problems)


async def test_a_list_past_its_size_limit_is_a_failed_start(bench):
    bench.configure("[limits]\ntool_list_bytes = 20")
    async with open_kernel(bench.plugin()) as kernel:
        assert await kernel.list_tools(wait=60) == []
        assert "limits.tool_list_bytes" in kernel.diagnostics()["p"][0].message


async def test_a_child_with_prompts_and_no_tools_is_no_error(bench):
    assert await listed(bench, bench.plugin(capabilities={"prompts": {}})) == ({}, [])
    assert bench.received("tools/list") == []


@pytest.mark.parametrize(
    ("era", "announce"), [("legacy", CHANGED), ("modern", f"listeners and {CHANGED}")]
)
async def test_a_changed_list_is_honoured_even_if_the_child_promised_none(bench, era, announce):
    async with open_kernel(bench.plugin(era=era)) as kernel:
        await kernel.list_tools(wait=60)
        await until(lambda: era == "legacy" or bench.received("subscriptions/listen"))
        await kernel.call_tool("p__run", {"code": f"tools[0]['name'] = 'new'; {announce}"})
        await until(lambda: list(kernel._registry.tools) == ["p__new"])
        assert (await kernel.call_tool("p__new")).text == "new"


@pytest.mark.parametrize(
    ("order", "starts"),
    [
        ({}, 1),
        ({"on": {"server/discover": "result = None"}}, 1),
        ({"on": {"server/discover": "result = {}"}}, 1),
        ({"on": {"server/discover": "os._exit(1)"}}, 2),
    ],
    ids=["error", "silence", "nonsense", "exit"],
)
async def test_an_old_child_is_met_once_with_discover_and_no_crash_is_counted(bench, order, starts):
    bench.configure("[restart]\nmax_failed_starts = 1\nmax_crashes = 2")
    async with open_kernel(bench.plugin(**order)) as kernel:
        assert (await kernel.call_tool("p__run")).text == "run"
        assert (len(bench.lines("starts")), kernel.diagnostics()) == (starts, {})
        await kernel.call_tool("p__run", {"code": "os._exit(1)"})
        assert (await kernel.call_tool("p__run")).text == "run"
    assert (len(bench.received("server/discover")), len(bench.received("initialize"))) == (1, 2)


@pytest.mark.parametrize(
    "order",
    [
        {"era": "modern", "before": "time.sleep(1)"},
        {"era": "both", "before": "time.sleep(1)"},
        {"era": "modern", "before": "time.sleep(1)", "on": {"initialize": "result = None"}},
        {"era": "modern", "before": "starts == 1 and sys.exit(1)"},
    ],
    ids=["slow", "slow in both eras", "slow and deaf to initialize", "killed at the probe"],
)
async def test_a_modern_child_that_looked_old_at_first_is_still_served(bench, order):
    async with open_kernel(bench.plugin(**order)) as kernel:
        assert (await kernel.call_tool("p__run")).text == "run"
        assert kernel.diagnostics() == {}


@pytest.mark.parametrize(
    ("method", "result", "cause"),
    [
        ("initialize", "{'supportedVersions': [''] * 10**6}", "longer than 1048576 bytes"),
        ("tools/list", "{'tools': [1] * 10**6}", "more than 500000 values"),
    ],
)
async def test_a_reply_of_countless_values_is_refused_unparsed(bench, method, result, cause):
    async with open_kernel(bench.plugin(on={method: f"result = {result}"})) as kernel:
        assert await kernel.list_tools(wait=60) == []
        assert cause in kernel.diagnostics()["p"][0].message


async def test_an_entry_does_not_keep_the_line_that_it_came_in():
    async def ask(method, cursor=""):
        page = b'{"tools": [{}], "nextCursor": "%s."}' % cursor.encode()
        line = b'{"id": 1, "result": %s, "padding": "%s"}' % (page, b"x" * 2**20)
        return next(messages.decode(line)).outcome

    with holding_little():
        fetched = await fetch_list(ask, TOOLS, ListLimits(8, 2**20), 60)
    assert len(fetched.entries) == 8
