"""Commands take effect in a running plugsup, and an ejection ends with its cause."""

import errno
import json
import os
import shutil

import pytest
import trio

from supervisor import open_kernel
from supervisor.embed import KernelOptions, reload
from supervisor.kernel.servers import moved, recovery
from tests.support.client import TIMEOUT, text_of
from tests.support.workbench import eventually, run, until, write

RELOADED = "In effect: the running daemon has reloaded p.\n"


def test_each_command_is_in_effect_when_it_ends(bench, daemon):
    bench.plugin(tools=["run", "other"])
    bench.plugin("q")
    bench.configure(p={}, q={})
    bench.env["PLUGSUP_SOCKET"] = str(daemon.path)
    note = write(bench.folder / "note", "hello")

    def change(*words, input=""):
        done = bench.manage(*words, input=input)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "daemon" not in change("secret", "set", "K", input="canary-value-1")
    client = daemon.start().connect()
    assert client.text("text = starts", "q__run") == "1"
    probe = f"text = os.environ.get('K', '-')[-1] + str(os.path.exists('{note}'))"
    assert client.text(probe) == "-False"
    assert change("grant", "p", "--secret", "K", "--read", note).endswith(RELOADED)
    assert client.text(probe) == "1True"
    assert change("secret", "set", "K", input="canary-value-2").endswith(RELOADED)
    assert client.text(probe) == "2True"
    assert change("secret", "remove", "K").endswith(RELOADED)
    assert "the secret K is not set" in text_of(client.call(probe))
    assert change("revoke", "p", "--all").endswith(RELOADED)
    assert client.text(probe) == "-False"
    starts = client.text("text = starts")
    said = change("set", "p", "tools.deny=other,typo", "call_timeout=99", "idle_timeout=99")
    assert said.endswith("has changed p without a restart.\n")
    assert (client.names(), client.text("text = starts")) == (["p__run", "q__run"], starts)
    assert "'typo' under `tools` matches none" in daemon.operate("logs").stdout
    answer = json.loads(change("set", "p", "enabled=false", "--json"))
    assert answer["daemon"] == {"changes": {"p": "removed"}, "error": None, "in_effect": True}
    assert client.names() == ["q__run"]

    assert "now serves r" in change("install", bench.plugin("r"), "--yes")
    assert client.text("text = 7", "r__run") == "7"
    write(bench.plugins / "r" / "news", "")
    assert "has reloaded r" in change("update", "r", "--yes")
    assert "now serves added" in change("add", "added", "--", "python3", "-V")
    assert "no longer serves r" in change("remove", "r")
    assert client.text("text = starts", "q__run") == "1"


def test_trust_is_in_effect_without_a_restart(bench, daemon):
    bench.plugin()
    bench.configure(p={"pin": True})
    bench.env["PLUGSUP_SOCKET"] = str(daemon.path)
    client = daemon.start().connect()
    client.call()
    bench.plugin(tools=["run", "new"])
    daemon.json("reload")
    assert (client.text("text = starts"), "p__new" in client.names()) == ("2", False)
    assert bench.manage("trust", "p", "--yes").returncode == 0
    assert (client.text("text = starts"), "p__new" in client.names()) == ("2", True)


@pytest.mark.parametrize("front", ["serve", "daemon"])
def test_a_plugsup_that_commands_cannot_reach_follows_them(bench, daemon, front):
    bench.plugin()
    bench.configure(p={"secrets": ["K"]})
    bench.manage("secret", "set", "K", input="canary-value-1")
    client = bench.serve() if front == "serve" else daemon.start().connect()
    probe = "text = os.environ['K'][-1]"
    assert client.text(probe) == "1"
    bench.manage("secret", "set", "K", input="canary-value-2")
    eventually(lambda: client.text(probe) == "2")


async def test_a_running_process_follows_its_new_timeouts(bench):
    bench.plugin()
    bench.configure(p={})
    async with open_kernel() as kernel:
        await run(kernel)
        bench.configure(p={"call_timeout": 0.05})
        await reload(kernel, KernelOptions())
        assert "timed out" in (await run(kernel, "result = None")).text
        bench.configure(p={"idle_timeout": 0.05})
        await reload(kernel, KernelOptions())
        await until(lambda: state_of(kernel) == "idle")
    assert len(bench.lines("starts")) == 1


async def test_a_new_timeout_ends_an_ejection(bench):
    bench.plugin()
    bench.configure("[restart]\nmax_failed_starts = 1", p={"start_timeout": 0.001})
    async with open_kernel() as kernel:
        await until(lambda: state_of(kernel) == "ejected")
        bench.configure(p={})
        await reload(kernel, KernelOptions())
        await until(lambda: state_of(kernel) == "running")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(recovery, "LONGEST_PAUSE", 0.02)
    monkeypatch.setattr(recovery, "PAUSE_FACTOR", 0)


def state_of(kernel):
    [child] = kernel.status()
    return child.state


async def test_a_refusal_ends_by_itself_and_is_logged_once(bench, impatient):
    bench.plugin()
    config = bench.configure(p={"read": [missing := bench.folder / "later"]})
    async with open_kernel(config=config) as kernel:
        for _ in range(3):
            assert "Create it" in (await run(kernel)).text
        missing.mkdir()
        await until(lambda: state_of(kernel) == "running")
        assert not (await run(kernel)).is_error
    assert len(bench.audit("launch_refused", "ejection")) == 2


