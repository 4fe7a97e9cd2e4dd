"""Where the files go, and who the system service is."""

import os

from attrs import frozen

from supervisor.store.locations import unit_folders

USER = "plugsup"
# Not the account's own group: its members may connect, and no more.
GROUP = "plugsup-clients"


@frozen
class UnitLayout:
    system: bool
    # Put before every path, to stage a package or an image.
    root: str = "/"

    @property
    def paths(self) -> dict[str, str]:
        """By the kind of file."""
        user, system = unit_folders()
        units = system if self.system else user
        paths = {kind: f"{units}/plugsup.{kind}" for kind in ("service", "socket")}
        if self.system:
            paths |= {kind: f"/etc/{kind}.d/plugsup.conf" for kind in ("sysusers", "tmpfiles")}
        return {kind: os.path.join(self.root, path.lstrip("/")) for kind, path in paths.items()}
