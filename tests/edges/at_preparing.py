"""The limits of a job in packages.md, tried with small programs in place of a package manager."""

import os

from supervisor.launch import Job
from supervisor.packages import job_runner
from supervisor.settings import Grants, Quota
from supervisor.store import find_host_paths, load_config
from tests.edges.edge import MIB, limit_test


def step(*argv, stop_after=None, **caps):
    paths = find_host_paths(load_config(None), [])
    runner = job_runner.JobRunner(paths, {}, Grants(**caps), dict(os.environ), print)
    with runner.scratch() as home:
        try:
            result = runner.run(Job(argv, writable=(home,)), stop_after=stop_after)
        except job_runner.PreparationError as error:
            return str(error)
    return None if result.ok else f"ended: {job_runner.output_of(result)}"


@limit_test(1, "took over 3 s", past=4)
def test_seconds_of_a_step_lowered_to_3(bench, size):
    job_runner.STEP_SECONDS = 3
    return step("sleep", str(size))


@limit_test(1, "ended", past=4)
def test_seconds_of_a_first_start_lowered_to_3(bench, size):
    return step("sleep", str(size), stop_after=3)


@limit_test(30 * MIB, "disk", past=34 * MIB)
def test_disk_of_a_step_lowered_to_32_mib(bench, size):
    job_runner.Quota = lambda: Quota(disk=32 * MIB)
    return step("sh", "-c", f"head -c {size} /dev/zero > large && sleep 5", disk=MIB)


@limit_test(100 * MIB, "memory", past=130 * MIB)
def test_memory_of_a_step_lowered_to_128_mib(bench, size):
    job_runner.Quota = lambda: Quota(memory=64 * MIB)
    code = f"import time; held = b'x' * {size}; time.sleep(3)"
    return step("python3", "-S", "-c", code, memory=32 * MIB)
