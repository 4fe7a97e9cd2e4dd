"""Check one plugin's entry in the config, and bring its paths and hosts to their normal form."""

import os
import re
from collections.abc import Callable, Iterable

from attrs import evolve

from supervisor.bundle.credentials import RESERVED_NAMES, is_credential
from supervisor.bundle.remote import HEADER_NAME
from supervisor.egress import Allowlist, check_host
from supervisor.extproto.methods import POWERS
from supervisor.settings import (
    PLACEHOLDER_LOOKALIKE,
    SECRET_NAME,
    WORKSPACE,
    PluginSettings,
    secrets_named_in_text,
)

_PREFIX = re.compile(r"([A-Za-z0-9-]+(_[A-Za-z0-9-]+)*)?")


def normalize_entry(name: str, settings: PluginSettings, folder: str) -> PluginSettings:
    """`folder` is the config file's. Raises ValueError."""

    def each(key: str, entries: Iterable[str]) -> tuple[str, ...]:
        try:
            return tuple(dict.fromkeys(normalize_grant(key, entry, folder) for entry in entries))
        except ValueError as fault:
            raise ValueError(f"plugins.{name}.{key}: {fault}") from None

    if not _PREFIX.fullmatch(settings.prefix or ""):
        raise ValueError(f"plugins.{name}.prefix may hold letters, digits, - and single inner _")
    each("env", settings.env)
    each("headers", (header for table in settings.headers.values() for header in table))
    for key, text in (
        item for t in (settings.env, *settings.headers.values()) for item in t.items()
    ):
        if len(PLACEHOLDER_LOOKALIKE.findall(text)) != len(secrets_named_in_text(text)):
            raise ValueError(
                f"plugins.{name}: in {key}, write a secret exactly as {{{{cred:NAME}}}}"
            )
    hosts = each("hosts", settings.hosts)
    try:
        Allowlist(hosts)
    except ValueError as fault:
        raise ValueError(f"plugins.{name}.hosts: {fault}") from None
    if (path := settings.path) is not None:
        path = os.path.normpath(os.path.join(folder, os.path.expanduser(path)))
    return evolve(
        settings,
        path=path,
        read=each("read", settings.read),
        write=each("write", settings.write),
        hosts=hosts,
        secrets=each("secrets", settings.secrets),
        powers=each("powers", settings.powers),
    )


def normalize_grant(key: str, entry: str, folder: str) -> str:
    """The form in which two spellings of one grant are equal. Raises ValueError."""
    return _path(entry, folder) if key in ("read", "write") else _CHECKS[key](entry)


def _path(entry: str, folder: str) -> str:
    first, _, rest = entry.partition("/")
    if first == WORKSPACE and "${" not in rest and ".." not in rest.split("/"):
        return os.path.normpath(entry)
    if not entry or "${" in entry or first == "$HOME":
        raise ValueError(f'{entry!r} is no path. It may begin with ~ or {WORKSPACE}, without ".."')
    # normpath would keep two leading slashes.
    return "/" + os.path.normpath(os.path.join(folder, os.path.expanduser(entry))).lstrip("/")


def _variable(name: str) -> str:
    if "=" in name or is_credential("", name):
        raise ValueError("give a name here, and its value to `plugsup secret set`")
    if not SECRET_NAME.fullmatch(name) or name in (".", ".."):
        raise ValueError(f"{name!r} is no name. Use up to 128 letters, digits, _, . and -")
    if name in RESERVED_NAMES:
        raise ValueError(f"{name} is set at each launch, and cannot be granted")
    return name


def _power(name: str) -> str:
    if name not in POWERS:
        hint = "A gate is made with gate = true" if name == "gate" else f"Use {', '.join(POWERS)}"
        raise ValueError(f"{name!r} is no power. {hint}")
    return name


def _header(name: str) -> str:
    if not HEADER_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no header name")
    return name


_CHECKS: dict[str, Callable[[str], str]] = {
    "hosts": check_host,
    "secrets": _variable,
    "env": _variable,
    "headers": _header,
    "powers": _power,
}
