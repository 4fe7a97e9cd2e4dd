"""Check new grants against the disk as it is now, so that a bad one is refused at once."""

import os
from collections.abc import Iterable

from supervisor.bundle import Plugin
from supervisor.launch import GrantChecker, RefusedError
from supervisor.settings import WORKSPACE
from supervisor.store.config import Config
from supervisor.store.grants import Grant
from supervisor.store.host_paths import find_host_paths
from supervisor.store.normalizing import normalize_grant


def check_path_grants(grants: Iterable[Grant], plugin: Plugin | None, config: Config) -> None:
    """Raise RefusedError for a `read` or `write` grant that every launch would refuse.

    Grants within the workspace are skipped, since the workspace is not known until a launch.
    """
    roots = {plugin.name: plugin.root} if plugin else {}
    checker = GrantChecker(find_host_paths(config, roots.values()), roots)
    checks = {"read": checker.check_read, "write": checker.check_write}
    for grant in grants:
        if grant.key in checks and not grant.entry.startswith(WORKSPACE):
            path = checks[grant.key](normalize_grant(grant.key, grant.entry, "/"))
            if not os.path.exists(path):
                raise RefusedError(f"{path} does not exist. Create it first")
