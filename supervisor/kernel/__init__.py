"""The restart policy, supervised children, the registry and the one way of a tool call.

It is handed loaded plugins and plain settings. It knows no front and reads no config file.
"""

from supervisor.kernel.calls import Ask, Call, Caller, Progress, Tool, ToolResult
from supervisor.kernel.child import ChildStatus
from supervisor.kernel.events import Event
from supervisor.kernel.kernel import Kernel
from supervisor.kernel.records import Member, Records
from supervisor.kernel.roster import Lineup
from supervisor.kernel.settings import Limits, PluginSettings, RestartPolicy

__all__ = [
    "Ask",
    "Call",
    "Caller",
    "ChildStatus",
    "Event",
    "Kernel",
    "Limits",
    "Lineup",
    "Member",
    "PluginSettings",
    "Progress",
    "Records",
    "RestartPolicy",
    "Tool",
    "ToolResult",
]
