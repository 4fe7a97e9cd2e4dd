"""Add grants to the config file and take them out, leaving the rest as the user wrote it."""

import codecs
import functools
import os
import stat
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable, Table

from supervisor.durable import locked, write_atomically
from supervisor.launch import HostPaths, is_bundled
from supervisor.settings import PluginSettings
from supervisor.store.config import FORMAT, Config, as_config_error, parse_config, unused_key
from supervisor.store.grants import LIST_KEYS, SWITCHES, Grant
from supervisor.store.installed import real_state_path
from supervisor.store.locations import state_path
from supervisor.store.normalizing import normalize_grant
from supervisor.store.toml_arrays import append_entry, remove_entry


class EntryEditor:
    """One plugin's table, open for editing."""

    def __init__(self, table: Any, folder: str) -> None:
        self._table = table
        self._folder = folder
        self._has_allowed = False

    def add(self, grant: Grant) -> None:
        key, entry, value = grant
        if key in SWITCHES:
            self._put(key, SWITCHES[key][0])
        elif key in ("call_timeout", "start_timeout"):
            self._put(key, int(entry) if entry.isdigit() else float(entry))
        elif key == "env":
            self._inner(key)[entry] = value
        elif key == "headers":
            if entry not in self._inner(key):
                self._inner(key)[entry] = tomlkit.inline_table()
            header, _, text = value.partition(":")
            self._inner(key)[entry][header] = text.strip()
        elif key == "tools":
            self._add_rule(entry, value)
        elif not self._positions(grant):
            array = self._table[key].as_string() if key in self._table else "[]"
            self._put(key, tomlkit.array(append_entry(array, tomlkit.string(entry).as_string())))

    def remove(self, grant: Grant) -> None:
        """An emptied key stays, and so do the comments on it."""
        key, entry, value = grant
        if key in SWITCHES and self._table.get(key) == SWITCHES[key][0]:
            self._table[key] = SWITCHES[key][1]
        elif key == "env" and entry in self._table.get(key, ()):
            del self._table[key][entry]
        elif key == "headers":
            del self._table[key][entry][value]
        elif key in LIST_KEYS and (positions := self._positions(grant)):
            array = functools.reduce(
                remove_entry, reversed(positions), self._table[key].as_string()
            )
            self._table[key] = tomlkit.array(array)
        else:
            raise ValueError(f"{key} does not hold {entry}, so nothing was changed")

    def _add_rule(self, ruling: str, pattern: str) -> None:
        """An `allow` list is replaced and not added to, since a longer one allows more."""
        rules = self._inner("tools")
        if ruling not in rules or (ruling == "allow" and not self._has_allowed):
            rules[ruling] = []
        self._has_allowed |= ruling == "allow"
        if pattern and pattern not in rules[ruling]:
            literal = tomlkit.string(pattern).as_string()
            rules[ruling] = tomlkit.array(append_entry(rules[ruling].as_string(), literal))

    def _inner(self, key: str) -> Any:
        if key not in self._table:
            self._put(key, tomlkit.inline_table())
        return self._table[key]

    def _put(self, key: str, value: object) -> None:
        """A new key goes above the comments that end the table: they head the next one."""
        trailing = [] if key in self._table else _pop_trailing(self._table)
        self._table[key] = value
        if trailing:
            self._table.value.body.extend(trailing)

    def _positions(self, grant: Grant) -> list[int]:
        entries = [grant.entry, *self._table.get(grant.key, ())]
        wanted, *present = (normalize_grant(grant.key, str(each), self._folder) for each in entries)
        return [position for position, each in enumerate(present) if each == wanted]


def adding(grants: Iterable[Grant]) -> Callable[[EntryEditor], None]:
    return functools.partial(_each, EntryEditor.add, grants)


def removing(grants: Iterable[Grant]) -> Callable[[EntryEditor], None]:
    return functools.partial(_each, EntryEditor.remove, grants)


def _each(
    change: Callable[[EntryEditor, Grant], None], grants: Iterable[Grant], entry: EntryEditor
) -> None:
    for grant in grants:
        change(entry, grant)


