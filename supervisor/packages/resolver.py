"""At each launch of one server: give it what was prepared, or say what is missing."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
from attrs import evolve

from supervisor.bundle import Plugin, StdioServer
from supervisor.launch import HostPaths, RefusedError, ResolvedServer
from supervisor.launch.containment import is_within
from supervisor.packages.cache import PackageCache, copies_folder
from supervisor.packages.commands import (
    UNCONFINABLE,
    PackageRequest,
    UnpreparableError,
    is_container,
    npm_dependency,
    read_command,
)
from supervisor.packages.copies import take_copy
from supervisor.settings import Grants

MANIFEST_BYTES = 1024 * 1024

_OFFLINE = {"npm_config_offline": "true", "npm_config_update_notifier": "false", "UV_OFFLINE": "1"}
_NOT_CACHED = re.compile(r"ENOTCACHED|network was disabled|Network connectivity is disabled")
_UNWRITABLE = re.compile(r"EROFS|EACCES|read-only file system|permission denied", re.I)
_RELATIVE_PATH = re.compile(r"""\s['"`\u2018](?!E[A-Z]+\b)[\w.]""")


class PackageResolver:
    """`handle` names the plugin to a command. `advise` is called only by `report`."""

    def __init__(
        self,
        plugin: Plugin,
        declared: StdioServer,
        terms: Grants,
        wants_copy: bool,
        handle: str,
        advise: Callable[[str], None],
    ) -> None:
        self._plugin, self._terms, self._wants_copy = plugin, terms, wants_copy
        self._handle, self._advise = handle, advise
        self._is_online = terms.sandbox == "none" or terms.network == "host" or bool(terms.hosts)
        self._request: PackageRequest | None = None
        self._remedy = ""
        try:
            self._request = read_command(declared)
            if self._request:
                self._remedy = f"it is not prepared. Run: plugsup prepare {handle}"
        except UnpreparableError as fault:
            self._remedy = f"it can't be prepared: {fault}. It needs the network to download"
        # What the last launch did, and what was heard of it.
        self._is_unprepared = self._was_not_cached = False
        self._advice: set[str] = set()
        self._given: set[str] = set()

    def resolve(self, server: StdioServer, places: HostPaths, until: ExitStack) -> ResolvedServer:
        """Blocks, and raises RefusedError. `server` is the declared one, with its variables."""
        if is_container(server) and self._terms.sandbox != "none":
            raise RefusedError(UNCONFINABLE, final=True)
        root, request, copy = self._plugin.root, self._request, None
        identity = places.identity(root)
        if self._wants_copy:
            copy = take_copy(root, copies_folder(places.state, identity), self._terms.disk, until)
        was_not_cached, self._was_not_cached = self._was_not_cached, False
        is_shipped = bool(request and ships_packages(root, request))
        if (
            request
            and not is_shipped
            and (taken := PackageCache(places.state, identity).take(request.key, until))
        ):
            self._is_unprepared, (record, tree) = False, taken
            command = os.path.join(tree, record.program)
            server = evolve(server, command=command, args=server.args[request.consumed :])
            return ResolvedServer(server, tree, record.runtime, copy)
        if was_not_cached:
            raise RefusedError(self._remedy, rule="not-prepared", final=True)
        self._is_unprepared = bool(self._remedy)
        if self._is_unprepared and not self._is_online:
            # Only the package manager knows whether it has all that it needs. This way it says
            # so at once, rather than after minutes of trying to connect.
            server = evolve(server, env={**_OFFLINE, **server.env})
        elif request and not is_shipped:
            self._advice.add(f"it downloads at launch, since {self._remedy}")
        return ResolvedServer(server, copy=copy)

    def flush_advice(self) -> None:
        """Give the advice that has come up, each piece once."""
        while self._advice:
            if (advice := self._advice.pop()) not in self._given:
                self._given.add(advice)
                self._advise(advice)

    def on_stderr(self, line: str) -> None:
        """A line of the server's stderr."""
        if self._is_unprepared and not self._is_online and _NOT_CACHED.search(line):
            self._was_not_cached = True
        elif self._could_use_a_copy(line):
            # For its next launch: a server that gets over this needs no advice.
            self._advice.add(
                "it seems to write to its own folder, which is read-only. "
                f"To give it a copy: plugsup grant {self._handle} --private-copy"
            )

    def _could_use_a_copy(self, line: str) -> bool:
        if self._wants_copy or self._terms.sandbox == "none" or not _UNWRITABLE.search(line):
            return False
        # A relative path is most likely in its folder, which is the usual cwd.
        return self._plugin.root in line or bool(_RELATIVE_PATH.search(line))


def ships_packages(root: str, request: PackageRequest) -> bool:
    """Whether npx would run the plugin's own packages, whose names may be strangers' elsewhere."""
    if request.manager != "npm":
        return False
    if not is_within(modules := os.path.realpath(f"{root}/node_modules"), root):
        return False
    if not request.program and os.path.lexists(f"{modules}/.bin/{request.packages[0]}"):
        return True
    for name, wanted in map(npm_dependency, request.packages):
        file = os.path.realpath(os.path.join(modules, name, "package.json"))
        version = is_within(file, root) and read_manifest(file).get("version")
        if not version or wanted not in ("*", version):
            return False
    return True


def read_manifest(path: str, limit: int = MANIFEST_BYTES) -> dict[str, Any]:
    """Empty unless it is a regular file that holds a JSON object."""
    with suppress(OSError, ValueError, RecursionError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                content = file.read(limit).removeprefix(b"\xef\xbb\xbf")
            return msgspec.json.decode(content, type=dict[str, Any])
    return {}
