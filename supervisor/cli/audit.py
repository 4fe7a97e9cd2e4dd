"""`plugsup audit`: show the audit log."""

import json
from collections import deque
from typing import Any

import click

from supervisor.cli.errors import require_linux
from supervisor.cli.options import flag, option
from supervisor.cli.terminal import json_option, say, say_json

_LEADING_KEYS = ("time", "event", "plugin")
# These are printed elsewhere, or say little to a reader.
_OMITTED_KEYS = (*_LEADING_KEYS, "version", "run", "grant")
_REFUSAL_EVENTS = ("connection_refused", "launch_refused", "withheld")
_ALLOWING_DECISIONS = (None, "approved", "secret-given")


@click.command()
@click.argument("plugin", required=False)
@flag("--refused", "Show only what was refused or withheld, with the grant that allows it.")
@option("--last", "N", "Show the last N records. Default: 50.", type=click.IntRange(1), default=50)
@json_option
def audit(plugin: str | None, refused: bool, last: int, as_json: bool) -> None:
    """Show the audit log of calls, launches and grants.

    With PLUGIN, only the records of the plugin of that name are shown.
    """
    require_linux()
    from supervisor.store import read_audit, state_path

    records = (r for r in read_audit(state_path()) if plugin in (None, r.get("plugin")))
    for record in deque(filter(_is_refusal, records) if refused else records, last):
        if as_json:
            say_json(record)
            continue
        words = [str(record.get(key) or "-") for key in _LEADING_KEYS]
        for key, value in record.items():
            if key not in _OMITTED_KEYS:
                words.append(f"{key}={json.dumps(value, ensure_ascii=False)}")
        say(" ".join(words))
        if record.get("grant"):
            say(f"    To allow it: {record['grant']}")


def _is_refusal(record: dict[str, Any]) -> bool:
    is_allowed = record.get("decision") in _ALLOWING_DECISIONS
    return record.get("event") in _REFUSAL_EVENTS or not is_allowed
