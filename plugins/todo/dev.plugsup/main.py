"""Keeps the model's plan as the run's state, and puts it at the end of each request."""

import json
from contextlib import suppress

import plan
from plugsup import Extension, Refused

FORMAT = 1
EMPTY_PLAN = {"items": [], "earlier": 0, "logged": 0}
ITEM = {
    "type": "object",
    "properties": {
        "content": {"type": "string", "description": "One short line."},
        "status": {"type": "string", "enum": plan.STATUSES},
        "id": {"type": "string", "description": "Lets patch_plan name it."},
        "phase": {"type": "string"},
    },
    "required": ["content", "status"],
}
OPERATION = {
    "type": "object",
    "properties": {
        "action": {"type": "string", "enum": ["add", "replace", "remove"]},
        "id": {"type": "string"},
        "item": ITEM,
    },
    "required": ["action", "id"],
}

ext = Extension(
    options={
        "check_completion": {"type": "boolean", "default": False},
        "max_completion_nudges": {"type": "integer", "minimum": 0},
    }
)


@ext.begin_run
def begin(run):
    run.state = run.state or EMPTY_PLAN
    if not run.options["check_completion"]:
        del run.wants["stop_interceptor"]


@ext.tool(
    "Write your plan for a task of several steps, in place of the one before. "
    "Keep it up to date, with at most one item in_progress.",
    {"items": {"type": "array", "items": ITEM, "maxItems": plan.MAX_ITEMS}},
    bookkeeping=True,
)
def update_plan(run, items):
    run.state = plan.from_items(items)
    return confirmation(run)


@ext.tool(
    "Add, replace or remove items of your plan, by id. If one operation fails, none is applied.",
    {"operations": {"type": "array", "items": OPERATION, "minItems": 1, "maxItems": 128}},
    bookkeeping=True,
)
def patch_plan(run, operations):
    run.state = plan.apply_operations(run.state, operations)
    return confirmation(run)


def confirmation(run):
    """The result of a change. It shows the plan under the gateway, where nothing else can."""
    return plan.render(run.state) if run.info["front"] == "gateway" else "The plan is updated."


@ext.on("native_context_contributor")
def show_plan(run, view):
    return {"append": [plan.render(run.state)]} if run.state["items"] else None


@ext.on("stop_interceptor")
def check_completion(run, finish):
    unfinished = [item for item in run.state["items"] if item["status"] in plan.UNFINISHED]
    if not unfinished:
        return None
    note = f"unfinished items in the plan: {len(unfinished)}"
    if finish["attempt"] >= run.options.get("max_completion_nudges", float("inf")):
        return {"stop_reason": "todo_incomplete", "note": note}
    nudge = (
        "Your plan still has items that are pending or in progress. Do them, or mark each as "
        "completed, blocked or abandoned. Then give your full answer again."
    )
    return {"inject": [nudge], "note": note}


@ext.on("native_state_contributor")
def save_or_restore(run, event):
    """Save the plan with the length of the log, as "logged", or restore it.

    After a crash the log reaches further than the last checkpoint, so its later calls are replayed.
    """
    if event["phase"] == "save":
        # Only a changed plan lacks "logged". An unchanged one is saved as is, and adds no record.
        if "logged" not in run.state:
            logged = run.ask("log/read", limit=0)["total"]
            run.state = {**run.state, "logged": logged}
        return {"saved": {"format": FORMAT, "plan": run.state}}
    saved = event.get("saved") or {"format": FORMAT, "plan": EMPTY_PLAN}
    if saved["format"] != FORMAT:
        raise Refused("the saved plan is in another format. Update plugsup")
    run.state = replay(saved["plan"], read_log(run, saved["plan"]["logged"]))
    return None


def read_log(run, offset):
    while page := run.ask("log/read", offset=offset)["messages"]:
        yield from page
        offset += len(page)


def replay(current, log):
    """Return the plan after applying the successful calls in `log`."""
    calls = {}
    for message in log:
        if message["role"] == "assistant":
            calls = {call["id"]: call for call in message["calls"]}
        elif (call := calls.get(message["call_id"])) and not message["is_error"]:
            # The log has the arguments as the model wrote them, before any check.
            with suppress(Refused, ValueError, LookupError, TypeError, AttributeError):
                if call["tool"] == "update_plan":
                    current = plan.from_items(json.loads(call["arguments"])["items"])
                elif call["tool"] == "patch_plan":
                    operations = json.loads(call["arguments"])["operations"]
                    current = plan.apply_operations(current, operations)
    return current


ext.serve()
