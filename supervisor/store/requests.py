"""What a plugin's manifest asks for, beside what the user has granted."""

from contextlib import suppress

from supervisor.bundle import Plugin
from supervisor.kernel import PluginSettings
from supervisor.store.entries import normal_grant


def ungranted(plugin: Plugin, settings: PluginSettings) -> list[tuple[str, str]]:
    """Each as its config key and its entry. What no config could hold is left out."""
    found = []
    for key, entry in dict.fromkeys(plugin.permissions):
        with suppress(ValueError):
            normal = normal_grant(key, entry, "/")
            if normal not in getattr(settings, key):
                # A host in its normal form, where a look-alike letter shows.
                found.append((key, normal if key == "hosts" else entry))
    return found
