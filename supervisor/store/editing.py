"""Add grants to the config file and take them out, leaving the rest as the user wrote it."""

import codecs
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from supervisor.durable import locked, write_atomically
from supervisor.store.config import FORMAT, Config, blaming, parse_config
from supervisor.store.entries import normal_grant
from supervisor.store.locations import state_path

LISTS = ("read", "write", "hosts", "secrets")


class Grant(NamedTuple):
    """One entry of a list, `network`, or a variable of `env` with its value."""

    key: str
    entry: str
    value: str = ""


class Entry:
    """One plugin's table, open for editing."""

    def __init__(self, table: Any, folder: str) -> None:
        self._table = table
        self._folder = folder

    def add(self, grant: Grant) -> None:
        key, entry, value = grant
        if key == "network":
            self._table[key] = entry
        elif key == "env":
            self._table.setdefault(key, tomlkit.inline_table())[entry] = value
        elif not self._positions(grant):
            self._table.setdefault(key, tomlkit.array()).append(entry)

    def remove(self, grant: Grant) -> None:
        """An emptied key stays, and so do the comments on it."""
        key, entry, _ = grant
        if key == "network" and self._table.get(key) == entry:
            self._table[key] = "none"
        elif key == "env" and entry in self._table.get(key, ()):
            del self._table[key][entry]
        elif key in LISTS and (positions := self._positions(grant)):
            for position in reversed(positions):
                del self._table[key][position]
        else:
            raise ValueError(f"{key} does not hold {entry}, so nothing was changed")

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
        document: Any = tomlkit.parse(text)
        if (key := before.names.get(root)) is None:
            key = _unused(name, before.plugins)
            document.setdefault("plugins", tomlkit.table(is_super_table=True))[key] = {"path": root}
        change(Entry(document["plugins"][key], os.path.dirname(file)))
        text = tomlkit.dumps(document)
        after = parse_config(text, file)
        if _all_but(after, key) != _all_but(before, key):
            raise ValueError("its layout cannot be edited safely. Edit it by hand")
        bom = codecs.BOM_UTF8 * content.startswith(codecs.BOM_UTF8)
        text = text.replace("\n", "\r\n") if b"\r\n" in content else text
        real.parent.mkdir(0o700, parents=True, exist_ok=True)
        mode = stat.S_IMODE(real.stat().st_mode) if real.exists() else 0o600
        write_atomically(str(real), bom + text.encode(), mode)
    return after


def _unused(name: str, taken: Iterable[str]) -> str:
    """Another folder may have an entry under this name, whose grants must stay its own."""
    taken = set(taken)
    candidates = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 3))]
    return next(each for each in candidates if each not in taken)


def _all_but(config: Config, key: str) -> object:
    others = {name: each for name, each in config.plugins.items() if name != key}
    return config.restart, config.limits, others
