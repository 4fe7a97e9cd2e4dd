"""The daemon's side of sd_notify(3) and sd_listen_fds(3). Without systemd it does nothing."""

import os
import socket
from contextlib import suppress

import trio

from supervisor.connect.address import short_address
from supervisor.text import printable

FIRST_PASSED_FD = 3


class SystemdNotifier:
    """Reports the daemon's state to systemd.

    It takes systemd's variables out of the environment, so that no child can report in our name.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        period, watched = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        is_ours = period.isdecimal() and watched in ("", str(os.getpid()))
        self._period = int(period) / 1e6 if is_ours else 0
        # Made now, so that a daemon out of descriptors can still report.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)

    def send(self, **fields: object) -> None:
        if self._address:
            text = "".join(f"{key}={printable(str(value), 300)}\n" for key, value in fields.items())
            with suppress(OSError), short_address(self._address) as address:
                self._socket.sendto(text.encode(), address)

    async def feed_watchdog(self) -> None:
        """Ping the watchdog: from a task, not a thread, so that a stuck event loop is noticed."""
        while self._period:
            self.send(WATCHDOG=1)
            await trio.sleep(self._period / 3)


def passed_socket() -> socket.socket | None:
    """The listening socket that systemd passed to this process, if any."""
    pid, count, _ = (os.environ.pop(f"LISTEN_{key}", "") for key in ("PID", "FDS", "FDNAMES"))
    if pid != str(os.getpid()) or count in ("", "0"):
        return None
    with suppress(OSError):
        passed = socket.socket(fileno=FIRST_PASSED_FD)
        passed.set_inheritable(False)
        listens = passed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        is_stream = (passed.family, passed.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        if count == "1" and listens and is_stream and isinstance(passed.getsockname(), str):
            return passed
    raise OSError("socket activation must pass one socket. Use ListenStream=PATH and Accept=no")
