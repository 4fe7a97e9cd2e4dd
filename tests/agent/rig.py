"""Plugins in the test's own process, and an account of what a consistent log is."""

import json
import shutil
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import msgspec

from supervisor import open_kernel
from supervisor.agent import Agent, ScriptedModel
from supervisor.kernel.runs.registry import HostTool
from tests.support.workbench import SUPPORT


def as_async(function):
    """As a coroutine function. Any other value is its answer."""

    async def run(*arguments):
        found = function(*arguments) if callable(function) else function
        return await found if hasattr(found, "__await__") else found

    return run


def tool(name, run="ok", schema=None, **flags):
    return HostTool(name, "", as_async(run), schema or {"type": "object"}, **flags)


def plugin(name="host", tools=(), hooks=None, seams=None, begin=None, **points):
    def register(registry):
        for each in tools:
            registry.add_tool(each)
        for point, hook in (hooks or {}).items():
            registry.add_hook(point, as_async(hook))
        for seam, provider in (seams or {}).items():
            registry.claim(seam, provider)
        if points or begin:
            registry.add_extension(SimpleNamespace(begin_run=begin_run))

    async def begin_run(run):
        await as_async(begin)(run)
        return SimpleNamespace(**{point: as_async(each) for point, each in points.items()})

    return SimpleNamespace(name=name, register=register)


@asynccontextmanager
async def hosting(*plugins, **options):
    async with open_kernel(**options) as kernel:
        for each in plugins:
            kernel.load(each)
        yield kernel


async def play(kernel, steps, prompt="Go.", *, window=200_000, **options):
    """The result, and the model's requests."""
    names = "resume", "commands", "control_only", "accept_unknown"
    order = {name: options.pop(name) for name in names if name in options}
    model = ScriptedModel(steps, window=window)
    return await Agent(kernel, model, **options).run(prompt, **order), model.requests


def tool_results(result):
    return [message.text for message in result.messages if message.role == "tool"]


def scripted_extension(bench, wants=(), on=None, **settings):
    """The config's entry for the plugin x, whose tool x__do runs its `code`."""
    root = bench.plugin("x", servers={})
    program = {"command": "python3", "args": ["-S", "${PLUGIN_ROOT}/puppet_extension.py"]}
    manifest = json.loads((root / "plugin.json").read_text())
    manifest["extensions"] = {"dev.plugsup": {"extensions": {"s": program}}}
    (root / "plugin.json").write_text(json.dumps(manifest))
    shutil.copy(SUPPORT / "puppet_extension.py", root)
    begin = {"wants": {point: {} for point in wants}}
    return {"options": {"begin": begin, "on": on or {}, "tools": ["do"]}, **settings}


def log_path(bench, id):
    return Path(bench.state, "runs", id, "log.jsonl")


def records(path, *kinds):
    found = map(json.loads, path.read_bytes().splitlines())
    return [each for each in found if not kinds or each["record"] in kinds]


def check_log(path):
    """Check a log from its JSON alone, and return its history and the requests that it records.

    It is consistent if it has one header, and ends with the end of a run; every call has an id of
    its own and exactly one result, before the model is next asked; no effect starts twice, unless
    a child has its work, and each that starts ends; a call whose trace says that it ran has
    started, and no other has; and no summary parts a result from its call.
    """
    log = records(path)
    assert [at for at, each in enumerate(log) if each["record"] == "header"] == [0]
    assert log[-1]["record"] == "end"
    history, requests, calls, after = [], [], {}, []
    ids, starts, running, forked = [], Counter(), set(), set()
    system, tools, summary = "", [], None
    for each in log:
        match each["record"]:
            case "system":
                system = each["text"]
            case "tools":
                tools = each["tools"]
            case "said":
                (after if calls else history).append(each["message"])
                for call in each["message"]["calls"]:
                    assert call["id"] not in ids
                    ids.append(call["id"])
                    calls[call["id"]] = None
            case "forked":
                forked.add(each["invocation"])
            case "start":
                assert each["invocation"] in forked or not starts[each["invocation"]]
                starts[each["invocation"]] += 1
                running.add(each["invocation"])
            case "done":
                running.remove(each["invocation"])
            case "answered":
                id = each["message"]["call_id"]
                assert calls[id] is None
                calls[id], invocation = each, str(ids.index(id) + 1)
                assert invocation not in running
                if (trace := each.get("trace")) and trace["tool"] != "describe_tool":
                    assert trace["allowed"] == bool(starts[invocation])
                if all(calls.values()):
                    history += [answer["message"] for answer in calls.values()]
                    history += [m for a in calls.values() for m in a.get("contexts", [])] + after
                    calls, after = {}, []
            case "summary":
                summary = each
                assert all(m["role"] != "tool" for m in history[each["upto"] :][:1])
            case "request":
                assert not calls
                view = [summary["message"], *history[summary["upto"] :]] if summary else history
                view = view[: each.get("kept")] + each.get("then", [])
                requests.append((system, tools, view, each.get("may_call", True)))
            case "aside":
                requests.append((each["system"], [], each["messages"], True))
    assert not calls
    assert not running
    return history, requests


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def as_logged(requests):
    return [(r.system, as_json(r.tools), as_json(r.messages), r.may_call) for r in requests]


def assert_consistent(bench, result, requests):
    """And the log alone gives the history, and everything that the model was sent."""
    assert check_log(log_path(bench, result.id)) == (as_json(result.messages), as_logged(requests))
