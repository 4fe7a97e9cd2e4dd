"""What one server has listed, for each project that it has run in. Pure.

A server with a child for each workspace may list other tools in each. Most do not, so one project's
lists stand for all until two have been seen to differ. From then on each project has its own.
"""

from msgspec import Struct
from msgspec.structs import replace

from supervisor.kernel.client.catalogue import ServerCatalogue
from supervisor.kernel.servers.pinning import Withheld

# The project of a shared child, of an extension and of a trial.
NO_PROJECT = ""
MAX_PROJECTS = 256


class Listed(Struct, eq=False, kw_only=True):
    """One process's lists, and where they come from.

    projects       Those in which the server listed these tools, the latest last.
    stamp          With `revision`, the state of the plugin when they were listed.
    named_folder   The process's workspace, if the lists name it.
    told           The capabilities that it was told of its clients. None if it was told all.
    is_cached      No process has listed them since they were read from the cache.
    is_outdated    They were cached before the plugin's settings, secrets or packages last changed.
    withheld       What differed from the pins, when those were at `pins_version`.
    """

    catalogue: ServerCatalogue
    projects: list[str]
    listed_at: float
    stamp: str
    revision: tuple[str, ...]
    named_folder: str | None = None
    told: frozenset[str] | None = None
    is_cached: bool = False
    is_outdated: bool = False
    withheld: Withheld = Withheld()
    pins_version: object = None

    @property
    def instructions(self) -> str:
        return "" if self.withheld.instructions else self.catalogue.instructions

    def covers(self, capabilities: frozenset[str] | None) -> bool:
        """Whether it has every tool that a client with these capabilities would get."""
        return self.told is None or (capabilities is not None and capabilities <= self.told)

    def with_tools_of(self, earlier: "Listed") -> "Listed":
        """These lists, and the tools that the server had only for other clients."""
        is_another_projects = not {NO_PROJECT, *self.projects} & {*earlier.projects}
        if self.covers(earlier.told) or is_another_projects:
            return self
        old, new = earlier.catalogue, self.catalogue
        aliases = old.folder_aliases | new.folder_aliases
        catalogue = replace(new, tools=old.tools | new.tools, folder_aliases=aliases)
        told = None if earlier.told is None else earlier.told.union(self.told or ())
        return replace(self, catalogue=catalogue, told=told, listed_at=earlier.listed_at)

    def says_the_same_as(self, other: "Listed") -> bool:
        ours, theirs = self.catalogue, other.catalogue
        return (ours.tools, ours.instructions) == (theirs.tools, theirs.instructions)


class ProjectLists(Struct, frozen=True):
    """A server's lists that differ from each other, the latest last."""

    all: list[Listed] = []

    @property
    def vary(self) -> bool:
        """Whether the lists are known to depend on the project."""
        return len(self.all) > 1 or any(listed.named_folder for listed in self.all)

    def find(self, project: str) -> Listed | None:
        """The lists to show in a project. Never ones that are peculiar to another."""
        for wanted in (project, NO_PROJECT):
            for listed in self.all:
                if wanted in listed.projects:
                    return listed
        return self.all[0] if self.all and not self.vary else None

    def with_latest(self, new: Listed) -> "ProjectLists":
        """These lists, with a new one for its projects."""
        others, equal = [], []
        for old in self.all:
            rest = [project for project in old.projects if project not in new.projects]
            if old.says_the_same_as(new):
                equal += rest
            elif rest and (self.vary or not old.is_outdated):  # Or the change may be the cause.
                others.append(replace(old, projects=rest))
        latest = replace(new, projects=[*equal, *new.projects][-MAX_PROJECTS:])
        return ProjectLists([*others, latest][-MAX_PROJECTS:])

    def as_shown(self) -> list[object]:
        """A value that differs whenever some client would see something else."""
        vary = self.vary
        return [(each.catalogue, each.withheld, vary and each.projects) for each in self.all]

    def merged(self) -> ServerCatalogue:
        """The latest lists, with the tools of every project."""
        latest = self.all[-1].catalogue
        tools = {name: tool for each in self.all for name, tool in each.catalogue.tools.items()}
        return replace(latest, tools=tools) if len(self.all) > 1 else latest
