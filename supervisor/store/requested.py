"""What a plugin's manifest asks for, beside what the user has granted."""

from contextlib import suppress

from supervisor.bundle import Plugin
from supervisor.settings import PluginSettings
from supervisor.store.normalizing import normalize_grant


def ungranted(plugin: Plugin, settings: PluginSettings) -> list[tuple[str, str]]:
    """Each as its config key and its entry. What no config could hold is left out."""
    found = []
    for key, entry in dict.fromkeys(plugin.permissions):
        with suppress(ValueError):
            normal = normalize_grant(key, entry, "/")
            if normal not in getattr(settings, key):
                # A host in its normal form, where a look-alike letter shows.
                found.append((key, normal if key == "hosts" else entry))
    return found


def unset_variables(plugin: Plugin, settings: PluginSettings) -> list[str]:
    """Those that it needs. --requested cannot grant them, since only the user has a value."""
    return [
        name for name in plugin.permissions.env if name not in (*settings.env, *settings.secrets)
    ]
