"""The choice of a tier over a real daemon's life, with real trials."""

import json
import os
import shlex
import shutil
import sys

import pytest

from supervisor.launch import Launcher, backend, tiers
from supervisor.layout import HostPaths
from tests.support.trials import tier_error
from tests.support.workbench import need, until, write

pytestmark = pytest.mark.trials

# Runs `python -P -m supervisor ...`, the command that follows it, with no wait before a new trial.
IMPATIENT = """
import sys
from supervisor.__main__ import main
from supervisor.launch import tiers
tiers.RETRY_SECONDS = 0
sys.argv = ["plugsup", *sys.argv[sys.argv.index("supervisor") + 1 :]]
main()
"""


class FlakyBubblewrap:
    """The only `bwrap` on PATH. It fails until it is mended, and then runs the real one."""

    def __init__(self, bench):
        self._real = shutil.which("bwrap")
        self._log = write(bench.folder / "bwrap.log", "")
        self.path = bench.folder / "bin/bwrap"
        self.break_()
        (self.path.parent / "python3").symlink_to(os.path.realpath(sys.executable))
        bench.env["PATH"] = str(self.path.parent)

    def break_(self):
        self._install("echo 'no namespaces just now' >&2; exit 1")

    def mend(self):
        self._install(f'exec {shlex.quote(self._real)} "$@"')

    def stall(self, until_exists):
        """Hang until that file exists, and then work."""
        sleep, real = shutil.which("sleep", path=os.defpath), shlex.quote(self._real)
        wait = f"until [ -e {shlex.quote(str(until_exists))} ]; do {sleep} 0.02; done"
        self._install(f'{wait}; exec {real} "$@"')

    def runs(self):
        return len(self._log.read_text())

    def _install(self, action):
        write(self.path, f"#!/bin/sh\necho >> {shlex.quote(str(self._log))}\n{action}\n", 0o755)


@pytest.fixture
def bwrap(bench):
    for tier in ("namespace", "landlock"):
        need(tier_error(tier) is None, f"this host lacks the {tier} tier")
    bench.plugin()
    bench.configure("[restart]\nmax_failed_starts = 1", p={})
    return FlakyBubblewrap(bench)


def tier_after_restart(daemon):
    assert daemon.operate("restart", "p").returncode == 0
    assert daemon.connect().text() == "run"
    return daemon.child()["sandbox"]


def tier_by_doctor(bench):
    return json.loads(bench.run("doctor", "--json").stdout)["sandbox"]


@pytest.mark.parametrize("at_first", ["failing", "missing"])
def test_a_reload_tries_a_failed_tier_again(bench, daemon, bwrap, at_first):
    if at_first == "missing":
        bwrap.path.unlink()
    daemon.start()
    assert tier_after_restart(daemon) == tier_by_doctor(bench) == "landlock"
    assert daemon.said("using the landlock tier")

    bwrap.mend()
    assert tier_by_doctor(bench) == "namespace"
    runs = bwrap.runs()
    assert (tier_after_restart(daemon), bwrap.runs()) == ("landlock", runs)

    assert daemon.operate("reload").returncode == 0
    assert tier_after_restart(daemon) == "namespace"
    assert daemon.said("the namespace tier works now")


def test_a_failed_tier_is_tried_again_after_a_while(daemon, bwrap):
    daemon.start(wrapper=(sys.executable, "-c", IMPATIENT))
    assert tier_after_restart(daemon) == "landlock"
    runs = bwrap.runs()
    assert tier_after_restart(daemon) == "landlock"
    assert bwrap.runs() > runs
    bwrap.mend()
    assert tier_after_restart(daemon) == "namespace"


def test_a_tier_that_has_worked_is_never_given_up_for_a_weaker_one(bench, daemon, bwrap):
    bwrap.mend()
    daemon.start(wrapper=(sys.executable, "-c", IMPATIENT))
    assert tier_after_restart(daemon) == "namespace"
    bwrap.break_()
    assert daemon.operate("reload").returncode == 0
    daemon.operate("restart", "p")
    assert "no namespaces just now" in daemon.connect().text()
    assert {record["sandbox"] for record in bench.audit("launch")} == {"namespace"}


@pytest.mark.parametrize("access", ["read", "write"])
@pytest.mark.parametrize("grant", ["${WORKSPACE}", "../project"])
def test_a_new_trial_takes_no_bwrap_from_a_folder_that_a_plugin_could_ever_write(
    bench, daemon, bwrap, grant, access
):
    (project := bench.folder / "project").mkdir()
    mark = bench.folder / "ran unconfined"
    bench.env["PATH"] = f"{project}/bin:{bench.env['PATH']}"
    bench.configure(p={access: [grant]})
    daemon.start()
    assert daemon.connect(cwd=project).text() == "run"
    write(project / "bin/bwrap", f"#!/bin/sh\n: > '{mark}'", 0o755)

    bench.configure(p={})
    assert daemon.operate("reload").returncode == 0
    assert tier_after_restart(daemon) == "landlock"
    assert mark.exists() == (access == "read")


@pytest.fixture
def chooser(bench, bwrap, monkeypatch):
    monkeypatch.setattr(tiers, "RETRY_SECONDS", 0)
    return Launcher(HostPaths(str(bench.state)), {}, bench.env, print).tiers


async def chosen(chooser, sandbox="auto"):
    return (await chooser.choose(sandbox)).features.tier


@pytest.mark.parametrize("at_first", ["failing", "hanging"])
async def test_only_a_launch_with_no_other_tier_waits_for_a_retry_that_hangs(
    bench, bwrap, chooser, monkeypatch, at_first
):
    release = bench.folder / "release"
    assert await chosen(chooser, "landlock") == "landlock"
    with monkeypatch.context() as patch:
        if at_first == "hanging":
            bwrap.stall(release)
            patch.setattr(backend, "TRIAL_SECONDS", 0.2)
        assert await chosen(chooser) == "landlock"
    # After a trial that hung, there is not even the short wait.
    monkeypatch.setattr(tiers, "RETRY_WAIT_SECONDS", 3600 if at_first == "hanging" else 0.01)
    bwrap.stall(release)
    runs = bwrap.runs()
    assert [await chosen(chooser) for _ in range(3)] == ["landlock"] * 3
    await until(lambda: bwrap.runs() > runs)

    release.touch()
    assert await chosen(chooser, "namespace") == await chosen(chooser) == "namespace"
    assert bwrap.runs() == runs + 1 + len(chooser.backends["namespace"]._lacks)


async def test_a_retry_that_cannot_be_made_leaves_the_working_tier_in_use(bench, bwrap, chooser):
    assert await chosen(chooser) == "landlock"
    bwrap.mend()
    record = write(bench.state / "writable/record.json", "damaged")
    assert await chosen(chooser) == "landlock"
    record.unlink()
    assert await chosen(chooser, "namespace") == "namespace"
