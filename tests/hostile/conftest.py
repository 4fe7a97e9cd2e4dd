"""The canaries that the probes aim at: files, sockets and a process that the test makes."""

import ctypes
import os
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import ExitStack, suppress

import pytest

from tests.hostile.probes import PRELUDE
from tests.support.workbench import write

libc = ctypes.CDLL(None)


def listen(stack, path, kind=socket.SOCK_STREAM):
    listener = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
    folder = os.open(path.parent, os.O_PATH)  # The whole path is too long for a socket.
    listener.bind(f"/proc/self/fd/{folder}/{path.name}")
    os.close(folder)
    if kind == socket.SOCK_STREAM:
        listener.listen()


def echo_udp(stack):
    def serve():
        with suppress(OSError, TypeError):
            while True:
                udp.sendto(*udp.recvfrom(1))

    udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    udp.settimeout(100)
    udp.bind(("127.0.0.1", 0))
    threading.Thread(target=serve, daemon=True).start()
    return udp.getsockname()[1]


@pytest.fixture
def canaries(bench):
    """Call it, with any more settings, to configure the plugins and get the probes' prelude."""

    def make(**settings):
        file = write(bench.folder / "o/canary", "")
        asked = write(bench.folder / "asked/canary", "").parent
        shown = write(bench.folder / "shown/file", "").parent
        project = write(bench.folder / "project/file", "").parent
        root = bench.plugin(serial=True, asks={"read": [str(asked)]})
        bench.plugin("other")
        listen(stack, granted := file.parent / "granted")
        grants = {"read": [shown], "write": [project], "unix": [granted]}
        bench.configure(p=grants | settings, other={})
        write(bench.state / "secrets.json", '{"version": 1}', 0o600)
        os.mkfifo(shown / "fifo")
        for folder in (file.parent, root, project):
            listen(stack, folder / "socket")
        listen(stack, root / "datagrams", socket.SOCK_DGRAM)
        abstract = stack.enter_context(socket.socket(socket.AF_UNIX))
        abstract.bind(name := f"\0{uuid.uuid4()}")
        abstract.listen()
        segment = libc.shmget(0, 4096, 0o666)
        stack.callback(libc.shmctl, segment, 0, None)
        sleeper = "print(flush=True); import time; time.sleep(120) # canary"
        command = bench.as_account(sys.executable, "-c", sleeper)
        process = bench.start(command, stdout=subprocess.PIPE)
        process.stdout.readline()
        paths = {"FILE": file, "OUT": file.parent, "ASKED": asked, "STATE": bench.state}
        paths |= {"SHOWN": shown, "PROJECT": project}
        names = {
            **{key: str(path) for key, path in paths.items()},
            "ABSTRACT": name,
            "NETWORK": os.readlink("/proc/self/ns/net"),
            "PORT": stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1],
            "UDP_PORT": echo_udp(stack),
            "SEGMENT": segment,
            "PID": process.pid,
        }
        return PRELUDE + "".join(f"{key} = {value!r}\n" for key, value in names.items())

    with ExitStack() as stack:
        yield make
