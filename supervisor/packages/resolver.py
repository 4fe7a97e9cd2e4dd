"""At each launch of a server, find its prepared packages, or say what is missing."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
from attrs import evolve

from supervisor.bundle import Plugin, StdioServer
from supervisor.launch import RefusedError, ResolvedServer
from supervisor.launch.containment import is_within
from supervisor.layout import HostPaths
from supervisor.packages import commands, specs
from supervisor.packages.cache import PackageCache, take_copy
from supervisor.packages.commands import PackageRequest, UnpreparableError
from supervisor.settings import MIB, Grants

MANIFEST_BYTES = MIB

_OFFLINE = {"npm_config_offline": "true", "npm_config_update_notifier": "false", "UV_OFFLINE": "1"}
_NOT_CACHED = re.compile(r"ENOTCACHED|network was disabled|Network connectivity is disabled")
_UNWRITABLE = re.compile(r"EROFS|EACCES|read-only file system|permission denied", re.I)
_RELATIVE_PATH = re.compile(r"""\s['"`\u2018](?!E[A-Z]+\b)[\w.]""")


class PackageResolver:
    """Finds the prepared packages and the private copy of one server, for each of its launches.

    It also reads the server's stderr for signs that either is missing, and advises the user.
    `advise` is called only from `flush_advice`. `cli_name` names the plugin in that advice.

    `_is_unprepared` says that the last launch had no installation, and `_was_not_cached` that it
    then reported missing packages.
    """

    def __init__(
        self,
        plugin: Plugin,
        declared: StdioServer,
        grants: Grants,
        wants_copy: bool,
        cli_name: str,
        advise: Callable[[str], None],
    ) -> None:
        self._plugin, self._grants, self._wants_copy = plugin, grants, wants_copy
        self._cli_name = cli_name
        self._advise = functools.cache(advise)  # So that each piece is given once.
        self._is_online = grants.is_unconfined or grants.network == "host" or bool(grants.hosts)
        self._request: PackageRequest | None = None
        self._remedy = ""
        try:
            self._request = commands.read_command(declared)
            if self._request:
                self._remedy = f"it is not prepared. Run: plugsup prepare {cli_name}"
        except UnpreparableError as error:
            self._remedy = f"it can't be prepared: {error}. It needs the network to download"
        self._is_unprepared = self._was_not_cached = False
        self._pending_advice: set[str] = set()

    def resolve(
        self, server: StdioServer, paths: HostPaths, until: ExitStack, features: object = None
    ) -> ResolvedServer:
        """Return what to launch for `server`, whose variables have been filled in.

        Blocks, and raises RefusedError. The folders that it names stay until `until` closes.
        """
        if commands.is_container(server) and not self._grants.is_unconfined:
            raise RefusedError(commands.UNCONFINABLE, final=True)
        root, request, copy = self._plugin.root, self._request, None
        cache = PackageCache(paths.state, paths.identity(root))
        if self._wants_copy:
            copy = take_copy(root, cache.copies_folder, self._grants.disk, until)
        was_not_cached, self._was_not_cached = self._was_not_cached, False
        is_shipped = bool(request and ships_packages(root, request))
        if request and not is_shipped and (record := cache.acquire(request.key, until)):
            self._is_unprepared = False
            tree = cache.tree(request.key, record)
            command = os.path.join(tree, record.program)
            server = evolve(server, command=command, args=server.args[request.consumed :])
            return ResolvedServer(
                server,
                packages=tree,
                programs=os.path.dirname(command),
                runtime=record.runtime,
                copy=copy,
            )
        if was_not_cached:
            raise RefusedError(self._remedy, rule="not-prepared", final=True)
        self._is_unprepared = bool(self._remedy)
        if self._is_unprepared and not self._is_online:
            # Only the package manager knows whether it has all that it needs. This way it says
            # so at once, rather than after minutes of trying to connect.
            server = evolve(server, env={**_OFFLINE, **server.env})
        elif request and not is_shipped:
            self._pending_advice.add(f"it downloads at launch, since {self._remedy}")
        return ResolvedServer(server, copy=copy, is_private=self._wants_copy)

    def flush_advice(self) -> None:
        """Give the advice that has come up, each piece once."""
        while self._pending_advice:
            self._advise(self._pending_advice.pop())

    def on_stderr(self, line: str) -> None:
        """Note a line of the server's stderr that shows it to lack packages, or a private copy."""
        if self._is_unprepared and not self._is_online and _NOT_CACHED.search(line):
            self._was_not_cached = True
        elif self._could_use_a_copy(line):
            # Given at the next launch, since a server that carries on needs no advice.
            self._pending_advice.add(
                "it seems to write to its own folder, which is read-only. "
                f"To give it a copy: plugsup grant {self._cli_name} --private-copy"
            )

    def _could_use_a_copy(self, line: str) -> bool:
        if self._wants_copy or self._grants.is_unconfined or not _UNWRITABLE.search(line):
            return False
        # A relative path is most likely in its folder, which is the usual cwd.
        return self._plugin.root in line or bool(_RELATIVE_PATH.search(line))


def ships_packages(root: str, request: PackageRequest) -> bool:
    """Whether npx would run packages from the plugin's own node_modules.

    Those must not be fetched: in a registry, their names may belong to strangers.
    """
    if request.manager != "npm":
        return False
    if not is_within(modules := os.path.realpath(f"{root}/node_modules"), root):
        return False
    if not request.program and os.path.lexists(f"{modules}/.bin/{request.packages[0]}"):
        return True
    for name, wanted in map(specs.npm_dependency, request.packages):
        file = os.path.realpath(os.path.join(modules, name, "package.json"))
        version = is_within(file, root) and read_manifest(file).get("version")
        if not version or wanted not in ("*", version):
            return False
    return True


def read_manifest(path: str, limit: int = MANIFEST_BYTES) -> dict[str, Any]:
    """Read a package.json. It counts as empty unless it is a regular file with a JSON object."""
    with suppress(OSError, ValueError, RecursionError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                content = file.read(limit).removeprefix(b"\xef\xbb\xbf")
            return msgspec.json.decode(content, type=dict[str, Any])
    return {}
