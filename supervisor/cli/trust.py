"""`plugsup trust`."""

import difflib
import json
from typing import Any

import attrs
import click

from supervisor.cli.options import (
    audit_decision,
    config_option,
    expected_errors,
    find_plugin_root,
    require_consent,
    yes_option,
)
from supervisor.cli.printing import json_option, say, say_json


@click.command()
@click.argument("plugin")
@config_option
@yes_option
@json_option
def trust(plugin: str, config: str | None, yes: bool, as_json: bool) -> int:
    """Show how PLUGIN's withheld tools have changed, and accept them."""
    with expected_errors():
        from supervisor.store import PinFiles, load_config, state_path

        settings = load_config(config)
    root = find_plugin_root(plugin, settings)
    pins = PinFiles(state_path(), settings.storage_key(root))
    changes = pins.changes()
    if as_json:
        say_json({"changes": [attrs.asdict(each, value_serializer=_decoded) for each in changes]})
    elif not changes:
        say("No tool was withheld when the plugin last ran.")
    for change in [] if as_json else changes:
        news = "is new" if change.trusted is None else "has changed"
        say(f"Tool {change.tool!r} of server {change.server!r} {news}:")
        before = [] if change.trusted is None else _lines(change.trusted)
        for line in list(difflib.unified_diff(before, _lines(change.offered), lineterm=""))[2:]:
            say(f"  {line}")
    if changes and (yes or not as_json):
        require_consent(f"Trust {'this tool' if len(changes) == 1 else 'these tools'}?", yes)
        pins.accept(changes)
        audit_decision(settings, "trust", root, tools=[each.tool[:100] for each in changes[:100]])
        say("Trusted. A plugsup that is running offers them in a moment.", err=as_json)
    return 0


def _decoded(_: object, __: object, value: Any) -> object:
    return value if value is None or isinstance(value, str) else json.loads(bytes(value))


def _lines(raw: Any) -> list[str]:
    return json.dumps(json.loads(bytes(raw)), indent=2, sort_keys=True, ensure_ascii=False).split(
        "\n"
    )
