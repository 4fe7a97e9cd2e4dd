import json
import os
import signal

import pytest
import trio

from supervisor import Caller, embed, open_kernel
from supervisor.kernel.runs import runs
from tests.support.client import text_of
from tests.support.workbench import PROJECT, eventually, until, write

DENY = "answer = {'deny': 'no way'} if params['arguments'].get('text') == 'bad' else None"


async def test_a_gate_blocks_fails_closed_and_is_unloaded_without_a_trace(bench, stage):
    bench.configure(restart := "[restart]\nmax_crashes = 2")
    kernel = embed.assemble(setup := embed.KernelOptions())
    async with kernel.running():
        kernel.load(stage.echo)
        before = kernel.describe()
        assert (await kernel.call_tool("echo", {"text": "bad"})).text == "bad"
        wants = {"before_tool": {"tools": ["echo"]}}
        bench.configure(restart, x=stage.extension("x", wants, {"before_tool": DENY}, gate=True))
        await embed.reload(kernel, setup)
        bad = await kernel.call_tool("echo", {"text": "bad"})
        assert bad.text == "echo was refused: [x] no way."
        assert (await kernel.call_tool("echo")).text == "echo"
        assert kernel.describe()["gates"] == {"x:s": "running"}

        await stage.kill(kernel)
        assert (await kernel.call_tool("echo", {"text": "bad"})).text == bad.text
        await stage.kill(kernel)
        assert "[x] this gate is down (it is ejected)" in (await kernel.call_tool("echo")).text
        assert kernel.describe()["gates"] == {"x:s": "ejected"}
        # This run knows what it guards, and a new one does not.
        assert not (await kernel.call_tool("other")).is_error
        assert (await kernel.call_tool("other", caller=Caller(run="new"))).is_error

        kernel.unload("x")
        assert kernel.describe() == before
        assert (await kernel.call_tool("echo", {"text": "bad"})).text == "bad"
    assert [each.get("text") for each in stage.echo.calls] == ["bad", None, None, "bad"]
    assert {each["hook"] for each in bench.audit("decision")} == {"x"}


@pytest.mark.parametrize("is_gate", [True, False])
async def test_only_a_gate_refuses_by_failing_or_by_its_word(bench, stage, is_gate):
    ways = {
        "answer = {'deny': 'no'}": "no",
        "answer = {'deny': 5}": "its answer is malformed: expected a string @ $.deny",
        "send(id=id, error={'code': 1, 'message': 'oops'}); sys.exit()": "an error: oops",
        "sys.exit()": "it did not answer within 1 s (hook_timeout)",
        "os._exit(3)": "it ended with",
    }
    on = {"before_tool": "exec(params['arguments'].get('way', ''))"}
    entry = stage.extension("x", ["before_tool"], on, powers=["calls"], hook_timeout=1)
    bench.configure(x={**entry, "gate": is_gate})
    async with open_kernel() as kernel:
        kernel.load(stage.echo)
        await stage.wait_until_begun(kernel)
        for way, why in ways.items():
            result = await kernel.call_tool("echo", {"way": way})
            assert result.is_error == is_gate
            assert why == "no" or why in stage.diagnostics(kernel)
            assert not is_gate or why in result.text
        assert is_gate or "--gate" in stage.diagnostics(kernel)
    assert len(stage.echo.calls) == (0 if is_gate else len(ways))


@pytest.mark.parametrize("fault", ["no folder", "no manifest", "no extension", "a bad entry"])
@pytest.mark.parametrize("is_gate", [True, False])
async def test_a_gate_that_does_not_load_refuses_everything(bench, stage, fault, is_gate):
    if fault != "no folder":
        manifest = json.loads((bench.plugin("x", servers={}) / "plugin.json").read_text())
        extensions = {"extensions": {"dev.plugsup": {"extensions": {"s": {"command": 5}}}}}
        manifest |= extensions if fault == "a bad entry" else {}
        write(bench.plugins / "x/plugin.json", json.dumps(manifest) * (fault != "no manifest"))
    bench.configure(x={"gate": is_gate})
    # Naming another folder does not leave it out.
    async with open_kernel(bench.plugin("p", servers={})) as kernel:
        kernel.load(stage.echo)
        assert ("this gate did not load" in (await kernel.call_tool("echo")).text) == is_gate


@pytest.mark.parametrize("is_granted", [True, False])
async def test_self_gated_needs_its_power_and_never_beats_a_deny(bench, stage, is_granted):
    class Shut:
        name = "shut"

        def register(self, registry):
            registry.add_hook("before_tool", self.refuse)

        async def refuse(self, call):
            return {"deny": "shut"}

    begin, powers = {"self_gated": ["do", "denied", "echo"]}, ["self_gated"] * is_granted
    entry = stage.extension("x", tools=["do", "denied"], begin=begin, powers=powers)
    bench.configure(x={**entry, "tools": {"deny": ["denied"]}})
    async with open_kernel() as kernel:
        kernel.load(Shut())
        kernel.load(stage.echo)
        results = [await kernel.call_tool(name) for name in ("x__do", "x__denied", "echo")]
    assert [each.is_error for each in results] == [not is_granted, True, True]


