"""What the kernel needs kept or looked up. The store provides it; the kernel knows no file."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from attrs import Factory, field, frozen
from msgspec import Raw, Struct

from supervisor.bundle import Diagnostic, Plugin
from supervisor.settings import PluginSettings


class Audit(Protocol):
    # Each sees every record as it is made.
    observers: list[Callable[[dict[str, object]], None]]

    def __call__(self, event: str, plugin: str, **facts: object) -> None:
        """Add a record to the audit log. Never raises."""

    def close(self) -> None: ...


class Pins(Protocol):
    """The tool definitions that the user trusts, for one plugin. Both methods block."""

    def review(self, server: str, definitions: Mapping[str, Raw]) -> frozenset[str]:
        """The names that are new or changed. Raises OSError if that cannot be told."""

    def version(self) -> object:
        """Something that is different once the pins have changed."""


class Logins(Protocol):
    """What OAuth left for one plugin's remote servers. Both block, and may raise LookupError."""

    def load(self, server: str) -> str | None: ...

    def save(self, server: str, login: str) -> None: ...

    def hold(self, server: str) -> AbstractContextManager[None]:
        """The right to change a login. Raises BlockingIOError while someone else has it."""


class Cache(Protocol):
    """What one plugin's servers listed when they last ran. Both block."""

    def load(self, server: str) -> bytes:
        """Empty if there is nothing, or if the plugin has changed since."""

    def save(self, server: str, content: bytes) -> None: ...


@frozen
class ConfiguredPlugin:
    """A loaded plugin, with what the user said and decided about it."""

    plugin: Plugin
    settings: PluginSettings
    pins: Pins
    # The words that name it to `plugsup grant` and `trust`, quoted for a shell.
    cli_name: str
    logins: Logins | None = None
    cache: Cache | None = None
    # It changes with the plugin's files.
    fingerprint: str = ""
    # Where the plugin and its entry in the config do not meet.
    config_diagnostics: tuple[Diagnostic, ...] = ()
    is_bundled: bool = False
    # What its belongings are filed under: its root, unless updates move that.
    identity: str = field(default=Factory(lambda self: self.plugin.root, takes_self=True))
    # Before each launch. It blocks, and raises RefusedError if its files have been changed.
    verify: Callable[[], None] | None = None


class Storage(Struct, frozen=True):
    audit: Audit
    # It blocks, and raises LookupError with the remedy if there is no usable value.
    find_secret: Callable[[str], str]
