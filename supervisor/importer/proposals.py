"""Guess from a server's paths and hosts which grants it needs. Only the user can give them."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from urllib.parse import urlsplit

from supervisor.egress.hosts import format_host, parse_host
from supervisor.importer.commands import ResolvedCommand
from supervisor.importer.launchers import package_of
from supervisor.importer.values import BareServer
from supervisor.launch import GrantChecker, RefusedError
from supervisor.launch.containment import is_within
from supervisor.launch.view import system_view
from supervisor.store import Config, find_host_paths
from supervisor.store.grants import Grant

MAX_PROPOSALS = 32

_URL = re.compile(r"\b[a-z][a-z0-9+]{1,20}://[^\s,\"'\0]+")
_DEFAULT_PORTS = {
    **dict.fromkeys(("http", "https", "ws", "wss")),
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "redis": 6379,
    "rediss": 6379,
    "mongodb": 27017,
    "bolt": 7687,
    "neo4j": 7687,
}
# The packages that write to every path that they are given.
_WRITERS = ("@modelcontextprotocol/server-filesystem", "mcp-server-filesystem", "mcp-server-git")
_OUTPUT_NAME = re.compile(r"(?i)(?:^|[-_])(?:output|out|cache|db|database|memory|log|storage)\b")
# Fetching packages is the business of `prepare`, which needs no grant.
_FOR_FETCHING = re.compile(r"(?i)--(from|with|package)$|.*(index|registry)")


class GrantProposer:
    """Proposes the grants that a server seems to need, and withholds those that are unsafe."""

    def __init__(self, config: Config) -> None:
        paths = find_host_paths(config)
        self._checker = GrantChecker(paths, {})
        self._private_folders = list(map(os.path.realpath, (paths.state, *paths.private)))
        self._system = system_view()

    def propose(self, command: ResolvedCommand) -> tuple[list[Grant], dict[Grant, str]]:
        """Return the grants to propose, and those withheld with the reason for each.

        Where writing is withheld, reading is proposed in its place if it can be.
        """
        server = command.server
        wanted = [Grant("read", path) for path in command.code_paths]
        wanted += [*_path_grants(server), *_host_grants(server)]
        proposed, withheld = [], {}
        for grant in dict.fromkeys(wanted):
            if grant.key != "hosts":
                grant = Grant(grant.key, os.path.realpath(grant.entry))
            if grant.key == "write" and (reason := self._reason_to_withhold(grant, server)):
                withheld[grant] = reason
                grant = Grant("read", grant.entry)
            if grant.key == "read" and self._system.shows(grant.entry):
                continue
            if reason := self._reason_to_withhold(grant, server):
                withheld.pop(Grant("write", grant.entry), None)
                withheld[grant] = reason
            else:
                proposed.append(grant)
            if len(proposed) + len(withheld) > 4 * MAX_PROPOSALS:
                break
        outermost = [grant for grant in proposed if not is_covered(grant, {*proposed} - {grant})]
        return list(dict.fromkeys(outermost))[:MAX_PROPOSALS], withheld

    def _reason_to_withhold(self, grant: Grant, server: BareServer) -> str | None:
        key, entry = grant.key, grant.entry
        if key == "hosts":
            # An address or `localhost` opens this machine or its network, which no name does.
            is_address = re.match(r"\[|[\d.]+(:|$)|([\w.-]*\.)?localhost(:|$)", entry)
            if server.is_untrusted and is_address:
                return "a project's file gets no IP address or localhost"
            return None
        if server.is_untrusted and not is_within(entry, server.project or ""):
            return "it lies outside the project"
        if server.is_untrusted and key == "write":
            return "a project's file gets no write grant"
        if not (os.path.isfile(entry) or os.path.isdir(entry)) or "${" in entry:
            return "there is no such file or folder"
        if is_within(os.path.realpath(os.path.expanduser("~")), entry):
            return "it covers your whole home folder"
        check = self._checker.check_write if key == "write" else self._checker.check_read
        try:
            check(entry)
        except RefusedError as error:
            return "it" + str(error).removeprefix(f"the {key} grant {entry}")
        # Not every sandbox tier can hide plugsup's folders inside a granted one.
        if any(is_within(folder, entry) for folder in self._private_folders):
            return "it covers plugsup's own folders"
        return None


def _named_values(server: BareServer) -> Iterator[tuple[str, str]]:
    """Yield each value in the arguments and variables, after its option's or variable's name."""
    for before, word in pairwise(server.argv):
        option, _, value = word.partition("=")
        if word.startswith("-"):
            yield option, value
        else:
            yield before if before.startswith("-") else "", word
    yield from server.env.items()


def _path_grants(server: BareServer) -> Iterator[Grant]:
    writes = bool(server.argv) and package_of(server.argv) in _WRITERS
    for name, value in _named_values(server):
        if value.startswith("/") and "\0" not in value:
            is_written = writes or _OUTPUT_NAME.search(name.replace("_", "-"))
            for path in [value] if os.path.exists(value) else re.split("[:,](?=/)", value):
                # The server may make this file, or keep a journal beside it: it needs the folder.
                is_output_file = is_written and not writes and os.path.splitext(path)[1]
                if is_output_file and not os.path.isdir(path):
                    path = os.path.dirname(path)
                yield Grant("write" if is_written else "read", path)


def _host_grants(server: BareServer) -> Iterator[Grant]:
    urls = [server.url]
    for name, value in _named_values(server):
        if not _FOR_FETCHING.match(name):
            urls += _URL.findall(value)
        if name.endswith(("HOST", "HOSTNAME")) and re.fullmatch(r"[\w.:-]+", value):
            port = server.env.get(f"{name.rpartition('HOST')[0]}PORT")
            urls.append(f"https://{value}:{port}" if port else f"https://{value}")
    for url in urls:
        with suppress(ValueError, KeyError):
            parts = urlsplit(url)
            # Otherwise what passes for the host may be a piece of a password.
            if parts.hostname and (url == server.url or url.count("@") == parts.netloc.count("@")):
                port_of_url = parts.port or _DEFAULT_PORTS[parts.scheme.partition("+")[0]]
                host = format_host(parse_host(parts.hostname))
                if not parts.scheme.startswith("git+"):
                    yield Grant("hosts", f"{host}:{port_of_url}" if port_of_url else host)


def is_covered(grant: Grant, others: Iterable[Grant]) -> bool:
    """Whether one of `others` gives all that `grant` would."""
    if grant.key == "hosts":
        return grant in others
    wider = [other.entry for other in others if other.key in ("write", grant.key)]
    return any(is_within(grant.entry, other) for other in wider)
