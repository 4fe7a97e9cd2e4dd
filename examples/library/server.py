"""An MCP server with one tool, for flows/book-room.flow.json to call."""

import json
import sys
from pathlib import Path

BOOKINGS = Path(sys.argv[1])
FIELDS = {"room": {"type": "string"}, "hour": {"type": "number"}}
BOOK = {
    "name": "book",
    "description": "Book a room for an hour.",
    "inputSchema": {"type": "object", "properties": FIELDS, "required": list(FIELDS)},
}


def book(room, hour):
    slot = f"{room} at {hour}"
    taken = BOOKINGS.read_text().splitlines() if BOOKINGS.exists() else []
    if slot in taken:
        return {"content": [{"type": "text", "text": f"The {slot} is taken."}], "isError": True}
    BOOKINGS.write_text("\n".join([*taken, slot]))
    booking = {"number": len(taken) + 1}
    return {"content": [{"type": "text", "text": json.dumps(booking)}]}


def answer(method, params):
    if method == "initialize":
        info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "desk", "version": "1"}}
        return {"result": {"protocolVersion": "2025-11-25", **info}}
    if method == "tools/list":
        return {"result": {"tools": [BOOK]}}
    if method == "tools/call":
        return {"result": book(**params["arguments"])}
    return {"error": {"code": -32601, "message": "Method not found"}}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        reply = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
