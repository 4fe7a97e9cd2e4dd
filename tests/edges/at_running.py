"""agent.md, and the running of flows in flows.md."""

import json

from supervisor import open_kernel
from supervisor.agent import Agent, FlowError, Flows, ScriptedModel
from tests.agent import rig
from tests.agent.flows import sketch
from tests.edges.edge import KIB, MIB, edge, nested

CALL = "p__run", {}


async def play(bench, steps):
    async with open_kernel(bench.plugin()) as kernel:
        return await Agent(kernel, ScriptedModel(steps)).run("Go")


async def shown(bench, code):
    result = await play(bench, [("p__run", {"code": code}), "Done."])
    return next(each for each in result.messages if each.role == "tool")


async def pictures(bench, sizes):
    image = "{'type': 'image', 'mimeType': 'image/png', 'data': 'A' * n}"
    message = await shown(bench, f"result = {{'content': [{image} for n in {sizes}]}}")
    return None if len(message.images) == len(sizes) else message.text


async def walk(bench, nodes, message=None, **options):
    async with open_kernel(sketch.install(bench.plugin(), sketch.flow(*nodes))) as kernel:
        await (flows := Flows(kernel)).register()
        try:
            return (await flows.start("f", message, **options)).error
        except FlowError as fault:
            return str(fault)


@edge(4 * MIB, "4194304")
def test_prompt_bytes(bench, size):
    # The prompt is read first, so one that is taken gets as far as the unknown provider.
    done = bench.run("run", "-", "--model", "none:none", input="x" * size)
    return None if "none" in done.stderr else done.stderr


@edge(24, "max_turns")
async def test_turns(bench, size):
    result = await play(bench, [CALL] * (size - 1) + ["Done."])
    return result.stop_reason.removeprefix("completed")


@edge(40, "tool calls")
async def test_tool_calls(bench, size):
    result = await play(bench, [[CALL] * size, "Done."])
    return "".join(each.text for each in result.messages if each.is_error)


@edge(24 * KIB, "bytes omitted")
async def test_result_bytes(bench, size):
    text = (await shown(bench, f"text = 'x' * {size}")).text
    assert len(text) <= 24 * KIB
    return text.strip("x")


@edge(8, "Not shown")
async def test_images(bench, size):
    return await pictures(bench, [4] * size)


@edge(5 * MIB, "Not shown")
async def test_image_bytes(bench, size):
    return await pictures(bench, [MIB, size - MIB])


@edge(16 * KIB, "16,384")
async def test_flow_message(bench, size):
    return await walk(bench, [sketch.say("a", ".")], "é" * size)


@edge(256 * KIB, "would say over")
async def test_flow_speech(bench, size):
    return await walk(bench, [sketch.say("a", "x" * size)])


@edge(500, "500 steps")
async def test_flow_steps(bench, size):
    hops = [
        {"kind": "decide", "id": f"n{n}", "otherwise": sketch.go(f"n{n + 1}")} for n in range(size)
    ]
    return await walk(bench, [*hops, sketch.say(f"n{size}", ".")])


@edge(MIB, "1,048,576")
async def test_flow_result_bytes(bench, size):
    around = len(json.dumps({"content": [{"type": "text", "text": ""}]}))
    code = f"text = 'x' * {size - around}"
    return await walk(bench, [sketch.act("a", args={"code": {"value": code}})])


# The state begins as a copy of the input, and is measured together with the results.
@edge(2 * MIB - 100, "2,097,152", past=2 * MIB + 1)
async def test_flow_input(bench, size):
    return await walk(bench, [sketch.say("a", ".")], input={"": "x" * (size - 16)})


@edge(199, "200 levels", past=201)
async def test_flow_input_nesting(bench, size):
    return await walk(bench, [sketch.say("a", ".")], input={"a": nested(size - 1)})


@edge(8, "nested 8 deep")
async def test_runs_nested(bench, size):
    runs, failures = [], []

    async def descend(arguments, meta):
        if len(runs) <= size:
            try:
                failures.append((await runs[-1].agent.fork("Go")).failure or "")
            except Exception as fault:
                failures.append(str(fault))
        return "ok"

    def step(request):
        return "Done." if request.messages[-1].role == "tool" else ("descend", {})

    host = rig.plugin(tools=[rig.tool("descend", descend)], begin=runs.append)
    async with rig.hosting(host) as kernel:
        await rig.play(kernel, step)
    assert len(failures) == size
    return "".join(failures)
