"""From a declared command to a confined process, and its end. It knows no JSON-RPC.

`launcher` chooses a tier. `planner` makes a plan, with `containment`, `environment`, `folders`,
`grants`, `toolchain` and `view`. `spawn` starts the `shim` under `bubblewrap`, `landlock` and
`seccomp`, with `doors` to the network, and `process` stops it. `host` tells what can be enforced.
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
