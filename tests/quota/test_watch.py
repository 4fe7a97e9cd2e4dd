"""The soft caps, on plain processes. Every hog is small, and ends by itself."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

import psutil
import pytest
import trio

from supervisor.quota.cgroup import CgroupDelegation
from supervisor.quota.limiter import Limiter
from supervisor.quota.rules import Isolation
from supervisor.quota.tree import ProcessTree
from supervisor.settings import Quota
from tests.support.workbench import until

MIB = 1 << 20
SCRIPT = """
import ctypes, mmap, os, sys, tempfile, threading, time
MIB, libc, temp = 1 << 20, ctypes.CDLL(None), sys.argv[1]
def fork(work=lambda: 0):
    if not os.fork():
        kept = work()
        time.sleep(30)
        os._exit(0)
def fill(file, size):
    for _ in range(size):
        file.write(os.urandom(1024) * 1024)
    return file
def hog():
    return b"x" * (48 * MIB)
def after_the_main_thread():
    time.sleep(0.2)
    kept = hog()
    open("done", "w").close()
    time.sleep(30)
input()
{}
open("done", "w").close()
time.sleep(30)
"""
HOGS = {
    "heap": ("memory", "kept = hog()"),
    "shared mapping": ("memory", "kept = fill(mmap.mmap(-1, 48 * MIB), 48)"),
    "memfd": ("memory", "kept = fill(open(os.memfd_create('m'), 'wb'), 48)"),
    "spread out": ("memory", "for _ in range(4): fork(lambda: b'x' * (12 * MIB))"),
    "orphan": ("memory", "os.fork() or (fork(hog), os._exit(0))"),
    "own session": ("memory", "fork(lambda: (os.setsid(), hog()))"),
    "no main thread": (
        "memory",
        "threading.Thread(target=after_the_main_thread).start(); libc.pthread_exit(None)",
    ),
    "odd name": ("memory", "libc.prctl(15, b') Z 1\\nVmPTE: 0'); kept = hog()"),
    "forks": ("processes", "for _ in range(12): fork()"),
    "threads": ("processes", "for _ in range(12): threading.Timer(30, int).start()"),
    "file": ("disk", "fill(open('big', 'wb'), 3)"),
    "deleted file": ("disk", "kept = fill(tempfile.TemporaryFile(dir='.'), 3)"),
    "temp file": ("temp", "fill(open(temp + '/big', 'wb'), 3)"),
    "deleted temp file": ("temp", "kept = fill(tempfile.TemporaryFile(dir=temp), 3)"),
}
TIGHT = {"memory": 40 * MIB, "processes": 10, "disk": 2 * MIB, "temp": 2 * MIB}


@pytest.fixture
def start(tmp_path):
    limiter = Limiter(CgroupDelegation(membership=os.devnull))

    def start(code, data=None, **caps):
        data, temp = data or tempfile.mkdtemp(dir=tmp_path), tempfile.mkdtemp(dir=tmp_path)
        guard = limiter.admit(Quota(**caps), Isolation(), [data], temp)
        command = [sys.executable, "-I", "-S", "-c", SCRIPT.format(code), temp]
        options = {"stdin": subprocess.PIPE, "cwd": data, "start_new_session": True}
        child = started.enter_context(subprocess.Popen(command, **options))
        started.callback(guard.close)
        guard.attach(child.pid, child.pid)
        os.write(child.stdin.fileno(), b"\n")
        guard.child, guard.data = psutil.Process(child.pid), data
        return guard

    with ExitStack() as started:
        yield start


def is_done(guard):
    return os.path.exists(f"{guard.data}/done")


def living(guard):
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, FileNotFoundError):  # The oldest psutil lets that through.
            if process.cwd() == guard.data:
                processes.append(process)
    return processes


async def test_each_hog_is_killed_under_a_low_cap_and_spared_under_a_high_one(start):
    spared = [start(code) for _, code in HOGS.values()]
    await until(lambda: all(map(is_done, spared)))
    killed = {name: start(code, **{key: TIGHT[key]}) for name, (key, code) in HOGS.items()}
    for name, guard in killed.items():
        with trio.move_on_after(20):
            assert await guard.wait_for_breach() == guard.breach()
        assert f"over {HOGS[name][0]} = " in str(guard.breach()), name
        assert ("out of memory" in guard.breach()) == (HOGS[name][0] == "memory")
    await until(lambda: not any(map(living, killed.values())))
    assert not any(guard.breach() for guard in spared)
    assert spared[0].rss > 48 * MIB


async def test_pages_that_forks_share_count_once(start):
    guard = start("kept = hog()\nfor _ in range(6): fork()", memory=100 * MIB)
    await until(lambda: is_done(guard))
    await start("kept = hog()", memory=TIGHT["memory"]).wait_for_breach()
    await until(lambda: guard.rss > 48 * MIB)
    assert guard.breach() is None
    assert guard.rss < 100 * MIB


async def test_the_kill_beats_a_tree_that_keeps_forking(start):
    guard = start("for _ in range(6): os.fork(); time.sleep(0.05)", processes=5)
    assert "too many processes" in await guard.wait_for_breach()
    await until(lambda: not living(guard))


async def test_a_plugins_children_share_its_disk(start):
    first = start("fill(open('a', 'wb'), 2)", disk=3 * MIB)
    await until(lambda: is_done(first))
    second = start("fill(open('b', 'wb'), 2)", first.data, disk=3 * MIB)
    assert "disk" in await second.wait_for_breach()
    assert "disk" in await first.wait_for_breach()


async def test_a_busy_child_is_paused_and_resumed_and_never_left_stopped(start):
    spin = "while time.process_time() < 5: pass"
    guard = start(spin, cpu=0.2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(guard.wait_for_breach)
        for status in (psutil.STATUS_STOPPED, psutil.STATUS_RUNNING, psutil.STATUS_STOPPED):
            await until(lambda: guard.child.status() == status)  # noqa: B023
        nursery.cancel_scope.cancel()
    assert guard.child.status() != psutil.STATUS_STOPPED
    assert guard.breach() is None


async def test_an_idle_child_is_not_looked_at(start, monkeypatch):
    idle, looked_at, sample = start(""), [], ProcessTree.sample
    monkeypatch.setattr(
        ProcessTree, "sample", lambda tree: looked_at.append(tree.leader) or sample(tree)
    )
    await until(lambda: is_done(idle))
    busy = start("for _ in range(3000): time.sleep(0.01)")
    await until(lambda: looked_at[-4:] == [busy.child.pid] * 4)


async def test_a_busy_event_loop_does_not_starve_the_watch(start):
    async def keep_busy():
        while True:
            sum(range(10_000))
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_busy)
        with trio.fail_after(20):
            assert (
                "out of memory"
                in await start("fork(hog)", memory=TIGHT["memory"]).wait_for_breach()
            )
        nursery.cancel_scope.cancel()
