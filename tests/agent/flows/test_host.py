"""Flows against a real kernel: registration, policy, stored runs."""

import json
import os

import pytest
import trio

from supervisor import open_kernel
from supervisor.agent import ScriptedModel
from supervisor.agent.flows import FlowError, Flows
from tests.agent.flows.sketch import COLOURS, END, act, flow, gather, go, install, say
from tests.agent.rig import scripted_extension
from tests.support.workbench import puppet_server, until

TYPED = {
    "name": "typed",
    "inputSchema": {"type": "object", "properties": {"n": {"type": "number"}}},
}
TOOLS = ["run", "asked", "denied", TYPED]


def flow_calling(name, tool, **args):
    action = act("a", go("r"), tool, args={key: {"value": value} for key, value in args.items()})
    return flow(action, say("r", "${results.a}"), name=name)


def flow_offering(name, target):
    choices = [{"id": "c", "label": "C", "flow": {"flowId": target, "cta": "Go"}}]
    return flow(gather("c", "x", choices=choices), name=name)


async def test_what_registers_and_which_tool_it_calls(bench):
    servers = {"one": puppet_server(tools=["run", "only"]), "solo": puppet_server(tools=["run"])}
    install(
        bench.plugin("p", servers),
        flow_calling("own", "only"),
        flow_calling("qualified", "one__run"),
        flow_calling("offered", "p__one__only"),
        flow_calling("server", "solo"),
        flow_calling("twice", "run"),
        flow_calling("crowded", "one"),
        flow_calling("foreign", "q__run"),
        flow_offering("menu", "granted"),
        flow_offering("dead-end", "twice"),
        flow_offering("behind", "dead-end"),
    )
    install(
        bench.plugin("q", tools=TOOLS),
        flow_calling("granted", "p__one__only"),
        flow_calling("leak", "p__one__only", text="{{cred:KEY}}"),
        flow_calling("mistyped", "typed", n="1"),
        flow_calling("typed", "typed", n=1),
        flow_calling("own", "run"),
        flow_calling("twice", "run"),
    )
    bench.configure(p={}, q={"powers": ["invoke"]})
    async with open_kernel() as kernel:
        flows = Flows(kernel)
        refusals = {
            f"{plugin}/{diagnostic.origin[6:-10]}": diagnostic
            for plugin, diagnostics in (await flows.register()).items()
            for diagnostic in diagnostics
        }
        assert {name: diagnostic.rule for name, diagnostic in refusals.items()} == {
            **{
                f"p/{name}": "missing-reference"
                for name in ("twice", "crowded", "foreign", "dead-end", "behind")
            },
            "q/mistyped": "incompatible-schema",
            "q/own": "flow-name-taken",
            "q/twice": "flow-name-taken",
        }
        assert "menu" in [each.name for each in flows.registered]
        with pytest.raises(FlowError, match=r"no tool of p\..*plugsup grant p --power invoke"):
            await flows.start("foreign")
        names = "own", "qualified", "offered", "server", "granted", "typed"
        said = [(await flows.start(name)).said[0] for name in names]
        assert said == ["only", "run", "only", "run", "only", "typed"]
        assert "another plugin's secrets" in (await flows.start("leak")).error
        await flows.register("q", replace=True)
        assert (await flows.start("own")).plugin == "q"


async def test_a_flow_does_not_reach_the_plugin_that_took_its_tools_name(bench):
    for name in "pq":
        install(bench.plugin(name), flow_calling(name, "run"))
    bench.configure(p={"prefix": ""}, q={"prefix": ""})
    async with open_kernel() as kernel:
        refusals = await Flows(kernel).register()
    assert list(refusals) == ["q"]
    assert "has lost its name" in refusals["q"][0].message


async def test_actions_meet_policy_and_the_tools_failures(bench):
    def after_collect(name, tool):
        action = act("a", go("r"), tool, args={"code": {"path": "input.code"}})
        ask = gather("c", "colour", next=go("a"), resolvers=[COLOURS], ask="Which?")
        return flow(ask, action, say("r", "${results.a.n}"), name=name)

    root = bench.plugin(tools=TOOLS)
    install(root, *(after_collect(tool, tool) for tool in ("run", "asked", "denied")))
    bench.configure(p={"tools": {"ask": ["asked"], "deny": ["denied"]}})
    async with open_kernel() as kernel:
        flows = Flows(kernel)
        assert not await flows.register()

        def start(name, code="text = '{\"n\": 1}'"):
            return flows.start(name, "red", input={"code": code})

        denied = await start("denied")
        assert (denied.reason, "policy denies" in denied.error) == ("error_degraded", True)
        first, second = await start("asked"), await start("asked")
        assert first.question.startswith("Allow p__asked to run")
        with pytest.raises(FlowError, match="waits for a yes or no"):
            await flows.resume(first.id, "yes")
        assert (await flows.resume(first.id, approve=False)).status == "declined"
        assert not bench.received("tools/call")
        assert (await flows.resume(second.id, approve=True)).said == ("1",)
        with pytest.raises(FlowError, match="has finished"):
            await flows.resume(second.id, approve=True)
        structured = "result = {'content': [], 'structuredContent': {'n': 2}}"
        assert (await start("run", structured)).said == ("2",)
        assert (await start("run", "raise KeyError(3)")).said == ("KeyError(3)", "Which?")
        assert "result is over" in (await start("run", "text = 'x' * 2**20")).error
        crashed = await start("run", "os._exit(1)")
        assert (crashed.reason, "is unknown" in crashed.error) == ("error_degraded", True)
    assert {(each["client"], each["run"][:12]) for each in bench.audit("call")} >= {
        ("flow", second.id)
    }