async def test_a_call_that_waits_for_its_gate_may_be_cancelled(bench, stage):
    on = {"before_tool": "params['arguments'] and sys.exit()"}
    bench.configure(x=stage.extension("x", ["before_tool"], on, gate=True))
    async with open_kernel() as kernel:
        kernel.load(stage.echo)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kernel.call_tool, "echo", {"text": "never"})
            await until(lambda: stage.received("before_tool"))
            nursery.cancel_scope.cancel()
        await until(lambda: stage.received("notifications/cancelled"))
        await kernel.call_tool("echo")
    assert stage.echo.calls == [{}]


async def test_no_call_gets_by_in_a_crowd_or_in_a_run_that_has_ended(bench, stage, monkeypatch):
    monkeypatch.setattr(runs, "MAX_IMPLICIT_RUNS", 3)
    bench.configure(x=stage.extension("x", ["before_tool"], {"before_tool": DENY}, gate=True))
    texts = []

    async def call(run, text):
        result = await kernel.call_tool("echo", {"text": text}, caller=Caller(run=run))
        texts.append(result.text)

    async with open_kernel() as kernel:
        kernel.load(stage.echo)
        async with trio.open_nursery() as nursery:
            with kernel.session(Caller(run="gone")):
                nursery.start_soon(call, "gone", "bad")
                await until(lambda: kernel._runs.by_caller[Caller(run="gone")].calls_in_flight)
            for number in range(10):
                nursery.start_soon(call, str(number), ("good", "bad")[number % 2])
    assert stage.echo.calls == [{"text": "good"}] * 5
    assert texts.count("echo was refused: [x] no way.") >= 5


async def test_a_gate_whose_seam_is_taken_is_still_a_gate(bench, stage):
    class Holder:
        name = "holder"

        def register(self, registry):
            registry.claim("memory", self)

    kernel = embed.assemble(setup := embed.KernelOptions())
    async with kernel.running():
        kernel.load(stage.echo)
        kernel.load(Holder())
        entry = stage.extension("x", ["before_tool"], {"before_tool": DENY}, gate=True)
        bench.configure(x={**entry, "powers": ["seam:memory"]})
        await embed.reload(kernel, setup)
        assert "no way" in (await kernel.call_tool("echo", {"text": "bad"})).text
        assert "holder and x:s both claim memory" in stage.diagnostics(kernel)


async def test_a_secret_that_is_a_word_does_not_hide_a_tool_from_a_gate(bench, stage):
    on = {"before_tool": "answer = {'deny': str([params['tool'], params['arguments']])}"}
    bench.configure(x=stage.extension("x", ["before_tool"], on, gate=True))
    async with open_kernel() as kernel:
        kernel.load(stage.echo)
        for value in ("other", "old-value", "new-value"):
            kernel.hide_secrets({"K": value})
        said = (await kernel.call_tool("other", {"text": "old-value new-value"})).text
    assert "['other', {'text': '[secret K] [secret K]'}]" in said


def test_the_gate_in_node_guards_a_client_and_keeps_its_count(bench, tier, account):
    guard = bench.plugins / "guard"
    for file in filter(os.path.isfile, (PROJECT / "examples/guard").rglob("*")):
        write(guard / file.relative_to(PROJECT / "examples/guard"), file.read_text())
    assert bench.manage("grant", guard, "--gate").returncode == 0
    client = bench.serve(bench.plugin(), "--sandbox", tier)
    assert "refused" in client.text("text = 'rm -rf'")
    assert client.text("text = 'fine'") == "fine"
    [launch] = [each for each in bench.audit("launch") if each["plugin"] == "guard"]
    assert launch["sandbox"] == tier
    os.kill(launch["pid"], signal.SIGKILL)
    eventually(lambda: bench.audit("exit"))
    assert "refused" in client.text("text = 'rm -rf'")
    assert "2" in text_of(client.call(tool="guard__denials"))
    assert len(bench.received("tools/call")) == 1


async def test_a_missing_gate_that_is_mended_is_a_gate_after_a_reload(bench, stage):
    entry = stage.extension("x", ["before_tool"], {"before_tool": DENY}, gate=True)
    manifest = (file := bench.plugins / "x/plugin.json").read_text()
    file.write_text(manifest.replace('"command"', '"comand"'))
    bench.configure(x=entry)
    kernel = embed.assemble(setup := embed.KernelOptions())
    async with kernel.running():
        kernel.load(stage.echo)
        assert "did not load" in (await kernel.call_tool("echo", {"text": "bad"})).text
        file.write_text(manifest)
        await embed.reload(kernel, setup)
        assert "no way" in (await kernel.call_tool("echo", {"text": "bad"})).text


async def test_a_gate_is_not_idle_while_it_thinks(bench, stage):
    on = {"before_tool": "time.sleep(0.4)"}
    bench.configure(x=stage.extension("x", list(on), on, gate=True, idle_timeout=0.2))
    async with open_kernel() as kernel:
        kernel.load(stage.echo)
        assert (await kernel.call_tool("echo")).text == "echo"
