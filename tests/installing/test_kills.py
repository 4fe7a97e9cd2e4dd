"""A kill at any step, or a second command, leaves the old state or the new one."""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from supervisor.install import changes
from supervisor.install.installer import install_generated
from supervisor.store import load_config
from supervisor.store.grants import Grant
from tests.installing.sources import install, installed_plugins
from tests.support.workbench import write

# Every step that another command could see is one of these. The rest writes drafts.
STEPS = ("os.rename", "os.rmdir")


def fork_with_hook(action, hook):
    if pid := os.fork():
        return pid
    try:
        sys.addaudithook(hook)
        os._exit(getattr(action(), "returncode", 0))
    finally:
        os._exit(9)


def exit_status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kill_at_step(step):
    count = itertools.count()
    return lambda event, _: event in STEPS and next(count) == step and os.kill(os.getpid(), 9)


def in_effect(bench):
    config = load_config(None)
    return [
        (p["digest"], p["changed"], config.settings_for(p["path"]).hosts, os.path.exists(p["data"]))
        for p in installed_plugins(bench).values()
    ]


def on_disk(bench):
    config = bench.state / "config.toml"
    found = [len([*bench.state.glob(each)]) for each in ("temp/*", "installed/trees/*/*")]
    found += [len([*bench.state.glob(f"installed/{each}/*")]) for each in ("records", "data")]
    return found, load_config(None).plugins and config.exists() and config.read_text()


@pytest.mark.parametrize("kind", ["install", "generated", "update", "rollback", "purge"])
def test_a_kill_at_each_step(bench, kind):
    root = bench.plugin()
    if kind not in ("install", "generated"):
        install(bench, root)
        install(bench, bench.plugin(release=2))
        bench.manage("grant", "p", "--host", "example.com")
        write(Path(installed_plugins(bench)["p"]["data"], "mark"), "")
        bench.plugin(release=3)
    action = {
        "install": lambda: bench.manage("install", root, "--yes"),
        "generated": lambda: install_generated(root, "l", None, [Grant("hosts", "example.com")]),
        "update": lambda: bench.manage("update", "--yes"),
        "rollback": lambda: bench.manage("update", "p", "--rollback"),
        "purge": lambda: bench.manage("remove", "p", "--purge"),
    }[kind]
    changes.clean_up()
    saved = shutil.copytree(bench.state, bench.folder / "saved")
    old = in_effect(bench), on_disk(bench)
    action()
    new = in_effect(bench), on_disk(bench)
    assert old[0] != new[0]
    for step in itertools.count():
        shutil.rmtree(bench.state)
        shutil.copytree(saved, bench.state)
        if (ended := exit_status(fork_with_hook(action, kill_at_step(step)))) != -signal.SIGKILL:
            break
        found = in_effect(bench)
        changes.clean_up()
        assert (found, on_disk(bench)) in (old, new)
        assert kind != "purge" or found or not load_config(None).uninstalled
    assert (ended, step > 0) == (0, True)


@pytest.mark.parametrize("is_same", [True, False])
def test_of_two_installs_at_once_one_source_wins_whole(bench, is_same):
    roots = [bench.plugin(), bench.plugin(folder=None if is_same else bench.folder / "other")]
    (ready, arrive), (go, release), once, staged = os.pipe(), os.pipe(), iter([True]), []

    def meet(event, arguments):
        """Wait at the first lock after staging, when both have been shown that the name is free.

        It looks at no folder: the other process may be deleting its own, and an error here would
        fail the install.
        """
        is_lock = event == "open" and str(arguments[0]).endswith("install.lock")
        if is_lock and staged and next(once, False):
            os.write(arrive, b".")
            os.read(go, 1)
        if event == "os.rename" and "/temp/" in str(arguments[0]):
            staged.append(True)

    pids = [fork_with_hook(lambda r=r: bench.manage("install", r, "--yes"), meet) for r in roots]
    assert os.read(ready, 1) + os.read(ready, 1) == b".."
    os.write(release, b"..")
    assert sorted(map(exit_status, pids)) == [0, 0 if is_same else 1]
    for fd in (ready, arrive, go, release):
        os.close(fd)
    changes.clean_up()
    [found] = json.loads(bench.manage("list", "--json").stdout)["plugins"]
    assert (found["changed"], on_disk(bench)[0]) == (None, [0, 1, 1, 0])