async def test_the_next_call_finds_a_secret_that_was_set_unless_the_user_ejected(bench):
    bench.plugin()
    async with open_kernel(config=bench.configure(p={"secrets": ["K"]})) as kernel:
        assert "plugsup secret set K" in (await run(kernel)).text
        bench.manage("secret", "set", "K", input="canary-value-1")
        assert not (await run(kernel)).is_error
        kernel.eject("p")
        assert "ejected by the user" in (await run(kernel)).text


FAILS_WHILE_BROKEN = "if os.path.exists(DATA + '/broken'): sys.exit('cannot write')"


def broken_plugin(bench):
    root = bench.plugin(before=FAILS_WHILE_BROKEN)
    bench.claim_data()
    write(bench.data() / "broken", "")
    return root


async def test_a_call_gives_a_failed_start_another_try_after_a_pause(bench, monkeypatch):
    async with open_kernel(broken_plugin(bench), sandbox="none") as kernel:
        assert "cannot write" in (await run(kernel)).text
        (bench.data() / "broken").unlink()
        assert "cannot write" in (await run(kernel)).text
        monkeypatch.setattr(recovery, "RETRY_SECONDS", 0)
        assert not (await run(kernel)).is_error


async def test_a_full_disk_that_gains_room_ends_the_ejection(bench, impatient, monkeypatch):
    free, looks = {"/": 0}, []
    monkeypatch.setattr(recovery, "_free_bytes", lambda paths: looks.append(paths) or dict(free))
    async with open_kernel(broken_plugin(bench), sandbox="none") as kernel:
        assert "cannot write" in (await run(kernel)).text
        (bench.data() / "broken").unlink()
        looks.clear()
        await until(lambda: len(looks) > 2)
        assert state_of(kernel) == "ejected"
        free["/"] = 1 << 20
        await until(lambda: state_of(kernel) == "running")


@pytest.mark.parametrize("case", ["workspace", "network mount", "cwd in a grant", "unguarded"])
async def test_a_folder_that_was_moved_and_made_again_is_the_new_one(bench, monkeypatch, case):
    file = write(bench.folder / "code" / "project" / "file", "old")
    project, backup = file.parent, bench.folder / "code" / "backup"
    grant = project.parent if case == "cwd in a grant" else "${WORKSPACE}"
    bench.plugin()
    config = bench.configure(p={"write": [grant], "cwd": {"s": project}})
    if case == "network mount":
        monkeypatch.setattr(moved, "_network_devices", lambda: {project.stat().st_dev})
    if case == "unguarded":
        monkeypatch.setattr(moved, "_paths_of", lambda *_: {})
    async with open_kernel(config=config, workspace=project) as kernel:
        assert (await run(kernel, "text = open('file').read()")).text == "old"
        shutil.move(project, backup)
        write(file, "new")
        await run(kernel, "open('file', 'a').write(' edited')")
        assert (await run(kernel, "text = starts")).text == ("1" if case == "unguarded" else "2")
    expected = ("new", "old edited") if case == "unguarded" else ("new edited", "old")
    assert (file.read_text(), (backup / "file").read_text()) == expected


SAVES_AT_THE_END = "open('file', 'w').write('saved')"


@pytest.mark.parametrize("is_guarded", [True, False])
async def test_between_calls_a_moved_folder_is_left_alone(bench, monkeypatch, is_guarded):
    project = write(bench.folder / "code" / "project" / "file", "old").parent
    bench.plugin(after=SAVES_AT_THE_END)
    config = bench.configure(p={"write": [project], "cwd": {"s": project}})
    monkeypatch.setattr(moved, "WATCH_SECONDS", 0.02 if is_guarded else 1e6)
    async with open_kernel(config=config) as kernel:
        await run(kernel)
        backup = project.rename(bench.folder / "backup")
        if is_guarded:
            await until(lambda: state_of(kernel) == "idle" and not bench.plugin_processes())
            # What a plugin with a grant on the parent could have put in its place.
            project.symlink_to(write(bench.folder / "private" / "file", "canary").parent)
            assert "symlink" in (await run(kernel, "text = open('file').read()")).text
    assert (backup / "file").read_text() == ("old" if is_guarded else "saved")


async def test_a_move_ends_a_call_in_flight_but_an_outage_does_not(bench, monkeypatch):
    project = write(bench.folder / "project" / "file", "").parent
    bench.plugin()
    monkeypatch.setattr(moved, "WATCH_SECONDS", 0.01)
    failures, stat = [], os.stat

    def flaky_stat(path, **options):
        if path == str(project) and bench.lines("calls") and len(failures) < 3:
            failures.append(OSError(errno.EIO, "down"))
            raise failures[-1]
        return stat(path, **options)

    async def move_after_the_outage():
        await until(lambda: len(failures) == 3)
        assert state_of(kernel) == "running"
        project.rename(bench.folder / "backup")

    monkeypatch.setattr(os, "stat", flaky_stat)
    config = bench.configure(p={"write": [project]})
    async with open_kernel(config=config) as kernel, trio.open_nursery() as nursery:
        nursery.start_soon(move_after_the_outage)
        assert "project was moved" in (await run(kernel, "note('calls', id); result = None")).text


async def test_the_command_that_an_error_advises_works(bench):
    bench.plugin()
    config = bench.configure(p={"call_timeout": 0.25})
    async with open_kernel(config=config) as kernel:
        await kernel.list_tools(wait=TIMEOUT)
        line, _ = (await run(kernel, "result = None")).text.split("\n")
    _, *words = line.partition("The user can change that: ")[2].split()
    assert "call_timeout = 0.5  (was 0.25)" in bench.manage(*words).stdout
