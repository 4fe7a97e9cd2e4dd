"""Guess from a server's paths and hosts what it needs. Only the user turns that into grants."""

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
_PORTS = {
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
_WRITERS = ("@modelcontextprotocol/server-filesystem", "mcp-server-filesystem", "mcp-server-git")
_WRITTEN = re.compile(r"(?i)(?:^|[-_])(?:output|out|cache|db|database|memory|log|storage)\b")
# Fetching packages is the business of `prepare`, which needs no grant.
_FOR_FETCHING = re.compile(r"(?i)--(from|with|package)$|.*(index|registry)")


class GrantProposer:
    def __init__(self, config: Config) -> None:
        places = find_host_paths(config)
        self._fence = GrantChecker(places, {})
        self._ours = [os.path.realpath(each) for each in (places.state, *places.private)]
        self._system = system_view()

    def propose(self, program: ResolvedCommand) -> tuple[list[Grant], dict[Grant, str]]:
        """What is proposed; and what is not, with the reason."""
        server = program.server
        wanted = [Grant("read", path) for path in program.code]
        wanted += [*_paths(server), *_hosts(server)]
        proposed, withheld = [], {}
        for grant in dict.fromkeys(wanted):
            if grant.key != "hosts":
                grant = grant._replace(entry=os.path.realpath(grant.entry))
            if grant.key == "write" and (why := self._objection(grant, server)):
                withheld[grant], grant = why, grant._replace(key="read")
            if grant.key == "read" and self._system.shows(grant.entry):
                continue
            if why := self._objection(grant, server):
                withheld.pop(grant._replace(key="write"), None)
                withheld[grant] = why
            else:
                proposed.append(grant)
            if len(proposed) + len(withheld) > 4 * MAX_PROPOSALS:
                break
        outermost = [each for each in proposed if not is_covered(each, {*proposed} - {each})]
        return list(dict.fromkeys(outermost))[:MAX_PROPOSALS], withheld

    def _objection(self, grant: Grant, server: BareServer) -> str | None:
        key, entry, _ = grant
        if key == "hosts":
            # An address or `localhost` opens this machine or its network, which no name does.
            is_near = re.match(r"\[|[\d.]+(:|$)|([\w.-]*\.)?localhost(:|$)", entry)
            return "a project's file gets no address" if server.foreign and is_near else None
        if server.foreign and not is_within(entry, server.project or ""):
            return "it lies outside the project"
        if server.foreign and key == "write":
            return "a project's file gets no write grant"
        if not (os.path.isfile(entry) or os.path.isdir(entry)) or "${" in entry:
            return "there is no such file or folder"
        if is_within(os.path.realpath(os.path.expanduser("~")), entry):
            return "it covers your whole home folder"
        try:
            (self._fence.check_write if key == "write" else self._fence.check_read)(entry)
        except RefusedError as refused:
            return "it" + str(refused).removeprefix(f"the {key} grant {entry}")
        # Only one of the tiers could hide them.
        if any(is_within(folder, entry) for folder in self._ours):
            return "it covers plugsup's own folders"
        return None


def _settings(server: BareServer) -> Iterator[tuple[str, str]]:
    """Each value, with the option or the variable that it belongs to."""
    for before, word in pairwise(server.argv):
        option, _, value = word.partition("=")
        if word.startswith("-"):
            yield option, value
        else:
            yield before if before.startswith("-") else "", word
    yield from server.env.items()


def _paths(server: BareServer) -> Iterator[Grant]:
    writes = bool(server.argv) and package_of(server.argv) in _WRITERS
    for name, value in _settings(server):
        if value.startswith("/") and "\0" not in value:
            is_written = writes or _WRITTEN.search(name.replace("_", "-"))
            for path in [value] if os.path.exists(value) else re.split("[:,](?=/)", value):
                # A file that the server makes, or keeps a journal beside.
                is_kept = is_written and not writes and os.path.splitext(path)[1]
                path = os.path.dirname(path) if is_kept and not os.path.isdir(path) else path
                yield Grant("write" if is_written else "read", path)


def _hosts(server: BareServer) -> Iterator[Grant]:
    urls = [server.url]
    for name, value in _settings(server):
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
                port_of_url = parts.port or _PORTS[parts.scheme.partition("+")[0]]
                host = format_host(parse_host(parts.hostname))
                if not parts.scheme.startswith("git+"):
                    yield Grant("hosts", f"{host}:{port_of_url}" if port_of_url else host)


def is_covered(grant: Grant, others: Iterable[Grant]) -> bool:
    if grant.key == "hosts":
        return grant in others
    wider = [each.entry for each in others if each.key in ("write", grant.key)]
    return any(is_within(grant.entry, each) for each in wider)
