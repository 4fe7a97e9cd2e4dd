"""`plugsup connect`, the bridge from an agent's stdio to the daemon's socket.

    address       finds the socket and opens a connection, for any client of the daemon
    lines         cuts a stream into lines, and reads as little of each as will do
    session       remembers the agent's session, so that it outlives a daemon. No I/O
    loop          moves the bytes, and reconnects
    starter       starts a daemon, for `--start`
    environment   the variables of that daemon, and of a client's entry

A bridge runs for each agent, so to stay small it imports only the standard library.
"""

import argparse
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial

from supervisor.connect.address import DaemonError, default_socket
from supervisor.connect.loop import BridgeLoop
from supervisor.connect.starter import DaemonStarter

__all__ = ["default_socket", "main"]

DEFAULT_WAIT_SECONDS = 30.0


def main(argv: list[str], release: str | None = None) -> int:
    """Run the bridge with these arguments, and return the exit status. `release` is plugsup's."""
    # Given no width, argparse would import shutil and three compression libraries to find one.
    formatter = partial(argparse.HelpFormatter, width=80)
    parser = argparse.ArgumentParser(
        "plugsup connect", "%(prog)s --help", allow_abbrev=False, formatter_class=formatter
    )
    parser.add_argument("--socket")
    parser.add_argument("--workspace")
    parser.add_argument("--wait", type=float, default=DEFAULT_WAIT_SECONDS)
    parser.add_argument("--start", action="store_true")
    options = parser.parse_args(argv)
    folder = "." if options.workspace is None else os.path.expanduser(options.workspace)
    is_missing = options.workspace is not None and not os.path.isdir(folder)
    # An editor with no folder open leaves its variable for the workspace empty, or as it is.
    if is_missing:
        message = f"--workspace {options.workspace!r} is not a folder"
        if not options.start:
            parser.error(message)
        print(f"plugsup: {message}, so this agent has no workspace", file=sys.stderr)
    if not options.wait > 0:
        parser.error("--wait must be above 0")
    workspace = None
    with suppress(FileNotFoundError):  # Our own folder may have been deleted.
        workspace = None if is_missing else os.path.realpath(folder)
    path, starter = options.socket, None
    if options.start:  # The system service has other plugins than the user's own.
        path = os.path.abspath(path or default_socket())
        starter = DaemonStarter(path, workspace, release)
    try:
        with ExitStack() as restore:
            for fd in (0, 1):  # A terminal shares this flag with the shell.
                restore.callback(os.set_blocking, fd, os.get_blocking(fd))
                os.set_blocking(fd, False)
            BridgeLoop(path, workspace, options.wait, starter).run()
    except (BrokenPipeError, ConnectionResetError):  # The agent has gone.
        return 0
    except (DaemonError, OSError) as error:
        print(f"plugsup: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
