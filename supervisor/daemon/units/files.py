"""Write and remove the unit files, and never touch one that plugsup did not write."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from supervisor.daemon.units.layout import UnitLayout
from supervisor.daemon.units.syntax import ServiceError
from supervisor.daemon.units.templates import FORMAT, MARK
from supervisor.durable import write_atomically


def install(layout: UnitLayout, texts: Mapping[str, str]) -> list[str]:
    """Write the texts that `render` made, and return their paths."""
    paths = layout.paths
    with _as_service_error(layout):
        _check_ours(paths.values())
        for kind, path in paths.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, texts[kind].encode(), 0o644)
    return list(paths.values())


def uninstall(layout: UnitLayout) -> list[str]:
    """Remove the files and the links that `systemctl enable` made, and return their paths."""
    with _as_service_error(layout):
        paths = _check_ours(layout.paths.values())
        paths += [link for path in paths for link in _links_to(path)]
        for path in paths:
            os.unlink(path)
    return paths


def _check_ours(paths: Iterable[str]) -> list[str]:
    """Return the paths that exist. Raise ServiceError if any is not ours to change.

    A symlink never is: it is a masked unit, or one that some other tool manages.
    """
    present = list(filter(os.path.lexists, paths))
    for path in present:
        heading = ""
        if os.path.isfile(path) and not os.path.islink(path):
            with open(path, errors="replace") as file:
                heading = file.readline(200)
        if not (mark := re.match(rf"{re.escape(MARK)}(?P<format>\d+)", heading)):
            message = f"plugsup did not write {path}, so nothing was changed. Move it away"
            raise ServiceError(message)
        if int(mark["format"]) > FORMAT:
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
def _as_service_error(layout: UnitLayout) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        needs_root = layout.system and isinstance(error, PermissionError)
        remedy = ". Run this as root" if needs_root else ""
        raise ServiceError(f"{error.filename or 'a unit'}: {error.strerror}{remedy}") from None
