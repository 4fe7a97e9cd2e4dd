"""Judge grants as they are given, against the disk as it is now."""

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
    """Raise the RefusedError that every launch would. The workspace is not known until then."""
    roots = {plugin.name: plugin.root} if plugin else {}
    fence = GrantChecker(find_host_paths(config, roots.values()), roots)
    judges = {"read": fence.check_read, "write": fence.check_write}
    for key, entry, _ in grants:
        if key in judges and not entry.startswith(WORKSPACE):
            path = judges[key](normalize_grant(key, entry, "/"))
            if not os.path.exists(path):
                raise RefusedError(f"{path} does not exist. Create it first")
