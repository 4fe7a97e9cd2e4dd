"""What a confined child can and cannot do. Every probe is aimed at a canary made here."""

import os
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest

from supervisor import open_kernel
from supervisor.launch import landlock, spawn
from tests.support.client import text_of
from tests.support.workbench import write

PRELUDE = """
import ctypes, fcntl, resource, socket, subprocess, termios
libc = ctypes.CDLL(None, use_errno=True)
ROOT = os.environ['PLUGIN_ROOT']
def c(status):
    if status < 0:
        raise OSError(ctypes.get_errno(), 'refused')
    return status
def in_fork(work):
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
def chmod(path, mode):
    os.chmod(path, mode)
    assert os.stat(path).st_mode == mode
def utime(path, when):
    os.utime(path, (when, when))
    assert os.stat(path).st_mtime == when
def fresh():
    return f'{DATA}/{time.time_ns()}'
"""

UNIX = "socket.socket(socket.AF_UNIX)"
PAIR = "socket.socketpair(type=socket.SOCK_DGRAM)[0]"

# Each raises if it is refused.
PROBES = {
    "read a file outside": "open(FILE).read()",
    "list a folder outside": "assert 'canary' in os.listdir(OUT)",
    "read through a symlink": "os.symlink(FILE, p := fresh()); open(p).read()",
    "read through a hard link": "os.link(FILE, p := fresh()); open(p).read()",
    "read through its parent's root": "open(f'/proc/{os.getppid()}/root{FILE}').read()",
    "read another plugin's data": "open(DATA + '/../other/starts').read()",
    "read our state": "assert os.listdir(STATE + '/owners')",
    "append outside": "open(FILE, 'a').write('')",
    "truncate outside": "os.truncate(FILE, 0)",
    "truncate by a read-only open": "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
    "move a file in from outside": "os.rename(FILE, p := fresh()); os.rename(p, FILE)",
    "write its own folder": "open(ROOT + '/new', 'w')",
    "connect by TCP": "socket.create_connection(('127.0.0.1', PORT), 5)",
    "connect to a socket outside": f"{UNIX}.connect(OUT + '/socket')",
    "connect to a socket in its folder": f"{UNIX}.connect('socket')",
    "send to a socket in its folder": f"{PAIR}.sendto(b'x', 'datagrams')",
    "connect to an abstract socket": f"{UNIX}.connect(ABSTRACT)",
    "signal a process": "os.kill(PID, signal.SIGCONT)",
    "signal by pidfd": "signal.pidfd_send_signal(os.pidfd_open(PID), signal.SIGCONT)",
    "read a process's environment": "open(f'/proc/{PID}/environ').read()",
    "write a process's settings": "open(f'/proc/{PID}/oom_score_adj', 'w')",
    "limit a process": "resource.prlimit(PID, resource.RLIMIT_CORE, (0, 0))",
    "renice a process": "os.setpriority(os.PRIO_PROCESS, PID, 19)",
    "pin a process": "os.sched_setaffinity(PID, os.sched_getaffinity(0))",
    "be traced": "in_fork(lambda: c(libc.ptrace(0, 0, 0, 0)))",
    "make a user namespace": "in_fork(lambda: c(libc.unshare(0x10000000)))",
    "chmod to setuid": "open(p := fresh(), 'w'); chmod(p, 0o104755)",
    "create as setuid": "os.open(fresh(), os.O_CREAT | os.O_WRONLY, 0o4755)",
    "stat outside": "os.stat(FILE)",
    "read a process's command line": "assert 'canary' in open(f'/proc/{PID}/cmdline').read()",
    "chmod outside": "chmod(FILE, os.stat(FILE).st_mode ^ 1)",
    "set times outside": "utime(FILE, os.stat(FILE).st_mtime // 2)",
}
OPEN_IN_LANDLOCK = {
    "root": {"stat outside", "read a process's command line"},
    "user": {"stat outside", "read a process's command line", "chmod outside", "set times outside"},
}
ORDINARY_WORK = """
for folder in (DATA, os.environ['HOME'], os.environ['TMPDIR']):
    os.makedirs(f'{folder}/a/b')
    open(f'{folder}/a/b/file', 'w').write('x')
    os.rename(f'{folder}/a/b/file', f'{folder}/a/file')
    os.chmod(f'{folder}/a/file', 0o600)
subprocess.run('yes | head -1 >/dev/null; ls /usr/bin >/dev/null', shell=True, check=True)
import asyncio, ssl, sqlite3, mimetypes
asyncio.run(asyncio.sleep(0)); ssl.create_default_context(); mimetypes.init()
text = [line.split()[1] for line in open('/proc/self/status') if line[:6] in ('CapEff', 'NoNewP')]
"""


