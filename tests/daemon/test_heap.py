"""A long-lived process gives memory back."""

import gc
import platform
import weakref

import psutil
import pytest
import trio

from supervisor.daemon.heap import TRIM_SECONDS, keep_heap_small


@pytest.fixture(autouse=True)
def _as_the_command_line_starts():
    before = gc.get_threshold()
    gc.collect(0)
    gc.set_threshold(20_000)
    yield
    gc.set_threshold(*before)


class Cycle:
    def __init__(self):
        self.itself = self


async def test_what_has_ended_is_soon_collected(nursery, autojump_clock):
    def is_collected():
        gc.collect(0)
        remains = weakref.ref(Cycle())
        work = [[] for _ in range(2000)]
        return bool(work) and remains() is None

    assert not is_collected()
    nursery.start_soon(keep_heap_small)
    await trio.sleep(1)
    assert is_collected()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps them")
async def test_freed_buffers_are_given_back(nursery, autojump_clock):
    buffers = [b"x" * size for size in [100_000] * 800]
    del buffers[::2]
    before = psutil.Process().memory_info().rss
    nursery.start_soon(keep_heap_small)
    await trio.sleep(TRIM_SECONDS + 1)
    assert before - psutil.Process().memory_info().rss > 20_000_000
