"""A minimal MCP server, on the standard library alone."""

import json
import sys

# All do the same. The last two are there for a policy to rule on.
TOOLS = "echo", "send_echo", "delete_echo"
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "echo", "version": "1"},
    },
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]},
    "ping": {},
}

for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] == "tools/call":
        arguments = request["params"]["arguments"]
        text = arguments["text"] * arguments["times"]
        reply = {"result": {"content": [{"type": "text", "text": text}]}}
    elif request["method"] in RESULTS:
        reply = {"result": RESULTS[request["method"]]}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    sys.stdout.buffer.write(
        json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode() + b"\n"
    )
    sys.stdout.buffer.flush()
