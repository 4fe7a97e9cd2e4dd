"""Measure many servers at once: their start, memory, recovery from a crash, and scaling."""

import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from bench import fronts
from bench.calls import SMALL, in_turns, latencies, medians
from bench.testbed import Route, Testbed

FEW, MANY = 20, 200
CACHED = "plugsup connect, cached"
# A start that takes longer than this is measured only once.
LONG_SECONDS = 3
SETTLE_SECONDS = 3
NEVER_EJECT = "[restart]\nmax_crashes = 1000\nwindow = 0.1\n"

Starter = Callable[[Testbed, int], Route]


def measure_starts(starters: dict[str, Starter], rounds: int) -> dict[str, dict[str, float]]:
    """Time from the first process's start to the full tool list, in an empty home; and memory."""
    seconds, own, total = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name, start in starters.items():
            if min(seconds[name], default=0) > LONG_SECONDS:
                continue
            with Testbed() as testbed:
                route = start(testbed, FEW)
                seconds[name].append(time.perf_counter() - testbed.began)
                latencies(route, FEW)
                for sizes, size in zip((own, total), testbed.memory(), strict=True):
                    sizes[name].append(size)
                if start is fronts.connect:
                    testbed.stop()
                    start(testbed, FEW)
                    seconds[CACHED].append(time.perf_counter() - testbed.began)
    return {"start_s": medians(seconds), "own_mib": medians(own), "all_mib": medians(total)}


def measure_crash(count: int) -> dict[str, float]:
    """Time from SIGKILL to a good reply, and for comparison the same server's direct start."""
    times = {"own_start_ms": [], "recovery_ms": []}
    with Testbed() as testbed:
        fronts.write_plugins(testbed, 1)
        with (testbed.folder / "home/config.toml").open("a") as config:
            config.write(NEVER_EJECT)
        route = fronts.serve(testbed, 1)
        for _ in range(count):
            with Testbed() as alone:
                latencies(fronts.direct(alone, 1), 1)
                times["own_start_ms"].append((time.perf_counter() - alone.began) * 1e3)
            # Past the policy's window, so that each is a first crash, which has no backoff.
            time.sleep(0.2)
            (server,), began = testbed.servers(), time.perf_counter()
            server.kill()
            params = {"name": route.tools[0], "arguments": SMALL}
            if route.client.ask("tools/call", params).get("isError"):  # It reached the old process.
                latencies(route, 1)
            times["recovery_ms"].append((time.perf_counter() - began) * 1e3)
    return medians(times)


def measure_scale(rounds: int, idle_seconds: float) -> dict[str, float]:
    """Compare the latency, idle CPU and memory of MANY servers with those of FEW."""
    with Testbed() as few, Testbed() as many:
        routes = {"few_ms": fronts.serve(few, FEW), "many_ms": fronts.serve(many, MANY)}
        in_turns(routes, 1, lambda route: latencies(route, MANY))
        # The same number of servers is called in both, or the figure is that of the CPU's caches.
        routes = {name: Route(route.client, route.tools[:FEW]) for name, route in routes.items()}
        time.sleep(SETTLE_SECONDS)
        times = medians(in_turns(routes, rounds, lambda route: latencies(route, 100)))
        kernel = psutil.Process(many.processes[0].pid)
        kernel.cpu_percent()
        time.sleep(idle_seconds)
        idle = kernel.cpu_percent()
        own, total = (
            (more - less) / (MANY - FEW)
            for less, more in zip(few.memory(), many.memory(), strict=True)
        )
    return times | {"idle_percent": idle, "own_mib_a_child": own, "all_mib_a_child": total}
