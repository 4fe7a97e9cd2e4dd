"""Every change to what is installed.

A change is one atomic write of a record. What comes before it (a tree put in place) and after it
(trees and data deleted) is seen by no command, and `tidy` finishes or undoes it after any kill.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from attrs import evolve

from supervisor.bundle import Plugin
from supervisor.durable import ensure_state_folder, locked
from supervisor.install.os_errors import explained_os_errors
from supervisor.install.staging import StagedPlugin
from supervisor.launch.folders import (
    DATA_FOLDER,
    INSTALLED_PREFIX,
    TREES_FOLDER,
    HostPaths,
    remove_tree,
    temp_folder,
)
from supervisor.packages import delete_packages
from supervisor.store import Config, ConfigError, PinFiles, SecretError
from supervisor.store.bundled import bundled_names
from supervisor.store.config import open_config
from supervisor.store.editing import drop_entry
from supervisor.store.installed import (
    RECORDS_FOLDER,
    InstalledPlugin,
    InstallError,
    InstallRecord,
    current_install,
    identity_of,
    read_record,
    read_records,
    real_state_path,
    write_record,
)
from supervisor.store.integrity import LISTING_FILE, TreeVerifier
from supervisor.store.logins import LoginStore


def check_name_free(name: str, source: str, config: Config) -> None:
    """Raise unless this source may be installed under this name."""
    if name in bundled_names():
        raise InstallError(f"{name} is the name of a bundled plugin, which no other may take")
    read_record(name)  # A damaged one is not written over: it may be a newer plugsup's.
    for other in filter(None, map(current_install, read_records()[0].values())):
        if (other.name == name) != (other.source == source):
            message = f"{other.name} is installed from {other.source}"
            message += f", which now calls itself {name}" * (other.name != name)
            raise InstallError(f"{message}. To replace it, run `plugsup remove {other.name}` first")
    for root, key in config.key_by_root.items():
        if root not in config.installed:
            plugin = config.load_plugin(root)
            if key == name or (isinstance(plugin, Plugin) and plugin.name == name):
                message = f"the plugin at {root} has the name {name}"
                raise InstallError(f"{message}. Take [plugins.{key}] out of {config.file} first")


@contextmanager
def tree_in_place(staged: StagedPlugin) -> Iterator[None]:
    """Move its tree to where it would run. Unless it is made current meanwhile, it is deleted."""
    holder = Path(staged.installed.root).parent
    with ExitStack() as stack:
        stack.callback(clean_up)
        with _changing():
            ensure_state_folder(real_state_path(), str(holder.parent))
            Path(staged.plugin.root).parent.rename(holder)
            stack.enter_context(closing(TreeVerifier(staged.installed)))
        yield


def make_current(
    new: InstalledPlugin,
    old: InstalledPlugin | None,
    config: Config,
    first: Callable[[], None] | None = None,
) -> None:
    """`old` is what the user was shown as current. `first` runs once nothing can be in the way."""
    with _changing():
        check_name_free(new.name, new.source, config)
        record = read_record(new.name) or InstallRecord(new.name, new.source, new.source)
        now = current_install(record)
        is_same = now and now.release.digest == new.release.digest
        if (now != old and not is_same) or not os.path.isdir(new.root):
            raise InstallError(f"another command changed {new.name} meanwhile. Try again")
        if first:
            first()
        # A repaired tree takes the place of the damaged one, which is nothing to go back to.
        previous = record.previous if is_same else record.current
        kept = tuple(each for each in record.kept if each != new.source)
        record = evolve(record, source=new.source, current=new.release, previous=previous)
        write_record(evolve(record, kept=kept))


def uninstall(name: str, purge: bool, config: Config) -> list[str]:
    """Return what a purge could not delete."""
    root = config.resolve_folder(name)
    if root in config.installed and config.settings_for(root).gate:
        remedy = f"First run `plugsup revoke {config.command_handle(root)} --gate`"
        raise InstallError(f"it is a gate: without it, every call is refused. {remedy}")
    if root not in config.installed and name in config.plugins:
        remedy = f"Take [plugins.{name}] out of {config.file}"
        raise InstallError(f"{name} is configured, and not installed. {remedy}")
    with _changing():
        record = read_record(name)
        if not record or not (record.current or (purge and record.kept)):
            hint = "`plugsup list` shows what is"
            hint = "To delete its data, add --purge" if record and record.kept else hint
            raise InstallError(f"{name} is not installed. {hint}")
        sources = (record.source,) if record.current else record.kept
        kept = tuple(each for each in record.kept if each not in sources) + sources * (not purge)
        purging = dict.fromkeys(sources * purge, config.file)
        write_record(evolve(record, current=None, previous=None, kept=kept, purging=purging))
        return _sweep()


def clean_up() -> None:
    with _changing(), temp_folder(HostPaths(real_state_path())):
        pass


@contextmanager
def _changing() -> Iterator[None]:
    with explained_os_errors(), locked(real_state_path(), "install.lock"):
        _sweep()
        yield


def _sweep() -> list[str]:
    state, (records, damaged), faults, needed = real_state_path(), read_records(), [], set()
    for draft in Path(state, RECORDS_FOLDER).glob(".*"):
        draft.unlink()
    for record in records.values():
        for source, file in record.purging.items():
            faults += _purge(record.name, source, file)
        if record.purging:
            write_record(evolve(record, purging={}))
        for release in filter(None, (record.current, record.previous)):
            needed.add(Path(InstalledPlugin(record.name, record.source, release).root).parent)
    for slot in Path(state, TREES_FOLDER).glob("*/"):
        if slot.name.rpartition("-")[0] in damaged:
            continue
        for holder in set(slot.iterdir()) - needed:
            _remove_unless_in_use(holder)
        if not any(slot.iterdir()):
            delete_packages(state, INSTALLED_PREFIX + slot.name)
            slot.rmdir()
    return faults


def _remove_unless_in_use(holder: Path) -> None:
    with suppress(BlockingIOError), ExitStack() as stack:
        with suppress(FileNotFoundError):
            lock = stack.enter_context((holder / LISTING_FILE).open("rb"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_tree(str(holder))


def _purge(name: str, source: str, file: str) -> list[str]:
    state, identity, faults = real_state_path(), identity_of(name, source), []
    try:
        config = open_config(file)
        for key in config.uninstalled:
            if config.sources.get(key) == source:
                drop_entry(file, key)
    except ConfigError as fault:
        faults.append(f"its entry in the config is left: {fault}")
    try:
        LoginStore(state, identity).forget_all()
    except SecretError as fault:
        faults.append(f"a login of it may be left: {fault}")
    PinFiles(state, identity).forget()
    data = os.path.join(state, DATA_FOLDER, identity.removeprefix(INSTALLED_PREFIX))
    for folder in (data, HostPaths(state).home_path(name, identity)):
        remove_tree(folder)
        faults += [f"{folder} is left"] * os.path.lexists(folder)
    return faults
