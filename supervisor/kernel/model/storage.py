"""What the kernel needs stored or looked up. `store` implements it, so the kernel knows no file."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Raw, Struct

from supervisor.bundle import Diagnostic, Plugin
from supervisor.settings import PluginSettings


class Audit(Protocol):
    """The audit log. Each of `observers` sees every record as it is made."""

    observers: list[Callable[[dict[str, object]], None]]

    def __call__(self, event: str, plugin: str, **facts: object) -> None:
        """Add a record. Never raises."""

    def close(self) -> None: ...


class Pins(Protocol):
    """The definitions that the user trusts, for one plugin. Methods block, and raise OSError.

    They are by the tools' names. A server's instructions have the empty name.
    """

    def has_pinned(self, server: str) -> bool:
        """Whether the server's first use is over."""

    def trusted_among(self, server: str, definitions: Mapping[str, Raw]) -> dict[str, Raw]:
        """Those of the definitions that match their pins. This records nothing."""

    def unshuffle(self, server: str, definitions: Mapping[str, Raw]) -> dict[str, Raw]:
        """Those of the definitions that have lists in a new order, with the trusted order."""

    def review(self, server: str, definitions: Mapping[str, Raw]) -> frozenset[str]:
        """The names that are new or changed."""

    def version(self) -> object:
        """A value that changes whenever the pins do."""


class Logins(Protocol):
    """The OAuth logins of one plugin's remote servers. Methods block, and may raise LookupError."""

    def load(self, server: str) -> str | None: ...

    def save(self, server: str, login: str) -> None: ...

    def hold(self, server: str) -> AbstractContextManager[None]:
        """Lock a login, to change it. Raises BlockingIOError while someone else has the lock."""


class Cache(Protocol):
    """What one plugin's servers listed when they last ran. Both methods block."""

    def load(self, server: str) -> bytes:
        """The saved content. Empty if there is none, or if the plugin has changed since."""

    def save(self, server: str, content: bytes) -> None: ...


class ConfiguredPlugin(Struct, frozen=True, kw_only=True):
    """A loaded plugin, with the user's settings for it and what is stored about it.

    cli_name            The words that name it to `plugsup grant` or `trust`, quoted for a shell.
    identity            What its data is filed under: its root, unless updates move that.
    cache, fingerprint  Set only if lists are cached. The fingerprint changes with its files.
    revision            Changes with its secrets' values, its logins and its prepared packages.
    config_diagnostics  Where its entry in the config does not fit the plugin.
    verify              Called before each launch. Blocks, and raises RefusedError if the installed
                        files have been changed.
    """

    plugin: Plugin
    settings: PluginSettings
    pins: Pins
    cli_name: str
    identity: str
    logins: Logins | None = None
    cache: Cache | None = None
    fingerprint: str = ""
    revision: tuple[str, ...] = ()
    config_diagnostics: tuple[Diagnostic, ...] = ()
    is_bundled: bool = False
    verify: Callable[[], None] | None = None


class Storage(Struct, frozen=True):
    """What is stored for all plugins together.

    `find_secret` blocks, and raises LookupError with the remedy if there is no usable value.
    """

    audit: Audit
    find_secret: Callable[[str], str]
