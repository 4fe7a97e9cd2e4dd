"""JSON-RPC over pipes: framing, caps, back-pressure and one two-way peer.

It knows no MCP and no process. Parameters and results stay the bytes that arrived (`Raw`).
"""

from supervisor.ipc.framing import EDGE
from supervisor.ipc.messages import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Error,
    Id,
    Notification,
    Request,
    Unreadable,
    is_object,
    parse,
)
from supervisor.ipc.peer import Caps, Deadline, Handler, Lost, Peer
from supervisor.ipc.pressure import OVER_BUDGET, Budget, Valve
from supervisor.ipc.wire import Wire, read_some

__all__ = [
    "EDGE",
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "METHOD_NOT_FOUND",
    "OVER_BUDGET",
    "Budget",
    "Caps",
    "Deadline",
    "Error",
    "Handler",
    "Id",
    "Lost",
    "Notification",
    "Peer",
    "Request",
    "Unreadable",
    "Valve",
    "Wire",
    "is_object",
    "parse",
    "read_some",
]
