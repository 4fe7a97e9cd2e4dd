"""`plugsup audit`."""

import json
from collections import deque
from typing import Any

import click

from supervisor.cli.printing import json_option, require_linux, say, say_json

# They come first, or say little to a reader.
_APART = ("version", "time", "event", "plugin", "run", "grant")
_CONSENTS = (None, "approved", "secret-given")


@click.command()
@click.argument("plugin", required=False)
@click.option("--refused", is_flag=True, help="Only what was refused or withheld.")
@click.option("--last", type=click.IntRange(1), default=50, help="How many records; 50.")
@json_option
def audit(plugin: str | None, refused: bool, last: int, as_json: bool) -> int:
    """Show the end of the audit log, for all plugins or for the one named PLUGIN."""
    require_linux()
    from supervisor.store import read_audit, state_path

    wanted = (each for each in read_audit(state_path()) if plugin in (None, each.get("plugin")))
    for record in deque(filter(_is_refusal, wanted) if refused else wanted, last):
        if as_json:
            say_json(record)
            continue
        facts = [
            f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in record.items() if k not in _APART
        ]
        say(" ".join([*(str(record.get(key) or "-") for key in _APART[1:4]), *facts]))
        if record.get("grant"):
            say(f"    To allow it: {record['grant']}")
    return 0


def _is_refusal(record: dict[str, Any]) -> bool:
    refusals = ("connection_refused", "launch_refused", "withheld")
    return record.get("event") in refusals or record.get("decision") not in _CONSENTS
