"""Guess from a server's arguments and variables which paths, sockets and hosts it will use."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from msgspec import Struct

from supervisor.egress.hosts import format_host, parse_host
from supervisor.importer.commands import general_folders
from supervisor.importer.values import BareServer
from supervisor.settings import WORKSPACE
from supervisor.store.grants import Grant

_URL = re.compile(r"\b[a-z][a-z0-9+]{1,20}://(?:[^\s,\"'\0]|,(?=[\w.-]+:\d))+")
# By a URL's scheme, or by the start of a variable's name.
_DEFAULT_PORTS = {
    **dict.fromkeys(("http", "https", "ws", "wss")),
    **dict.fromkeys(("postgres", "postgresql", "pg"), 5432),
    **dict.fromkeys(("mysql", "mariadb"), 3306),
    **dict.fromkeys(("redis", "rediss"), 6379),
    **dict.fromkeys(("bolt", "neo4j"), 7687),
    "mongodb": 27017,
}
# Where PostgreSQL's client library looks for the socket if a URL names no host.
_POSTGRES_FOLDERS = ("/var/run/postgresql", "/tmp")
_OUTPUT_NAME = re.compile(r"(?i)(?:^|[-_])(?:output|out|cache|db|database|memory|log|storage)\b")
_DATABASE_FILE = re.compile(r"(?i).*\.(db3?|sqlite3?)")
# Fetching packages is the business of `prepare`, which needs no grant.
_FOR_FETCHING = re.compile(r"(?i)--(from|with|package)$|.*(index|registry)")


class GuessedGrant(Struct, frozen=True):
    """A grant that a server seems to need. `create` says what to make if its path is missing."""

    grant: Grant
    create: Literal["file", "folder"] | None = None


def guess_grants(server: BareServer, writes_arguments: bool) -> Iterator[GuessedGrant]:
    """With `writes_arguments`, the server is known to write to every path that it is given."""
    for url in [server.url] if server.url else []:
        yield from map(GuessedGrant, _host_grants(url, is_checked=True))
    values = list(_named_values(server))
    for name, value in values:
        is_output = bool(_OUTPUT_NAME.search(name.replace("_", "-")))
        if WORKSPACE in value:
            yield GuessedGrant(_workspace_grant(value, server, is_output, writes_arguments))
        elif sockets := _sockets_at(value, _port_beside(name, dict(values))):
            yield from map(GuessedGrant, sockets)
        elif value.startswith("/") and "\0" not in value:
            for path in [value] if os.path.exists(value) else re.split("[:,](?=/)", value):
                yield _path_guess(path, is_output, writes_arguments)
        elif _is_host_name(name) and re.fullmatch(r"[\w.:-]+", value):
            port = None if ":" in value else _port_beside(name, dict(values))
            url = f"https://{value}:{port}" if port else f"https://{value}"
            yield from map(GuessedGrant, _host_grants(url))
        if not _FOR_FETCHING.match(name):
            for url in _URL.findall(value):
                yield from _url_guesses(url)


def _named_values(server: BareServer) -> Iterator[tuple[str, str]]:
    """Yield each value in the arguments and variables, after its option's or variable's name."""
    for before, word in pairwise(server.argv):
        option, _, value = word.partition("=")
        if word.startswith("-"):
            yield option, value
        else:
            yield before if before.startswith("-") else "", word
    yield from server.env.items()


def _is_host_name(name: str) -> bool:
    return name.endswith(("HOST", "HOSTNAME", "-host", "-hostname"))


def _port_beside(name: str, values: dict[str, str]) -> str | None:
    """The port that goes with a host's option or variable: PGPORT for PGHOST, or its default."""
    stem = re.sub("(?i)host(name)?$", "", name)
    port = values.get(f"{stem}PORT") or values.get(f"{stem}port")
    default = _DEFAULT_PORTS.get(stem.strip("-_").lower())
    return port or (str(default) if default else None)


