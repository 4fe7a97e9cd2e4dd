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
Code may use json, os, signal, sys, threading and time without importing them.
"""

# It starts a thousand times in the tests, and json, signal and threading would double the cost.
import _json
import _thread
import os
import sys
import time  # noqa: F401


class _Plain:
    strict, object_hook, object_pairs_hook = True, None, None
    parse_int, parse_float, parse_constant = int, float, float


def _loads(text):
    return _json.make_scanner(_Plain)(text.strip(), 0)[0]


def _dumps(value):
    style = None, None, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True
    return "".join(_json.make_encoder(*style)(value, 0))


def _execute(code, names):
    names |= {name: __import__(name) for name in ("json", "signal", "threading") if name in code}
    exec(code, names)


order = _loads(sys.argv[1]) if sys.argv[1:] else {}
era = order.get("era", "legacy")
tools = [
    {"name": each, "inputSchema": {"type": "object"}} if isinstance(each, str) else each
    for each in order.get("tools", ["run"])
]
capabilities = order.get("capabilities", {"tools": {"listChanged": era != "legacy"}})
DATA = os.environ["PLUGIN_DATA"]
lock = _thread.allocate_lock()
answers = {}
listeners = []


def write(data):
    with lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    write(_dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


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
        _execute(code, names)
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
            _thread.start_new_thread(run, arguments)
    else:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})


note("starts", "start")
starts = len(open(f"{DATA}/starts").readlines())  # noqa: SIM115
_execute(order.get("before", ""), globals())
for line in sys.stdin.buffer:
    message = _loads(line.decode())
    note("heard", line.decode().strip() if len(line) < 10_000 else "{}")
    if "method" not in message:
        answers[message["id"]] = message
    elif "id" in message:
        serve(message)
_execute(order.get("after", ""), globals())
