"""What a kernel runs for a trial: one plugin's servers, in folders that are then thrown away.

A trial comes before the plugin's first real use, and is to leave nothing behind:

- Its data, HOME and private copy are scratch folders. The real ones may be in use by a daemon.
- Its workspace is an empty project. The folder in which the user happens to add a plugin is not
  one that they meant to give it, and is often their home folder.
- No tool is pinned, since a server may list others once it has its login or its last grant.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from attrs import evolve
from msgspec.structs import asdict, replace

from supervisor.kernel import ConfiguredPlugin, DesiredState
from supervisor.launch.folders import remove_tree, temp_folder
from supervisor.layout import HostPaths
from supervisor.settings import WORKSPACE, PluginSettings, RestartPolicy


class TrialPaths(HostPaths, frozen=True):
    """The host's paths, except that the plugin at `tried` has its data and HOME in `scratch`."""

    tried: str = ""

    def home_path(self, name: str, identity: str) -> str:
        if identity == self.identity(self.tried):
            return os.path.join(self.scratch, "home")
        return super().home_path(name, identity)

    def data_path(self, name: str, root: str) -> str:
        if root == self.tried:
            return os.path.join(self.scratch, "data")
        return super().data_path(name, root)


@contextmanager
def trial_state(desired: DesiredState, config: ConfiguredPlugin) -> Iterator[DesiredState]:
    """Narrow `desired` to the servers of one plugin. This blocks, and raises OSError."""
    with temp_folder(desired.paths) as scratch, _empty_project() as workspace:
        paths = TrialPaths(**asdict(desired.paths), tried=config.plugin.root)
        settings = evolve(_in_workspace(config.settings, workspace), pin=False, gate=False)
        plugin = evolve(config.plugin, extensions=())
        yield DesiredState(
            plugins=[replace(config, plugin=plugin, settings=settings)],
            rejected={},
            paths=replace(paths, workspace=workspace, scratch=scratch),
            # The second start is the one that looks for the cause.
            restart_policy=RestartPolicy(max_failed_starts=2),
            gateway=desired.gateway,
        )


@contextmanager
def _empty_project() -> Iterator[str]:
    """A new folder that is an empty git repository, as some servers demand of a project."""
    folder = Path(tempfile.mkdtemp(prefix="plugsup-trial-")).resolve()
    try:
        for part in ("objects", "refs"):
            (folder / ".git" / part).mkdir(parents=True)
        (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
        yield str(folder)
    finally:
        remove_tree(str(folder))


def _in_workspace(settings: PluginSettings, workspace: str) -> PluginSettings:
    """Create what is granted inside the workspace, and name by their paths the parts to write.

    plugsup would otherwise remember for good that a plugin could once write there.
    """
    if not settings.includes_workspace:
        return settings
    for grant in (*settings.read, *settings.write):
        path = Path(os.path.normpath(grant.replace(WORKSPACE, workspace)))
        if path.is_relative_to(workspace) and not path.exists():
            os.makedirs(path.parent if path.suffix else path, exist_ok=True)
            path.touch()
    write = tuple(grant.replace(WORKSPACE, workspace) for grant in settings.write)
    return evolve(settings, read=(*settings.read, WORKSPACE), write=write)
