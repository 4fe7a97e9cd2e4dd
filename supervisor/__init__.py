"""plugsup: run untrusted Agent Plugins in sandboxed, supervised processes.

    bundle    a plugin folder -> frozen values and diagnostics
    ipc       JSON-RPC over pipes
    egress    host rules and the proxy
    quota     memory, processes, CPU, files and disk
    launch    containment, environment, grants, sandbox, spawn, stop
    remote    servers over HTTP
    kernel    restart policy, children, registry, dispatch, policy, masking
    store     the config, secrets, pins and the audit log
    embed     all of the above, behind `open_kernel`
    gateway   the kernel as one MCP server; `web` puts it on HTTP
    daemon    one kernel for many agents; `bridge`, `service` and `telemetry` go with it
    cli       the `plugsup` command

Only the names in `__all__` are public. They are imported on first use: the kernel needs Linux,
the loader does not, and `plugsup connect` needs neither.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from supervisor.bundle import (
        Diagnostic,
        DiskFileSystem,
        FileSystem,
        MemoryFileSystem,
        Plugin,
        Rejection,
        load_agent_plugin,
    )
    from supervisor.embed import (
        Caller,
        ChildStatus,
        ConfigError,
        Event,
        Kernel,
        Progress,
        Tool,
        ToolResult,
        open_kernel,
    )

__all__ = [
    "Caller",
    "ChildStatus",
    "ConfigError",
    "Diagnostic",
    "DiskFileSystem",
    "Event",
    "FileSystem",
    "Kernel",
    "MemoryFileSystem",
    "Plugin",
    "Progress",
    "Rejection",
    "Tool",
    "ToolResult",
    "load_agent_plugin",
    "open_kernel",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        loader = importlib.import_module("supervisor.bundle")
        home = loader if name in loader.__all__ else importlib.import_module("supervisor.embed")
        return getattr(home, name)
