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

from supervisor.kernel.kernel import Kernel
from supervisor.kernel.model.calls import Ask, Call, Caller, Progress, Tool, ToolResult
from supervisor.kernel.model.events import Event
from supervisor.kernel.model.storage import ConfiguredPlugin, Storage
from supervisor.kernel.reconciler import DesiredState
from supervisor.kernel.servers.child import ChildStatus

__all__ = [
    "Ask",
    "Call",
    "Caller",
    "ChildStatus",
    "ConfiguredPlugin",
    "DesiredState",
    "Event",
    "Kernel",
    "Progress",
    "Storage",
    "Tool",
    "ToolResult",
]
