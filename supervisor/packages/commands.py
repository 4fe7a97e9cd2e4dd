"""Parse an `npx` or `uvx` command into the packages that it asks for.

Only names and versions are ever taken from it. Anything that could name a file, a URL or another
registry is refused, and so never reaches a package manager that has the user's logins.
"""

import json
import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from supervisor.bundle import RemoteServer, StdioServer
from supervisor.durable import name_digest

MAX_PACKAGES = 64
MAX_WORD = 300

_ENGINES = ("docker", "docker-compose", "podman", "podman-compose", "nerdctl")
UNCONFINABLE = (
    "a container engine can't be confined: whoever commands it can reach all of your files. "
    'To run it with all of your rights, set sandbox = "none" for this plugin'
)

_NPM_NAME = r"(?:@\w[\w.~-]*/)?\w[\w.~-]*"
_NPM_RANGE = r"(?!\.)[\w.+*^~<>=| -]*"
_NPM_WANTED = re.compile(rf"npm:{_NPM_NAME}(?:@{_NPM_RANGE})?|{_NPM_RANGE}", re.A)
_NPM_SPEC = re.compile(rf"({_NPM_NAME})(?:@({_NPM_WANTED.pattern}))?", re.A)
_CLAUSE = r" *(?:[<>=!~]=|[<>]) *[\w.*+!]+ *"
_PYTHON_SPEC = re.compile(
    rf"([A-Za-z0-9][\w.-]*) *(\[[\w., -]*\])? *(?:@([\w.+!]+)|(\(?{_CLAUSE}(?:,{_CLAUSE})*\)?))?"
    r"""( *;[\w .,'"<>=!~()*-]+)?""",
    re.A,
)
_PYTHON = re.compile(rf"(?:c?python@?|pypy@?)?(?:\d[\d.]*t?|{_CLAUSE}(?:,{_CLAUSE})*)|python", re.A)
_PROGRAM = re.compile(r"\w[\w.+-]*", re.A)
# A comma parts two packages, unless it is among extras or between two bounds.
_SEPARATOR = re.compile(r",(?! *[<>=!~]|[^\[]*\])")
# Both managers take such a name for a file's.
_ARCHIVE = re.compile(r"\.(whl|zip|tar|t[gbxl]z|gz|bz2|xz|lz|lzma|zst)$", re.I)

# Options that change nothing once the packages are there.
_NPM_NOOPS = {"-y", "--yes", "-q", "--quiet", "-s", "--silent", "--no", "--no-install", "--offline"}
_NPM_NOOPS |= {"--prefer-offline", "--prefer-online", "--no-audit", "--no-fund", "--ignore-scripts"}
_UV_NOOPS = {"-q", "--quiet", "--isolated", "--no-progress", "--refresh", "-n", "--no-cache", "-U"}
_UV_NOOPS |= {"--upgrade", "--offline", "--native-tls", "--system-certs", "--no-config"}
# Options that take a value, each with its purpose, which is empty if the value is ignored.
_NPM_VALUED = {"-p": "with", "--package": "with", "--prefix": "", "--loglevel": "", "--cache": ""}
_UV_VALUED = {"--from": "from", "-w": "with", "--with": "with", "-p": "python"}
_UV_VALUED |= {"--python": "python", "--cache-dir": "", "--color": ""}


class UnpreparableError(ValueError):
    """A command cannot be prepared. The message says which part of it is not understood."""


class PackageRequest(Struct, frozen=True):
    """The packages that a command asks for, and the program of theirs that it runs.

    program   Empty if the first package's manifest decides.
    consumed  How many of the command's arguments are for the manager, and not for the server.
    python    The version of Python that a uv command names, if it does.
    """

    manager: Literal["npm", "uv"]
    packages: tuple[str, ...]
    program: str
    consumed: int
    python: str = ""

    @property
    def key(self) -> str:
        return name_digest(json.dumps([self.manager, self.packages, self.program, self.python]))


def is_container(server: StdioServer) -> bool:
    return server.command in _ENGINES


def describe_preparation(server: StdioServer | RemoteServer) -> str | None:
    """What preparing would do for this server, or why it can't. None if it needs nothing."""
    if not isinstance(server, StdioServer):
        return None
    if is_container(server):
        return UNCONFINABLE
    try:
        request = read_command(server)
    except UnpreparableError as error:
        return f"can't be prepared: {error}"
    return f"fetches {', '.join(request.packages)} with {request.manager}" if request else None


