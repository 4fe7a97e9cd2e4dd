"""Say what the system refused, and what to do about it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from supervisor.store.installed import InstallError, real_state_path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explained_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        # The first has words of ours already, and the second is our reader's doing.
        if fault.errno in (None, errno.EPIPE):
            raise
        # A write to an open file fails without a name.
        where = str(fault.filename or f"a file in {real_state_path()}")[:400]
        remedy = "Make room" if fault.errno in _NO_ROOM else "Mend that"
        raise InstallError(f"{where}: {fault.strerror}. {remedy}, and try again") from None
