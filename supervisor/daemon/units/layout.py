"""The paths of the unit files, and the account and group of the system service."""

import os

from msgspec import Struct

from supervisor.store.locations import unit_folders

USER = "plugsup"
# Not the account's own group: its members may connect, and no more.
GROUP = "plugsup-clients"


class UnitLayout(Struct, frozen=True):
    """Where the files of the system service, or of a user's, go.

    `root` is put before every path, to stage a package or an image.
    """

    system: bool
    root: str = "/"

    @property
    def paths(self) -> dict[str, str]:
        """Each file's path by its kind, such as "service" or "socket"."""
        user, system = unit_folders()
        units = system if self.system else user
        paths = {kind: f"{units}/plugsup.{kind}" for kind in ("service", "socket")}
        if self.system:
            paths |= {kind: f"/etc/{kind}.d/plugsup.conf" for kind in ("sysusers", "tmpfiles")}
        return {kind: os.path.join(self.root, path.lstrip("/")) for kind, path in paths.items()}
