"""Take a server out of what only served to start it: a shell, `env`, or a bridge to a URL. Pure."""

import base64
import ntpath
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from attrs import evolve

from supervisor.bundle import StdioServer
from supervisor.bundle.limits import KIB, WorkBudget
from supervisor.importer.values import BareServer, CannotImportError, charge_text
from supervisor.packages.commands import UnpreparableError, is_container, read_command

PACKAGE_RUNNERS = ("npx", "uvx")
MAX_LAYERS = 8

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.A | re.S)
_SHELL_SYNTAX = re.compile(r"[|&;<>()`$*?#\n]")
_REFERENCE = re.compile(r"\$\{(\w+)\}")
_USERINFO = re.compile(r"(https?://)([^/?#]*)@(.*)", re.S)
# Published servers that read from a variable what their instructions put in an argument.
_ALSO_FROM = {
    "@upstash/context7-mcp": ("--api-key", "CONTEXT7_API_KEY"),
    "@supabase/mcp-server-supabase": ("--access-token", "SUPABASE_ACCESS_TOKEN"),
    "@stripe/mcp": ("--api-key", "STRIPE_SECRET_KEY"),
    "figma-developer-mcp": ("--figma-api-key", "FIGMA_API_KEY"),
}


def program_of(word: str) -> str:
    """The same for `/usr/bin/npx` and for `C:\\nodejs\\npx.cmd`."""
    return re.sub(r"(?i)\.(exe|cmd|bat)$", "", ntpath.basename(word))


def is_container_engine(program: str) -> bool:
    return is_container(StdioServer("", program))


def package_of(argv: tuple[str, ...]) -> str:
    """What a fetcher runs, without its version. For another command, its name."""
    if (program := program_of(argv[0])) not in (*PACKAGE_RUNNERS, "bunx"):
        return program
    word = next((each for each in argv[1:] if not each.startswith("-")), "")
    # That word may be an option's value, as in `uvx --python 3.12`.
    with suppress(UnpreparableError):
        if request := read_command(StdioServer("", program, argv[1:])):
            word = request.packages[0]
    return word[:1] + re.split(r"[@=<>~!\[ ]", word[1:])[0]


def server_arguments_start(argv: tuple[str, ...]) -> int:
    """Where the server's own arguments begin. In an engine's command, nothing tells."""
    if not argv or is_container_engine(program := program_of(argv[0])):
        return len(argv)
    with suppress(UnpreparableError):
        if request := read_command(StdioServer("", program.replace("bunx", "npx"), argv[1:])):
            return 1 + request.consumed
    return 1


def strip_launchers(server: BareServer) -> BareServer:
    for _ in range(MAX_LAYERS):
        if not server.argv or (inner := _peel(server)) == server:
            break
        server = inner
    return _without_userinfo(server) if server.url else server


def _peel(server: BareServer) -> BareServer:
    first, *rest = server.argv
    program, package = program_of(first), package_of(server.argv)
    if found := _ASSIGNMENT.fullmatch(first):
        return _running(evolve(server, env={**server.env, found[1]: found[2]}), rest)
    if " " in first and not rest and not re.match(r"[/~.]|\w:", first):
        return _from_line(server, first)
    if program.lower() == "cmd" and "/c" in (lowered := [each.lower() for each in rest]):
        return _running(server, rest[lowered.index("/c") + 1 :])
    if program in ("env", "exec") and rest and not rest[0].startswith("-"):
        return _running(server, rest)
    if program in ("sh", "bash", "zsh") and len(rest) == 2 and re.fullmatch("-l?c", rest[0]):
        return _from_line(server, rest[1])
    if package == "mcp-remote":
        return _bridged(server)
    if is_container_engine(program):
        return _moving(server, {"-e": None, "--env": None})
    return _moving(server, dict([_ALSO_FROM[package]])) if package in _ALSO_FROM else server


def _running(server: BareServer, argv: list[str]) -> BareServer:
    if not argv:
        raise CannotImportError("it names no program to run")
    return evolve(server, argv=tuple(argv))


