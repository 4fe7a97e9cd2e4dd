"""What an `npx` or `uvx` command asks for. Pure.

Only names and versions are ever taken from it. Anything that could name a file, a URL or another
registry is not understood, and so never reaches a package manager that holds the user's logins.
"""

import json
import re
from collections.abc import Sequence
from typing import Literal

from attrs import frozen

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
# Both managers take such a name for a file's.
_ARCHIVE = re.compile(r"\.(whl|zip|tar|t[gbxl]z|gz|bz2|xz|lz|lzma|zst)$", re.I)

# Options that change nothing once the packages are there.
_NPM_IDLE = {"-y", "--yes", "-q", "--quiet", "-s", "--silent", "--no", "--no-install", "--offline"}
_NPM_IDLE |= {"--prefer-offline", "--prefer-online", "--no-audit", "--no-fund", "--ignore-scripts"}
_UV_IDLE = {"-q", "--quiet", "--isolated", "--no-progress", "--refresh", "-n", "--no-cache", "-U"}
_UV_IDLE |= {"--upgrade", "--offline", "--native-tls", "--system-certs", "--no-config"}
# Those that take a value, each with what it is for.
_NPM_VALUED = {"-p": "with", "--package": "with", "--prefix": "", "--loglevel": "", "--cache": ""}
_UV_VALUED = {"--from": "from", "-w": "with", "--with": "with", "-p": "python"}
_UV_VALUED |= {"--python": "python", "--cache-dir": "", "--color": ""}


class UnpreparableError(ValueError):
    """It says what in the command is not understood."""


@frozen
class PackageRequest:
    manager: Literal["npm", "uv"]
    packages: tuple[str, ...]
    # Empty if the first package's manifest decides.
    program: str
    # How many of the command's arguments are not the server's own.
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
    except UnpreparableError as fault:
        return f"can't be prepared: {fault}"
    return f"fetches {', '.join(request.packages)} with {request.manager}" if request else None


def read_command(server: StdioServer) -> PackageRequest | None:
    """None for a command of another kind. Raises UnpreparableError."""
    match [server.command, *server.args]:
        case ["npx", *_]:
            return _npm(server.args, 0)
        case ["npm", "exec" | "x", *_]:
            return _npm(server.args, 1)
        case ["uvx", *_]:
            return _uv(server.args, 0)
        case ["uv", "tool", "run", *_]:
            return _uv(server.args, 2)
    return None


def npm_dependency(spec: str) -> tuple[str, str]:
    """The name, and what is wanted under it, as in a package.json."""
    found = _NPM_SPEC.fullmatch(spec) if len(spec) <= MAX_WORD else None
    if not found or _ARCHIVE.search(spec):
        raise _no_package(spec)
    return found[1], found[2] or "*"


def is_from_registry(wanted: str) -> bool:
    return bool(_NPM_WANTED.fullmatch(wanted)) and not _ARCHIVE.search(wanted)


def python_requirement(spec: str) -> tuple[str, str]:
    """The name, and the requirement as pip writes it."""
    found = _PYTHON_SPEC.fullmatch(spec.strip()) if len(spec) <= MAX_WORD else None
    if not found or any(_ARCHIVE.search(part.strip()) for part in found.groups("")):
        raise _no_package(spec)
    name, extras, version, clauses, marker = found.groups("")
    pin = f"=={version}" if version not in ("", "latest") else clauses
    return name, name + extras + pin + marker


def _npm(words: Sequence[str], start: int) -> PackageRequest:
    options, at = _options(words, start, _NPM_IDLE, _NPM_VALUED)
    rest = words[at + 1 :]
    # Unlike npx, `npm exec` goes on reading options until it meets `--`.
    is_open = start > 0 and words[at - 1] != "--"
    skipped = is_open and "--" in rest[:1]
    if is_open and not skipped and any(word.startswith("-") for word in rest):
        raise UnpreparableError("`npm exec` needs `--` before the server's own options")
    packages = options["with"] or [words[at]]
    for spec in packages:
        npm_dependency(spec)
    program = _program(words[at]) if options["with"] else ""
    return PackageRequest("npm", tuple(packages), program, at + 1 + skipped)


def _uv(words: Sequence[str], start: int) -> PackageRequest:
    options, at = _options(words, start, _UV_IDLE, _UV_VALUED)
    # A comma parts two packages, unless it is among extras or between two bounds.
    specs = [s for each in options["with"] for s in re.split(r",(?! *[<>=!~]|[^\[]*\])", each)]
    if options["from"]:
        program, specs = _program(words[at]), [options["from"][-1], *specs]
    elif re.fullmatch(r"python[\d.@]*", words[at]):
        if words[at] != "python" or not specs:
            raise UnpreparableError("it runs Python itself, and names no package")
        program = "python"
    else:
        program, specs = python_requirement(words[at])[0], [words[at], *specs]
    python = options["python"][-1] if options["python"] else ""
    if python and not _PYTHON.fullmatch(python):
        raise UnpreparableError(f"{python!r} is no version of Python")
    if len(specs) > MAX_PACKAGES:
        raise UnpreparableError(f"it names over {MAX_PACKAGES} packages")
    return PackageRequest(
        "uv", tuple(python_requirement(s)[1] for s in specs), program, at + 1, python
    )


def _options(
    words: Sequence[str], at: int, idle: set[str], valued: dict[str, str]
) -> tuple[dict[str, list[str]], int]:
    """The values of the manager's own options, and the position of the word after them."""
    found: dict[str, list[str]] = {purpose: [] for purpose in valued.values()}
    while at < len(words) and words[at].startswith("-"):
        option, has_value, value = words[at].partition("=")
        at += 1
        if option == "--":
            break
        if option in valued:
            found[valued[option]] += [value] if has_value else words[at : at + 1]
            at += not has_value
        elif option not in idle:
            raise UnpreparableError(f"the option {option[:40]} is not one that plugsup follows")
    if at >= len(words):
        raise UnpreparableError("it names nothing to run")
    if len(found["with"]) > MAX_PACKAGES or any(len(word) > MAX_WORD for word in words[:at]):
        raise UnpreparableError("its options are too many or too long")
    return found, at


def _program(word: str) -> str:
    if len(word) > MAX_WORD or not _PROGRAM.fullmatch(word):
        raise UnpreparableError(f"{word[:80]!r} is no name of a program")
    return word


def _no_package(spec: str) -> UnpreparableError:
    return UnpreparableError(f"{spec[:80]!r} is not a package of a registry, by name and version")
