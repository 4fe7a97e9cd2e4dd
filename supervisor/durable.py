"""Write stored files so that neither a kill at any moment nor a second writer loses anything."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def write_atomically(path: str, content: bytes, mode: int = 0o600) -> None:
    """Replace the file in one step, so that a reader sees all of the old content or of the new."""
    folder, name = os.path.split(path)
    fd, temporary = tempfile.mkstemp(dir=folder, prefix=f".{name[:100]}.")
    try:
        with open(fd, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(fd, mode)
            os.fsync(fd)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Flush a folder to disk, so that a file created or renamed in it survives a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def locked(state: str, name: str = "lock") -> Iterator[None]:
    """Hold the lock file `name` in the state folder, against other processes and threads."""
    with open(os.path.join(ensure_state_folder(state), name), "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def ensure_state_folder(state: str, name: str = "") -> str:
    """Return the state folder, or its subfolder `name`. If missing, it is made with mode 0700."""
    path = os.path.join(state, name)
    try:
        os.makedirs(state, 0o700, exist_ok=True)
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        message = f"the state folder {state} is unusable: {error.strerror}"
        raise OSError(f"{message}. Choose another with PLUGSUP_HOME") from None
    return path


def name_digest(text: str) -> str:
    """A hash of a path or other text, for use in a file name."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