def read_command(server: StdioServer) -> PackageRequest | None:
    """Parse an npx or uvx command, or raise UnpreparableError. Any other command gives None."""
    match [server.command, *server.args]:
        case ["npx", *_]:
            return _read_npm(server.args, start=0)
        case ["npm", "exec" | "x", *_]:
            return _read_npm(server.args, start=1)
        case ["uvx", *_]:
            return _read_uv(server.args, start=0)
        case ["uv", "tool", "run", *_]:
            return _read_uv(server.args, start=2)
    return None


def npm_dependency(spec: str) -> tuple[str, str]:
    """Split an npm spec into a name and a version range, as in a package.json."""
    match = _NPM_SPEC.fullmatch(spec) if len(spec) <= MAX_WORD else None
    if not match or _ARCHIVE.search(spec):
        raise _no_package(spec)
    name, wanted = match.groups()
    return name, wanted or "*"


def is_from_registry(wanted: str) -> bool:
    return bool(_NPM_WANTED.fullmatch(wanted)) and not _ARCHIVE.search(wanted)


def python_requirement(spec: str) -> tuple[str, str]:
    """Return the name in a uvx spec, and the spec as a requirement that pip would take."""
    match = _PYTHON_SPEC.fullmatch(spec.strip()) if len(spec) <= MAX_WORD else None
    if not match or any(_ARCHIVE.search(part.strip()) for part in match.groups("")):
        raise _no_package(spec)
    name, extras, version, clauses, marker = match.groups("")
    pin = f"=={version}" if version not in ("", "latest") else clauses
    return name, name + extras + pin + marker


def _read_npm(words: Sequence[str], start: int) -> PackageRequest:
    options, index = _read_options(words, start, _NPM_NOOPS, _NPM_VALUED)
    rest = words[index + 1 :]
    # Unlike npx, `npm exec` goes on reading options until it meets `--`.
    reads_on = start > 0 and words[index - 1] != "--"
    has_separator = reads_on and "--" in rest[:1]
    if reads_on and not has_separator and any(word.startswith("-") for word in rest):
        raise UnpreparableError("`npm exec` needs `--` before the server's own options")
    packages = options["with"] or [words[index]]
    for spec in packages:
        npm_dependency(spec)
    program = _check_program(words[index]) if options["with"] else ""
    consumed = index + 2 if has_separator else index + 1
    return PackageRequest("npm", tuple(packages), program, consumed)


def _read_uv(words: Sequence[str], start: int) -> PackageRequest:
    options, index = _read_options(words, start, _UV_NOOPS, _UV_VALUED)
    specs = [spec for value in options["with"] for spec in _SEPARATOR.split(value)]
    if options["from"]:
        program, specs = _check_program(words[index]), [options["from"][-1], *specs]
    elif re.fullmatch(r"python[\d.@]*", words[index]):
        if words[index] != "python" or not specs:
            raise UnpreparableError("it runs Python itself, and names no package")
        program = "python"
    else:
        program, _ = python_requirement(words[index])
        specs = [words[index], *specs]
    python = options["python"][-1] if options["python"] else ""
    if python and not _PYTHON.fullmatch(python):
        raise UnpreparableError(f"{python!r} is not a version of Python")
    if len(specs) > MAX_PACKAGES:
        raise UnpreparableError(f"it names over {MAX_PACKAGES} packages")
    packages = tuple(requirement for _, requirement in map(python_requirement, specs))
    return PackageRequest("uv", packages, program, consumed=index + 1, python=python)


def _read_options(
    words: Sequence[str], index: int, ignored: set[str], valued: dict[str, str]
) -> tuple[dict[str, list[str]], int]:
    """Return the values of the manager's options, by purpose, and the index of the next word."""
    values: dict[str, list[str]] = {purpose: [] for purpose in valued.values()}
    while index < len(words) and words[index].startswith("-"):
        option, has_value, value = words[index].partition("=")
        index += 1
        if option == "--":
            break
        if option in valued:
            values[valued[option]] += [value] if has_value else words[index : index + 1]
            if not has_value:
                index += 1
        elif option not in ignored:
            raise UnpreparableError(f"the option {option[:40]} is not one that plugsup follows")
    if index >= len(words):
        raise UnpreparableError("it names nothing to run")
    if len(values["with"]) > MAX_PACKAGES or any(len(word) > MAX_WORD for word in words[:index]):
        raise UnpreparableError("its options are too many or too long")
    return values, index


def _check_program(word: str) -> str:
    if len(word) > MAX_WORD or not _PROGRAM.fullmatch(word):
        raise UnpreparableError(f"{word[:80]!r} is not the name of a program")
    return word


def _no_package(spec: str) -> UnpreparableError:
    return UnpreparableError(f"{spec[:80]!r} is not a package of a registry, by name and version")
