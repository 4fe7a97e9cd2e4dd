"""What the parts of a launch hand to each other."""

from collections.abc import Mapping

from attrs import field, frozen
from msgspec import Struct

from supervisor.bundle import Diagnostic, StdioServer


class ResolvedServer(Struct, frozen=True):
    """A server, with what we keep for it in the state folder. Plugins wrote all of that."""

    server: StdioServer
    # A prepared installation, to be read. The server's command is then a path in it.
    packages: str | None = None
    # What that installation runs on: a name on our PATH, or a program that the user installed.
    runtime: str = ""
    # A writable copy of the plugin's folder, which takes its place.
    copy: str | None = None


@frozen
class Job:
    """A program to be run once, with nothing of any plugin's in sight but these folders."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    # The first is its home, and the last its cwd.
    writable: tuple[str, ...]
    readable: tuple[str, ...] = ()
    # Other programs of the user's that it runs, by name or path.
    runtimes: tuple[str, ...] = ()


class LaunchRefusal(Struct, frozen=True):
    """A launch that did not happen. A `final` one would not go better if tried again at once."""

    diagnostic: Diagnostic
    final: bool = False


class RefusedError(Exception):
    """Carries a refusal up to the launcher, which returns it."""

    def __init__(
        self,
        message: str,
        *,
        section: str = "7.2.2",
        rule: str = "connection-failure",
        origin: str = "mcp.json",
        final: bool = False,
    ) -> None:
        super().__init__(message)
        self.refusal = LaunchRefusal(Diagnostic(section, rule, origin, message), final)


def config_refusal(message: str, rule: str = "grant-refused") -> RefusedError:
    """A final refusal whose cause is in the user's settings, and not in the plugin."""
    return RefusedError(message, rule=rule, origin="config.toml", final=True)


class PinnedPath(Struct, frozen=True):
    """An open file or folder, and the path without symlinks at which it was found."""

    path: str
    fd: int


@frozen
class LaunchSpec:
    """All that a process is started with, and all that it may see."""

    program: str
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    cwd: PinnedPath
    # The program itself, when the plugin ships it.
    bundled: PinnedPath | None
    readable: tuple[PinnedPath, ...]
    writable: tuple[PinnedPath, ...]
    # Symlinks on the way to what is readable, each with its target.
    links: Mapping[str, str]
    # Folders within what is readable that must be covered up.
    hidden: tuple[str, ...] = ()
    shares_network: bool = False
    # The child's TMPDIR. In the namespace tier it is made in memory, of this size.
    temp: str = "/tmp"
    temp_bytes: int = 1024 * 1024
    # The folders that last, and count towards its disk quota.
    kept: tuple[str, ...] = ()
