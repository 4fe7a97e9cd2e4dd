"""Pinned tools: the definitions that the user trusts, and those withheld until they are trusted.

Each plugin has two files in the state folder. Both hold
{"version": 1, "root": ..., "servers": {server: {tool: definition}}}.

    pins/<digest of its storage key>.json            the trusted definitions
    pins/<digest of its storage key>.withheld.json   those that differed when they were last listed

The first also has `unlisted`, `launches` and `varying`, which `_PinFile` describes.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self, TypeAlias

import msgspec
from msgspec import Raw, Struct

from supervisor.bundle import Plugin
from supervisor.durable import ensure_state_folder, locked, name_digest, write_atomically
from supervisor.settings import PluginSettings
from supervisor.store.pin_matching import changed_numbers, in_trusted_order
from supervisor.versioned import FormatError, read_versioned

FORMAT = 1
# The name under which the kernel has a server's instructions pinned.
INSTRUCTIONS = ""

# By server and tool. Decoded into objects, a hostile list would take a hundred times the memory.
Definitions: TypeAlias = dict[str, dict[str, Raw]]


class _Launches(Struct):
    """The `PinnedPlugin.root` that a server last ran from, and all the `inputs` it had there."""

    root: str
    inputs: list[str] = []


class _PinFile(Struct, omit_defaults=True):
    """The content of either file. `root` is only there for a person who reads it.

    unlisted  The servers that the plugin had at its first use, and that have not listed yet.
    launches  By server. They show when the user has changed its variables, arguments or headers.
    varying   By server and tool, the places at which the user lets a number or an id vary.
    """

    version: int
    root: str = ""
    servers: Definitions = {}
    unlisted: list[str] = []
    launches: dict[str, _Launches] = {}
    varying: dict[str, dict[str, set[str]]] = {}

    def trusts(self, server: str, tool: str, offered: Raw) -> bool:
        trusted = self.servers.get(server, {}).get(tool)
        if trusted == offered:
            return True
        places = ToolChange(server, tool, trusted, offered).changed_numbers()
        return places is not None and places <= self.varying.get(server, {}).get(tool, set())


class ToolChange(Struct, frozen=True):
    """A tool whose offered definition differs from the trusted one, which is None if it is new."""

    server: str
    tool: str
    trusted: Raw | None
    offered: Raw

    def changed_numbers(self) -> set[str] | None:
        """The places at which a number or an id differs, or None if more than that does."""
        if self.trusted is None:
            return None
        return changed_numbers(msgspec.json.decode(self.trusted), msgspec.json.decode(self.offered))


class PinnedPlugin(Struct, frozen=True):
    """A plugin as it is being run.

    root     A digest of its folder, which each update changes.
    servers  What the pins of its servers and extensions are filed under.
    inputs   A digest of the variables, secrets, headers and arguments that the user gives it.
    """

    root: str = ""
    servers: tuple[str, ...] = ()
    inputs: str = ""

    @classmethod
    def of(cls, plugin: Plugin, settings: PluginSettings) -> Self:
        servers = [server.name for server in plugin.servers]
        servers += [f":{program.name}" for program in plugin.extensions]
        inputs = settings.env, sorted(settings.secrets), settings.headers, settings.extra_args
        return cls(name_digest(plugin.root), tuple(servers), name_digest(ascii(inputs)))


class PinFiles:
    """The pins of one plugin, filed under its `Config.storage_key`.

    That key is the path as the config has it: if a symlink gets a new target the grants still
    apply, and so must the pins.
    """

    def __init__(self, state: str, storage_key: str, plugin: PinnedPlugin | None = None) -> None:
        self._state = state
        self._storage_key = storage_key
        self._plugin = plugin or PinnedPlugin()
        stem = os.path.join(state, "pins", name_digest(storage_key))
        self._trusted, self._withheld = f"{stem}.json", f"{stem}.withheld.json"

    def has_pinned(self, server: str) -> bool:
        """Whether the server's first use is over. Raises OSError if the pins cannot be read."""
        return os.path.lexists(self._trusted) and server not in _read(self._trusted).unlisted

    def trusted_among(self, server: str, definitions: Mapping[str, Raw]) -> dict[str, Raw]:
        pins = _read(self._trusted)
        return {name: raw for name, raw in definitions.items() if pins.trusts(server, name, raw)}

    def unshuffle(self, server: str, definitions: Mapping[str, Raw]) -> dict[str, Raw]:
        """Those of the definitions that have lists in a new order, with the trusted order."""
        pinned, restored = _read(self._trusted).servers.get(server, {}), {}
        for name, raw in definitions.items():
            if name in pinned and pinned[name] != raw:
                offered = msgspec.json.decode(raw)
                ordered = in_trusted_order(msgspec.json.decode(pinned[name]), offered)
                if ordered != offered:
                    restored[name] = Raw(msgspec.json.encode(ordered))
        return restored

    def review(self, server: str, definitions: Mapping[str, Raw]) -> frozenset[str]:
        """Record and return the names of the new or changed tools. On first use, trust all."""
        with locked(self._state, "pins.lock"):
            pins, withheld = _read(self._trusted), _read(self._withheld)
            before = msgspec.json.encode(pins)
            if not os.path.lexists(self._trusted):
                # First use is the plugin's. Otherwise an update could just rename its server.
                pins.unlisted = sorted({server, *self._plugin.servers})
            known = withheld.servers.get(server, {})
            self._trust_expected(pins, server, definitions, known)
            if msgspec.json.encode(pins) != before:
                self._write(self._trusted, pins)
            changed = {n: raw for n, raw in definitions.items() if not pins.trusts(server, n, raw)}
            if changed != known:
                withheld.servers[server] = changed
                self._write(self._withheld, withheld)
        return frozenset(changed)

    def version(self) -> object:
        """A value that changes whenever the trusted definitions do."""
        try:
            status = os.stat(self._trusted)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def changes(self) -> list[ToolChange]:
        """The withheld tools that still differ from what is trusted."""
        pins = _read(self._trusted)
        return [
            ToolChange(server, tool, pins.servers.get(server, {}).get(tool), offered)
            for server, tools in sorted(_read(self._withheld).servers.items())
            for tool, offered in sorted(tools.items())
            if not pins.trusts(server, tool, offered)
        ]

    def accept(self, changes: list[ToolChange], *, varying: bool = False) -> None:
        """Trust exactly what the user was shown, whatever the plugin has offered since.

        With `varying`, where only numbers or ids have changed, those may go on changing.
        """
        with locked(self._state, "pins.lock"):
            pins = _read(self._trusted)
            for change in changes:
                pins.servers.setdefault(change.server, {})[change.tool] = change.offered
                by_tool, places = pins.varying.get(change.server, {}), change.changed_numbers()
                if places is None:  # The old places may now be those of other numbers.
                    by_tool.pop(change.tool, None)
                elif varying:
                    by_tool.setdefault(change.tool, set()).update(places)
                    pins.varying[change.server] = by_tool
            self._write(self._trusted, pins)

    def forget(self) -> None:
        with locked(self._state, "pins.lock"):
            Path(self._withheld).unlink(missing_ok=True)
            Path(self._trusted).unlink(missing_ok=True)

    def _trust_expected(
        self,
        pins: _PinFile,
        server: str,
        definitions: Mapping[str, Raw],
        withheld: Mapping[str, Raw],
    ) -> None:
        """Add the new tools that the user has asked for. A trusted one is never replaced here.

        Those are a server's first tools, and the ones that it adds to its first list after the user
        has changed its inputs. Adding the server with those inputs would have trusted them too.
        """
        root, inputs = self._plugin.root, self._plugin.inputs
        launches = pins.launches.get(server)
        is_expected = server in pins.unlisted
        if is_expected:
            pins.unlisted.remove(server)
        if launches is None and server in pins.servers and INSTRUCTIONS in definitions:
            # Its tools were pinned by a plugsup that passed on no instructions.
            pins.servers[server].setdefault(INSTRUCTIONS, definitions[INSTRUCTIONS])
        if launches is None or launches.root != root:
            pins.launches[server] = _Launches(root, [inputs])
        elif inputs not in launches.inputs:
            launches.inputs.append(inputs)
            is_expected = True
        if is_expected:
            new = {name: raw for name, raw in definitions.items() if name not in withheld}
            pins.servers[server] = new | pins.servers.get(server, {})

    def _write(self, path: str, content: _PinFile) -> None:
        ensure_state_folder(self._state, "pins")
        content.root = self._storage_key.encode(errors="backslashreplace").decode()
        write_atomically(path, msgspec.json.encode(content))


def _read(path: str) -> _PinFile:
    try:
        return read_versioned(path, _PinFile, FORMAT, remedy="Delete it to begin afresh")
    except FileNotFoundError:
        return _PinFile(FORMAT)
    except FormatError as error:
        raise OSError(str(error)) from None
