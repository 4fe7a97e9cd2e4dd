"""Install a folder that plugsup wrote itself. There is nothing to update it from."""

import os
from collections.abc import Iterable

from supervisor.install import changes
from supervisor.install.budget import InstallBudget
from supervisor.install.source import InstallSource
from supervisor.install.staging import open_staging_area
from supervisor.store import PathLike
from supervisor.store.config import open_config
from supervisor.store.editing import adding, edit_source
from supervisor.store.grants import Grant
from supervisor.store.installed import (
    GENERATED_PREFIX,
    InstalledPlugin,
    current_install,
    read_record,
)


def install_generated(
    folder: PathLike, label: str, config_file: PathLike | None, grants: Iterable[Grant] = ()
) -> InstalledPlugin:
    """The grants are written first: until the plugin is current, they give nothing to anyone."""
    config, wanted = open_config(config_file), list(grants)

    def write_grants() -> None:
        if wanted:
            edit_source(config.file, new.source, new.name, adding(wanted))

    with open_staging_area(config, InstallBudget()) as stage:
        fetched = stage.fetch(InstallSource("folder", os.path.realpath(folder)))
        staged = stage.stage(fetched, GENERATED_PREFIX + label)
        new = staged.installed
        with changes.tree_in_place(staged):
            changes.make_current(new, current_install(read_record(new.name)), config, write_grants)
    return new
