"""Start a plugin's command in a sandbox, and stop it. This package knows no JSON-RPC.

`Launcher` has two entry points: `launch` starts a server, and `run` runs a command to its end.
Both take the same steps, afresh for every process, since the disk may have changed:

1. Choose a tier (tiers.py). Each tier is a `Backend` (backend.py), and is used only once a trial
   launch has shown that it works. All other code asks for a backend's `Features`, never its name.
2. Plan (planner.py), in a worker thread. The planner checks the grants (grants.py), works out what
   the command must see (view_builder.py), and makes the child's folders (folders.py). It
   opens each path as it checks it (containment.py), and puts the descriptors in a `LaunchSpec`. The
   sandbox is built from those, so replacing a path after its check gains nothing.
3. Admit. The `Limiter` of quota/ refuses a plugin that is over its disk cap, or sets up its limits.
4. Start (linux/backends.py, linux/spawn.py). The backend starts our own small program, the shim,
   under bubblewrap or alone. It does so from the event loop's thread, because bubblewrap's
   --die-with-parent follows the thread, and trio's worker threads expire.
5. Confine and exec (linux/shim.py). The shim reports its pid, and sends the sockets on which the
   egress proxy is to listen inside its network namespace. Once the limits are in force, it receives
   the command and its environment, secrets included, confines itself and execs. If plugsup died
   meanwhile, it receives nothing and exits.
6. Answer (linux/notifications.py). Where Linux can't enforce a rule, the calls that it concerns
   wait for plugsup to make them. A `unix` grant (sockets.py) works so, by linux/connector.py.

The result is a `Process` (process.py), which its owner monitors and closes. A step that cannot be
done safely raises `RefusedError`, which the launcher returns as a `LaunchFailure`. A child is never
less confined than was asked.
"""

from supervisor.launch.audit import LaunchAudit
from supervisor.launch.grants import GrantChecker, find_workspace
from supervisor.launch.launcher import Launcher, PluginJob, report_tiers
from supervisor.launch.process import ExitStatus, JobResult, Process
from supervisor.launch.sockets import SocketChecker
from supervisor.launch.values import Job, LaunchFailure, RefusedError, ResolvedServer

__all__ = [
    "ExitStatus",
    "GrantChecker",
    "Job",
    "JobResult",
    "LaunchAudit",
    "LaunchFailure",
    "Launcher",
    "PluginJob",
    "Process",
    "RefusedError",
    "ResolvedServer",
    "SocketChecker",
    "find_workspace",
    "report_tiers",
]
