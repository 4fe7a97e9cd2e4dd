"""JSON-RPC over pipes, with a bound on every buffer.

    peer           one end of a conversation: sends requests, and matches their replies
    workers        the tasks that serve the other end's requests
    messages       JSON-RPC messages, to and from lines
    framing        cuts a byte stream into lines
    wire           reads and writes a pair of file descriptors
    backpressure   the budget and the valve that bound the buffers

It knows nothing of MCP or of processes.
Parameters and results stay the bytes that arrived (`Raw`).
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
    as_sent_id,
    is_object,
    members_of,
    parse,
    to_raw,
)
from supervisor.ipc.peer import Deadline, NoReply, Peer, PeerLimits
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
    "PeerLimits",
    "Request",
    "Valve",
    "Wire",
    "as_sent_id",
    "is_object",
    "members_of",
    "parse",
    "read_some",
    "to_raw",
]
