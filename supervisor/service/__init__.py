"""The files that have systemd run the daemon. It writes them, and never runs systemctl."""

from supervisor.service.files import install, uninstall
from supervisor.service.hardening import can_unshare
from supervisor.service.layout import GROUP, Layout
from supervisor.service.syntax import ServiceError
from supervisor.service.units import Order, recorded, render

__all__ = [
    "GROUP",
    "Layout",
    "Order",
    "ServiceError",
    "can_unshare",
    "install",
    "recorded",
    "render",
    "uninstall",
]
