"""An unexpected error of plugsup's own leaves a traceback, and is not blamed on the plugin."""

import pytest

from supervisor import open_kernel
from supervisor.bugs import log_bug
from supervisor.kernel.servers.listing import ServerListing
from supervisor.launch import Launcher
from tests.support.workbench import run

SECRET = "dummy-token-0123456789"


def caught(error):
    try:
        raise error
    except Exception as raised:
        return raised


@pytest.mark.parametrize(("owner", "method"), [(Launcher, "launch"), (ServerListing, "fetch")])
async def test_a_bug_costs_one_start_and_is_logged(bench, monkeypatch, caplog, owner, method):
    async def buggy(*_):
        monkeypatch.setattr(owner, method, working)
        raise KeyError(SECRET)

    working = getattr(owner, method)
    monkeypatch.setattr(owner, method, buggy)
    bench.plugin()
    bench.configure(p={"secrets": ["TOKEN"]})
    assert bench.manage("secret", "set", "TOKEN", "--file", input=SECRET).returncode == 0
    async with open_kernel() as kernel:
        assert (await run(kernel, "text = 'recovered'")).text == "recovered"
        [diagnostic] = kernel.diagnostics()["p"]
    assert diagnostic.origin == "plugsup"
    assert "internal error (KeyError), which is not the plugin's fault" in diagnostic.message
    assert "KeyError: '[secret TOKEN]'" in caplog.text
    assert "in buggy" in caplog.text
    assert SECRET not in caplog.text


def test_a_message_is_logged_only_through_a_mask(caplog):
    log_bug("a request", caught(ValueError(SECRET)))
    assert "ValueError" in caplog.text
    assert "in caught" in caplog.text
    assert SECRET not in caplog.text
    log_bug("a request", caught(ValueError(SECRET)), mask=str)
    assert SECRET in caplog.text


def test_causes_and_groups_are_followed_and_stay_text(caplog):
    inner = caught(ValueError("outer"))
    inner.__cause__ = caught(KeyError("root"))
    log_bug("\x1b[2Ja request", ExceptionGroup("two\nlines", [inner]), mask=str)
    assert "KeyError: 'root'" in caplog.text
    assert "\\x1b[2Ja request" in caplog.text
    assert "two\\nlines" in caplog.text


@pytest.mark.parametrize("is_hidden", [True, False])
def test_a_cause_that_was_hidden_stays_out_of_the_log(caplog, is_hidden):
    error = caught(ValueError("outer"))
    error.__context__, error.__suppress_context__ = caught(KeyError(SECRET)), is_hidden
    log_bug("a request", error, mask=str)
    assert (SECRET in caplog.text) != is_hidden


async def test_a_mistake_in_the_config_is_blamed_on_the_config(bench):
    bench.plugin()
    bench.configure(p={"secrets": ["UNSET"]})
    async with open_kernel() as kernel:
        refusal = (await run(kernel)).text
        [diagnostic] = kernel.diagnostics()["p"]
    assert refusal.startswith("Plugin p was ejected because it cannot be started: ")
    assert (diagnostic.origin, diagnostic.section) == ("config.toml", "7.2.2")
    log = bench.run("call", "p__run").stderr
    assert "config.toml: " in log
    assert "mcp.json" not in log
    assert "7.2.2" not in log
