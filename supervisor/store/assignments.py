"""Read the `KEY=VALUE` words of `plugsup set`. A key's type in the settings says how."""

import os
import re
import shlex
import tomllib
from contextlib import suppress
from typing import Any, Literal

import attrs
from msgspec import Struct

from supervisor.bundle import Plugin, RemoteServer
from supervisor.bundle.documents import is_encodable
from supervisor.settings import PluginSettings
from supervisor.store.grants import PATH_KEYS
from supervisor.store.structure import structure

# The tables whose keys are the names of local servers.
_BY_LOCAL_SERVER = ("args", "extra_args", "runner_args", "cwd")
_LIST = tuple[str, ...]
_WORD = re.compile(r"(?P<key>[^=]+?)(?P<operator>[+-]?=)(?P<text>.*)", re.S)


class Assignment(Struct, frozen=True):
    """One change of a plugin's entry. `path` leads to the key through the entry's tables."""

    path: tuple[str, ...]
    operator: Literal["=", "+=", "-=", "unset"]
    value: Any = None

    @property
    def key(self) -> str:
        return ".".join(self.path)

    def value_in(self, settings: PluginSettings) -> Any:
        """What these settings have for the key, as JSON would hold it. None if they lack it."""
        value: Any = attrs.asdict(settings)
        for name in self.path:
            value = value.get(name) if isinstance(value, dict) else None
        return list(value) if isinstance(value, tuple) else value


def parse_assignment(word: str, plugin: Plugin | None) -> Assignment:
    """Read `KEY=VALUE`, or for a list `KEY+=VALUE` or `KEY-=VALUE`. Raises ValueError."""
    if not (match := _WORD.fullmatch(word)):
        raise ValueError("Write each setting as KEY=VALUE, with no space around the =")
    key, text = match["key"], match["text"]
    if not is_encodable(word):
        raise ValueError("A setting must be UTF-8")
    operator: Any = match["operator"]
    path = _parse_key(key, plugin)
    value = _parse_value(path, text)
    _check(path, value)
    if operator != "=" and (path[0] == "options" or not isinstance(value, list)):
        raise ValueError(f"{key} is not a list of names, so it takes only =")
    if operator != "=" and path[0] == "args":
        raise ValueError("args takes only =. To add to a server's own arguments, use extra_args")
    return Assignment(path, operator, value)


def parse_unset(key: str, plugin: Plugin | None, settings: PluginSettings) -> Assignment:
    """Read a key that is to have its default again. Raises ValueError."""
    head, _, server = key.partition(".")
    # The server may have left the plugin since.
    if head in (*_BY_LOCAL_SERVER, "headers") and (not server or server in getattr(settings, head)):
        return Assignment((head, server) if server else (head,), "unset")
    path = _parse_key(key, plugin)
    is_rule = head == "tools" and len(path) > 1
    if is_rule or head not in attrs.fields_dict(PluginSettings):
        _check(path, [])
    return Assignment(path, "unset")


def _check(path: tuple[str, ...], value: Any) -> None:
    """Raise ValueError, as reading the config would, for an unknown key or a wrong value."""
    for name in reversed(path):
        value = {name: value}
    structure(value, PluginSettings)


def _parse_key(key: str, plugin: Plugin | None) -> tuple[str, ...]:
    """Split a key. The name of a server or a variable may itself hold dots."""
    head, _, rest = key.partition(".")
    if not head or key.endswith("."):
        raise ValueError(f"{key!r} is not a whole key")
    if head in ("path", "source"):
        raise ValueError(f"{head} says which plugin the settings belong to, and cannot be set")
    if head in _BY_LOCAL_SERVER:
        return head, _find_server(rest, plugin, f"{head}.SERVER", is_remote=False)
    if head == "headers":
        server, _, header = rest.rpartition(".")
        if not header:
            raise ValueError("Name the header: headers.NAME")
        return (
            head,
            _find_server(server, plugin, f"headers.SERVER.{header}", is_remote=True),
            header,
        )
    if head == "env" and rest:
        return head, rest
    return tuple(key.split("."))


def _find_server(name: str, plugin: Plugin | None, usage: str, is_remote: bool) -> str:
    """Check the name of a server. A plugin's only one of its kind needs no name."""
    if plugin is None:
        raise ValueError("The plugin does not load, so its servers are unknown")
    names = [each.name for each in plugin.servers if isinstance(each, RemoteServer) == is_remote]
    if not names:
        raise ValueError(f"{plugin.name} has no {'remote' if is_remote else 'local'} server")
    if not name and len(names) == 1:
        return names[0]
    if name not in names:
        raise ValueError(f"Write {usage}, where SERVER is one of {', '.join(names)}")
    return name


def _parse_value(path: tuple[str, ...], text: str) -> Any:
    head, *rest = path
    field = attrs.fields_dict(PluginSettings).get(head)
    if head == "cwd":
        return _full_path(text)
    if head in (*PATH_KEYS, "projects"):
        return list(map(_full_path, _parse_list(text, path)))
    if head in ("prefix", "headers") or (head == "env" and rest):
        return text
    if head in _BY_LOCAL_SERVER:
        return _parse_list(text, path) if text.startswith("[") else _split_words(text, path)
    if (head == "tools" and rest) or (field and field.type == _LIST):
        return _parse_list(text, path)
    with suppress(ValueError):
        return _parse_toml(text)
    return text


def _parse_list(text: str, path: tuple[str, ...]) -> Any:
    """Read a TOML array, or items with commas between them."""
    if text.startswith("["):
        with suppress(ValueError):
            return _parse_toml(text)
        if '"' in text or "'" in text:
            raise ValueError(f'{".".join(path)}: write a list as a,b or as ["a", "b"]')
        # A shell takes the quotes out of ["a","b"]. Other brackets belong to a pattern.
        if unquoted := re.fullmatch(r"\[([^][]*)\]", text):
            text = unquoted[1]
    return [item.strip() for item in text.split(",") if item.strip()]


def _full_path(path: Any) -> Any:
    """Make a relative path absolute. In the config, it would not start at the shell's folder."""
    is_relative = isinstance(path, str) and path and not path.startswith(("~", "$"))
    return os.path.abspath(path) if is_relative else path


def _split_words(text: str, path: tuple[str, ...]) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{'.'.join(path)}: {str(error).lower()}") from None


def _parse_toml(text: str) -> Any:
    """Read one TOML value, or raise ValueError."""
    try:
        [value] = tomllib.loads(f"value = {text}").values()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value
