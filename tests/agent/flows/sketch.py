"""Shorthands that build flow definitions, and a fake runtime that walks them with no kernel."""

import json

import msgspec
import trio

from supervisor.agent.flows.context import NodeContext, ProposedCall
from supervisor.agent.flows.store import VERSION, ActionResult, FlowProgress, FlowRun
from supervisor.agent.flows.walk import FlowWalker
from supervisor.bundle.flows import KnownReferences, shape_issue, validate_flow
from supervisor.bundle.limits import WorkBudget
from tests.support.workbench import write

END = {"end": "done"}
COLOURS = {"field": "colour", "kind": "enum_check", "values": ["red", "blue"]}


def go(target, **data):
    """A `goto` transition."""
    return {"goto": target, **({"data": data} if data else {})}


def flow(*nodes, name="f", **more):
    """A flow that starts at its first node."""
    return {"name": name, "description": "", "start": nodes[0]["id"], "nodes": [*nodes], **more}


def say(id, template, next=END, **more):
    """A reply node."""
    return {"kind": "reply", "id": id, "response": {"template": template}, "next": next, **more}


def act(id, next=END, tool="run", **more):
    """An action node."""
    return {"kind": "action", "id": id, "tool": tool, "next": next, **more}


def gather(id, *fields, next=END, **more):
    """A collect node."""
    schema = {"type": "object", "properties": {name: {} for name in fields}}
    return {"kind": "collect", "id": id, "schema": schema, "next": next, **more}


def confirm(id, yes, no):
    """A decide node with a confirm gate."""
    return {"kind": "decide", "id": id, "confirmGate": {"onConfirm": yes, "onDecline": no}}


def install(root, *flows):
    """Write the flows into the plugin at `root`, and return `root`."""
    for each in flows:
        write(root / "flows" / f"{each['name']}.flow.json", json.dumps(each))
    return root


class Killed(BaseException):
    """Stands for a SIGKILL, at the save whose number is `FakeRuntime.fatal_save`."""


class FakeRuntime:
    """A `FlowRuntime` for one run. Calling it advances the run, and returns the `FlowTurn`.

    Each turn begins from the stored bytes, as a real one does. Tool calls are kept in `calls`, and
    get the next of `effects` as their result.
    """

    def __init__(self, definition, effects=(), model=None, input=None):
        assert not shape_issue(definition)
        assert not validate_flow(definition, KnownReferences(), WorkBudget(10**7))
        self.definition, self.effects, self.model = definition, list(effects), model
        self.calls, self.saves, self.fatal_save = [], 0, None
        progress = FlowProgress(definition["start"], input or {}, dict(input or {}))
        self.stored = msgspec.json.encode(
            FlowRun(VERSION, "id", "f", "p", "/p", "", None, progress)
        )

    def __call__(self, message=None, approve=None, **context):
        run = msgspec.json.decode(self.stored, type=FlowRun)
        return FlowWalker(self.definition, NodeContext(run, self, context)).advance(
            message, approve
        )

    def complete(self, request):
        return trio.run(self.model.complete, request, lambda text: None).message

    def propose(self, tool, arguments):
        return ProposedCall(tool, arguments, f"{tool} {arguments}?", False)

    def call(self, proposal, is_approved):
        self.calls.append(proposal.arguments)
        return self.effects.pop(0) if self.effects else ActionResult("ok", {"n": len(self.calls)})

    def say(self, text):
        pass

    def save(self, run):
        self.saves += 1
        if self.saves == self.fatal_save:
            raise Killed
        self.stored = msgspec.json.encode(run)
