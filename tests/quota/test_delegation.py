"""The cgroup path, on a tree of plain files. tests/guest runs it on a real one."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from supervisor.quota.cgroup import CgroupDelegation
from supervisor.quota.limiter import Limiter
from supervisor.quota.rules import Isolation
from supervisor.settings import Quota
from tests.support.workbench import write


class FakeUnit:
    """The cgroup of a systemd unit, as plain files."""

    def __init__(self, folder, name="system.slice/plugsup.service"):
        self.mount, self.membership = folder / "cgroup", write(folder / "own", f"0::/{name}\n")
        self.path = self.mount / name
        write(self.path / "cgroup.controllers", "cpuset cpu io memory pids\n")
        write(self.path / "cgroup.subtree_control", "")
        write(self.path / "cgroup.procs", f"{os.getpid()}\n")

    def limiter(self):
        return Limiter(CgroupDelegation(self.mount, self.membership))

    def launches(self):
        return sorted(self.path.glob("plugsup-*"))

    def files(self):
        return {path: path.is_file() and path.read_text() for path in self.mount.rglob("*")}


@pytest.fixture
def unit(tmp_path, monkeypatch):
    # A cgroup's files go with it.
    monkeypatch.setattr(Path, "rmdir", shutil.rmtree)
    unit = FakeUnit(tmp_path)
    try:
        os.setxattr(unit.path, "user.delegate", b"1")
    except OSError:
        pytest.skip("the temp folder takes no extended attributes")
    return unit


def admit(limiter, **caps):
    return limiter.admit(Quota(**caps), Isolation(), [], None)


def hard(strengths):
    return {key for key in strengths if strengths[key] == "hard"} - {"open_files"}


def test_asking_for_the_strengths_changes_nothing(unit):
    before = unit.files()
    assert hard(unit.limiter().strengths(Isolation())) == {"memory", "processes", "cpu"}
    assert unit.files() == before


def test_a_launch_has_a_cgroup_until_it_is_closed(unit):
    guard = admit(unit.limiter(), memory=1 << 26, processes=9, cpu=0.25)
    (cgroup,) = unit.launches()
    assert (unit.path / "plugsup/cgroup.procs").read_text() == str(os.getpid())
    assert {file.name: file.read_text() for file in cgroup.iterdir()} == {
        "memory.max": "67108864",
        "memory.swap.max": "0",
        "memory.oom.group": "1",
        "pids.max": "9",
        "cpu.max": "25000 100000",
    }
    with subprocess.Popen(["sleep", "30"], start_new_session=True) as child:
        guard.attach(child.pid, child.pid)
        assert (cgroup / "cgroup.procs").read_text() == str(child.pid)
        guard.close()
    guard.close()
    assert not unit.launches()
    assert guard.breach() is None


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ("max 9\noom 1\noom_kill 2\n", "out of memory: Linux killed it at memory = 1G (a hard"),
        ("max 0\noom 0\noom_kill 1\n", "below its own cap"),
        ("max 9\noom 0\noom_kill 0\n", "None"),
    ],
)
def test_the_cause_of_a_kill_outlives_the_cgroup(unit, events, cause):
    guard = admit(unit.limiter())
    write(unit.launches()[0] / "memory.events", events)
    guard.close()
    assert cause in str(guard.breach())


def test_a_missing_controller_leaves_only_its_own_cap_soft(unit):
    write(unit.path / "cgroup.controllers", "memory pids\n")
    assert hard(admit(unit.limiter()).strengths) == {"memory", "processes"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: os.removexattr(path, "user.delegate"),
        lambda path: os.setxattr(path, "user.delegate", b"0"),
        lambda path: write(path / "cgroup.procs", f"{os.getpid()}\n{os.getppid()}\n"),
        lambda path: write(path / "cgroup.procs", f"{os.getpid()}\n0\n"),
        lambda path: write(path / "plugsup/cgroup.procs", f"{os.getppid()}\n"),
        lambda path: (path / "init.scope").mkdir(),
        lambda path: write(path / "cgroup.controllers", ""),
    ],
    ids=["unmarked", "refused", "stranger", "unseen", "other kernel", "other cgroup", "version 1"],
)
def test_a_cgroup_that_is_not_ours_is_left_alone(unit, spoil):
    spoil(unit.path)
    before = unit.files()
    assert not hard(admit(unit.limiter()).strengths)
    assert unit.files() == before


def test_a_dead_kernels_cgroups_go_and_those_of_another_limiter_stay(unit):
    leftover = write(unit.path / "plugsup-dead-0/cgroup.procs", "").parent
    admit(unit.limiter())
    write(unit.membership, "0::/system.slice/plugsup.service/plugsup\n")
    assert "memory" in hard(admit(unit.limiter()).strengths)
    assert len(unit.launches()) == 2
    assert not leftover.exists()


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_a_users_own_systemd_is_asked(tmp_path, monkeypatch, answer):
    name = f"user.slice/user@{os.getuid()}.service/app.slice/run.scope"
    script = f"#!/bin/sh\necho ControlGroup=/{name}\necho Delegate={answer}\n"
    monkeypatch.setattr(os, "defpath", str(write(tmp_path / "systemctl", script, 0o755).parent))
    assert bool(hard(FakeUnit(tmp_path, name).limiter().strengths(Isolation()))) == (
        answer == "yes"
    )
