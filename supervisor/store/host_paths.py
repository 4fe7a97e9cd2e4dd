"""All that a launch must know of this host's layout, from the config and the options."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

from supervisor.connect.address import default_socket
from supervisor.launch import HostPaths
from supervisor.store.config import Config
from supervisor.store.locations import (
    default_config_path,
    private_folders,
    state_path,
    unit_folders,
)

PathLike: TypeAlias = str | os.PathLike[str]


def find_host_paths(
    config: Config,
    named: Iterable[PathLike] = (),
    data_dir: PathLike | None = None,
    workspace: PathLike | None = None,
) -> HostPaths:
    """`named` are plugin folders besides the configured ones."""
    entries, where = config.plugins.values(), None
    dormant = config.uninstalled.values()  # What a removed plugin wrote is still there.
    with suppress(FileNotFoundError):  # Our own folder may have been deleted.
        where = os.path.abspath(workspace or ".")
    return HostPaths(
        state=os.path.realpath(state_path()),
        private=private_folders(),
        data_dir=None if data_dir is None else os.path.realpath(os.path.abspath(data_dir)),
        workspace=where,
        config_files=(config.file, default_config_path()),
        plugins=(*(each.path for each in entries if each.path), *map(os.path.abspath, named)),
        write_grants=tuple(grant for each in (*entries, *dormant) for grant in each.write),
        # Agents trust whatever listens on the daemon's socket, also while there is no daemon.
        protected=(default_socket(), *unit_folders()),
        followed=(state_path(), *([] if data_dir is None else [os.path.abspath(data_dir)])),
    )
