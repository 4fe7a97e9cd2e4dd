"""Everything that a user can tune, with its default. Times are in seconds."""

from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from supervisor.bundle.limits import MIB
from supervisor.kernel.policy import ToolRules
from supervisor.launch import Terms

IDLE_TIMEOUT = 600

Scope: TypeAlias = Literal["shared", "workspace", "session"]
Menu: TypeAlias = Literal["all", "search"]


@frozen
class GatewaySettings:
    # "search" offers only a way to find, describe and call the tools.
    tools: Menu = "all"


@frozen
class RestartPolicy:
    max_crashes: int = 5
    window: float = 60
    max_failed_starts: int = 5
    first_backoff: float = 0.1
    max_backoff: float = 30
    cool_down: float = 300


@frozen
class Limits:
    message_bytes: int = 32 * MIB
    nesting: int = 200
    file_bytes: int = MIB
    skills: int = 2000
    tools: int = 2000
    tool_list_bytes: int = 8 * MIB
    calls_in_flight: int = 1024
    backlog_bytes: int = 8 * MIB
    buffered_bytes: int = 256 * MIB
    blob_bytes: int = 512 * MIB
    audit_bytes: int = 16 * MIB
    audit_files: int = 5


@frozen
class PluginSettings(Terms):
    path: str | None = None
    prefix: str | None = None
    secrets: tuple[str, ...] = ()
    # By the name of a remote server.
    headers: dict[str, dict[str, str]] = field(factory=dict)
    tools: ToolRules = field(factory=ToolRules)
    # Unset: for remote servers, which can change at any moment, and not for a folder of yours.
    pin: bool | None = None
    # Who shares one child. A grant of the workspace, or asking for roots, narrows "shared".
    scope: Scope = "shared"
    # Whether it may have the client's model answer a prompt of its own.
    sampling: bool = False
    # Whether it runs in a writable copy of its folder.
    private_copy: bool = False
    # For its extensions: what they may do, whether they are gates, and their place in the order.
    powers: tuple[str, ...] = ()
    gate: bool = False
    priority: int = 0
    options: dict[str, Any] = field(factory=dict)
    # Past this, a server's schemas are left out of the tool list until they are asked for.
    token_budget: int = 20_000
    # Unset: IDLE_TIMEOUT in the daemon, and never elsewhere.
    idle_timeout: float | None = None
    start_timeout: float = 120
    call_timeout: float = 60
    # The ceiling up to which progress extends a call.
    max_call_time: float = 3600
    hook_timeout: float = 10
    probe_timeout: float = 5
    stop_timeout: float = 1
