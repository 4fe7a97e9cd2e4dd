"""From a declared command to a confined process, and its end.

Containment, environment, folders, grants, toolchains, both sandbox tiers, spawn and stop.
It knows no JSON-RPC.
"""

from supervisor.launch.doors import Egress
from supervisor.launch.folders import BUNDLED, KIT, Places, is_bundled
from supervisor.launch.grants import Fence, find_workspace
from supervisor.launch.host import Finding, examine_host
from supervisor.launch.launcher import Launcher
from supervisor.launch.process import Exit, Process
from supervisor.launch.values import (
    WORKSPACE,
    Job,
    Network,
    Outfit,
    Refusal,
    RefusedError,
    Sandbox,
    Terms,
    Tier,
)

__all__ = [
    "BUNDLED",
    "KIT",
    "WORKSPACE",
    "Egress",
    "Exit",
    "Fence",
    "Finding",
    "Job",
    "Launcher",
    "Network",
    "Outfit",
    "Places",
    "Process",
    "Refusal",
    "RefusedError",
    "Sandbox",
    "Terms",
    "Tier",
    "examine_host",
    "find_workspace",
    "is_bundled",
]
