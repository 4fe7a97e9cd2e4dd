"""A scratch folder with the processes that were started in it, and a gateway that is ready."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
from attrs import frozen

from bench.clients import PATIENCE, Client, WrongReplyError

ECHO_SERVER = Path(__file__).with_name("echo_server.py")
# Our own Python first, so that every gateway's `python3` is the same.
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

T = TypeVar("T")


@frozen
class Ready:
    """It has listed every server's tools. `tools` has the echoes that `client` reaches."""

    client: Client
    tools: list[str]

    @classmethod
    def of_each(cls, clients: list[Client]) -> "Ready":
        """With a client for each server, all list their tools and the first is kept."""
        lists = [each.echoes() for each in clients]
        return cls(clients[0], lists[0])


class Stage:
    """Its processes get a home of their own, and none of our environment."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="bench-"))
        self.processes: list[subprocess.Popen] = []
        self.began = 0.0

    def __enter__(self) -> "Stage":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def spawn(self, *command: object, is_stdio: bool = True, **env: str) -> subprocess.Popen:
        """The first one starts the clock, so that writing a config is not timed."""
        if not self.processes:
            self.began = time.perf_counter()
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [*map(str, command)],
                cwd=self.folder,
                env={"PATH": PATH, "HOME": str(self.folder), "LANG": "C.UTF-8", **env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if is_stdio else log,
                stderr=log,
                bufsize=65536,
            )
        self.processes.append(process)
        return process

    def until(self, attempt: Callable[[], T | None]) -> T:
        """Try again and again, as a server does not say when it is ready."""
        while time.perf_counter() - self.began < PATIENCE:
            with suppress(ConnectionError, FileNotFoundError, WrongReplyError):
                if found := attempt():
                    return found
            if any(each.poll() is not None for each in self.processes):
                break
            time.sleep(0.01)
        last = (self.folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        raise WrongReplyError(f"it did not get ready: {last[:200]!r}")

    def listed(self, client: Client, count: int) -> Ready:
        return Ready(client, self.until(lambda: len(found := client.echoes()) == count and found))

    def family(self) -> list[psutil.Process]:
        roots = [psutil.Process(each.pid) for each in self.processes if each.poll() is None]
        return [*roots, *(child for root in roots for child in root.children(recursive=True))]

    def servers(self) -> list[psutil.Process]:
        return [each for each in self.family() if _is_server(each)]

    def memory(self) -> tuple[float, float]:
        """PSS in MiB: of the processes that we started, and of all but the servers."""
        ours = {each.pid for each in self.processes}
        sizes = {
            each.pid: each.memory_full_info().pss / 2**20
            for each in self.family()
            if not _is_server(each)
        }
        return sum(size for pid, size in sizes.items() if pid in ours), sum(sizes.values())

    def stop(self) -> None:
        """Some peers leave their children behind."""
        family = self.family()
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired, BrokenPipeError):
                process.communicate(timeout=5)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self.processes.clear()


def _is_server(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        words = process.cmdline()
        return len(words) == 2 and words[1].endswith(ECHO_SERVER.name)
    return False


def free_ports(count: int) -> list[int]:
    held = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in held]
    for each in held:
        each.close()
    return ports
