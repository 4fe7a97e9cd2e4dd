"""The limits of the agent loop (agent.md) and of running flows (flows.md)."""

import json
import os
import time
from types import SimpleNamespace

import trio

from supervisor import open_kernel
from supervisor.agent import Agent, FlowError, Flows, ModelError, RunLimits, ScriptedModel
from supervisor.extproto.messages import Interception
from tests.agent import rig
from tests.agent.flows import sketch
from tests.agent.test_services import POWERS
from tests.edges.edge import KIB, MIB, advance_clock, limit_test, nested

CALL = "p__run", {}


async def play(bench, steps):
    async with open_kernel(bench.plugin()) as kernel:
        return await Agent(kernel, ScriptedModel(steps)).run("Go")


async def tool_message(bench, code):
    result = await play(bench, [("p__run", {"code": code}), "Done."])
    return next(message for message in result.messages if message.role == "tool")


async def send_images(bench, sizes):
    image = "{'type': 'image', 'mimeType': 'image/png', 'data': 'A' * n}"
    message = await tool_message(bench, f"result = {{'content': [{image} for n in {sizes}]}}")
    return None if len(message.images) == len(sizes) else message.text


async def run_flow(bench, nodes, message=None, model=None, **options):
    async with open_kernel(sketch.install(bench.plugin(), sketch.flow(*nodes))) as kernel:
        await (flows := Flows(kernel, model)).register()
        try:
            return (await flows.start("f", message, **options)).error
        except FlowError as error:
            return str(error)


@limit_test(4 * MIB, "4194304")
def test_prompt_bytes(bench, size):
    # The prompt is read first, so one that is taken gets as far as the unknown provider.
    done = bench.run("run", "-", "--model", "none:none", input="x" * size)
    return None if "none" in done.stderr else done.stderr


@limit_test(24, "max_turns")
async def test_turns(bench, size):
    result = await play(bench, [CALL] * (size - 1) + ["Done."])
    return result.stop_reason.removeprefix("completed")


@limit_test(40, "tool calls")
async def test_tool_calls(bench, size):
    result = await play(bench, [[CALL] * size, "Done."])
    return "".join(message.text for message in result.messages if message.is_error)


@limit_test(24 * KIB, "bytes omitted")
async def test_result_bytes(bench, size):
    text = (await tool_message(bench, f"text = 'x' * {size}")).text
    assert len(text) <= 24 * KIB
    return text.strip("x")


@limit_test(8, "Not shown")
async def test_images(bench, size):
    return await send_images(bench, [4] * size)


@limit_test(5 * MIB, "Not shown")
async def test_image_bytes(bench, size):
    return await send_images(bench, [MIB, size - MIB])


@limit_test(16 * KIB, "16,384")
async def test_flow_message(bench, size):
    return await run_flow(bench, [sketch.say("a", ".")], "é" * size)


@limit_test(256 * KIB, "would say over")
async def test_flow_speech(bench, size):
    return await run_flow(bench, [sketch.say("a", "x" * size)])


@limit_test(500, "500 steps")
async def test_flow_steps(bench, size):
    hops = [
        {"kind": "decide", "id": f"n{n}", "otherwise": sketch.go(f"n{n + 1}")} for n in range(size)
    ]
    return await run_flow(bench, [*hops, sketch.say(f"n{size}", ".")])


@limit_test(MIB, "1,048,576")
async def test_flow_result_bytes(bench, size):
    around = len(json.dumps({"content": [{"type": "text", "text": ""}]}))
    code = f"text = 'x' * {size - around}"
    return await run_flow(bench, [sketch.act("a", args={"code": {"value": code}})])


# The state begins as a copy of the input, and is measured together with the results.
@limit_test(2 * MIB - 100, "2,097,152", past=2 * MIB + 1)
async def test_flow_input(bench, size):
    return await run_flow(bench, [sketch.say("a", ".")], input={"": "x" * (size - 16)})


@limit_test(199, "200 levels", past=201)
async def test_flow_input_nesting(bench, size):
    return await run_flow(bench, [sketch.say("a", ".")], input={"a": nested(size - 1)})


