"""Naming a model. Nothing here sends a request."""

import sys

import pytest

from supervisor import open_kernel
from supervisor.agent.keys import mask_keys
from supervisor.agent.models.interface import ModelError
from supervisor.agent.models.providers import resolve_model
from supervisor.agent.models.retry import RetryingModel
from supervisor.store import SecretStore
from tests.support.endpoints import KEY

LOCAL = {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}


def test_a_name_may_hold_colons_and_a_local_server_needs_no_key():
    model = resolve_model("openai:qwen3:8b", LOCAL, window=8192, find_secret={}.__getitem__)
    assert (model.name, model.window) == ("openai:qwen3:8b", 8192)


@pytest.mark.parametrize(
    ("spec", "environ", "words"),
    [
        ("gpt", LOCAL, "'gpt' is not a model. Write openai:NAME or anthropic:NAME"),
        ("openai:", LOCAL, "is not a model"),
        ("openai:a\x1b[2J", LOCAL, r"'openai:a\x1b[2J' is not a model"),
        ("openai:m", {}, "OPENAI_API_KEY is not set"),
        ("anthropic:m", {"ANTHROPIC_API_KEY": " ", "ANTHROPIC_BASE_URL": ""}, "KEY is not set"),
        ("openai:m", {"OPENAI_BASE_URL": "localhost:8080"}, "OPENAI_BASE_URL is not a URL"),
        ("openai:m", {"OPENAI_BASE_URL": "http://127.0.0.1:99999"}, "is not a URL"),
        ("openai:m", {"OPENAI_BASE_URL": f"http://me:{KEY}@127.0.0.1"}, "user or password"),
        ("openai:m", LOCAL | {"OPENAI_API_KEY": f"{KEY}\nmore"}, "Set it again"),
        ("openai:m", LOCAL | {"PLUGSUP_MODEL_TIMEOUT": "nan"}, "a number of seconds"),
    ],
)
def test_a_mistake_is_named_in_one_line(spec, environ, words):
    with pytest.raises(ModelError) as caught:
        resolve_model(spec, environ)
    assert words in str(caught.value)
    assert str(caught.value).isprintable()
    assert KEY not in str(caught.value)


def test_a_key_comes_from_the_environment_and_then_from_the_store(tmp_path):
    store = SecretStore(str(tmp_path), {})

    def key(environ):
        return resolve_model("openai:m", environ, find_secret=store.find).secrets["OPENAI_API_KEY"]

    with pytest.raises(ModelError, match="plugsup secret set OPENAI_API_KEY"):
        key({})
    store.set("OPENAI_API_KEY", "stored", in_file=True)
    assert key({}) == "stored"
    assert key({"OPENAI_API_KEY": "exported\r\n"}) == "exported"


async def test_every_fallbacks_key_is_masked_but_a_placeholder(bench):
    keys = "", KEY, "another-key", "none"
    models = [resolve_model("openai:m", LOCAL | {"OPENAI_API_KEY": key}) for key in keys]
    async with open_kernel() as kernel:
        mask_keys(kernel, RetryingModel(models, print))
        shown = kernel._context.secrets.mask.text(" ".join(keys))
    assert shown == " [secret OPENAI_API_KEY] [secret OPENAI_API_KEY] none"


def test_a_missing_sdk_has_a_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(ModelError, match=r"with its extra \[agent\]"):
        resolve_model("openai:m", LOCAL)
