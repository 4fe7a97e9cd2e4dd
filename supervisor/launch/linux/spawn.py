"""Start a plan's process in a tier, through the shim."""

import functools
import marshal
import os
import resource
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader

import trio
from msgspec import Struct

from supervisor.egress import proxy_variables
from supervisor.launch.linux import bubblewrap, landlock, seccomp
from supervisor.launch.linux.listeners import EgressSpec, bind_listeners
from supervisor.launch.process import Process
from supervisor.launch.values import LaunchSpec, PinnedPath, RefusedError
from supervisor.quota.guard import LimitGuard
from supervisor.settings import Tier

# Outside any venv: the shim needs only the standard library.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

# As source, the shim would be compiled anew at each launch, which adds a tenth to its cost.
_RUN_BYTECODE = "import marshal; exec(marshal.loads(open({}, 'rb').read()))"
_CREDENTIALS = struct.Struct("iII")


class HostSupport(Struct, frozen=True):
    """What this machine offers to build a sandbox from."""

    abi: int
    bwrap: str | None


def lift_file_limit() -> None:
    """Each child costs us descriptors, and one plugin may have enough children to use up 1,024."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def spawn(
    plan: LaunchSpec,
    tier: Tier,
    host: HostSupport,
    resources: ExitStack,
    guard: LimitGuard | None = None,
    egress: EgressSpec | None = None,
) -> Process:
    """Return once the plan's program runs. The process takes over what `resources` holds."""
    abi = host.abi
    with ExitStack() as ours, ExitStack() as theirs:
        stdin, their_stdin = _pipe(resources, theirs, we_read=False)
        stdout, their_stdout = _pipe(resources, theirs, we_read=True)
        stderr, their_stderr = _pipe(resources, theirs, we_read=True)
        control, their_control = socket.socketpair()
        ours.enter_context(control).setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        # stdin and stdout go round bubblewrap, which would hold them open after the child's end.
        passed = [theirs.enter_context(their_control).fileno(), their_stdin, their_stdout]
        passed.append(shim := _in_memory(_shim_bytecode(), theirs))
        argv = [PYTHON, "-I", "-S", "-c", _RUN_BYTECODE.format(shim), str(their_control.fileno())]
        argv += [str(int(family)) for family in (egress.families if egress else ())]
        ruleset = None
        if tier == "namespace":
            argv[:0] = _bubblewrap(plan, host, passed, theirs)
            if abi >= landlock.MOVE_ABI:
                ruleset = landlock.within_namespace(abi, theirs)
        elif tier == "landlock":
            ruleset = landlock.whole_sandbox(plan, abi, theirs)
        passed += [] if ruleset is None else [ruleset]

        # Not from a worker thread: --die-with-parent follows the thread that spawned.
        leader = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=their_stderr,
            pass_fds=passed,
            cwd="/",
            env={},
            start_new_session=True,
        )
        theirs.close()
        process = Process(leader, tier, (stdin, stdout, stderr), resources.pop_all(), guard)
        try:
            if tier != "namespace":
                process.tether()
            channel, env = trio.socket.from_stdlib_socket(control), dict(plan.env)
            sockets = await _hear_from_shim(process, channel)
            if egress:
                process.doors = bind_listeners(egress, sockets)
                env = proxy_variables(process.doors.proxy.getsockname()[1]) | env
            if guard:
                await trio.to_thread.run_sync(guard.enclose, leader.pid, process.pid)
            order = {
                "seal": bubblewrap.DEVICES if tier == "namespace" and _as_root() else (),
                "confine": tier != "none",
                "ruleset": ruleset,
                "rules": landlock.rules_within_namespace(plan) if tier == "namespace" else (),
                "in_namespace": tier == "namespace",
                "filter": _landlock_filter(plan, abi, leader.pid) if tier == "landlock" else b"",
                "stdin": their_stdin,
                "stdout": their_stdout,
                "last_fd": max(passed),
                "rlimits": guard.rlimits if guard else {},
                "cwd": plan.cwd.path,
                "cwd_identity": _identity(plan.cwd),
                "program": plan.program,
                "program_identity": plan.bundled and _identity(plan.bundled),
                "argv": plan.argv,
                "env": env,
            }
            await _instruct(channel, marshal.dumps(order))
        except BaseException:
            await process.close()
            raise
    return process


async def _hear_from_shim(process: Process, control: trio.socket.SocketType) -> list[socket.socket]:
    """Learn its pid, and take the sockets that it made."""
    greeting, ancillary, _, _ = await control.recvmsg(1, 4096, socket.MSG_CMSG_CLOEXEC)
    if not greeting:
        with trio.move_on_after(1):
            await process.wait()
        ended = await process.kill()
        raise RefusedError(f"the sandbox could not be set up: {_last_words(process) or ended}")
    attached = {kind: data for _, kind, data in ancillary}
    # Linux translates the sender's pid out of its namespace.
    process.pid = _CREDENTIALS.unpack(attached[socket.SCM_CREDENTIALS])[0]
    fds = memoryview(attached.get(socket.SCM_RIGHTS, b"")).cast("i")
    return [process.resources.enter_context(socket.socket(fileno=fd)) for fd in fds]


async def _instruct(control: trio.socket.SocketType, order: bytes) -> None:
    unsent = memoryview(order)
    while unsent:
        unsent = unsent[await control.send(unsent) :]
    control.shutdown(socket.SHUT_WR)
    if failure := await control.recv(4096):
        raise RefusedError(failure.decode(errors="replace"))


def _bubblewrap(
    plan: LaunchSpec, host: HostSupport, passed: list[int], fds: ExitStack
) -> list[str]:
    if host.bwrap is None:
        raise RefusedError("bwrap is not on PATH")
    # bubblewrap loads the filter, so that its init process is under it too.
    bpf = _in_memory(seccomp.program(seccomp.FilterSpec("namespace", host.abi, _as_root())), fds)
    passed += [bpf, *(pinned.fd for pinned in (*plan.readable, *plan.writable))]
    return [host.bwrap, *bubblewrap.arguments(plan, bpf, _as_root()), "--"]


def _landlock_filter(plan: LaunchSpec, abi: int, pid: int) -> bytes:
    only = pid if abi < landlock.SIGNAL_ABI else None
    situation = seccomp.FilterSpec("landlock", abi, _as_root(), only, plan.shares_network)
    return seccomp.program(situation)


@functools.cache
def _shim_bytecode() -> bytes:
    path = os.path.join(os.path.dirname(__file__), "shim.py")
    return marshal.dumps(SourceFileLoader("shim", path).get_code("shim"))


def _in_memory(content: bytes, fds: ExitStack) -> int:
    fd = os.memfd_create("plugsup")
    fds.callback(os.close, fd)
    os.pwrite(fd, content, 0)
    return fd


def _as_root() -> bool:
    return os.geteuid() == 0


def _pipe(ours: ExitStack, theirs: ExitStack, *, we_read: bool) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    our_end, their_end = (read_end, write_end) if we_read else (write_end, read_end)
    ours.callback(os.close, our_end)
    theirs.callback(os.close, their_end)
    os.set_blocking(our_end, False)
    return our_end, their_end


def _identity(pinned: PinnedPath) -> tuple[int, int]:
    found = os.fstat(pinned.fd)
    return found.st_dev, found.st_ino


def _last_words(process: Process) -> str:
    try:
        return os.read(process.stderr, 4096).decode(errors="replace").strip()
    except BlockingIOError:
        return ""
