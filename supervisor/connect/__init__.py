"""`plugsup connect`, and how any client reaches the daemon.

    address   where the socket is, whose it may be, and the first line each way
    lines     cut a stream into lines, and read as little of each as will do
    relay     what is remembered of a conversation, so that it outlives a daemon. No I/O
    pump      the loop that moves the bytes

One runs for each agent, so it imports only the standard library.
"""

import argparse
import os
import sys
from contextlib import ExitStack, suppress

from supervisor.connect.address import DaemonError, default_socket
from supervisor.connect.loop import BridgeLoop

__all__ = ["default_socket", "main"]

WAIT = 30.0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("plugsup connect", "%(prog)s --help", allow_abbrev=False)
    parser.add_argument("--socket")
    parser.add_argument("--workspace")
    parser.add_argument("--wait", type=float, default=WAIT)
    options = parser.parse_args(argv)
    if options.workspace is not None and not os.path.isdir(options.workspace):
        parser.error(f"--workspace {options.workspace!r} is not a folder")
    if not options.wait > 0:
        parser.error("--wait must be above 0")
    workspace = None
    with suppress(FileNotFoundError):  # Our own folder may have been deleted.
        workspace = os.path.realpath(options.workspace or ".")
    try:
        with ExitStack() as restore:
            for fd in (0, 1):  # A terminal shares this flag with the shell.
                restore.callback(os.set_blocking, fd, os.get_blocking(fd))
                os.set_blocking(fd, False)
            BridgeLoop(options.socket, workspace, options.wait).run()
    except (BrokenPipeError, ConnectionResetError):  # The agent has gone.
        return 0
    except (DaemonError, OSError) as fault:
        print(f"plugsup: {fault}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
