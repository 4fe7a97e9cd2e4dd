"""Write files so that a kill at any moment, or a second writer, loses nothing."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def write_atomically(path: str, content: bytes, mode: int = 0o600) -> None:
    folder, name = os.path.split(path)
    fd, draft = tempfile.mkstemp(dir=folder, prefix=f".{name[:100]}.")
    try:
        with open(fd, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(fd, mode)
            os.fsync(fd)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Make a creation or renaming in it outlast a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def locked(state: str, name: str = "lock") -> Iterator[None]:
    """Hold the lock of this name in the state folder, against other processes and threads."""
    with open(os.path.join(ensure_state_folder(state), name), "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def ensure_state_folder(state: str, name: str = "") -> str:
    """The state folder, or one in it. It is created if need be, for this user alone."""
    path = os.path.join(state, name)
    try:
        os.makedirs(state, 0o700, exist_ok=True)
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as fault:
        message = f"the state folder {state} is unusable: {fault.strerror}"
        raise OSError(f"{message}. Choose another with PLUGSUP_HOME") from None
    return path


def name_digest(path: str) -> str:
    """A file name that stands for a path."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
