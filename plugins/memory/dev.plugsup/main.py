"""Keeps lessons from one run to the next: tools to store and find them, and recall at the start."""

import json
import os
from contextlib import contextmanager

import consolidation
import store
from plugsup import Extension, Refused

FORMAT = 1
PATH = os.path.join(os.environ["PLUGIN_DATA"], "memory.sqlite3")
ANSWER_BYTES = 4000
TAGS = {"type": "array", "items": {"type": "string"}, "maxItems": store.MAX_TAGS}

ext = Extension(
    options={
        "editable": {"type": "boolean", "default": True},
        "consolidate": {"type": "boolean", "default": False},
    }
)


@ext.setup
def setup(options):
    if options["consolidate"] and not {"model", "transcript"} <= set(ext.powers):
        raise Refused('options.consolidate needs powers = ["model", "transcript"] beside it')


@contextmanager
def memories_of(run):
    with run.blocking(), store.opened(PATH, run.info["scope_id"]) as memories:
        yield memories


@ext.begin_run
def begin(run):
    try:
        with memories_of(run):
            pass
    except Refused as error:
        print(error)
        run.decline()
    if not run.options["editable"]:
        run.tools.remove("memory_edit")
    is_top_level_agent = run.info["depth"] == 0 and "model/call" in run.info["services"]
    if not (run.options["consolidate"] and is_top_level_agent):
        del run.wants["run_finalizer"], run.wants["native_state_contributor"]


@ext.tool(
    "Keep a lesson or lasting fact for later sessions in this workspace. Keep no secrets.",
    {"lesson": {"type": "string", "description": "A sentence that stands alone."}, "tags": TAGS},
    bookkeeping=True,
)
def learn(run, lesson, tags=()):
    with memories_of(run) as memories:
        return f"Remembered as {memories.add(lesson, tags)}."


@ext.tool(
    "Search what earlier sessions learned in this workspace. An empty query lists the latest.",
    {
        "query": {"type": "string"},
        "limit": {"type": "integer", "minimum": 1, "maximum": 20, "default": 8},
    },
    annotations={"readOnlyHint": True},
)
def memory_recall(run, query, limit):
    with memories_of(run) as memories:
        rows = memories.search(query, limit) if query.strip() else memories.latest(limit)
    return "\n".join(map(describe, rows)) or "No memory matches."


def describe(row):
    tags = ", ".join(json.loads(row["tags"]))
    about = f"confidence {row['confidence']:g}" + (f"; tags: {tags}" if tags else "")
    return f"m{row['id']} ({about}): {row['content']}"


@ext.tool(
    "Change a memory: update its content, forget it, or invalidate it because it proved wrong.",
    {
        "id": {"type": "string"},
        "action": {"type": "string", "enum": list(store.STATE_AFTER)},
        "content": {"type": "string", "description": "Needed for update."},
        "tags": TAGS,
    },
)
def memory_edit(run, id, action, content=None, tags=None):
    with memories_of(run) as memories:
        memories.edit(id, action, content, tags)
    return f"{id} is {'updated' if action == 'update' else store.STATE_AFTER[action]}."


@ext.on("recall")
def recall(run, event):
    """Return the memories that match the task. The loop cuts them, and drops near duplicates."""
    run.state["task"] = store.clip(event["task"])
    with memories_of(run) as memories:
        rows = memories.search(event["task"], event["limit"])
    return {"entries": [{"id": f"m{row['id']}", "text": row["content"]} for row in rows]}


@ext.on("native_state_contributor")
def save_or_restore(run, event):
    """Keep the task for `consolidate`: a resume without a new prompt doesn't call `recall`."""
    if event["phase"] == "save":
        return {"saved": {"format": FORMAT, "task": run.state.get("task", "")}}
    if isinstance(saved := event.get("saved") or "", str):  # The first format was a bare string.
        saved = {"format": FORMAT, "task": saved}
    if saved["format"] != FORMAT:
        raise Refused("the saved task is in another format. Update plugsup")
    run.state["task"] = saved["task"]
    return None


@ext.on("run_finalizer")
def consolidate(run, outcome):
    # A run with no turns had finished before, and was only resumed to give its answer again.
    if outcome["stop_reason"] != "completed" or not outcome["turns"]:
        return
    task = run.state.get("task", "")
    try:
        with memories_of(run) as memories:
            memories.add_evidence(task, store.clip(outcome["final"], ANSWER_BYTES))
            runs, shown = consolidation.gather(memories)
        prompt = [{"role": "user", "text": consolidation.question(runs, shown)}]
        reply = run.ask("model/call", system=consolidation.SYSTEM, messages=prompt, max_tokens=4096)
        changes = consolidation.parse_changes(reply["text"])
        with memories_of(run) as memories:
            consolidation.apply(memories, runs, shown, changes, run.options["editable"])
    except Refused as error:
        # Not an `error`, which would be held against a run that went well.
        print(f"nothing was consolidated: {error}")


ext.serve()