def edit_plugin(file: str, root: str, name: str, change: Callable[[EntryEditor], None]) -> Config:
    """Change the entry of the plugin at `root`. One is made under `name` if there is none."""

    def locate(config: Config) -> tuple[str, dict[str, str]]:
        if root in config.installed:
            return config.key_by_root[root], {"source": config.installed[root].source}
        if root not in config.key_by_root and HostPaths(real_state_path()).identity(root) != root:
            raise ValueError("the plugin was updated or removed meanwhile. Try again")
        key = config.key_by_root.get(root) or unused_key(name, _written(config) | config.plugins)
        # A bundled plugin goes by its name alone, since plugsup itself may move.
        return key, {} if is_bundled(root) and key == os.path.basename(root) else {"path": root}

    return _edit(file, locate, change)


def edit_source(file: str, source: str, name: str, change: Callable[[EntryEditor], None]) -> Config:
    """Change the entry that belongs to a source, which need not be installed yet."""

    def locate(config: Config) -> tuple[str, dict[str, str]]:
        key = key_for_source(config, source, name) or unused_key(name, _written(config))
        return key, {"source": source}

    return _edit(file, locate, change)


def drop_entry(file: str, key: str) -> None:
    _edit(file, lambda _: (key, {}), None)


def key_for_source(config: Config, source: str, name: str) -> str | None:
    """The entry that is this source's, or that will be once it is installed as `name`."""
    unclaimed = name if name in config.uninstalled and name not in config.sources else None
    return next((key for key, owner in config.sources.items() if owner == source), unclaimed)


def _edit(
    file: str,
    locate: Callable[[Config], tuple[str, dict[str, str]]],
    change: Callable[[EntryEditor], None] | None,
) -> Config:
    """`locate` gives the key, and what a new entry begins with. No `change` deletes the entry."""
    real = Path(os.path.realpath(file))
    with as_config_error(file), locked(state_path(), "config.lock"):
        content = real.read_bytes() if real.exists() else f"version = {FORMAT}\n".encode()
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        before = parse_config(text, file)
        key, entry = locate(before)
        if key not in _written(before):
            text = _with_entry(text, key, entry)
        edited, after = _changed(text, key, os.path.dirname(file), change), None
        with suppress(tomllib.TOMLDecodeError):
            after = parse_config(edited, file)
        if after is None or _all_but(edited, key) != _all_but(text, key):
            raise ValueError("its layout cannot be edited safely. Edit it by hand")
        bom = codecs.BOM_UTF8 * content.startswith(codecs.BOM_UTF8)
        edited = edited.replace("\n", "\r\n") if b"\r\n" in content else edited
        real.parent.mkdir(0o700, parents=True, exist_ok=True)
        mode = stat.S_IMODE(real.stat().st_mode) if real.exists() else 0o600
        write_atomically(str(real), bom + edited.encode(), mode)
    return after


def _changed(text: str, key: str, folder: str, change: Callable[[EntryEditor], None] | None) -> str:
    document: Any = tomlkit.parse(text)
    table = document["plugins"][key]
    if change:
        change(EntryEditor(table, folder))
        return tomlkit.dumps(document)
    # The comments that end a table head the next one, so only the lines before them go.
    while isinstance(table, Table) and table and isinstance(table.value.body[-1][1], Table):
        table = table.value.body[-1][1]
    trailing = "".join(item.as_string() for _, item in _pop_trailing(table)).lstrip("\n")
    del document["plugins"][key]
    lines = tomlkit.dumps(document).splitlines(keepends=True)
    pairs = enumerate(zip(lines, text.splitlines(keepends=True), strict=False))
    lines.insert(next((at for at, (new, old) in pairs if new != old), len(lines)), trailing)
    return "".join(lines)


def _pop_trailing(table: Any) -> list[Any]:
    body = table.value.body if isinstance(table, Table) else []
    trailing: list[Any] = []
    while body and body[-1][0] is None:
        trailing.insert(0, body.pop())
    return trailing


def _with_entry(text: str, key: str, entry: dict[str, str]) -> str:
    document = tomlkit.parse(text)
    if isinstance(plugins := document.get("plugins"), InlineTable):
        plugins[key] = entry
        added = tomlkit.dumps(document)
    else:
        added = text.rstrip("\n") + "\n\n" + tomlkit.dumps({"plugins": {key: entry}})
    with suppress(tomllib.TOMLDecodeError):
        if _all_but(added, key) == _all_but(text, key):
            return added
    raise ValueError("its layout cannot be edited safely. Edit it by hand")


def _written(config: Config) -> dict[str, PluginSettings]:
    live = {key: each for key, each in config.plugins.items() if key not in config.implied_keys}
    return live | config.uninstalled


def _all_but(text: str, key: str) -> object:
    table = tomllib.loads(text)
    table.setdefault("plugins", {}).pop(key, None)
    return table
