"""From a declared command to a confined process, and its end.

Containment, environment, folders, toolchains, both sandbox tiers, spawn and stop.
It knows no JSON-RPC.
"""

from supervisor.launch.folders import Places
from supervisor.launch.host import Finding, examine_host
from supervisor.launch.launcher import Launcher
from supervisor.launch.process import Exit, Process
from supervisor.launch.values import Refusal, Sandbox, Tier

__all__ = [
    "Exit",
    "Finding",
    "Launcher",
    "Places",
    "Process",
    "Refusal",
    "Sandbox",
    "Tier",
    "examine_host",
]
