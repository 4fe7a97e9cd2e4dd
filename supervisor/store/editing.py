"""Add grants to the config file and take them out, leaving the rest as the user wrote it."""

import codecs
import functools
import os
import stat
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import InlineTable, Table

from supervisor.durable import locked, write_atomically
from supervisor.kernel import PluginSettings
from supervisor.kernel.secrets import named_in_text
from supervisor.launch import is_bundled
from supervisor.store.arrays import appended, without
from supervisor.store.config import FORMAT, Config, blaming, parse_config
from supervisor.store.entries import normal_grant
from supervisor.store.locations import state_path

LISTS = ("read", "write", "hosts", "secrets", "powers")


# What each of these keys is when it grants something, and when it doesn't.
SWITCHES = {
    "network": ("host", "none"),
    "sampling": (True, False),
    "gate": (True, False),
    "sandbox": ("none", "auto"),
}


class Grant(NamedTuple):
    """An entry of a list; a switch; a variable and its value; a server and its header."""

    key: str
    entry: str
    value: str = ""


def held(settings: PluginSettings) -> list[Grant]:
    grants = [Grant(key, entry) for key in LISTS for entry in getattr(settings, key)]
    grants += [Grant("env", name, value) for name, value in settings.env.items()]
    grants += [Grant("headers", s, name) for s, table in settings.headers.items() for name in table]
    return grants + [
        switch(key) for key, (on, _) in SWITCHES.items() if getattr(settings, key) == on
    ]


def switch(key: str) -> Grant:
    return Grant(key, str(SWITCHES[key][0]).lower())


def giving(secret: str, settings: PluginSettings) -> list[Grant]:
    """Every grant through which a plugin gets this secret."""

    def gives(grant: Grant) -> bool:
        key, entry, value = grant
        text = settings.headers[entry][value] if key == "headers" else value
        return (key, entry) == ("secrets", secret) or secret in named_in_text(text)

    return list(filter(gives, held(settings)))


class Entry:
    """One plugin's table, open for editing."""

    def __init__(self, table: Any, folder: str) -> None:
        self._table = table
        self._folder = folder

    def add(self, grant: Grant) -> None:
        key, entry, value = grant
        if key in SWITCHES:
            self._put(key, SWITCHES[key][0])
        elif key == "env":
            if key not in self._table:
                self._put(key, tomlkit.inline_table())
            self._table[key][entry] = value
        elif not self._positions(grant):
            array = self._table[key].as_string() if key in self._table else "[]"
            self._put(key, tomlkit.array(appended(array, tomlkit.string(entry).as_string())))

    def remove(self, grant: Grant) -> None:
        """An emptied key stays, and so do the comments on it."""
        key, entry, value = grant
        if key in SWITCHES and self._table.get(key) == SWITCHES[key][0]:
            self._table[key] = SWITCHES[key][1]
        elif key == "env" and entry in self._table.get(key, ()):
            del self._table[key][entry]
        elif key == "headers":
            del self._table[key][entry][value]
        elif key in LISTS and (positions := self._positions(grant)):
            array = functools.reduce(without, reversed(positions), self._table[key].as_string())
            self._table[key] = tomlkit.array(array)
        else:
            raise ValueError(f"{key} does not hold {entry}, so nothing was changed")

    def _put(self, key: str, value: object) -> None:
        """A new key goes above the comments that end the table: they head the next one."""
        body = self._table.value.body if isinstance(self._table, Table) else []
        trailing = []
        while key not in self._table and body and body[-1][0] is None:
            trailing.append(body.pop())
        self._table[key] = value
        body += reversed(trailing)

    def _positions(self, grant: Grant) -> list[int]:
        entries = [grant.entry, *self._table.get(grant.key, ())]
        wanted, *present = (normal_grant(grant.key, str(each), self._folder) for each in entries)
        return [position for position, each in enumerate(present) if each == wanted]


def edit_plugin(file: str, root: str, name: str, change: Callable[[Entry], None]) -> Config:
    """Change the entry of the plugin at `root`. One is made under `name` if there is none."""
    real = Path(os.path.realpath(file))
    with blaming(file), locked(state_path(), "config.lock"):
        content = real.read_bytes() if real.exists() else f"version = {FORMAT}\n".encode()
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        before = parse_config(text, file)
        key = before.names.get(root)
        if key is None:
            text = _with_entry(text, key := _unused(name, before.plugins), root)
        document: Any = tomlkit.parse(text)
        change(Entry(document["plugins"][key], os.path.dirname(file)))
        text, after = tomlkit.dumps(document), None
        with suppress(tomllib.TOMLDecodeError):
            after = parse_config(text, file)
        if after is None or _all_but(after, key) != _all_but(before, key):
            raise ValueError("its layout cannot be edited safely. Edit it by hand")
        bom = codecs.BOM_UTF8 * content.startswith(codecs.BOM_UTF8)
        text = text.replace("\n", "\r\n") if b"\r\n" in content else text
        real.parent.mkdir(0o700, parents=True, exist_ok=True)
        mode = stat.S_IMODE(real.stat().st_mode) if real.exists() else 0o600
        write_atomically(str(real), bom + text.encode(), mode)
    return after


def _with_entry(text: str, key: str, root: str) -> str:
    document = tomlkit.parse(text)
    # A bundled plugin goes by its name alone, since plugsup itself may move.
    entry = {} if is_bundled(root) and key == os.path.basename(root) else {"path": root}
    if isinstance(plugins := document.get("plugins"), InlineTable):
        plugins[key] = entry
        return tomlkit.dumps(document)
    return text.rstrip("\n") + "\n\n" + tomlkit.dumps({"plugins": {key: entry}})


def _unused(name: str, taken: Iterable[str]) -> str:
    """Another folder may have an entry under this name, whose grants must stay its own."""
    taken = set(taken)
    candidates = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 3))]
    return next(each for each in candidates if each not in taken)


def _all_but(config: Config, key: str) -> object:
    others = {name: each for name, each in config.plugins.items() if name != key}
    return config.restart, config.limits, config.gateway, config.bundled, others
