"""Interceptors see and answer a real child's system calls."""

import ctypes
import errno
import os
import threading

import pytest
from msgspec.structs import replace

from supervisor import open_kernel
from supervisor.launch.linux import notifications, seccomp
from supervisor.launch.planner import Planner
from tests.support.workbench import run, until, write


class Folders:
    """Answers mkdir by the folder's name. `creat` does not exist on every architecture."""

    calls = "mkdir", "mkdirat", "creat"

    def handle(self, call):
        address = call.args[1 if call.name == "mkdirat" else 0]
        name = os.path.basename(call.read(address, 4096).partition(b"\0")[0])
        if name == b"refused":
            raise OSError(errno.EDQUOT, "")
        if name == b"faked":
            call.succeed()
        return name == b"faked"


@pytest.fixture
def intercepted(monkeypatch):
    plan = Planner.plan_server
    monkeypatch.setattr(
        Planner, "plan_server", lambda *args: replace(plan(*args), interceptors=[Folders()])
    )


def serving():
    return [thread for thread in threading.enumerate() if thread.name == "trapped calls"]


async def test_a_trapped_call_is_answered_or_goes_on(bench, tier, intercepted):
    async with open_kernel(bench.plugin(), sandbox=tier) as kernel:
        for name, is_made in (("real", True), ("faked", False)):
            assert not (await run(kernel, f"os.mkdir(DATA + '/{name}')")).is_error
            assert (bench.data() / name).exists() == is_made
        assert "quota" in (await run(kernel, "os.mkdir(DATA + '/refused')")).text

        call = seccomp.call_number("seccomp"), 1, seccomp.NEW_LISTENER, 0
        own_listener = f"import ctypes; ctypes.CDLL(None, use_errno=True).syscall{call}"
        reply = await run(kernel, f"{own_listener}; text = ctypes.get_errno()")
        ctypes.CDLL(None, use_errno=True).syscall(*call)
        assert (reply.text, ctypes.get_errno()) == (str(errno.EPERM), errno.EFAULT)
        assert serving()
    await until(lambda: not serving())


async def test_a_host_that_forbids_interception_refuses_the_launch(
    bench, tier, intercepted, monkeypatch
):
    read = notifications.read_memory
    monkeypatch.setattr(notifications, "read_memory", lambda _, *rest: read(-1, *rest))
    async with open_kernel(bench.plugin(), sandbox=tier) as kernel:
        assert notifications.FORBIDDEN in (await run(kernel)).text
    assert bench.lines("starts") == []


@pytest.mark.parametrize("tier", ["landlock"], indirect=True)
@pytest.mark.parametrize("scope", [0, 1])
async def test_under_yama_orphans_stay_our_descendants(bench, tier, monkeypatch, scope):
    monkeypatch.setattr(notifications, "YAMA_SCOPE", write(bench.folder / "scope", f"{scope}\n"))
    orphan = "subprocess.check_output('sleep 9 >/dev/null & echo $!', shell=True)"
    code = f"import subprocess; os.waitpid(int({orphan}), os.WNOHANG)"
    async with open_kernel(bench.plugin(), sandbox=tier) as kernel:
        assert (await run(kernel, code)).is_error == (scope == 0)
