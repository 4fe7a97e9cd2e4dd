"""The limits of a job in packages.md, tried with small programs in place of a package manager."""

import math
import os

from supervisor.launch import Job
from supervisor.packages import jobs
from supervisor.settings import Grants, Quota
from supervisor.store import find_host_paths, load_config
from tests.edges.edge import MIB, limit_test


def step(*argv, enough=math.inf, **caps):
    places = find_host_paths(load_config(None), [])
    shop = jobs.JobRunner(places, {}, Grants(**caps), dict(os.environ), print)
    with shop.scratch() as home:
        try:
            result = shop.run(Job(argv, {}, (home,)), enough=enough)
        except jobs.PreparationError as fault:
            return str(fault)
    return None if result.ok else f"ended: {result.output}"


@limit_test(1, "took over 3 s", past=4)
def test_seconds_of_a_step_lowered_to_3(bench, size):
    jobs.STEP_SECONDS = 3
    return step("sleep", str(size))


@limit_test(1, "ended", past=4)
def test_seconds_of_a_first_start_lowered_to_3(bench, size):
    return step("sleep", str(size), enough=3)


@limit_test(30 * MIB, "disk", past=34 * MIB)
def test_disk_of_a_step_lowered_to_32_mib(bench, size):
    jobs.Quota = lambda: Quota(disk=32 * MIB)
    return step("sh", "-c", f"head -c {size} /dev/zero > large && sleep 5", disk=MIB)


@limit_test(100 * MIB, "memory", past=130 * MIB)
def test_memory_of_a_step_lowered_to_128_mib(bench, size):
    jobs.Quota = lambda: Quota(memory=64 * MIB)
    code = f"import time; held = b'x' * {size}; time.sleep(3)"
    return step("python3", "-S", "-c", code, memory=32 * MIB)
