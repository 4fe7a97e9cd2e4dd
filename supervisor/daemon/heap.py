"""Keep a process that lives for months at the size that it needs."""

import ctypes
import gc

import trio

# Python's default. The command line starts with a far higher one, and the daemon with none.
COLLECT_AFTER = 700
TRIM_SECONDS = 5


async def keep_heap_small() -> None:
    """Collect garbage at the usual pace, and return free memory to the system, until cancelled.

    What remains of an ended process or client is cyclic, and only the collector frees it. And glibc
    keeps the freed buffers of large messages while anything lies above them in its heap.
    """
    gc.set_threshold(COLLECT_AFTER)
    gc.enable()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await trio.sleep(TRIM_SECONDS)
        trim(0)
