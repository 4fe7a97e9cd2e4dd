"""The tool definitions that the user trusts, and those that wait for it.

Under the state folder, for each plugin, both as {"version": 1, "root": ..., "servers": {server:
{tool: definition}}}:

    pins/<digest of its path>.json            what is trusted
    pins/<digest of its path>.withheld.json   what differed from it when last seen
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import msgspec
from attrs import frozen
from msgspec import Raw, Struct

from supervisor.durable import ensure_state_folder, locked, name_digest, write_atomically

FORMAT = 1

# Kept as text: as objects, a hostile list would take a hundred times the memory.
Definitions: TypeAlias = dict[str, dict[str, Raw]]


class _Head(Struct):
    version: int


class _PinFile(_Head):
    root: str = ""
    servers: Definitions = {}


@frozen
class ToolChange:
    server: str
    tool: str
    # None for a new tool.
    trusted: Raw | None
    offered: Raw


class PinFiles:
    """`root` is as the config has it: grants outlast a symlink's new target, and so must pins."""

    def __init__(self, state: str, root: str) -> None:
        self._state = state
        self._root = root
        self._trusted = os.path.join(state, "pins", f"{name_digest(root)}.json")
        self._withheld = os.path.join(state, "pins", f"{name_digest(root)}.withheld.json")
        # First use is the plugin's, not a server's: or an update could just rename its server.
        self._is_first_use = not os.path.lexists(self._trusted)

    def review(self, server: str, definitions: Mapping[str, Raw]) -> frozenset[str]:
        with locked(self._state, "pins.lock"):
            trusted, withheld = _read(self._trusted), _read(self._withheld)
            if self._is_first_use and server not in trusted:
                trusted[server] = dict(definitions)
                self._write(self._trusted, trusted)
            known = trusted.get(server, {})
            others = {
                name: raw for name, raw in definitions.items() if _differ(known.get(name), raw)
            }
            if others != withheld.get(server, {}):
                self._write(self._withheld, {**withheld, server: others})
        return frozenset(others)

    def version(self) -> object:
        try:
            found = os.stat(self._trusted)
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns

    def changes(self) -> list[ToolChange]:
        trusted = _read(self._trusted)
        found = (
            ToolChange(server, tool, trusted.get(server, {}).get(tool), offered)
            for server, tools in sorted(_read(self._withheld).items())
            for tool, offered in sorted(tools.items())
        )
        return [change for change in found if _differ(change.trusted, change.offered)]

    def accept(self, changes: list[ToolChange]) -> None:
        """Trust exactly what the user was shown, whatever the plugin has offered since."""
        with locked(self._state, "pins.lock"):
            trusted = _read(self._trusted)
            for change in changes:
                trusted.setdefault(change.server, {})[change.tool] = change.offered
            self._write(self._trusted, trusted)

    def forget(self) -> None:
        with locked(self._state, "pins.lock"):
            Path(self._withheld).unlink(missing_ok=True)
            Path(self._trusted).unlink(missing_ok=True)

    def _write(self, path: str, servers: Definitions) -> None:
        ensure_state_folder(self._state, "pins")
        root = self._root.encode(errors="backslashreplace").decode()
        write_atomically(path, msgspec.json.encode(_PinFile(FORMAT, root, servers)))


def _differ(trusted: Raw | None, offered: Raw) -> bool:
    """The order of keys is no difference."""
    if trusted is None:
        return True
    return trusted != offered and msgspec.json.decode(trusted) != msgspec.json.decode(offered)


def _read(path: str) -> Definitions:
    try:
        content = Path(path).read_bytes()
        if (version := msgspec.json.decode(content, type=_Head).version) != FORMAT:
            raise OSError(f"{path} has format {version}, written by a newer plugsup")
        return msgspec.json.decode(content, type=_PinFile).servers
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as fault:
        raise OSError(f"{path} is damaged ({fault}). Delete it to begin afresh") from None
