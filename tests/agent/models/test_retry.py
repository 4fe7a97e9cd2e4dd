"""Retrying a model's transient errors, and falling back to other models."""

import pytest
import trio

from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.agent.models.retry import Retry, RetryingModel
from supervisor.agent.models.scripted import ScriptedModel

REQUEST = ModelRequest("", ())


def busy(retry_after=None):
    return ModelError("busy", is_transient=True, retry_after=retry_after)


async def test_pauses_double_up_to_a_bound_and_a_longer_retry_after_is_honoured(autojump_clock):
    steps = [busy(), busy(), busy(), busy(), busy(0), busy(20), busy(1e9), "At last."]
    notices = []
    model = RetryingModel([ScriptedModel(steps)], notices.append, Retry(8, max_backoff=3))
    assert (await model.complete(REQUEST, print)).message.text == "At last."
    pauses = [0.5, 1, 2, 3, 3, 20, 60]
    assert notices == [f"busy; trying again in {pause} s" for pause in pauses]
    assert trio.current_time() == sum(pauses)


async def test_a_permanent_error_falls_back_at_once_and_only_for_that_request():
    first = ScriptedModel([ModelError("no such model"), "a"], name="first", window=9)
    model = RetryingModel([first, ScriptedModel(["b"], name="second")], print)
    assert [(await model.complete(REQUEST, print)).model for _ in "12"] == ["second", "first"]
    assert (model.name, model.window) == ("first", 9)


async def test_the_last_error_is_raised_when_all_have_failed(autojump_clock):
    first, last = ScriptedModel(lambda request: busy()), ScriptedModel([ModelError("down")])
    with pytest.raises(ModelError, match="down"):
        await RetryingModel([first, last], print).complete(REQUEST, print)
    assert len(first.requests) == 3


async def test_a_request_that_is_too_long_goes_back_to_the_caller():
    first, second = ScriptedModel([ModelError("long", is_too_long=True)]), ScriptedModel(["b"])
    with pytest.raises(ModelError, match="long"):
        await RetryingModel([first, second], print).complete(REQUEST, print)
    assert not second.requests
