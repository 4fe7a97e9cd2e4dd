"""Put a command in a form that an `mcp.json` allows, and find the folders that it runs from.

Such a file names a program on the PATH, and no working folder but the plugin's. Any other is
started by `sh` inside the sandbox, where it sees only what the user then grants.
"""

import os
import re
from itertools import pairwise
from pathlib import Path

from attrs import evolve, frozen

from supervisor.bundle import StdioServer
from supervisor.importer.launchers import (
    PACKAGE_RUNNERS,
    is_container_engine,
    package_of,
    program_of,
)
from supervisor.importer.values import BareServer, CannotImportError
from supervisor.launch import RefusedError
from supervisor.launch.toolchain import SHELLS, Toolchains, ViewBuilder
from supervisor.launch.view import system_view
from supervisor.packages import describe_preparation

# Any copy of these does the same. A Python has packages of its own.
_INTERCHANGEABLE = (*PACKAGE_RUNNERS, "docker", "node", "uv")
# These look for their work in the current folder.
_AT_HOME = ("npm", "pnpm", "yarn", "bun", "deno", "go", "poetry", "sh", "bash", "zsh")
_SCRIPT = re.compile(r".*\.([cm]?[jt]s|py|rb|php|sh|jar|dll)")
_MARKERS = ("package.json", "pyproject.toml", "setup.py", "requirements.txt", "deno.json")
_OPTION = re.compile(r"(--?[\w-]+=)?(.*)", re.S)


@frozen
class ResolvedCommand:
    server: BareServer
    # What starts the server's argv, if that cannot be the command itself.
    starter: tuple[str, ...] = ()
    code: tuple[str, ...] = ()


class CommandResolver:
    def __init__(self) -> None:
        self._toolchains = Toolchains(os.environ, [])
        self._system = system_view()

    def place(self, server: BareServer) -> ResolvedCommand:
        name, notes = program_of(server.argv[0]), list(server.notes)
        if any(re.match(r"(--?[\w-]+=)?[A-Za-z]:[\\/]", word) for word in server.argv[1:]):
            raise CannotImportError("it has a Windows path among its arguments")
        cwd = server.cwd and _real(_absolute(server.cwd, server.project, "its cwd"))
        if cwd and not os.path.isdir(cwd):
            raise CannotImportError(f"its cwd, {cwd}, is no folder")
        folder = cwd or server.project
        command = self._command(server.argv[0], folder, notes)
        is_uv_run = name == "uv" and "run" in server.argv
        # These are known by their names alone, when they are prepared or refused.
        is_known = describe_preparation(StdioServer("", name, server.argv[1:]))
        if (is_known or is_uv_run) and "/" in command:
            raise CannotImportError(
                f"{name} is not on the PATH. Add {os.path.dirname(command)} to it"
            )
        notes += ["it does not start in its cwd"] * bool(cwd and is_known)
        server = evolve(server, argv=(command, *server.argv[1:]), notes=tuple(notes))
        if is_known:
            return ResolvedCommand(
                (_for_engine if is_container_engine(name) else _anchored)(server, folder)
            )
        if is_uv_run:
            return self._uv(server, folder)
        if folder and (name in _AT_HOME or _has_module(server.argv, folder)):
            cwd = folder
        server = _anchored(server, folder)
        scripts = [each for each in server.argv[1:] if _SCRIPT.fullmatch(each) and each[0] == "/"]
        code = [_around(os.path.realpath(each)) for each in scripts[:1] if os.path.isfile(each)]
        code += _folders(server.env.get("PYTHONPATH", "").split(":"))
        if "/" not in command and not cwd:
            return ResolvedCommand(server, code=tuple(code))
        program = command if "/" in command else self._toolchains.require(command)
        # A launch shows a shell the runtimes on the PATH by itself.
        code += [] if command in SHELLS else self._installation(program)
        code += filter(None, [cwd])
        starter = ("sh", "-c", 'cd "$0" && exec "$@"', cwd or ".")
        return ResolvedCommand(
            evolve(server, argv=(program, *server.argv[1:])), starter, tuple(code)
        )

    def _command(self, word: str, folder: str | None, notes: list[str]) -> str:
        """A bare name if that means the same program, and else a path without needless links."""
        name = program_of(word)
        found = self._toolchains.find(name)
        if "/" not in word or re.match("[A-Za-z]:", word):
            if found or (name == "python" and self._toolchains.find(name := "python3")):
                return name
            shown = name if re.fullmatch(r"[\w.+-]{1,40}", name) else "its command"
            raise CannotImportError(f"{shown} is not on the PATH")
        path = _absolute(word, folder, "its command")
        # A venv's python is a symlink, and is found out by the folder that holds it.
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if found and os.path.realpath(os.path.dirname(found)) == os.path.dirname(path):
            return name
        if found and name in _INTERCHANGEABLE:
            notes.append(f"it runs the {name} on the PATH in place of {path}")
            return name
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):
            raise CannotImportError(f"its command, {path}, is missing or not executable")
        return path if _venv_of(path) else os.path.realpath(path)

    def _installation(self, program: str) -> list[str]:
        """What a launch would show of this program if it were on the PATH."""
        reach = ViewBuilder(self._toolchains, self._system)
        try:
            reach.follow(program, trusted=True)
        except RefusedError as refused:
            raise CannotImportError(str(refused)) from None
        trees = [tree for tree in reach.view.trees if not self._system.shows(tree)]
        # A grant shows no symlink that lies outside it, such as uv's from 3.12 to 3.12.8.
        links = [link for link in reach.view.links if link not in self._system.links]
        trees += [os.path.dirname(link) for link in links if not reach.view.shows(link)]
        if venv := _venv_of(program):
            # An editable install has its code beside the venv.
            return [*trees, venv, _around(venv, venv)]
        is_script = not self._system.shows(program) and _SCRIPT.fullmatch(program)
        return [*trees, _around(program)] if is_script else trees

    def _uv(self, server: BareServer, folder: str | None) -> ResolvedCommand:
        """`uv run` would change the project's venv, which the sandbox keeps read-only."""
        argv = [
            part
            for word in server.argv
            for part in (word.split("=", 1) if word.startswith("--directory=") else [word])
        ]
        if "--directory" in argv[:-1]:
            position = argv.index("--directory")
            folder = _absolute(argv[position + 1], folder, "its --directory")
            del argv[position : position + 2]
        server = _anchored(evolve(server, argv=tuple(argv)), folder)
        code = [_around(each) for each in server.argv if _SCRIPT.fullmatch(each) and each[0] == "/"]
        if folder:
            if not os.path.isdir(folder := os.path.realpath(folder)):
                raise CannotImportError(f"its folder, {folder}, does not exist")
            server = evolve(server, argv=("uv", "--directory", folder, *server.argv[1:]))
            code.append(folder)
            python = f"{folder}/.venv/bin/python"
            if os.path.exists(python) and not any(each.startswith("--with") for each in argv):
                server = evolve(server, env={"UV_NO_SYNC": "1", **server.env})
                return ResolvedCommand(server, code=(*code, *self._installation(python)))
        env = {"UV_PROJECT_ENVIRONMENT": "${PLUGIN_DATA}/venv", **server.env}
        env |= {"UV_FROZEN": "1"} if folder and os.path.exists(f"{folder}/uv.lock") else {}
        note = "uv fetches its packages when it starts. Grant your index's hosts, or sync its .venv"
        server = evolve(server, env=env, notes=(*server.notes, note))
        return ResolvedCommand(server, code=tuple(code))


