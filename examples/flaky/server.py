#!/usr/bin/env python3
"""An MCP server whose one tool always kills it."""

import json
import sys

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "flaky", "version": "1"},
    },
    "tools/list": {
        "tools": [{"name": "work", "description": "Crash.", "inputSchema": {"type": "object"}}]
    },
}

for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "tools/call":
        sys.exit("out of luck")
    if "id" in request:
        result = RESULTS.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
