"""JSON-RPC over pipes: framing, caps, back-pressure and one two-way peer.

It knows no MCP and no process. Parameters and results stay the bytes that arrived (`Raw`).
"""

from supervisor.ipc.backpressure import OVER_BUDGET, BufferBudget, Valve
from supervisor.ipc.framing import EDGE_BYTES
from supervisor.ipc.messages import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Error,
    Id,
    InvalidMessage,
    Notification,
    Request,
    is_object,
    parse,
)
from supervisor.ipc.peer import Deadline, NoReply, Peer, PeerHandler, PeerLimits
from supervisor.ipc.wire import Wire, read_some

__all__ = [
    "EDGE_BYTES",
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "METHOD_NOT_FOUND",
    "OVER_BUDGET",
    "BufferBudget",
    "Deadline",
    "Error",
    "Id",
    "InvalidMessage",
    "NoReply",
    "Notification",
    "Peer",
    "PeerHandler",
    "PeerLimits",
    "Request",
    "Valve",
    "Wire",
    "is_object",
    "parse",
    "read_some",
]
