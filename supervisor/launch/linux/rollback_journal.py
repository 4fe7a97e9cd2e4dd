"""Write SQLite's rollback journal for a child, so that it never names a super-journal.

A journal may end in a file's name and then in MAGIC. The next program that opens the database,
which may be the user's, then deletes that file. So a child gets its journal only for reading, and
plugsup makes each write. It keeps the size a multiple of BLOCK, and lets no block end in MAGIC, so
that no reader finds it at the end, whenever it looks. SQLite ignores the zeros that this adds.

The functions take a pinned journal, and raise OSError.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

MAGIC = bytes.fromhex("d9d505f920a163d7")
BLOCK = 512
_MAX_BYTES = 1 << 62


def is_journal(pinned: int) -> bool:
    """Whether a file begins as a journal does. A file of the user's may have such a name too."""
    with open(os.open(f"/proc/self/fd/{pinned}", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        return MAGIC.startswith(file.read(len(MAGIC)).rstrip(b"\0"))


def write(pinned: int, content: bytes, offset: int) -> int:
    """Like os.pwrite."""
    start, end = offset - offset % BLOCK, _round_up(offset + len(content))
    with _locked(pinned) as fd:
        blocks = bytearray(os.pread(fd, end - start, start).ljust(end - start, b"\0"))
        blocks[offset - start : offset - start + len(content)] = content
        if any(blocks.endswith(MAGIC, 0, stop) for stop in range(BLOCK, len(blocks) + 1, BLOCK)):
            raise PermissionError(errno.EACCES, "it could name a super-journal")
        size = os.fstat(fd).st_size
        if size < end or size % BLOCK:
            os.ftruncate(fd, max(end, _round_up(size)))
        return os.pwrite(fd, content, offset)


def resize(pinned: int, size: int) -> None:
    """Like os.ftruncate."""
    with _locked(pinned) as fd:
        os.ftruncate(fd, _round_up(size))


def _round_up(size: int) -> int:
    if size > _MAX_BYTES:
        raise OSError(errno.EFBIG, "the journal would be too large")
    return size + -size % BLOCK


@contextmanager
def _locked(pinned: int) -> Iterator[int]:
    """Open it for this thread alone, or two children could each write half of MAGIC."""
    fd = os.open(f"/proc/self/fd/{pinned}", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield fd
    finally:
        # A process that we are starting may hold a copy of the descriptor.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)