def _workspace_grant(value: str, server: BareServer, is_output: bool, writes: bool) -> Grant:
    """A folder of the workspace if this project has it, and otherwise the whole workspace.

    A grant of what the server makes, or of one file, would stop it in a project that lacks that.
    """
    is_output = is_output or bool(_DATABASE_FILE.fullmatch(value))
    key, inner = "write" if is_output or writes else "read", value.removeprefix(f"{WORKSPACE}/")
    is_inside = inner != value and "${" not in inner and ".." not in inner.split("/")
    if is_inside and not is_output and os.path.isdir(f"{server.project or '.'}/{inner}"):
        return Grant(key, os.path.normpath(value))
    return Grant(key, WORKSPACE)


def _path_guess(path: str, is_output: bool, writes: bool) -> GuessedGrant:
    # The sandbox gives a granted database its journal. Only SQLite takes an empty file for one.
    is_database = _DATABASE_FILE.fullmatch(path) and not os.path.isdir(path)
    if is_database or (path.endswith(".duckdb") and os.path.isfile(path)):
        return GuessedGrant(Grant("write", path), "file")
    if writes or not is_output:
        return GuessedGrant(Grant("write" if writes else "read", path))
    if os.path.isdir(path) or not (os.path.splitext(path)[1] or os.path.isfile(path)):
        return GuessedGrant(Grant("write", path), "folder")
    # The server may replace this file by another, for which it needs the folder.
    folder = Path(os.path.realpath(path)).parent
    if folder not in general_folders() or path.endswith(".duckdb"):
        return GuessedGrant(Grant("write", str(folder)), "folder")
    return GuessedGrant(Grant("write", path), "file")


def _sockets_at(path: str, port: str | int | None) -> list[Grant]:
    """The socket at a path, or with a port, PostgreSQL's socket in that folder."""
    for candidate in (path, f"{path}/.s.PGSQL.{port}") if path.startswith("/") else ():
        with suppress(OSError, ValueError):
            if stat.S_ISSOCK(os.stat(candidate).st_mode):
                return [Grant("unix", candidate)]
    return []


def _url_guesses(url: str) -> Iterator[GuessedGrant]:
    with suppress(ValueError):
        parts = urlsplit(url)
        scheme = parts.scheme.partition("+")[0]
        if scheme in ("sqlite", "file"):
            path = "/" + unquote(parts.path).lstrip("/")
            if "\0" not in path and "${" not in path:
                yield _path_guess(path, is_output=scheme == "sqlite", writes=False)
        elif sockets := _url_sockets(parts):
            yield from map(GuessedGrant, sockets)
        else:
            yield from map(GuessedGrant, _host_grants(url))


def _url_sockets(parts: SplitResult) -> list[Grant]:
    """The socket that a URL names as its host, in its query or as its path, in any driver's way."""
    query = dict(parse_qsl(parts.query))
    host, _, port = parts.netloc.rpartition("@")[2].partition(":")
    paths = [unquote(host), *(value for key, value in query.items() if re.search("host|sock", key))]
    if re.search("unix|socket", parts.scheme) or not host:
        paths.append(unquote(parts.path))
    if parts.scheme.startswith("postgres") and not (host or "host" in query):
        paths += _POSTGRES_FOLDERS
    port = query.get("port") or port or str(_DEFAULT_PORTS["postgres"])
    return next(filter(None, (_sockets_at(path, port) for path in paths)), [])


def _host_grants(url: str, is_checked: bool = False) -> Iterator[Grant]:
    """The hosts of a URL, which for a database may be several."""
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        default_port = _DEFAULT_PORTS[parts.scheme.partition("+")[0]]
        # Otherwise what passes for the host may be a piece of a password.
        if is_checked or url.count("@") == parts.netloc.count("@"):
            for address in parts.netloc.rpartition("@")[2].split(","):
                if (each := urlsplit(f"//{address}")).hostname:
                    host, port = format_host(parse_host(each.hostname)), each.port or default_port
                    if parts.scheme.endswith("+srv"):
                        # DNS names its servers, which must be in the same domain.
                        host = "*." + host.partition(".")[2]
                    yield Grant("hosts", f"{host}:{port}" if port else host)
