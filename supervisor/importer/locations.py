"""Where each client keeps its servers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from attrs import evolve, frozen

from supervisor.importer.values import CannotImportError

# Within a project. Claude Desktop knows none.
PROJECT_FILES = {
    "claude-code": ".mcp.json",
    "claude-desktop": None,
    "cursor": ".cursor/mcp.json",
    "vscode": ".vscode/mcp.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
}
CLIENTS = tuple(PROJECT_FILES)
_HINTS = {"claude_desktop_config.json": "claude-desktop", ".claude.json": "claude-code"}


@frozen
class ConfigLocation:
    """One table of servers. A `client` of "" is told by the file's contents."""

    client: str
    scope: str
    file: str
    project: str | None = None

    @property
    def foreign(self) -> bool:
        """Whether it may have come with someone else's repository."""
        return self.scope == "project" and self.project != _home()


def claude_folder() -> str:
    return _folder("CLAUDE_CONFIG_DIR", ".claude")


def claude_file() -> str:
    return os.path.join(_folder("CLAUDE_CONFIG_DIR"), ".claude.json")


def gemini_folder() -> str:
    return os.path.join(_folder("GEMINI_CLI_HOME"), ".gemini")


def find_locations(wanted: Sequence[str], here: str) -> list[ConfigLocation]:
    """Those of these clients and files, or of every client. The user's own come first."""
    found: list[ConfigLocation] = []
    for each in wanted or CLIENTS:
        if each in CLIENTS:
            found += [source for source in _of(each, here) if os.path.lexists(source.file)]
        elif os.path.lexists(each):
            found += _in(os.path.abspath(each), here)
        else:
            raise CannotImportError(f"{each} is neither a file nor one of {', '.join(CLIENTS)}")
    once: dict[tuple[str, bool], ConfigLocation] = {}
    # In the home folder, a client's project file is its user's file.
    for source in sorted(found, key=lambda each: each.scope == "project"):
        file = source.file if source.foreign else os.path.realpath(source.file)
        once.setdefault((file, source.scope == "local"), source)
    return list(once.values())


def _of(client: str, here: str) -> Iterator[ConfigLocation]:
    config = _folder("XDG_CONFIG_HOME", ".config")
    editors = [f"{config}/{name}/User" for name in ("Code", "Code - Insiders", "VSCodium")]
    editors.append(f"{_home()}/.vscode-server/data/User")
    files = {
        "claude-code": [claude_file()],
        "claude-desktop": [f"{config}/Claude/claude_desktop_config.json"],
        "cursor": [f"{_home()}/.cursor/mcp.json"],
        "vscode": [f"{each}/{name}.json" for each in editors for name in ("mcp", "settings")],
        "codex": [_folder("CODEX_HOME", ".codex") + "/config.toml"],
        "gemini": [f"{gemini_folder()}/settings.json"],
    }
    yield from (ConfigLocation(client, "user", file) for file in files[client])
    if client == "claude-code":
        yield ConfigLocation(client, "local", claude_file(), here)
    if name := PROJECT_FILES[client]:
        yield ConfigLocation(client, "project", os.path.join(here, name), here)


def _in(file: str, here: str) -> list[ConfigLocation]:
    everyone = [source for client in CLIENTS for source in _of(client, here)]
    if own := [each for each in everyone if each.file == file and each.scope != "project"]:
        return own
    for client, name in PROJECT_FILES.items():
        if name and file.endswith(f"/{name}"):
            return [
                ConfigLocation(client, "project", file, os.path.realpath(file.removesuffix(name)))
            ]
    source = ConfigLocation(_HINTS.get(os.path.basename(file), ""), "file", file)
    for folder in map(os.path.realpath, Path(file).parents):
        if folder != _home() and os.path.lexists(f"{folder}/.git"):
            return [evolve(source, scope="project", project=folder)]
    return [source]


def _home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def _folder(variable: str, *in_home: str) -> str:
    return os.path.abspath(os.environ.get(variable) or Path("~", *in_home).expanduser())
