"""Test a limit at its stated value and one past it. Each such "try" runs in a capped process."""

import inspect
import json
import os
import resource
import signal
import sys
import traceback

import pytest
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

KIB, MIB = 1024, 1024 * 1024
# The caps of a try. Each process that it starts inherits those on memory and CPU.
MEMORY_BYTES, CPU_SECONDS, SECONDS = 1024 * MIB, 60, 100


def limit_test(limit, refusal, past=None):
    """Make a test of `attempt(bench, size)`, which returns its error message, or None.

    At `limit` there must be no error. One past it, the error must contain `refusal`.
    `limit` is written as the manual states it, not imported, so that the two can't drift apart.
    `past` replaces "one past it" for a limit that the manual gives roughly.
    """

    def make_test(attempt):
        @pytest.mark.parametrize("size", [limit, past or limit + 1])
        def test(bench, size, record_property):
            error, usage = _run_in_capped_process(attempt, bench, size)
            record_property("s of CPU", usage.ru_utime + usage.ru_stime)
            record_property("MiB", usage.ru_maxrss / KIB)
            if size == limit:
                assert not error, error
            else:
                assert refusal in (error or ""), error or "it was let through"
                assert "Traceback" not in error, error
                assert len(error) < 2000, error[:2000]

        return test

    return make_test


def padded(size, make):
    """`make(padding)` as text or JSON, padded to exactly `size` bytes."""

    def render(padding):
        return (made if isinstance(made := make(padding), str) else json.dumps(made)).encode()

    return render("x" * (size - len(render(""))))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def patch_plugsup(bench, module, assignment):
    """Run `assignment`, such as "LIMIT = 2", in `module` of each plugsup started from now on."""
    code = f"import supervisor.{module} as it, supervisor.__main__ as cli\n"
    name = assignment.partition("=")[0]
    # Reading it first fails if it has been renamed, where assigning would do nothing.
    code += f"it.{name}\nit.{assignment}\ncli.main()"
    bench.may_fork = False
    bench.command = lambda *words: bench.as_account(sys.executable, "-P", "-c", code, *words)


async def advance_clock(seconds):
    """Move the try's mock clock on, and let whatever was due happen."""
    await wait_all_tasks_blocked(0.02)
    trio.lowlevel.current_clock().jump(seconds)
    await wait_all_tasks_blocked(0.02)


def _run_in_capped_process(attempt, bench, size):
    outcome = bench.folder / "outcome.json"
    if not (pid := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(SECONDS)
            if inspect.iscoroutinefunction(attempt):
                error = trio.run(attempt, bench, size, clock=MockClock(rate=1))
            else:
                error = attempt(bench, size)
            outcome.write_text(json.dumps(error))
        except BaseException:
            os.write(2, traceback.format_exc(-4)[-3000:].encode())
        finally:
            try:
                bench.close()
            finally:
                os._exit(0)
    _, status, usage = os.wait4(pid, 0)
    assert outcome.exists(), f"the try failed, with wait status {status}"
    return json.loads(outcome.read_text()), usage
