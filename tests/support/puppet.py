#!/usr/bin/env python3
"""A fake MCP server that behaves, or misbehaves, as a test says.

Its one argument is a JSON object, with any of:

    before, after   Python to run before reading anything, and after stdin is closed
    era             "legacy" (the default), "modern" or "both"
    version         the legacy version that it answers with
    capabilities    the capabilities that it declares
    tools           its tool definitions, or their names
    on              Python to run in place of a method, by the method's name
    serial          true to serve calls one at a time

Every tool runs its `code` argument, if it has one. It answers with the variable `text`, or with
`result`, or not at all if `result` is set to None. Code may use this module's names, and json,
signal and threading without importing them.

Each message that it receives is appended to PLUGIN_DATA/heard, and each start to
PLUGIN_DATA/starts.
"""

# It starts a thousand times in the tests, and json, signal and threading would double the cost.
import _json
import _thread
import os
import sys
import time  # noqa: F401


class _DecoderOptions:
    strict, object_hook, object_pairs_hook = True, None, None
    parse_int, parse_float, parse_constant = int, float, float


def _loads(text):
    return _json.make_scanner(_DecoderOptions)(text.strip(), 0)[0]


def _dumps(value):
    style = None, None, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True
    return "".join(_json.make_encoder(*style)(value, 0))


def _execute(code, names):
    names |= {name: __import__(name) for name in ("json", "signal", "threading") if name in code}
    exec(code, names)


behaviour = _loads(sys.argv[1]) if sys.argv[1:] else {}
era = behaviour.get("era", "legacy")
tools = [
    {"name": tool, "inputSchema": {"type": "object"}} if isinstance(tool, str) else tool
    for tool in behaviour.get("tools", ["run"])
]
capabilities = behaviour.get("capabilities", {"tools": {"listChanged": era != "legacy"}})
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
    except Exception as error:
        result = {"content": [{"type": "text", "text": repr(error)}], "isError": True}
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
    if method in behaviour.get("on", {}):
        run(behaviour["on"][method], request)
    elif era == ("legacy" if is_modern(request) else "modern"):
        send(id=request["id"], error={"code": -32601, "message": "wrong era"})
    elif method == "server/discover":
        reply(request, {"supportedVersions": ["2026-07-28"], "capabilities": capabilities})
    elif method == "initialize":
        version = behaviour.get("version", "2025-11-25")
        reply(request, {"protocolVersion": version, "capabilities": capabilities})
    elif method == "tools/list":
        reply(request, {"tools": tools})
    elif method == "subscriptions/listen":
        listeners.append(request["id"])
    elif method == "tools/call":
        arguments = (request["params"]["arguments"].get("code", ""), request)
        if behaviour.get("serial"):
            run(*arguments)
        else:
            _thread.start_new_thread(run, arguments)
    else:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})


note("starts", "start")
starts = len(open(f"{DATA}/starts").readlines())  # noqa: SIM115
_execute(behaviour.get("before", ""), globals())
for line in sys.stdin.buffer:
    message = _loads(line.decode())
    note("heard", line.decode().strip() if len(line) < 10_000 else "{}")
    if "method" not in message:
        answers[message["id"]] = message
    elif "id" in message:
        serve(message)
_execute(behaviour.get("after", ""), globals())
