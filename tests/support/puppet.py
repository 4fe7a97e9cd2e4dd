#!/usr/bin/env python3
"""An MCP server that misbehaves to order. Its one argument is a JSON object:

before     Python to run before reading anything
era        "legacy" (the default), "modern" or "both"
version    the legacy version that it answers with
tools      its tool definitions, or their names
on         Python to run in place of a method, by the method's name
serial     true to serve calls one at a time

Every tool runs its `code` argument, if it has one, and answers with the variable `text`, or
with `result`, or not at all if that is set to None. All that it reads goes to PLUGIN_DATA/heard.
"""

import json
import os
import signal  # noqa: F401
import sys
import threading
import time  # noqa: F401

order = json.loads(sys.argv[1]) if sys.argv[1:] else {}
era = order.get("era", "legacy")
tools = [
    {"name": each, "inputSchema": {"type": "object"}} if isinstance(each, str) else each
    for each in order.get("tools", ["run"])
]
capabilities = order.get("capabilities", {"tools": {"listChanged": era != "legacy"}})
DATA = os.environ["PLUGIN_DATA"]
lock = threading.Lock()
answers = {}
listeners = []


def write(data):
    with lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def note(name, line):
    with open(f"{DATA}/{name}", "a") as file:
        print(line, file=file)


def run(code, request):
    params = request.get("params") or {}

    def progress(step, **more):
        token = params["_meta"]["progressToken"]
        send(method="notifications/progress", params=dict(more, progressToken=token, progress=step))

    names = {**globals(), "id": request.get("id"), "params": params, "progress": progress}
    names["text"] = params.get("name")
    try:
        exec(code, names)
        result = names.get("result", {"content": [{"type": "text", "text": str(names["text"])}]})
    except Exception as fault:
        result = {"content": [{"type": "text", "text": repr(fault)}], "isError": True}
    if result is not None:
        reply(request, result)


def reply(request, result):
    if is_modern(request) and isinstance(result, dict):
        result = {"resultType": "complete", **result}
    send(id=request["id"], result=result)


def is_modern(request):
    return "io.modelcontextprotocol/protocolVersion" in request.get("params", {}).get("_meta", {})


def serve(request):
    method = request["method"]
    if method in order.get("on", {}):
        run(order["on"][method], request)
    elif era == ("legacy" if is_modern(request) else "modern"):
        send(id=request["id"], error={"code": -32601, "message": "wrong era"})
    elif method == "server/discover":
        reply(request, {"supportedVersions": ["2026-07-28"], "capabilities": capabilities})
    elif method == "initialize":
        version = order.get("version", "2025-11-25")
        reply(request, {"protocolVersion": version, "capabilities": capabilities})
    elif method == "tools/list":
        reply(request, {"tools": tools})
    elif method == "subscriptions/listen":
        listeners.append(request["id"])
    elif method == "tools/call":
        arguments = (request["params"]["arguments"].get("code", ""), request)
        if order.get("serial"):
            run(*arguments)
        else:
            threading.Thread(target=run, args=arguments, daemon=True).start()
    else:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})


note("starts", "start")
starts = len(open(f"{DATA}/starts").readlines())  # noqa: SIM115
exec(order.get("before", ""))
for line in sys.stdin.buffer:
    message = json.loads(line)
    note("heard", line.decode().strip() if len(line) < 10_000 else "{}")
    if "method" not in message:
        answers[message["id"]] = message
    elif "id" in message:
        serve(message)
exec(order.get("after", ""))
