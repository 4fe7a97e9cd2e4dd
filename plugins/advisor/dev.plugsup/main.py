"""Has reviewers, which are extra model calls, check the final answer and, at intervals, the work.

The run's state has under "accounts" a record for each reviewer: how many reviews of each kind it
has made, and the history of its notes. A reviewer that fails an interval review is paused for
PAUSE_TURNS turns.
"""

import threading
import time

import notes
from plugsup import Extension, Refused

FORMAT = 1
PAUSE_TURNS = 3
REVIEWER = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 32},
        "instructions": {"type": "string", "default": ""},
    },
    "required": ["name"],
    "additionalProperties": False,
}

ext = Extension(
    options={
        "reviewers": {
            "type": "array",
            "items": REVIEWER,
            "maxItems": 4,
            "default": [{"name": "reviewer", "instructions": ""}],
        },
        "max_finish_reviews": {"type": "integer", "minimum": 0, "default": 2},
        "max_notes": {"type": "integer", "minimum": 1, "maximum": 8, "default": 3},
        "max_note_characters": {"type": "integer", "minimum": 1, "default": 2000},
        "timeout_seconds": {"type": "number", "minimum": 0.01, "maximum": 3600, "default": 30},
        "interval_turns": {"type": "integer", "minimum": 0, "default": 0},
        "max_interval_reviews": {"type": "integer", "minimum": 0, "default": 8},
    }
)


@ext.setup
def setup(options):
    names = [reviewer["name"] for reviewer in options["reviewers"]]
    if len(set(names)) < len(names):
        raise Refused("options.reviewers must all have different names")
    if options["interval_turns"]:
        ext.on("batch_interceptor")(remember_traces)
        ext.on("step_interceptor")(review_progress)


@ext.begin_run
def begin(run):
    if not run.options["reviewers"] or "model/call" not in run.info["services"]:
        run.decline()
    records = {reviewer["name"]: new_record() for reviewer in run.options["reviewers"]}
    run.state = run.state or {"accounts": records, "traces": [], "rests_until": {}}


def new_record():
    return {"finish": 0, "interval": 0, "history": []}


@ext.on("stop_interceptor")
def review_final_answer(run, finish):
    """Send the answer back to the model if a note is serious. Nits only go to the user."""
    traces = [notes.summarize_trace(trace) for trace in finish["tools"][-notes.MAX_TRACES :]]
    accepted, _ = review(run, run.options["reviewers"], "finish", finish["final"], traces)
    if notes.any_serious(accepted):
        again = "Then give your full answer again, since only your last one is shown."
        note = f"the answer went back with review notes: {len(accepted)}"
        return {"inject": [f"{notes.as_advice(accepted)}\n{again}"], "note": note}
    return {"note": notes.as_lines(accepted)} if accepted else None


def remember_traces(run, batch):
    """Keep the latest calls for `review_progress`, since a step comes with no traces."""
    traces = run.state["traces"] + [notes.summarize_trace(trace) for trace in batch["calls"]]
    run.state["traces"] = traces[-notes.MAX_TRACES :]


def review_progress(run, step):
    turns_done, paused_until = step["turn"] - 1, run.state["rests_until"]
    if turns_done < 1 or turns_done % run.options["interval_turns"]:
        return None
    reviewers = run.options["reviewers"]
    due = [reviewer for reviewer in reviewers if turns_done > paused_until.get(reviewer["name"], 0)]
    accepted, failed = review(run, due, "interval", None, run.state["traces"])
    paused_until.update(dict.fromkeys(failed, turns_done + PAUSE_TURNS))
    if notes.any_serious(accepted):
        return {"additional_contexts": [notes.as_advice(accepted)]}
    if accepted:
        print(notes.as_lines(accepted))
    return None


def review(run, reviewers, kind, final, traces):
    """Run a "finish" or "interval" review. Return the accepted notes, and who failed, by name."""
    options, records = run.options, run.state["accounts"]
    max_reviews = options[f"max_{kind}_reviews"]
    due = [reviewer for reviewer in reviewers if records[reviewer["name"]][kind] < max_reviews]
    if not due:
        return [], []
    messages, prompts = latest_messages(run), {}
    system = notes.SYSTEM.format(max_notes=options["max_notes"])
    for reviewer in due:
        record = records[reviewer["name"]]
        # Counted first, so that a review that fails, or kills this process, is not free.
        record[kind] += 1
        text = notes.question(final, messages, traces, record["history"])
        prompts[reviewer["name"]] = {
            "system": f"{system}\n\n{reviewer['instructions']}".strip(),
            "max_tokens": 4096,
            "messages": [{"role": "user", "text": text}],
        }
    accepted, failed = [], []
    for name, answer in ask_reviewers(run, prompts).items():
        if isinstance(answer, Refused):
            print(f"{name} is skipped: {answer}")
            failed.append(name)
        else:
            history, length = records[name]["history"], options["max_note_characters"]
            kept = notes.accept_notes(answer, history, options["max_notes"], length)
            accepted += [{**note, "by": name} for note in kept]
    return accepted, failed


def latest_messages(run):
    if "log/read" not in run.info["services"]:
        return []
    messages, offset = [], -notes.MAX_MESSAGES
    while True:
        page = run.ask("log/read", offset=offset, limit=notes.MAX_MESSAGES)
        messages += page["messages"]
        offset = page["start"] + len(page["messages"])
        if offset >= page["total"] or not page["messages"]:
            return messages


def ask_reviewers(run, prompts):
    """Return each reviewer's notes, or a Refused, by name. Threads share the one timeout."""
    seconds = run.options["timeout_seconds"]
    answers = dict.fromkeys(prompts, Refused(f"it did not answer within {seconds:g} s"))

    def ask(name):
        try:
            answers[name] = notes.parse_notes(run.ask("model/call", **prompts[name])["text"])
        except Refused as error:
            answers[name] = error

    threads = [threading.Thread(target=ask, args=[name], daemon=True) for name in prompts]
    deadline = time.monotonic() + seconds
    with run.blocking():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
    return dict(answers)


@ext.on("run_observer", phases=["external_input", "rebase"])
def reset_records(run, event):
    """Forget the notes after a compaction, and start afresh on a new request from the user.

    A message that reopens the run is external input too, but unlike the user's it has a source.
    """
    is_request = any(not message["source"] for message in event["messages"])
    for record in run.state["accounts"].values():
        if event["phase"] == "rebase":
            record["history"] = []  # The model has lost the notes, so they may be given again.
        elif is_request and record["finish"]:
            record.update(new_record())


@ext.on("native_state_contributor")
def save_or_restore(run, event):
    records = run.state["accounts"]
    if event["phase"] == "save":
        return {"saved": {"format": FORMAT, "accounts": records}}
    if saved := event.get("saved"):
        if saved["format"] != FORMAT:
            raise Refused("the saved reviews are in another format. Update plugsup")
        records.update({name: old for name, old in saved["accounts"].items() if name in records})
    return None


ext.serve()
