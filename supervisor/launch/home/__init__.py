"""What plugsup puts in a child's HOME: links to its grants under `~`, and the user's git settings.

Each launch brings both up to date, so they go once their grants are revoked.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

from msgspec import Struct

from supervisor.launch.containment import pin_exactly
from supervisor.launch.grants import OpenedGrants
from supervisor.launch.home import git_settings
from supervisor.launch.home.folder import ChildHome
from supervisor.launch.home.links import HomeLink, is_displaced, links_for, update_links
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.values import PinnedPath, RefusedError

__all__ = ["FilledHome", "HomeLink", "displaced_links", "fill_home", "links_for"]


class FilledHome(Struct, frozen=True):
    """What a launch needs of its HOME: the paths of its links to files, and variables for git."""

    file_links: list[str]
    variables: dict[str, str] = {}


def fill_home(
    pinned: PinnedPath,
    links: Sequence[HomeLink],
    granted: OpenedGrants,
    toolchains: Toolchains,
    environ: Mapping[str, str],
    until: ExitStack,
) -> FilledHome:
    """Fill a HOME for a process that runs until `until` closes."""
    home = ChildHome(pinned)
    # Any folder that it may write can come to hold a repository.
    if not any(os.path.isdir(each.path) for each in granted.writable):
        git_settings.remove_git_settings(home)
        return FilledHome(update_links(home, links))
    others = [link for link in links if link.name != git_settings.CONFIG_NAME]
    file_links = update_links(home, others)
    shows_config = len(others) < len(links)
    git = git_settings.GitSettings(environ, toolchains, granted, shows_config=shows_config)
    git.write(home)
    git.follow(pinned.path, until)
    variables = {key: environ[key] for key in git_settings.VARIABLES if key in environ}
    return FilledHome(file_links, variables)


def displaced_links(path: str, links: Iterable[HomeLink]) -> list[HomeLink]:
    """Those of the links in whose place the HOME at `path` has something of the child's own."""
    with suppress(OSError, RefusedError), ExitStack() as fds:
        home = ChildHome(pin_exactly(path, fds))
        others = (link for link in links if link.name != git_settings.CONFIG_NAME)
        return [link for link in others if is_displaced(home, link)]
    return []
