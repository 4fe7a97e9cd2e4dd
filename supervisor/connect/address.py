"""Where the daemon listens, which daemons a client trusts, and how a connection opens.

A client sends one line, `{"version": 1, "command": ...}`, and sends no more until it has the
answer, `{"result": ...}` or `{"error": "..."}`. After `connect`, the rest is MCP.
"""

import json
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from supervisor.connect.lines import Line, decode

PROTOCOL_VERSION = 1
SYSTEM_SOCKET = "/run/plugsup/daemon.sock"
MAX_ADDRESS_BYTES = 107


class DaemonError(Exception):
    """The daemon is out of reach, or has refused. The text is a printable line with the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message))


def default_socket() -> str:
    """Where this user's daemon listens."""
    if named := os.environ.get("PLUGSUP_SOCKET"):
        return os.path.abspath(named)
    if home := os.environ.get("PLUGSUP_HOME"):
        return os.path.abspath(os.path.join(home, "daemon.sock"))
    # Agents often start their servers without XDG_RUNTIME_DIR.
    runtime = f"/run/user/{os.geteuid()}"
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    folder = os.environ.get("XDG_RUNTIME_DIR") or (runtime if os.path.isdir(runtime) else state)
    return os.path.abspath(os.path.join(folder, "plugsup", "daemon.sock"))


def find_socket(named: str | None) -> str:
    """The socket for a client: the one named, else this user's, else the system service's."""
    if named or os.environ.get("PLUGSUP_SOCKET"):
        return os.path.abspath(named or default_socket())
    path = default_socket()
    return SYSTEM_SOCKET if not os.path.exists(path) and os.path.exists(SYSTEM_SOCKET) else path


@contextmanager
def short_address(path: str) -> Iterator[str]:
    """A name for `path` that fits in a socket address, however deep its folder lies."""
    if len(os.fsencode(path)) <= MAX_ADDRESS_BYTES:
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def peer_credentials(fd: socket.socket) -> tuple[int, int, int]:
    """The process, user and group at the other end, as Linux vouches for them."""
    return struct.unpack("iII", fd.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def dial(path: str, command: str, **arguments: object) -> socket.socket:
    """Connect to the daemon, check whose it is, and only then send the first line."""
    if sys.platform != "linux":
        raise DaemonError("this needs Linux; only `plugsup check DIR` works here")
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(1)
        try:
            with short_address(path) as address:
                connection.connect(address)
            _, user, _ = peer_credentials(connection)
            if not _is_trusted(user, path):
                raise DaemonError(f"{path} is served by another user ({user}). Name your own")
            hello = {"version": PROTOCOL_VERSION, "command": command, **arguments}
            connection.sendall(json.dumps(hello).encode() + b"\n")
        except BrokenPipeError:
            pass  # The daemon has refused us already, and its reason is there to be read.
        except (FileNotFoundError, ConnectionRefusedError):
            remedy = "Start one with `plugsup daemon`, or see `plugsup service install`"
            raise DaemonError(f"no daemon listens on {path}. {remedy}") from None
        except PermissionError:
            remedy = "Be the daemon's user, or a member of its --group"
            raise DaemonError(f"{path} is closed to you. {remedy}") from None
        except OSError as error:
            raise DaemonError(f"{path} cannot be reached: {error.strerror or error}") from None
        on_failure.pop_all()
    return connection


def read_answer(line: Line) -> dict[str, Any]:
    """Return the result in the daemon's first line, or raise its refusal as a DaemonError."""
    match decode(line):
        case {"result": dict(result)}:
            return result
        case {"error": str(message)}:
            raise DaemonError(message[:2000])
    raise DaemonError("the daemon hung up, or this socket is another program's. See its log")


def _is_trusted(user: int, path: str) -> bool:
    """Whether a daemon's user is ourselves, root, or the one to whom root gave its folder."""
    if user in (0, os.geteuid()):
        return True
    folder = os.path.dirname(path)
    if os.path.realpath(path) != path or os.stat(folder).st_uid != user:
        return False
    # Anyone can make a folder in /tmp, so the first one above theirs must be closed to them.
    while (info := os.stat(folder)).st_uid == user and not info.st_mode & 0o002 and folder != "/":
        folder = os.path.dirname(folder)
    return info.st_uid == 0 and not info.st_mode & 0o022
