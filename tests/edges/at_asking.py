"""The limits in models.md, tried with a fake endpoint on loopback."""

import trio

from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.agent.models.providers import resolve_model
from supervisor.extproto.values import Image, Message, ToolUse
from tests.edges.edge import MIB, advance_clock, limit_test
from tests.support.endpoints import BrokenReply, Endpoint


async def error_after_stall(seconds, **env):
    """The error, if any, `seconds` after a reply has stopped half way."""
    begun, errors = trio.Event(), []

    async def ask(model):
        try:
            request = ModelRequest("", (Message("user", "Hello"),))
            await model.complete(request, lambda text: begun.set())
        except ModelError as error:
            errors.append(str(error))

    with Endpoint("openai", [BrokenReply("Half", "stall")]) as endpoint:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, resolve_model(endpoint.model, endpoint.env | env))
            await begun.wait()
            await advance_clock(seconds)
            await trio.sleep(0.5)
            nursery.cancel_scope.cancel()
    return "".join(errors)


@limit_test(3570, "3600 s", past=3601)
async def test_reply_seconds(bench, size):
    return await error_after_stall(size, PLUGSUP_MODEL_TIMEOUT="3650")


@limit_test(295, "silent for 300 s", past=301)
async def test_silent_seconds(bench, size):
    return await error_after_stall(size)


async def refusal(step):
    with Endpoint("openai", [step]) as endpoint:
        try:
            request = ModelRequest("", (Message("user", "Hello"),))
            await resolve_model(endpoint.model, endpoint.env).complete(request, lambda text: None)
        except ModelError as error:
            return str(error)
    return None


@limit_test(256, "256 tool calls")
async def test_calls_of_a_reply(bench, size):
    return await refusal([("t", {})] * size)


@limit_test(5 * MIB, "a note")
async def test_image_bytes(bench, size):
    image = Image("image/png", "iVBORw0KGgo".ljust(size, "A"))
    messages = (
        Message("user", "Look."),
        Message("assistant", "", (ToolUse("c", "t", "{}"),)),
        Message("tool", "", call_id="c", images=(image,)),
    )
    with Endpoint("openai", ["Seen."]) as endpoint:
        await resolve_model(endpoint.model, endpoint.env).complete(ModelRequest("", messages), str)
    return None if image.data in str(endpoint.requests) else "a note"
