"""`make soak`: kill children at random under load, and check that nothing else is lost."""

import argparse
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from bench.ledger import CONTROL, Ledger
from bench.rig import Client, make_plugin

VICTIMS = [f"victim-{number}" for number in range(6)]
IN_FLIGHT = 32
SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM)
PATIENCE = 30

# So that a kill ends in a recovery rather than an ejection.
POLICY = """
[restart]
max_crashes = 1_000_000
max_failed_starts = 1_000_000
first_backoff = 0.01
max_backoff = 0.05
"""


def processes_of(folder: Path) -> list[psutil.Process]:
    """The live servers under a folder of this soak, and their forks: no one else's."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            script = "".join(process.cmdline()[1:2])
            if script.startswith(f"{folder}/") and script.endswith("/echo_server.py"):
                found.append(process)
    return found


def servers_of(folder: Path) -> list[psutil.Process]:
    found = processes_of(folder)
    servers = []
    for process in found:
        with suppress(psutil.Error):
            servers += [process] if process.parent() not in found else []
    return servers


def eventually(condition) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


class Soak:
    def __init__(self, scratch: Path, duration: float, seed: int, sandbox: str) -> None:
        self.ledger = Ledger()
        self.kills = 0
        self._plugins = scratch / "plugins"
        self._seed = seed
        self._duration = duration
        self._room = threading.Semaphore(IN_FLIGHT)
        linger = str(int(duration) + 4 * PATIENCE)
        folders = [
            make_plugin(self._plugins / name, "${PLUGIN_DATA}/effects", LINGER=linger)
            for name in (CONTROL, *VICTIMS)
        ]
        (config := scratch / "soak.toml").write_text(POLICY)
        options = ["--config", config, "--sandbox", sandbox]
        self.client = Client.of_gateway([*folders, *options], scratch)

    def run(self) -> None:
        kernel, faults = self.client.process, self.ledger.faults
        end = time.monotonic() + self._duration
        reader = threading.Thread(target=self._read, daemon=True)
        killer = threading.Thread(target=self._kill, args=(end,), daemon=True)
        reader.start()
        killer.start()
        choices = random.Random(self._seed)
        while time.monotonic() < end and self._call(choices.choice([CONTROL, *VICTIMS])):
            pass
        killer.join()
        self._settle()
        # Every victim must be back, as one server with its one fork.
        succeeded = len(self.ledger.succeeded)
        all(map(self._call, VICTIMS))
        self._settle()
        faults["children that stayed down"] += len(VICTIMS) - len(self.ledger.succeeded) + succeeded
        expected = 2 * (len(VICTIMS) + 1)
        if not eventually(lambda: len(processes_of(self._plugins)) <= expected):
            faults["orphans"] += len(processes_of(self._plugins)) - expected
        faults["dead kernels"] += kernel.poll() is not None

        kernel.kill()
        kernel.wait()
        reader.join(PATIENCE)
        eventually(lambda: not processes_of(self._plugins))
        for orphan in processes_of(self._plugins):
            faults["orphans"] += 1
            orphan.kill()
        logs = self._plugins.glob("data/*/effects")
        self.ledger.close(int(line) for log in logs for line in log.read_text().split())

    def _call(self, plugin: str) -> bool:
        if self.client.process.poll() is not None or not self._room.acquire(timeout=PATIENCE):
            return False
        id = self.ledger.open(plugin)
        with suppress(BrokenPipeError):
            call = {"name": f"{plugin}__echo", "arguments": {"text": str(id)}}
            self.client.send(id, "tools/call", call)
        return True

    def _settle(self) -> None:
        eventually(lambda: not self.ledger.pending or self.client.process.poll() is not None)

    def _read(self) -> None:
        while reply := self.client.receive():
            self.ledger.settle(reply)
            self._room.release()
        self._room.release(IN_FLIGHT)

    def _kill(self, end: float) -> None:
        schedule = random.Random(self._seed)
        next_report = time.monotonic() + 10
        while time.monotonic() < end:
            time.sleep(schedule.uniform(0, 0.2))
            victim, number = schedule.choice(VICTIMS), schedule.choice(SIGNALS)
            for server in servers_of(self._plugins / victim)[:1]:
                with suppress(psutil.NoSuchProcess):
                    server.send_signal(number)
                    self.kills += 1
            if time.monotonic() > next_report:
                next_report += 10
                print(f"{self.ledger.sent:,} calls, {self.kills} kills", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--duration", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sandbox", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder).resolve(), options.duration, options.seed, options.sandbox)
        soak.run()
        log = soak.client.log.read_text().splitlines()
    ledger, faults = soak.ledger, +soak.ledger.faults
    if not soak.kills:
        faults["runs without a kill"] = 1
    print(
        f"{ledger.sent:,} calls: {len(ledger.succeeded):,} answered, and {ledger.failed:,} "
        f"failed with their cause in {soak.kills:,} kills."
    )
    if faults:
        print(*log[-10:], sep="\n")
        print(f"FAILED with SEED={options.seed}:", ", ".join(f"{n} {k}" for k, n in faults.items()))
        return 1
    print("Passed: no lost, doubled or wrong reply, no repeated effect, no orphan, a live kernel.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
