"""The restart policy, supervised children, the registry and the one way of a tool call.

    kernel        the face; `roster` has its plugins, and `surroundings` what its children share
    family        one declared server, with a `child` for each scope, which follows `restart`
    life          one process, started by `provision`, or reached over HTTP by `reaching`
    conversation  MCP with that process, from the `handshake` on; `liaison` finds its client
    listing       a server's lists, fetched by `paging` and vetted by `catalogue`
    registry      who provides what, kept in step by `offers`; `library` has all but the tools
    dispatch      the way of a call, through `approval` and `delivery`; `arrivals` waits for a tool
    secrets       their placeholders, and by `masking` their values
    extensions    runs, and who takes part in them

It is handed loaded plugins, plain `settings` and `records`. It knows no front and reads no config
file.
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
