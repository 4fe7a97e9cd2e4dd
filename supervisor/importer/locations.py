"""Find the files in which MCP clients keep their servers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from supervisor.importer.values import CannotImportError

# Each client's file within a project. Claude Desktop has no projects.
PROJECT_FILES = {
    "claude-code": ".mcp.json",
    "claude-desktop": None,
    "cursor": ".cursor/mcp.json",
    "vscode": ".vscode/mcp.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
}
CLIENTS = tuple(PROJECT_FILES)
_CLIENT_BY_FILE = {"claude_desktop_config.json": "claude-desktop", ".claude.json": "claude-code"}


class ConfigLocation(Struct, frozen=True):
    """Where one table of servers is.

    `client` is "" if only the file's contents can tell. `scope` is "user", "project", "local" (one
    project's part of Claude Code's user file) or "file" (any other that the user named).
    """

    client: str
    scope: str
    file: str
    project: str | None = None

    @property
    def is_untrusted(self) -> bool:
        """Whether the file may have come with someone else's repository."""
        return self.scope == "project" and self.project != _home()


def claude_folder() -> str:
    return _folder("CLAUDE_CONFIG_DIR", ".claude")


def claude_file() -> str:
    return os.path.join(_folder("CLAUDE_CONFIG_DIR"), ".claude.json")


def gemini_folder() -> str:
    return os.path.join(_folder("GEMINI_CLI_HOME"), ".gemini")


def find_locations(wanted: Sequence[str], here: str) -> list[ConfigLocation]:
    """Locate these clients and files, or else every client. The user's own files come first."""
    locations: list[ConfigLocation] = []
    for name in wanted or CLIENTS:
        if name in CLIENTS:
            locations += [loc for loc in _client_locations(name, here) if os.path.lexists(loc.file)]
        elif os.path.lexists(name):
            locations += _file_locations(os.path.abspath(name), here)
        else:
            raise CannotImportError(f"{name} is neither a file nor one of {', '.join(CLIENTS)}")
    unique: dict[tuple[str, bool], ConfigLocation] = {}
    # In the home folder, a client's project file is its user's file.
    for location in sorted(locations, key=lambda location: location.scope == "project"):
        file = location.file if location.is_untrusted else os.path.realpath(location.file)
        unique.setdefault((file, location.scope == "local"), location)
    return list(unique.values())


def _client_locations(client: str, here: str) -> Iterator[ConfigLocation]:
    config = _folder("XDG_CONFIG_HOME", ".config")
    editors = [f"{config}/{name}/User" for name in ("Code", "Code - Insiders", "VSCodium")]
    editors.append(f"{_home()}/.vscode-server/data/User")
    files = {
        "claude-code": [claude_file()],
        "claude-desktop": [f"{config}/Claude/claude_desktop_config.json"],
        "cursor": [f"{_home()}/.cursor/mcp.json"],
        "vscode": [f"{user}/{name}.json" for user in editors for name in ("mcp", "settings")],
        "codex": [_folder("CODEX_HOME", ".codex") + "/config.toml"],
        "gemini": [f"{gemini_folder()}/settings.json"],
    }
    yield from (ConfigLocation(client, "user", file) for file in files[client])
    if client == "claude-code":
        yield ConfigLocation(client, "local", claude_file(), here)
    if name := PROJECT_FILES[client]:
        yield ConfigLocation(client, "project", os.path.join(here, name), here)


def _file_locations(file: str, here: str) -> list[ConfigLocation]:
    """Tell a named file's client and scope from its path. In a git work tree it is a project's."""
    known = [location for client in CLIENTS for location in _client_locations(client, here)]
    if matches := [loc for loc in known if loc.file == file and loc.scope != "project"]:
        return matches
    for client, name in PROJECT_FILES.items():
        if name and file.endswith(f"/{name}"):
            project = os.path.realpath(file.removesuffix(name))
            return [ConfigLocation(client, "project", file, project)]
    client = _CLIENT_BY_FILE.get(os.path.basename(file), "")
    for folder in map(os.path.realpath, Path(file).parents):
        if folder != _home() and os.path.lexists(f"{folder}/.git"):
            return [ConfigLocation(client, "project", file, folder)]
    return [ConfigLocation(client, "file", file)]


def _home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def _folder(variable: str, *in_home: str) -> str:
    return os.path.abspath(os.environ.get(variable) or Path("~", *in_home).expanduser())
