"""Many servers, and their lives: start, memory, a crash, and ten times as many."""

import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from bench import ours
from bench.calls import SMALL, in_turns, latencies, medians
from bench.rig import Ready, Stage

FEW, MANY = 20, 200
CACHED = "plugsup connect, cached"
# A start that is slower is not repeated.
LONG_SECONDS = 3
SETTLE_SECONDS = 3
NEVER_EJECT = "[restart]\nmax_crashes = 1000\nwindow = 0.1\n"

Starter = Callable[[Stage, int], Ready]


def measure_starts(starters: dict[str, Starter], rounds: int) -> dict[str, dict[str, float]]:
    """From the first process's start to the last server's tools, each time in an empty home."""
    seconds, own, whole = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name, start in starters.items():
            if min(seconds[name], default=0) > LONG_SECONDS:
                continue
            with Stage() as stage:
                way = start(stage, FEW)
                seconds[name].append(time.perf_counter() - stage.began)
                latencies(way, FEW)
                for sizes, size in zip((own, whole), stage.memory(), strict=True):
                    sizes[name].append(size)
                if start is ours.connect:
                    stage.stop()
                    start(stage, FEW)
                    seconds[CACHED].append(time.perf_counter() - stage.began)
    return {"start_s": medians(seconds), "own_mib": medians(own), "all_mib": medians(whole)}


def measure_crash(count: int) -> dict[str, float]:
    """From SIGKILL to a good reply, beside a direct start of the same server to its first."""
    times = {"own_start_ms": [], "recovery_ms": []}
    with Stage() as stage:
        ours.write_plugins(stage, 1)
        with (stage.folder / "home/config.toml").open("a") as config:
            config.write(NEVER_EJECT)
        way = ours.serve(stage, 1)
        for _ in range(count):
            with Stage() as alone:
                latencies(ours.direct(alone, 1), 1)
                times["own_start_ms"].append((time.perf_counter() - alone.began) * 1e3)
            # Past the policy's window, so that each is a first crash, which has no backoff.
            time.sleep(0.2)
            (server,), began = stage.servers(), time.perf_counter()
            server.kill()
            params = {"name": way.tools[0], "arguments": SMALL}
            if way.client.ask("tools/call", params).get("isError"):  # It reached the dying one.
                latencies(way, 1)
            times["recovery_ms"].append((time.perf_counter() - began) * 1e3)
    return medians(times)


def measure_scale(rounds: int, idle_seconds: float) -> dict[str, float]:
    with Stage() as few, Stage() as many:
        ways = {"few_ms": ours.serve(few, FEW), "many_ms": ours.serve(many, MANY)}
        in_turns(ways, 1, lambda way: latencies(way, MANY))
        # The same number of servers is called in both, or the figure is that of the CPU's caches.
        ways = {name: Ready(way.client, way.tools[:FEW]) for name, way in ways.items()}
        time.sleep(SETTLE_SECONDS)
        times = medians(in_turns(ways, rounds, lambda way: latencies(way, 100)))
        kernel = psutil.Process(many.processes[0].pid)
        kernel.cpu_percent()
        time.sleep(idle_seconds)
        idle = kernel.cpu_percent()
        own, whole = (
            (more - less) / (MANY - FEW)
            for less, more in zip(few.memory(), many.memory(), strict=True)
        )
    return times | {"idle_percent": idle, "own_mib_a_child": own, "all_mib_a_child": whole}
