"""The systemd units that run the daemon. This package writes files, and never runs systemctl."""

from supervisor.daemon.units.files import install, uninstall
from supervisor.daemon.units.hardening import can_unshare
from supervisor.daemon.units.layout import GROUP, UnitLayout
from supervisor.daemon.units.syntax import ServiceError
from supervisor.daemon.units.templates import UnitOptions, render, unit_environment

__all__ = [
    "GROUP",
    "ServiceError",
    "UnitLayout",
    "UnitOptions",
    "can_unshare",
    "install",
    "render",
    "uninstall",
    "unit_environment",
]