@limit_test(8, "nested 8 deep")
async def test_runs_nested(bench, size):
    runs, failures = [], []

    async def descend(arguments, meta):
        if len(runs) <= size:
            try:
                failures.append((await runs[-1].agent.fork("Go")).failure or "")
            except Exception as error:
                failures.append(str(error))
        return "ok"

    def step(request):
        return "Done." if request.messages[-1].role == "tool" else ("descend", {})

    host = rig.plugin(tools=[rig.tool("descend", descend)], begin=runs.append)
    async with rig.hosting(host) as kernel:
        await rig.play(kernel, step)
    assert len(failures) == size
    return "".join(failures)


@limit_test(16, "16 at once")
async def test_parallel_calls(bench, size):
    running, counts = set(), []

    async def wait(arguments, meta):
        running.add(arguments["n"])
        await trio.sleep(1)
        counts.append(len(running))
        running.remove(arguments["n"])
        return str(arguments["n"])

    async with rig.hosting(rig.plugin(tools=[rig.tool("t", wait, parallel=True)])) as kernel:
        result, _ = await rig.play(kernel, [[("t", {"n": n}) for n in range(size)], "Done."])
    assert rig.tool_results(result) == [str(n) for n in range(size)]
    return None if max(counts) == size else f"{max(counts)} at once"


@limit_test(3, "too long")
async def test_compactions_of_a_refused_request(bench, size):
    refusals = [ModelError("too long", is_too_long=True)] * size
    steps = [*[("t", {})] * 20, *refusals, "Done."]
    async with rig.hosting(rig.plugin(tools=[rig.tool("t", "x" * 8000)])) as kernel:
        result, _ = await rig.play(
            kernel, lambda model_request: steps.pop(0) if model_request.tools else "Much."
        )
    return result.failure


@limit_test(58, "TooSlow", past=61)
async def test_seconds_of_a_point_in_the_host(bench, size):
    host = rig.plugin(step_interceptor=lambda message: advance_clock(size))
    async with rig.hosting(host) as kernel:
        with kernel.watch() as events:
            result, _ = await rig.play(kernel, ["Done."])
        notices = [event.message async for event in events if event.kind == "notice"]
    assert result.final == "Done."
    return "".join(notices)


@limit_test(30 * 24 * 60 - 1, "deleted", past=30 * 24 * 60 + 1)
async def test_minutes_that_a_flow_run_is_kept(bench, size):
    await run_flow(bench, [sketch.say("a", ".")])
    (stored,) = (
        path
        for path in bench.state.rglob("*.json")
        if path.with_suffix(".lock").exists() and len(path.stem) == 12
    )
    os.utime(stored, (time.time() - 60 * size,) * 2)
    await run_flow(bench, [sketch.say("a", ".")])
    return None if stored.exists() else "deleted"


@limit_test(19_900, "summarised", past=20_001)
async def test_tokens_kept_by_compaction(bench, size):
    texts = ["x" * 160_000, "y" * 4 * size]
    steps = [("t", {}), ("t", {}), "Done."]
    limits = RunLimits(max_context_tokens=50_000, max_tool_result_len=MIB)
    async with rig.hosting(rig.plugin(tools=[rig.tool("t", lambda *_: texts.pop(0))])) as kernel:
        _, requests = await rig.play(
            kernel,
            lambda model_request: steps.pop(0) if model_request.tools else "Much.",
            limits=limits,
        )
    view = requests[-1].messages
    assert "Much." in view[0].text
    return None if view[-1].text == "y" * 4 * size else "summarised"


@limit_test(64 * KIB - 100, "65536", past=64 * KIB + 1)
async def test_bytes_of_a_revised_goal(bench, size):
    bench.configure(x=rig.scripted_extension(bench, powers=POWERS))
    async with rig.hosting() as kernel:
        code = f"text = str(host('goal/revise', goal='x' * {size}))[:200]"
        result, _ = await rig.play(kernel, [("x__do", {"code": code}), "Done."])
    return (
        None
        if rig.records(rig.log_path(bench, result.id), "revised")
        else rig.tool_results(result)[0]
    )


@limit_test(MIB, "bytes omitted")
async def test_replacement_bytes(bench, size):
    host = rig.plugin(tools=[rig.tool("t")], tool_interceptor=lambda _: Interception("x" * size))
    async with rig.hosting(host) as kernel:
        result, _ = await rig.play(kernel, [("t", {}), "Done."], window=10**6)
    return rig.tool_results(result)[0].strip("x")