def _absolute(path: str, folder: str | None, what: str) -> str:
    path = os.path.expanduser(path) if path.partition("/")[0] == "~" else path
    path = os.path.join(folder or "", path.removeprefix("./"))
    if not path.startswith("/"):
        raise CannotImportError(f"{what} is relative, and nothing says to what. Make it absolute")
    return path


def _anchored(server: BareServer, folder: str | None) -> BareServer:
    """With real paths, since the child has another working folder and HOME, and few symlinks."""
    takes_folders = "server-filesystem" in package_of(server.argv)
    argv = [server.argv[0]]
    for word in server.argv[1:]:
        option, value = found.groups("") if (found := _OPTION.fullmatch(word)) else ("", word)
        is_script = len(argv) == 1 and argv[0] not in PACKAGE_RUNNERS and _SCRIPT.fullmatch(value)
        # Any other word is a path only if it looks like one, and is there.
        may_be = folder and value and (takes_folders or re.search("[./]", value))
        is_there = may_be and os.path.exists(os.path.join(folder or "", value))
        if is_there or is_script or re.match(r"/|(~|\.\.?)(/|$)", value):
            value = _real(_absolute(value, folder, "a path among its arguments"))
        argv.append(option + value)
    env = {
        key: _real(_absolute(value, folder, key))
        if re.match(r"/|~/|\.\.?/" if folder else "/|~/", value)
        else value
        for key, value in server.env.items()
    }
    return evolve(server, argv=tuple(argv), env=env)


def _real(path: str) -> str:
    """What is not there may be no path at all, such as a pattern or a route."""
    return os.path.realpath(path) if os.path.exists(path) and not _venv_of(path) else path


def _for_engine(server: BareServer, folder: str | None) -> BareServer:
    """Most paths here are the container's, so only a volume and an --env-file are ours."""
    argv = [server.argv[0]]
    for before, word in pairwise(server.argv):
        is_ours = before == "--env-file" or (before in ("-v", "--volume") and word[:1] in ".~")
        argv.append(_absolute(word, folder, "a path of its") if is_ours else word)
    return evolve(server, argv=tuple(argv))


def _has_module(argv: tuple[str, ...], folder: str) -> bool:
    if "-m" not in argv[:-1]:
        return False
    path = os.path.join(folder, argv[argv.index("-m") + 1].partition(".")[0])
    return os.path.isdir(path) or os.path.isfile(f"{path}.py")


def _folders(paths: list[str]) -> list[str]:
    return [each for each in paths if each.startswith("/") and os.path.isdir(each)]


def _venv_of(program: str) -> str | None:
    venv = os.path.dirname(os.path.dirname(program))
    return venv if os.path.isfile(f"{venv}/pyvenv.cfg") else None


def _around(script: str, otherwise: str | None = None) -> str:
    """The project that a script belongs to, but no folder in which people keep everything."""
    if "/node_modules/" in script:
        return script.partition("/node_modules/")[0] + "/node_modules"
    home = Path(os.path.realpath(os.path.expanduser("~")))
    crowded = {home, *home.parents, Path("/tmp")}
    crowded |= {home / name for name in ("Desktop", "Documents", "Downloads", "bin", ".local/bin")}
    folders = [folder for folder in Path(script).parents[:3] if folder not in crowded]
    for folder in folders:
        if any(os.path.exists(folder / marker) for marker in _MARKERS):
            return str(folder)
    return otherwise or (os.path.dirname(script) if Path(script).parent in folders else script)
