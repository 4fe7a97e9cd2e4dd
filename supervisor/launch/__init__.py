"""From a declared command to a confined process, and its end. It knows no JSON-RPC.

`launcher` chooses a tier. `planner` makes a plan, with `containment`, `environment`, `folders`,
`grants`, `toolchain` and `view`. `spawn` starts the `shim` under `bubblewrap`, `landlock` and
`seccomp`, with `doors` to the network, and `process` stops it. `host` tells what can be enforced.
"""

from supervisor.launch.grants import GrantChecker, find_workspace
from supervisor.launch.launcher import Launcher
from supervisor.launch.linux.listeners import EgressSpec
from supervisor.launch.linux.report import TierReport, report_tiers
from supervisor.launch.process import ExitStatus, Process
from supervisor.launch.values import Job, LaunchRefusal, RefusedError, ResolvedServer
from supervisor.layout import BUNDLED_FOLDER, KIT_FOLDER, HostPaths, is_bundled

__all__ = [
    "BUNDLED_FOLDER",
    "KIT_FOLDER",
    "EgressSpec",
    "ExitStatus",
    "GrantChecker",
    "HostPaths",
    "Job",
    "LaunchRefusal",
    "Launcher",
    "Process",
    "RefusedError",
    "ResolvedServer",
    "TierReport",
    "find_workspace",
    "is_bundled",
    "report_tiers",
]