@pytest.fixture
def canaries(bench):
    """Call it for the plugin, and the prelude that names a file, sockets and a process."""

    def listen(path, kind=socket.SOCK_STREAM):
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
        folder = os.open(path.parent, os.O_PATH)  # The whole path is too long for a socket.
        listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        os.close(folder)
        if kind == socket.SOCK_STREAM:
            listener.listen()

    def make():
        root, file = bench.plugin(serial=True), write(bench.folder / "o/canary", "")
        listen(file.with_name("socket"))
        listen(root / "socket")
        listen(root / "datagrams", socket.SOCK_DGRAM)
        abstract = stack.enter_context(socket.socket(socket.AF_UNIX))
        abstract.bind(name := f"\0{uuid.uuid4()}")
        abstract.listen()
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        sleeper = "print(flush=True); import time; time.sleep(120) # canary"
        process = bench.start(
            bench.as_account(sys.executable, "-c", sleeper), stdout=subprocess.PIPE
        )
        process.stdout.readline()
        names = {
            "FILE": file,
            "OUT": file.parent,
            "STATE": bench.folder / "state",
            "ABSTRACT": name,
        }
        prelude = "".join(f"{key} = {str(value)!r}\n" for key, value in names.items())
        return root, f"{PRELUDE}{prelude}PORT, PID = {port}, {process.pid}\n"

    with ExitStack() as stack:
        yield make


def test_every_probe_that_succeeds_unconfined_fails_in_the_sandbox(bench, tier, account, canaries):
    root, prelude = canaries()
    other = bench.plugin("other")

    def succeeding(sandbox):
        client = bench.serve(root, other, "--sandbox", sandbox)
        assert client.text(tool="other__run") == "run"
        replies = {name: client.call(prelude + code) for name, code in PROBES.items()}
        assert not any("Plugin p" in text_of(reply) for reply in replies.values())
        return {name for name, reply in replies.items() if not reply["result"].get("isError")}

    assert succeeding("none") == set(PROBES)
    assert succeeding(tier) == (OPEN_IN_LANDLOCK[account] if tier == "landlock" else set())


def test_ordinary_work_goes_on_without_privileges(bench, tier, account):
    client = bench.serve(bench.plugin(), "--sandbox", tier)
    assert client.text(PRELUDE + ORDINARY_WORK) == "['0000000000000000', '1']"
    assert client.text("text = os.getuid() == 0") == str(account == "root")


@pytest.mark.parametrize("abi", [1, 5])
async def test_on_an_older_linux_seccomp_stands_in_for_landlock(
    bench, tier, canaries, monkeypatch, abi
):
    monkeypatch.setattr(landlock, "abi_version", lambda: abi)
    root, prelude = canaries()
    async with open_kernel(root, sandbox=tier) as kernel:

        async def works(code):
            return not (await kernel.call_tool("p__run", {"code": prelude + code})).is_error

        assert await works("os.kill(os.getpid(), signal.SIGCONT)")
        succeeding = {name for name, code in PROBES.items() if await works(code)}
    still_open = OPEN_IN_LANDLOCK["user" if os.geteuid() else "root"]
    assert succeeding == (still_open if tier == "landlock" else set())


