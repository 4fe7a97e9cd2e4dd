"""The saved log: what every plugsup of this user has logged, for `plugsup logs` to show later.

It is `log.jsonl` in the state folder. Each line has "version": 1, and the FIELDS as strings.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress

from supervisor.store.rotating import RotatingFile, read_records

FORMAT = 1
NAME = "log"
FIELDS = ("time", "kind", "plugin", "name", "message")
FILE_BYTES, FILES = 2 * 1024 * 1024, 2


def save_log(state: str, entries: Iterable[Mapping[str, str]]) -> None:
    """Append these entries. This blocks. If the disk refuses them they are lost, and no more."""
    with suppress(OSError), closing(RotatingFile(state, NAME, FILE_BYTES, FILES)) as file:
        for entry in entries:
            file.append(json.dumps({"version": FORMAT, **entry}).encode() + b"\n")


def read_saved_log(state: str) -> Iterator[dict[str, str]]:
    """Yield the entries, the oldest first."""
    for record in read_records(state, NAME):
        if all(isinstance(record.get(field), str) for field in FIELDS):
            yield {field: record[field] for field in FIELDS}