def _from_line(server: BareServer, line: str) -> BareServer:
    """A line that needs its shell keeps it, inside the sandbox."""
    try:
        words = shlex.split(line)
    except ValueError:
        return server
    cwd = server.cwd
    if len(words) > 3 and (words[0], words[2]) == ("cd", "&&"):
        cwd, words, line = words[1], words[3:], line.replace("&&", "", 1)
    return server if _SHELL_SYNTAX.search(line) else _running(evolve(server, cwd=cwd), words)


def _options(argv: tuple[str, ...], *names: str) -> Iterator[tuple[str, str]]:
    """Each of these options with its value, however it is joined; other words under ""."""
    words = iter(argv)
    for word in words:
        name, joined, value = word.partition("=")
        yield (name, value if joined else next(words, "")) if name in names else ("", word)


def _moving(server: BareServer, options: dict[str, str | None]) -> BareServer:
    """Move options' values to variables. Docker's -e takes a NAME alone from its own."""
    argv, env = [], {}
    for option, word in _options(server.argv, *options):
        if variable := options.get(option):
            env[variable] = word
        elif option and (found := _ASSIGNMENT.fullmatch(word)) and not _is_dockers(found[1]):
            env[found[1]] = found[2]
            argv += [option, found[1]]
        else:
            argv += [option, word] if option else [word]
    return _filled(evolve(server, argv=tuple(argv)), env)


def _filled(server: BareServer, table: dict[str, str]) -> BareServer:
    """With these headers if it has a URL, or else variables. They may name its own variables."""
    filled, made = dict(table), list(server.confidential)
    budget = WorkBudget(64 * KIB)
    for name, text in table.items():
        filled[name] = _REFERENCE.sub(
            lambda at: charge_text(server.env.get(at[1], at[0]), budget), text
        )
        made += [name] * (filled[name] != text)
    server = evolve(server, confidential=tuple(made))
    if server.url:
        return evolve(server, headers=filled, env={})
    return evolve(server, env=server.env | filled)


def _is_dockers(variable: str) -> bool:
    """Whether a variable that is meant for the container would also steer the command."""
    return bool(re.fullmatch(r"(DOCKER|LD|XDG)_.*|PATH|HOME|TMPDIR|.*_PROXY", variable.upper()))


def _bridged(server: BareServer) -> BareServer:
    """plugsup speaks HTTP itself, so the bridge is left out."""
    url, sse, headers, deny, notes = "", None, {}, [], []
    for option, word in _options(server.argv, "--header", "--transport", "--ignore-tool"):
        if option == "--header":
            name, _, value = word.partition(":")
            headers[name.strip()] = value.strip()
        elif option == "--transport":
            sse = {"sse-only": True, "http-only": False}.get(word)
        elif option == "--ignore-tool":
            deny.append(word)
        elif not url and re.match("https?://", word):
            url = word
        elif url and re.fullmatch("--[a-z-]+", word):
            notes.append(f"mcp-remote's {word} is not carried over")
    if not url or "${" in url:
        raise CannotImportError("mcp-remote's URL is missing, or takes a secret")
    tools = evolve(server.tools, deny=(*server.tools.deny, *deny))
    bare = evolve(server, argv=(), cwd=None, notes=(*server.notes, *notes))
    return _filled(evolve(bare, url=url, sse=sse, tools=tools), headers)


def _without_userinfo(server: BareServer) -> BareServer:
    """An HTTP client would send it as this header."""
    found = _USERINFO.fullmatch(server.url)
    if not found or "\0" in found[2] or "authorization" in map(str.lower, server.headers):
        return server
    pair = unquote(found[2]) + ":" * (":" not in found[2])
    basic = f"Basic {base64.b64encode(pair.encode(errors='replace')).decode()}"
    headers = {**server.headers, "Authorization": basic}
    return evolve(server, url=found[1] + found[3], headers=headers)
