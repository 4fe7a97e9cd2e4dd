"""Turn an OSError during an install into an InstallError with a place and a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from supervisor.store.installed import InstallError, real_state_path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explained_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # With no errno the message is ours already. EPIPE means that our output's reader has left.
        if error.errno in (None, errno.EPIPE):
            raise
        # A write to an open file fails without a name.
        where = str(error.filename or f"a file in {real_state_path()}")[:400]
        remedy = "Make room" if error.errno in _NO_ROOM else "Fix that"
        raise InstallError(f"{where}: {error.strerror}. {remedy}, and try again") from None
