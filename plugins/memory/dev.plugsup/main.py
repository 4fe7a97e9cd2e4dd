"""Lessons that outlast a run: tools to keep and find them, and recall into the prompt."""

import json
import os
from contextlib import contextmanager

import consolidation
import store
from plugsup import Extension, Refused

PATH = os.path.join(os.environ["PLUGIN_DATA"], "memory.sqlite3")
RECALLED_BYTES = 600
ALL_RECALLED_BYTES = 6000
# The share of their words that two memories have in common, from which they count as one.
ALIKE = 0.85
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
    except Refused as refusal:
        print(refusal)
        run.decline()
    if not run.options["editable"]:
        run.tools.remove("memory_edit")
    is_root_of_a_loop = run.info["depth"] == 0 and "model/call" in run.info["services"]
    if not (run.options["consolidate"] and is_root_of_a_loop):
        del run.wants["run_finalizer"]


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
        found = memories.search(query, limit) if query.strip() else memories.latest(limit)
    return "\n".join(map(line, found)) or "No memory matches."


def line(row):
    tags = ", ".join(json.loads(row["tags"]))
    about = f"confidence {row['confidence']:g}" + (f"; tags: {tags}" if tags else "")
    return f"m{row['id']} ({about}): {row['content']}"


@ext.tool(
    "Change a memory: update its content, forget it, or invalidate it because it proved wrong.",
    {
        "id": {"type": "string"},
        "action": {"type": "string", "enum": list(store.STATES)},
        "content": {"type": "string", "description": "Needed for update."},
        "tags": TAGS,
    },
)
def memory_edit(run, id, action, content=None, tags=None):
    with memories_of(run) as memories:
        memories.edit(id, action, content, tags)
    return f"{id} is {'updated' if action == 'update' else store.STATES[action]}."


@ext.on("recall")
def recall(run, event):
    run.state["task"] = store.clip(event["task"])
    with memories_of(run) as memories:
        # More than is asked for, since some may repeat others.
        found = memories.search(event["task"], event["limit"] * 4)
    entries, seen, room = [], [], ALL_RECALLED_BYTES
    for row in found:
        text = store.clip(row["content"], RECALLED_BYTES)
        words = set(store.words(text))
        is_new = all(len(words & other) < ALIKE * len(words | other) for other in seen)
        if is_new and len(entries) < event["limit"] and len(text.encode()) <= room:
            entries.append({"id": f"m{row['id']}", "text": text})
            seen.append(words)
            room -= len(text.encode())
    return {"entries": entries}


@ext.on("run_finalizer")
def consolidate(run, outcome):
    if outcome["failure"] or outcome["stop_reason"] != "completed":
        return
    task = run.state.get("task", "")
    try:
        with memories_of(run) as memories:
            memories.add_evidence(task, store.clip(outcome["final"], ANSWER_BYTES))
            runs, known = consolidation.gather(memories)
        asked = [{"role": "user", "text": consolidation.question(runs, known)}]
        answer = run.ask("model/call", system=consolidation.SYSTEM, messages=asked)["text"]
        changes = consolidation.changes_in(answer)
        with memories_of(run) as memories:
            consolidation.apply(memories, runs, known, changes, run.options["editable"])
    except Refused as refusal:
        # Not an `error`, which would be held against a run that went well.
        print(f"nothing was consolidated: {refusal}")


ext.serve()