async def model_request(bench, texts, instructions="Reply."):
    """The request that the model gets after a flow has said `texts`, or else the flow's error."""
    nodes = [sketch.say(f"n{n}", text, sketch.go(f"n{n + 1}")) for n, text in enumerate(texts)]
    last = {"kind": "reply", "id": f"n{len(texts)}", "generate": True, "next": sketch.END}
    model = ScriptedModel(["Done."])
    error = await run_flow(bench, [*nodes, last | {"instructions": instructions}], model=model)
    return error or model.requests[0]


async def dropped_texts(bench, texts):
    seen = [
        message.text
        for message in (await model_request(bench, texts)).messages
        if message.role == "assistant"
    ]
    assert seen in (texts, texts[1:])
    return None if seen == texts else "the first is left out"


@limit_test(40, "left out")
async def test_flow_messages_shown(bench, size):
    return await dropped_texts(bench, [str(n) for n in range(size)])


@limit_test(64 * KIB, "left out")
async def test_flow_characters_shown(bench, size):
    return await dropped_texts(bench, ["a", "é" * (size - 1)])


@limit_test(64 * KIB, "65,536")
async def test_flow_instructions(bench, size):
    request = await model_request(bench, [], "é" * size)
    return request if isinstance(request, str) else None


@limit_test(MIB - 200, "1048576", past=MIB + 1)
async def test_bytes_of_a_request_to_the_model(bench, size):
    bench.configure(x=rig.scripted_extension(bench, powers=POWERS))
    async with rig.hosting() as kernel:
        code = f"text = host('model/call', messages=[dict(role='user', text='x' * {size})])"
        steps = [("x__do", {"code": code}), "Aside.", "Done."]
        result, _ = await rig.play(kernel, steps, window=10**6)
    return None if "Aside." in (text := rig.tool_results(result)[0]) else text


@limit_test(16, "16 traced")
async def test_refused_nested_calls_that_are_traced(bench, size):
    runs = []

    async def insist(arguments, meta):
        for _ in range(size):
            assert (await runs[0].invoke("denied", {})).is_error
        return "ok"

    def policy(tool, arguments):
        return "no" if "denied" in str(tool) and arguments is not None else None

    host = rig.plugin(tools=[rig.tool("t", insist), rig.tool("denied")], begin=runs.append)
    async with rig.hosting(host) as kernel:
        result, _ = await rig.play(kernel, [("t", {}), "Done."], policy=policy)
    assert rig.tool_results(result) == ["ok"]
    traced = sum(not trace.allowed for trace in result.traces)
    return None if traced == size else f"{traced} traced"


async def dropped_memories(entries):
    memory = SimpleNamespace(recall=rig.as_async({"entries": entries}))
    async with rig.hosting(rig.plugin(seams={"memory": memory})) as kernel:
        _, (request,) = await rig.play(kernel, ["Done."])
    return None if all(entry["text"] in request.system for entry in entries) else "not all"


@limit_test(8, "not all")
async def test_memories_in_the_prompt(bench, size):
    return await dropped_memories([{"id": "m", "text": f"word{n}"} for n in range(size)])


@limit_test(600, "not all")
async def test_bytes_of_a_memory_in_the_prompt(bench, size):
    return await dropped_memories([{"id": "m", "text": "x" * size}])


@limit_test(6000, "not all")
async def test_bytes_of_all_memories_in_the_prompt(bench, size):
    # Eight texts of 600 bytes get there only with long ids.
    id = "€" * 64
    room = size - 8 * len(f"- [{id}] \n".encode()) + 1
    texts = [str(n) * ((room + n) // 8) for n in range(8)]
    return await dropped_memories([{"id": id, "text": text} for text in texts])


@limit_test(10, "escalated")
async def test_turns_of_a_collect(bench, size):
    node = sketch.gather("c", "colour", resolvers=[sketch.COLOURS])
    async with open_kernel(sketch.install(bench.plugin(), sketch.flow(node))) as kernel:
        await (flows := Flows(kernel)).register()
        turn = await flows.start("f")
        for _ in range(size):
            turn = await flows.resume(turn.id, "green")
    return turn.status.removeprefix("waiting")
