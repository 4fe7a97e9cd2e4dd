"""A minimal MCP server. With a file as its argument, it also logs each call's effect there."""

import json
import os
import signal
import sys
import time

# All do the same. The last two are there for a policy to rule on.
TOOLS = "echo", "send_echo", "delete_echo"
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "echo", "version": "1"},
    },
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]},
}

effects = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND) if sys.argv[1:] else None
if effects and os.fork() == 0:
    # A grandchild that ignores its parent's end, for the soak to look for. It stops by itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(int(os.environ["LINGER"]))
    os._exit(0)

for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] == "tools/call":
        text = request["params"]["arguments"]["text"]
        if effects:
            os.write(effects, text.encode() + b"\n")
            time.sleep(0.002)  # So that many kills fall between an effect and its reply.
        reply = {"result": {"content": [{"type": "text", "text": text}]}}
    elif request["method"] in RESULTS:
        reply = {"result": RESULTS[request["method"]]}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    sys.stdout.buffer.write(
        json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode() + b"\n"
    )
    sys.stdout.buffer.flush()
