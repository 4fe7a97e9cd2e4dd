"""A fake extension that behaves as its `options` say. It uses no kit, so it can break any rule.

    begin   its answer to begin_run
    tools   the names of its tools, each of which runs its `code` argument
    on      Python to run for a method, by the method's name

That code may use `params`, `state`, `host(service, **params)` and `hand_over(state)`. It answers a
method with the variable `answer`, and a tool call with `text`.

Each message that it receives is appended to PLUGIN_DATA/heard.
"""

import itertools
import json
import os
import queue
import sys
import threading
import time  # noqa: F401

lock, ids, replies, states, behaviour = threading.Lock(), itertools.count(), {}, {}, {}


def send(**message):
    with lock:
        os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def serve(request):
    method, params = request["method"], request["params"]
    run = params.get("run")

    def host(service, **arguments):
        replies[id := next(ids)] = queue.SimpleQueue()
        send(id=id, method=service, params={"run": run, **arguments})
        reply = replies[id].get()
        return reply["error"]["message"] if "error" in reply else reply["result"]

    def hand_over(state):
        states[run] = state
        send(method="state", params={"run": run, "state": state})

    if method == "initialize":
        behaviour.update(params["options"])
    if method == "begin_run":
        states[run] = params["state"]
    tools = [
        {"name": name, "inputSchema": {"type": "object"}} for name in behaviour.get("tools", [])
    ]
    answers = {"initialize": {"protocol": 1}, "tools/list": {"tools": tools}}
    names = {**globals(), "params": params, "host": host, "hand_over": hand_over, "text": ""}
    names |= {"state": states.get(run), "id": request.get("id")}
    names["answer"] = behaviour.get("begin") if method == "begin_run" else answers.get(method)
    if method == "tools/call":
        exec(params["arguments"].get("code", ""), names)
        names["answer"] = {"content": [{"type": "text", "text": json.dumps(names["text"])}]}
    exec(behaviour.get("on", {}).get(method, ""), names)
    if "id" in request:
        send(id=request["id"], result=names["answer"])


for line in sys.stdin:
    with open(os.environ["PLUGIN_DATA"] + "/heard", "a") as heard:
        heard.write(line)
    if "method" in (message := json.loads(line)):
        threading.Thread(target=serve, args=[message], daemon=True).start()
    else:
        replies[message["id"]].put(message)
