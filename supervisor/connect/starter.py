"""Start a daemon for `connect --start`: by the user's systemd unit, or else *on demand*.

One lock decides who starts a daemon on demand: the one that every daemon holds, beside its socket.
A bridge that gets it hands it to its new daemon, so it is never free in between. A bridge that does
not get it knows that a daemon is starting or stopping, and keeps dialling. And if it is free again
before the new daemon has accepted anyone, that daemon has failed.
"""

import math
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from functools import cached_property

from supervisor.connect.address import DaemonError, open_lock, runtime_folder
from supervisor.connect.environment import daemon_variables

if sys.platform == "linux":  # `plugsup --help` imports this module on any system.
    import fcntl
    import resource

# The descriptor at which a new daemon finds the lock.
LOCK_FD = 3
SYSTEMCTL_SECONDS = 10
# Where systemctl is looked for. The bridge can't tell which folders of PATH a plugin may write.
SYSTEM_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"
# After a failed start, so that a client that keeps asking doesn't keep a core busy.
RETRY_SECONDS = 1.0
SUCCESSOR_SECONDS = 0.25
STEADY_SECONDS = 10.0
# A daemon's stderr is a file beside its socket. Each start adds a heading to it.
HEADING = "Started on demand at"
STDERR_BYTES, REASON_BYTES = 64 * 1024, 2000


class DaemonStarter:
    """Starts daemons that listen on the socket at `path`, and says why one has failed.

    `release` is what the bridge tells a daemon that it would start, so that an older one gives way.
    It is None once a daemon that we started has proved older, as after a downgrade.
    """

    def __init__(self, path: str, workspace: str | None, release: str | None) -> None:
        self._path, self.release = path, release
        self._workspace = workspace
        self._is_starting = self._has_failed = self._has_unit_failed = False
        self._is_successor = False
        self._started_at = -math.inf
        self._retry_at = 0.0

    @cached_property
    def _environ(self) -> dict[str, str]:
        return daemon_variables(os.environ, self._workspace)

    def note_accepted(self, gives_way: bool) -> None:
        """Note that a daemon serves us, and whether it will give way to our release."""
        if self._is_starting and gives_way:
            self.release = None
        self._is_starting = self._has_failed = self._has_unit_failed = False
        self._is_successor = gives_way

    def note_lost(self) -> None:
        """Note that the daemon has gone. If it gave way to another bridge, that one goes first."""
        self._retry_at = 0.0 if self._is_successor else time.monotonic() + SUCCESSOR_SECONDS

    def start(self, is_awaited: bool) -> None:
        """Start a daemon, unless one is on its way. Raises DaemonError if ours has failed.

        Even if no request `is_awaited`, the agent needs a daemon to hear of changes. But one that
        has failed, or has just been started, would likely be started in vain.
        """
        now = time.monotonic()
        is_promising = not self._has_failed and now - self._started_at > STEADY_SECONDS
        if now < self._retry_at or not (is_awaited or is_promising or self._is_starting):
            return
        try:
            if self._has_unit_failed or not self._start_unit():
                self._start_on_demand()
        except OSError as error:
            self._is_starting, self._has_failed = False, True
            self._retry_at = time.monotonic() + RETRY_SECONDS
            reason = f"{error.filename}: {error.strerror}" if error.filename else error
            raise DaemonError(f"the daemon could not start: {reason}") from None

    def _start_unit(self) -> bool:
        """Have systemd listen, if the user has units for this socket. Dialling does the rest."""
        environ = self._environ
        config = environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        is_installed = os.path.isfile(f"{config}/systemd/user/plugsup.socket")
        if not is_installed or self._path != f"{runtime_folder(environ)}/plugsup/daemon.sock":
            return False
        command = ["systemctl", "--user", "start", "plugsup.socket"]
        if not _succeeds(command, environ | {"PATH": SYSTEM_PATH}):
            message = f"`{' '.join(command)}` failed, so the daemon runs without its unit"
            print(f"plugsup: {message}. Run that to see why", file=sys.stderr)
            self._has_unit_failed = True
            return False
        self._started_at = time.monotonic()
        self._retry_at = self._started_at + RETRY_SECONDS
        return True

    def _start_on_demand(self) -> None:
        with ExitStack() as fds:
            lock = open_lock(self._path)
            fds.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
            stderr = os.open(f"{self._path}.stderr", flags, 0o600)
            fds.callback(os.close, stderr)
            if self._is_starting:
                raise OSError(_last_line(stderr) or "it ended without a word. Try `plugsup daemon`")
            if os.fstat(stderr).st_size > STDERR_BYTES:
                os.ftruncate(stderr, 0)
            with suppress(OSError):  # A daemon is of use even with a full disk.
                os.write(stderr, time.strftime(f"{HEADING} %F %T\n").encode())
            command = [*_own_command(), "daemon", "--on-demand", "--socket", self._path]
            _run_detached(command, self._environ, stderr, lock)
        self._is_starting, self._started_at = True, time.monotonic()


def _succeeds(command: list[str], environ: dict[str, str]) -> bool:
    try:
        import subprocess  # Few bridges need it.
    except ImportError:  # Our Python has been removed.
        return False
    try:
        done = subprocess.run(
            command, env=environ, input=b"", capture_output=True, timeout=SYSTEMCTL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0


def _own_command() -> list[str]:
    """The command that runs plugsup now. An upgrade may have taken our own Python away.

    The client's own command comes first, so that the daemon keeps write grants away from it.
    """
    script = sys.argv[0]
    if os.path.isabs(script) and not script.endswith(".py") and os.access(script, os.X_OK):
        return [script]
    if os.path.exists(sys.executable) and os.path.exists(__file__):
        return [sys.executable, "-P", "-m", "supervisor"]
    raise OSError("plugsup has been removed or moved. Install it, and run `plugsup setup`")


def _run_detached(command: list[str], environ: dict[str, str], stderr: int, lock: int) -> None:
    """Run a program that is in none of our process tree, group or session, since clients kill them.

    It keeps none of our descriptors either: a client waits until its server's pipes are closed.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no child can be waited for.
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            lock = fcntl.fcntl(lock, fcntl.F_DUPFD, LOCK_FD + 1)  # It may be any of those below.
            os.dup2(stderr, 2)
            os.dup2(lock, LOCK_FD)
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, 0)
            os.dup2(null, 1)
            os.closerange(LOCK_FD + 1, os.sysconf("SC_OPEN_MAX"))
            os.chdir("/")
            _undo_clients_settings()
            os.execve(command[0], command, environ)
    except OSError as error:
        os.write(2, os.fsencode(f"{command[0]}: {error.strerror}. Install plugsup again\n"))
    finally:
        os._exit(0)


def _undo_clients_settings() -> None:
    """Reset the signals and soft limits, which the daemon and all its children would inherit."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for limit in (resource.RLIMIT_CPU, resource.RLIMIT_AS, resource.RLIMIT_FSIZE):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (hard, hard))


def _last_line(fd: int) -> str:
    end = os.pread(fd, REASON_BYTES, max(0, os.fstat(fd).st_size - REASON_BYTES))
    _, _, line = end.decode(errors="replace").strip().rpartition("\n")
    return "" if line.startswith(HEADING) else line.removeprefix("plugsup: ")
