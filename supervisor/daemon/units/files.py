"""Write and remove our files, and no one else's."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from supervisor.daemon.units.layout import UnitLayout
from supervisor.daemon.units.syntax import ServiceError
from supervisor.daemon.units.templates import FORMAT, MARK
from supervisor.durable import write_atomically


def install(layout: UnitLayout, texts: Mapping[str, str]) -> list[str]:
    """Return the paths written."""
    paths = layout.paths
    with _explaining(layout):
        _ours(paths.values())
        for kind, path in paths.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, texts[kind].encode(), 0o644)
    return list(paths.values())


def uninstall(layout: UnitLayout) -> list[str]:
    """Return the paths removed, with the links that `systemctl enable` made to them."""
    with _explaining(layout):
        found = _ours(layout.paths.values())
        found += [link for path in found for link in _links_to(path)]
        for path in found:
            os.unlink(path)
    return found


def _ours(paths: Iterable[str]) -> list[str]:
    """Those that exist. A symlink is a masked unit, or one that some other tool manages."""
    present = list(filter(os.path.lexists, paths))
    for path in present:
        heading = ""
        if os.path.isfile(path) and not os.path.islink(path):
            with open(path, errors="replace") as file:
                heading = file.readline(200)
        if not (ours := re.match(rf"{re.escape(MARK)}(\d+)", heading)):
            raise ServiceError(
                f"plugsup did not write {path}, so nothing was changed. Move it away"
            )
        if int(ours[1]) > FORMAT:
            raise ServiceError(f"{path} was written by a newer plugsup. Upgrade, or move it away")
    return present


def _links_to(path: str) -> Iterator[str]:
    folder, name = os.path.split(path)
    for target in ("default", "multi-user", "sockets"):
        link = f"{folder}/{target}.target.wants/{name}"
        with suppress(OSError):
            if os.path.basename(os.readlink(link)) == name:
                yield link


@contextmanager
def _explaining(layout: UnitLayout) -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        remedy = ". Run this as root" * (layout.system and isinstance(fault, PermissionError))
        raise ServiceError(f"{fault.filename or 'a unit'}: {fault.strerror}{remedy}") from None
