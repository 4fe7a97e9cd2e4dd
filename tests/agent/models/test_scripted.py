"""The scripted model that other tests, and users' tests, run agents on."""

import pytest

from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.agent.models.scripted import ScriptedModel
from supervisor.extproto.values import Message

REQUEST = ModelRequest("Be brief.", (Message("user", "Hello"),))


async def test_each_kind_of_step_is_played_and_then_the_script_runs_out():
    async def echo(request):
        return request.messages[-1].text

    batch = [" Two  calls.", ("add", {"n": 1}), ("add", "{oops")]
    model = ScriptedModel([batch, ("add", {}), echo, KeyError("mine"), ("add",)])
    heard = []
    several, one, echoed = [await model.complete(REQUEST, heard.append) for _ in "123"]
    assert heard == [" ", "Two  ", "calls.", "Hello"]
    calls = several.message.calls + one.message.calls
    assert [call.arguments for call in calls] == ['{"n": 1}', "{oops", "{}"]
    assert min(echoed.usage.input_tokens, echoed.usage.output_tokens) > 0
    for error, words in (KeyError, "mine"), (TypeError, "a step is"), (ModelError, "request 6"):
        with pytest.raises(error, match=words):
            await model.complete(REQUEST, heard.append)
    assert model.requests == [REQUEST] * 6


async def test_the_same_script_never_gives_the_same_id():
    replies = [await ScriptedModel([("add", {})]).complete(REQUEST, print) for _ in "12"]
    assert replies[0].message.calls[0].id != replies[1].message.calls[0].id
