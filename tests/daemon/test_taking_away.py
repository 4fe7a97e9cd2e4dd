"""What a command takes away is gone when it ends, whatever else is broken or in flight."""

import signal

import pytest

from tests.support.client import text_of
from tests.support.workbench import eventually, write

ENDED = "p was stopped at once, which ended 1 call in flight."


@pytest.fixture
def client(bench, daemon):
    """A client of a daemon in which p has the secrets K and L, and q has nothing."""
    bench.plugin(tools=["run", "other"]), bench.plugin("q")
    bench.configure(p={"secrets": ["K", "L"], "sandbox": "none"}, q={"sandbox": "none"})
    bench.env["PLUGSUP_SOCKET"] = str(daemon.path)
    for name in "KL":
        bench.manage("secret", "set", name, input="canary-value-1")
    return daemon.start().connect()


@pytest.fixture
def begin_long_call(bench, client, blocking_code):
    def begin():
        before = len(bench.lines("calls"))
        call = client.begin(blocking_code)
        eventually(lambda: len(bench.lines("calls")) > before)
        return call

    return begin


def test_a_call_in_flight_ends_with_its_right_although_another_plugin_is_broken(
    bench, daemon, client, begin_long_call
):
    def change(*words, input=""):
        done = bench.manage(*words, input=input)
        assert (done.returncode, "q: plugin.json" in done.stderr) == (0, True)
        return done.stdout

    assert client.text("text = starts", "q__run") == "1"
    write(bench.plugins / "q" / "plugin.json", "{")
    call = begin_long_call()
    assert "without a restart" in change("set", "p", "tools.deny=other")
    assert "still finishing 1 call" in change("secret", "set", "K", input="canary-value-2")
    assert ENDED in change("revoke", "p", "--secret", "L")
    assert "reloaded, removed" in text_of(client.reply(call))
    for take, give in [
        (["set", "p", "tools.deny=run"], ["set", "p", "tools.deny="]),
        (["set", "p", "enabled=false"], ["set", "p", "enabled=true"]),
        (["secret", "remove", "K"], ["revoke", "p", "--secret", "K"]),
    ]:
        call = begin_long_call()
        assert ENDED in change(*take)
        assert client.reply(call)["result"]["isError"]
        change(*give)

    assert client.text("text = starts", "q__run") == "1"
    assert daemon.operate("reload").returncode == 1
    change("set", "q", "tools.ask=run")
    assert "approval" in client.text("", "q__run")
    record = (bench.state / "changes.json").read_text()
    assert "canary" not in record
    assert "K" not in record


def test_a_broken_config_keeps_nothing_in_use(bench, daemon, client):
    assert client.text("text = len(os.environ['K'])") == "14"
    config = bench.state / "config.toml"
    config.write_text(config.read_text() + "[")
    removed = bench.manage("secret", "remove", "K")
    assert (removed.returncode, "has reloaded p" in removed.stdout) == (0, True)
    assert "the secret K is not set" in client.text()

    assert bench.manage("set", "q", "call_timeout=5").returncode == 1
    assert client.text("", "q__run") == "run"
    revoked = bench.manage("revoke", "q", "--all")
    assert (revoked.returncode, "has ejected q instead" in revoked.stderr) == (1, True)
    assert "ejected" in client.text("", "q__run")


def test_two_claims_to_one_seam_do_not_hold_up_a_revocation(bench, client):
    for name in "pq":
        bench.manage("grant", name, "--power", "seam:memory")
    assert "both claim" in bench.manage("revoke", "p", "--secret", "K").stderr
    assert client.text("text = 'K' in os.environ") == "False"


def test_a_daemon_that_is_stopping_follows_too(bench, daemon, client, begin_long_call):
    call = begin_long_call()
    daemon.process.terminate()
    eventually(lambda: daemon.said("stopping"))
    bench.manage("revoke", "p", "--secret", "K")
    assert "reloaded, removed" in text_of(client.reply(call))


def test_a_daemon_that_does_not_answer_fails_the_command(bench, daemon, client, monkeypatch):
    monkeypatch.setattr("supervisor.cli.live.RELOAD_SECONDS", 0.05)
    daemon.process.send_signal(signal.SIGSTOP)
    revoked = bench.manage("revoke", "p", "--secret", "K")
    assert (revoked.returncode, "NOT in effect" in revoked.stderr) == (1, True)
