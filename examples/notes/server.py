"""A small MCP server with no dependency. `read_file` and `crash` try the sandbox and restarts."""

import json
import os
import signal
import sys
from pathlib import Path

NOTES = Path(sys.argv[1])


def add(text):
    """Add a note, and return them all."""
    with NOTES.open("a", encoding="utf-8") as file:
        print(text, file=file)
    return NOTES.read_text(encoding="utf-8")


def read_file(path):
    """Read any file that this server can."""
    return Path(path).read_text(encoding="utf-8")


def crash():
    """Die in the middle of the call."""
    print("about to crash", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


TOOLS = {"add": (add, ["text"]), "read_file": (read_file, ["path"]), "crash": (crash, [])}


def define(name):
    tool, required = TOOLS[name]
    properties = {argument: {"type": "string"} for argument in required}
    schema = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": tool.__doc__, "inputSchema": schema}


def call(name, arguments):
    tool, _ = TOOLS[name]
    try:
        return {"content": [{"type": "text", "text": tool(**arguments)}]}
    except (OSError, TypeError, ValueError) as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}


def answer(method, params):
    if method == "initialize":
        info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        return {"result": {"protocolVersion": "2025-11-25", **info}}
    if method == "tools/list":
        return {"result": {"tools": [define(name) for name in TOOLS]}}
    if method == "tools/call":
        return {"result": call(params["name"], params.get("arguments", {}))}
    return {"error": {"code": -32601, "message": "Method not found"}}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        reply = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
