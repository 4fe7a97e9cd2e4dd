"""A plugin's rights one by one, as the commands give, show and take them. Pure."""

from collections.abc import Iterable
from typing import NamedTuple

from supervisor.settings import PluginSettings, secrets_named_in_text

LIST_KEYS = ("read", "write", "hosts", "secrets", "powers")

# What each of these keys is when it grants something, and when it doesn't.
SWITCHES = {
    "network": ("host", "none"),
    "sampling": (True, False),
    "gate": (True, False),
    "private_copy": (True, False),
    "sandbox": ("none", "auto"),
}


class Grant(NamedTuple):
    """An entry of a list; a switch; a variable and its value; a server and its header."""

    key: str
    entry: str
    value: str = ""


def list_grants(settings: PluginSettings) -> list[Grant]:
    grants = [Grant(key, entry) for key in LIST_KEYS for entry in getattr(settings, key)]
    grants += [Grant("env", name, value) for name, value in settings.env.items()]
    grants += [Grant("headers", s, name) for s, table in settings.headers.items() for name in table]
    return grants + [
        switch_grant(key) for key, (on, _) in SWITCHES.items() if getattr(settings, key) == on
    ]


def switch_grant(key: str) -> Grant:
    return Grant(key, str(SWITCHES[key][0]).lower())


def grants_to_revoke(named: Iterable[Grant], settings: PluginSettings) -> list[Grant]:
    """Each once. A secret takes along every variable and header that it fills."""
    grants = []
    for each in named:
        grants += (each.key == "secrets" and _giving(each.entry, settings)) or [each]
    return list({each[:2] if each.key == "env" else each: each for each in grants}.values())


def _giving(secret: str, settings: PluginSettings) -> list[Grant]:
    def gives(grant: Grant) -> bool:
        key, entry, value = grant
        text = settings.headers[entry][value] if key == "headers" else value
        return (key, entry) == ("secrets", secret) or secret in secrets_named_in_text(text)

    return list(filter(gives, list_grants(settings)))
