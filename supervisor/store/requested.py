"""Compare the permissions that a plugin's manifest asks for with those that it was granted."""

from contextlib import suppress

from supervisor.bundle import Plugin
from supervisor.settings import PluginSettings
from supervisor.store.normalizing import normalize_grant


def ungranted(plugin: Plugin, settings: PluginSettings) -> list[tuple[str, str]]:
    """The permissions that are lacking, as (config key, entry). Invalid requests are left out."""
    lacking = []
    for key, entry in dict.fromkeys(plugin.permissions):
        with suppress(ValueError):
            normal = normalize_grant(key, entry, "/")
            # A plain variable of that name serves as well, and was once the only way.
            is_set = key == "argument_secrets" and normal in settings.env
            if normal not in getattr(settings, key) and not is_set:
                # A host is shown in its normal form, which exposes a look-alike letter.
                lacking.append((key, normal if key == "hosts" else entry))
    return lacking


def unset_variables(plugin: Plugin, settings: PluginSettings) -> list[str]:
    """The variables that the plugin needs and lacks.

    `grant --requested` cannot set these, since only the user knows their values.
    """
    granted = {*settings.env, *settings.secrets}
    return [name for name in plugin.permissions.env if name not in granted]