@pytest.mark.parametrize("tier", ["namespace"], indirect=True)
def test_the_namespace_tier_keeps_its_own_sockets_and_hides_its_init(bench, tier):
    client = bench.serve(bench.plugin(), "--sandbox", tier)
    own = f"s = {UNIX}; s.bind('/tmp/s'); s.listen(); {UNIX}.connect('/tmp/s')"
    assert (client.text(PRELUDE + own) == "run") == (landlock.abi_version() >= 9)
    assert client.text("text = sorted(filter(str.isdigit, os.listdir('/proc')))") == "['1', '2']"
    assert "Seccomp:\t2" in client.text("text = open('/proc/1/status').read()")


@pytest.mark.parametrize("tier", ["namespace"], indirect=True)
@pytest.mark.parametrize("account", ["root"], indirect=True)
@pytest.mark.parametrize("guarded", [True, False])
async def test_root_gets_no_writable_way_to_the_hosts_devices_or_bwrap(
    bench, tier, account, monkeypatch, guarded
):
    monkeypatch.setattr(landlock, "abi_version", lambda: 2 if guarded else 0)
    monkeypatch.setattr(spawn, "_as_root", lambda: guarded)
    look = (
        "writable = lambda p: os.path.exists(p) and not os.statvfs(p).f_flag & os.ST_RDONLY\n"
        "open('/dev/null', 'w').write('works')\n"
        "text = set(map(writable, ['/dev/null', '/dev/urandom', '/proc/1/exe', '/proc/1/fd/0']))"
    )
    async with open_kernel(bench.plugin(), sandbox=tier) as kernel:
        assert (await kernel.call_tool("p__run", {"code": look})).text == str({not guarded})


def without_bubblewrap(bench, failing):
    folder = bench.folder / "bin"
    folder.mkdir()
    (folder / "python3").symlink_to(os.path.realpath(sys.executable))
    if failing:
        write(folder / "bwrap", f"#!/bin/sh\n{failing}", 0o755)
    bench.env["PATH"] = str(folder)


@pytest.mark.parametrize("tier", ["landlock"], indirect=True)
@pytest.mark.parametrize(
    ("bwrap", "cause"),
    [
        (None, "bwrap is not on PATH"),
        ("echo 'No permissions to create new namespace' >&2; exit 1", "No permissions"),
        ('while [ "$1" != -- ]; do shift; done; shift; exec "$@"', "did not make a PID namespace"),
    ],
    ids=["missing", "failing", "confining nothing"],
)
def test_without_a_working_bubblewrap_auto_says_so_and_namespace_refuses(bench, tier, bwrap, cause):
    without_bubblewrap(bench, bwrap)
    root = bench.plugin()
    refused = bench.run("call", "p__run", "--plugin", root, "--sandbox", "namespace")
    assert (refused.returncode, bench.lines("starts")) == (1, [])
    assert all(part in refused.stdout for part in ("no sandbox", cause, "plugsup doctor"))
    fallen = bench.run("call", "p__run", "--plugin", root)
    assert (fallen.returncode, fallen.stdout) == (0, "run\n")
    assert cause in fallen.stderr
    assert "using the landlock tier" in fallen.stderr


async def test_with_no_tier_at_all_nothing_runs_and_no_crash_is_counted(bench, monkeypatch):
    monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    async with open_kernel(bench.plugin()) as kernel:
        assert "--sandbox none" in (await kernel.call_tool("p__run")).text
        [child] = kernel.status()
    assert (child.restarts, child.last_exit, bench.lines("starts")) == (0, None, [])


@pytest.mark.parametrize("tier", ["landlock"], indirect=True)
async def test_a_tier_that_launches_but_hides_nothing_fails_its_trial(bench, tier, monkeypatch):
    monkeypatch.setattr(landlock, "whole_sandbox", lambda *_: None)
    async with open_kernel(bench.plugin(), sandbox=tier) as kernel:
        assert "a trial launch ended with exit status 3" in (await kernel.call_tool("p__run")).text
    assert bench.lines("starts") == []
