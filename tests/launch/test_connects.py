"""Below Landlock ABI 9 plugsup makes each of a child's connects, which must do what Linux's do."""

import socket
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from supervisor import open_kernel
from supervisor.launch.linux import connector, landlock
from tests.support.workbench import run, until

in_namespaces = pytest.mark.parametrize("tier", ["namespace"], indirect=True)

# `full` is the address of a listener with no room, so a connect to it blocks.
FULL = """
import ctypes, errno, socket, threading
listener = socket.create_server({}, family=socket.{}, backlog=0)
full = listener.getsockname()
socket.socket(listener.family).connect(full)
"""
FULL_TCP, FULL_UNIX = FULL.format(("127.0.0.1", 0), "AF_INET"), FULL.format("'/tmp/s'", "AF_UNIX")
KINDS = """
assert socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK).connect_ex(full) == 115
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.connect(full)
assert udp.getpeername() == full
assert ctypes.CDLL(None).connect(udp.fileno(), bytes(16), 16) == 0  # AF_UNSPEC undoes that.
listener.close()
assert socket.socket().connect_ex(full) == errno.ECONNREFUSED
"""
ALARM = """
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
signal.setitimer(signal.ITIMER_REAL, 0.2)
socket.socket().connect(full)
"""
RESTART = """
woken, wakeup = socket.socketpair()
wakeup.setblocking(False)
signal.set_wakeup_fd(wakeup.fileno())
signal.signal(signal.SIGALRM, lambda *_: None)
signal.siginterrupt(signal.SIGALRM, False)
threading.Thread(target=lambda: woken.recv(1) and listener.accept()).start()
signal.setitimer(signal.ITIMER_REAL, 0.2)
client = socket.socket(socket.AF_UNIX)
client.connect(full)
text = client.getpeername()
"""


@pytest.fixture(autouse=True)
def old_landlock(monkeypatch):
    monkeypatch.setattr(landlock, "abi_version", lambda: 4)


def threads(name):
    return sum(thread.name == name for thread in threading.enumerate())


async def test_connects_end_as_they_would_and_a_signal_interrupts_one(bench, tier):
    bench.plugin(serial=True)
    bench.configure(p={"network": "host"})
    async with open_kernel(sandbox=tier) as kernel:
        assert (await run(kernel, FULL_TCP + KINDS)).text == "run"
        assert "division by zero" in (await run(kernel, FULL_TCP + ALARM)).text


@in_namespaces
async def test_a_connect_goes_on_after_a_signal_if_its_handler_asks_for_that(bench, tier):
    async with open_kernel(bench.plugin(serial=True), sandbox=tier) as kernel:
        assert (await run(kernel, FULL_UNIX + RESTART)).text == "/tmp/s"


@in_namespaces
async def test_stuck_connects_hold_up_no_other_and_end_with_the_child(bench, tier):
    # Made on the listener itself, so our copy of it keeps the call from ever failing.
    start = "threading.Thread(target=listener.connect_ex, args=[full], daemon=True).start()"
    async with open_kernel(bench.plugin(), sandbox=tier) as kernel:
        await run(kernel, f"{FULL_UNIX}for _ in range(40): {start}")
        await until(lambda: threads("trapped call") == 40)
        other = "import socket; socket.socket(type=socket.SOCK_DGRAM).connect(('127.0.0.1', 9))"
        assert (await run(kernel, other)).text == "run"
    await until(lambda: threads("trapped call") == threads("trapped calls") == 0)


@in_namespaces
@pytest.mark.parametrize("is_guarded", [True, False])
async def test_a_granted_folder_cannot_pose_as_the_childs_own(bench, tier, monkeypatch, is_guarded):
    if not is_guarded:
        own_folders = connector._own_folders
        monkeypatch.setattr(
            connector, "_own_folders", lambda spec: dict.fromkeys(own_folders(spec))
        )
    with TemporaryDirectory(dir="/tmp") as top, TemporaryDirectory(dir="/var/tmp") as shown:
        root = bench.plugin(folder=Path(top, "plugins/p"))
        bench.configure(p={"path": root, "read": [shown]})
        pose = f"""
import socket
os.rename({top!r} + '/plugins', '/tmp/moved')
os.makedirs(os.path.dirname(DATA))
os.symlink({shown!r}, DATA)
socket.socket(socket.AF_UNIX).connect({shown!r} + '/socket')
"""
        with socket.create_server(f"{shown}/socket", family=socket.AF_UNIX):
            async with open_kernel(sandbox=tier) as kernel:
                reply = await run(kernel, pose)
    assert reply.text.startswith("PermissionError" if is_guarded else "run")
