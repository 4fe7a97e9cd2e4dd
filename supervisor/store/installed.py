"""The records of installed plugins. Replacing one is the single step that changes what runs.

Under `installed/` in the state folder, where a slot is `<name>-<digest of the source>`:

    records/<name>.json             a `InstallRecord`, with "version": 1
    trees/<slot>/<tree>/<name>/     one release's files; `seal` describes what lies beside them
    data/<slot>/                    its PLUGIN_DATA
"""

import os
import re
from pathlib import Path

import msgspec
from attrs import field, frozen
from attrs.validators import matches_re

from supervisor.durable import ensure_state_folder, name_digest, write_atomically
from supervisor.launch.folders import INSTALLED_PREFIX, TREES_FOLDER
from supervisor.store.locations import state_path

FORMAT = 1
RECORDS_FOLDER = "installed/records"
# How the source of a plugin begins that plugsup wrote itself.
GENERATED_PREFIX = "generated:"
FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


@frozen
class Release:
    """One copy of a plugin's files."""

    tree: str = field(validator=matches_re(FILE_NAME))
    digest: str
    time: str
    version: str | None = None
    # The branch, tag or commit that was asked for, and what it came to.
    ref: str | None = None
    commit: str | None = None
    # Where a marketplace sent us, if that was outside itself.
    fetched_from: str | None = None


@frozen
class InstallRecord:
    """All that is known of one name. It outlasts a removal."""

    name: str
    # A config entry that names no source belongs to the first that had the name.
    first_source: str
    source: str
    current: Release | None = None
    previous: Release | None = None
    # Removed sources whose data is still there.
    kept: tuple[str, ...] = ()
    # Removed sources whose data is yet to be deleted, each with the config file to take it from.
    purging: dict[str, str] = field(factory=dict)
    version: int = FORMAT


@frozen
class InstalledPlugin:
    name: str
    source: str
    release: Release

    @property
    def identity(self) -> str:
        return identity_of(self.name, self.source)

    @property
    def root(self) -> str:
        slot = self.identity.removeprefix(INSTALLED_PREFIX)
        return os.path.join(real_state_path(), TREES_FOLDER, slot, self.release.tree, self.name)


class InstallError(Exception):
    """The message names the cause and the remedy. It may quote hostile text."""


def real_state_path() -> str:
    return os.path.realpath(state_path())


def identity_of(name: str, source: str) -> str:
    return f"{INSTALLED_PREFIX}{name}-{name_digest(source)}"


def current_install(record: InstallRecord | None) -> InstalledPlugin | None:
    if record is None or record.current is None:
        return None
    return InstalledPlugin(record.name, record.source, record.current)


def read_record(name: str, state: str = "") -> InstallRecord | None:
    if not FILE_NAME.fullmatch(name):
        return None
    path = os.path.join(state or real_state_path(), RECORDS_FOLDER, f"{name}.json")
    try:
        found = msgspec.json.decode(Path(path).read_bytes())
        if (version := found["version"]) != FORMAT:
            raise InstallError(f"{path} has format {version}, written by a newer plugsup")
        if (record := msgspec.convert(found, InstallRecord)).name != name:
            raise ValueError(name)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, PermissionError, IsADirectoryError):
        message = f"{path} is damaged. Delete it, and install {name} again"
        raise InstallError(message) from None
    return record


def read_records() -> tuple[dict[str, InstallRecord], dict[str, str]]:
    """By name: those that can be read, and what is wrong with each of the others."""
    records, damaged, state = {}, {}, real_state_path()
    try:
        files = sorted(os.listdir(os.path.join(state, RECORDS_FOLDER)))
    except OSError:
        files = []  # An unusable state folder is reported by whatever writes to it.
    for name in (each.removesuffix(".json") for each in files if each.endswith(".json")):
        try:
            if record := read_record(name, state):
                records[name] = record
        except InstallError as fault:
            damaged[name] = str(fault)
    return records, damaged


def write_record(record: InstallRecord) -> None:
    path = os.path.join(
        ensure_state_folder(real_state_path(), RECORDS_FOLDER), f"{record.name}.json"
    )
    write_atomically(path, msgspec.json.format(msgspec.json.encode(record)))