async def test_a_run_is_locked_while_it_runs_and_a_cancelled_call_is_not_repeated(bench):
    install(bench.plugin(), flow_calling("f", "run", code="result = None"))
    async with open_kernel(bench.plugins / "p") as kernel:
        flows = Flows(kernel)
        await flows.register()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flows.start, "f")
            await until(lambda: bench.received("tools/call"))
            [running] = await flows.unfinished()
            with pytest.raises(FlowError, match="under way elsewhere"):
                await flows.resume(running.id)
            nursery.cancel_scope.cancel()
        assert "not repeated" in (await flows.resume(running.id)).error
        assert (len(bench.received("tools/call")), await flows.unfinished()) == (1, [])


async def test_a_stored_run_resumes_only_as_it_was_and_where_it_was(bench):
    definition = flow(gather("c", "colour", next=END, resolvers=[COLOURS]))
    root = install(bench.plugin(servers={}), definition)

    async def use(method, *arguments, folder=root, **options):
        async with open_kernel(folder) as kernel:
            await (flows := Flows(kernel)).register()
            return await getattr(flows, method)(*arguments, **options)

    async def refused(message, *arguments, **options):
        with pytest.raises(FlowError, match=message):
            await use(*arguments, **options)

    stale, id = [(await use("start", "f", context={"token": "hush"})).id for _ in range(2)]
    file = bench.state / "flows" / f"{id}.json"
    stored = file.read_text()
    assert ("hush" in stored, file.stat().st_mode & 0o777) == (False, 0o600)
    await refused("no run", "resume", f"../flows/{id}", "red")
    await refused("no flow", "start", "g")
    await refused("at most 16,384", "resume", id, "red " * 5000)
    await refused("JSON object", "start", "f", input={"a": object()})
    twin = install(bench.plugin(servers={}, folder=bench.folder / "twin"), definition)
    await refused("belongs to the plugin at", "resume", id, "red", folder=twin)
    for content, message in {stored[:40]: "damaged", '{"version": 2}': "format 2"}.items():
        file.write_text(content)
        await refused(message, "resume", id, "red")
    file.write_text(stored)
    install(root, definition | {"description": "new"})
    await refused("has changed since", "resume", id, "red")
    (root / "flows/f.flow.json").write_text(json.dumps(definition, indent=1, sort_keys=True))
    assert (await use("resume", id, "red")).outcome == "passed"
    await use("start", "f")
    for each in (file, file.with_stem(stale)):
        os.utime(each, (0, 0))
    await use("start", "f")
    assert not list(file.parent.glob(f"{id}*"))
    assert (await use("resume", stale, "red")).outcome == "passed"


async def test_a_path_that_cannot_be_stored_is_named(bench):
    odd = bench.folder / os.fsdecode(b"caf\xe9")
    for folder, workspace in ((odd / "p", None), (None, odd)):
        root = install(bench.plugin(servers={}, folder=folder), flow(say("a", "Hello.")))
        async with open_kernel(root, workspace=workspace) as kernel:
            await (flows := Flows(kernel)).register()
            with pytest.raises(FlowError, match="is not UTF-8"):
                await flows.start("f")


async def test_no_extension_is_told_the_models_key(bench):
    bench.configure(x=scripted_extension(bench))
    install(bench.plugins / "x", flow_calling("f", "do", text="sk-0123456789"))
    keyed = ScriptedModel([])
    keyed.secrets = {"KEY": "sk-0123456789"}
    async with open_kernel() as kernel:
        for model in (None, keyed):
            await (flows := Flows(kernel, model)).register()
            await flows.start("f")
    calls = [line for line in bench.lines("heard", "x") if "tools/call" in line]
    assert ["sk-0123456789" in line for line in calls] == [True, False]
