"""What is installed, what is configured, and what removed plugins have left."""

from supervisor.install.preview import JsonReport, release_report
from supervisor.store import Config, find_host_paths
from supervisor.store.installed import InstalledPlugin, Release, current_install, read_records
from supervisor.store.integrity import describe_tree_change


def list_inventory(config: Config) -> JsonReport:
    records, damaged = read_records()
    return {
        "plugins": [
            _facts(installed, each.previous, config)
            for each in records.values()
            if (installed := current_install(each))
        ],
        "folders": {
            k: root for root, k in config.key_by_root.items() if root not in config.installed
        },
        "removed": [{"name": r.name, "source": s} for r in records.values() for s in r.kept],
        "damaged": damaged,
    }


def _facts(installed: InstalledPlugin, previous: Release | None, config: Config) -> JsonReport:
    return {
        "name": installed.name,
        "source": installed.source,
        **release_report(installed.release),
        "path": installed.root,
        "data": find_host_paths(config).data_path(installed.name, installed.root),
        "changed": describe_tree_change(installed),
        "previous": previous and release_report(previous),
    }
