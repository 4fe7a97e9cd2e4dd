"""Has reviewers read a final answer, and at intervals the work so far. Each has its own account."""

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
    if len({each["name"] for each in options["reviewers"]}) < len(options["reviewers"]):
        raise Refused("options.reviewers must all have different names")
    if options["interval_turns"]:
        ext.on("batch_interceptor")(watch)
        ext.on("step_interceptor")(review_the_work)


@ext.begin_run
def begin(run):
    if not run.options["reviewers"] or "model/call" not in run.info["services"]:
        run.decline()
    accounts = {each["name"]: fresh() for each in run.options["reviewers"]}
    run.state = run.state or {"accounts": accounts, "traces": [], "rests_until": {}}


def fresh():
    return {"finish": 0, "interval": 0, "history": []}


@ext.on("stop_interceptor")
def review_the_finish(run, finish):
    traces = [notes.brief(trace) for trace in finish["tools"][-notes.TRACES :]]
    found, _ = review(run, run.options["reviewers"], "finish", finish["final"], traces)
    if any(map(notes.rank, found)):
        again = "Then give your full answer again, since only your last one is shown."
        note = f"the answer went back with review notes: {len(found)}"
        return {"inject": [f"{notes.advice(found)}\n{again}"], "note": note}
    return {"note": notes.listed(found)} if found else None


def watch(run, batch):
    """A step, unlike a finish, comes with no traces."""
    traces = run.state["traces"] + [notes.brief(trace) for trace in batch["calls"]]
    run.state["traces"] = traces[-notes.TRACES :]


def review_the_work(run, step):
    done, rests = step["turn"] - 1, run.state["rests_until"]
    if done < 1 or done % run.options["interval_turns"]:
        return None
    due = [each for each in run.options["reviewers"] if done > rests.get(each["name"], 0)]
    found, failed = review(run, due, "interval", None, run.state["traces"])
    rests.update(dict.fromkeys(failed, done + PAUSE_TURNS))
    if any(map(notes.rank, found)):
        return {"additional_contexts": [notes.advice(found)]}
    if found:
        print(notes.listed(found))
    return None


def review(run, reviewers, kind, final, traces):
    """The accepted notes, and the names of the reviewers that failed."""
    options, accounts = run.options, run.state["accounts"]
    due = [
        each for each in reviewers if accounts[each["name"]][kind] < options[f"max_{kind}_reviews"]
    ]
    if not due:
        return [], []
    messages, prompts = latest_messages(run), {}
    for reviewer in due:
        account = accounts[reviewer["name"]]
        # Counted first, so that a review that fails, or kills this process, is not free.
        account[kind] += 1
        system = f"{notes.SYSTEM.format(most=options['max_notes'])}\n\n{reviewer['instructions']}"
        text = notes.question(final, messages, traces, account["history"])
        prompts[reviewer["name"]] = {
            "system": system.strip(),
            "max_tokens": 4096,
            "messages": [{"role": "user", "text": text}],
        }
    found, failed = [], []
    for name, said in consult(run, prompts).items():
        if isinstance(said, Refused):
            print(f"{name} is skipped: {said}")
            failed.append(name)
        else:
            bounds = options["max_notes"], options["max_note_characters"]
            kept = notes.sift(said, accounts[name]["history"], *bounds)
            found += [{**note, "by": name} for note in kept]
    return found, failed


def latest_messages(run):
    if "log/read" not in run.info["services"]:
        return []
    messages, offset = [], -notes.MESSAGES
    while True:
        page = run.ask("log/read", offset=offset, limit=notes.MESSAGES)
        messages += page["messages"]
        offset = page["start"] + len(page["messages"])
        if offset >= page["total"] or not page["messages"]:
            return messages


def consult(run, prompts):
    """Each reviewer's notes, or a Refused. Threads, so that all of them share one timeout."""
    seconds = run.options["timeout_seconds"]
    said = dict.fromkeys(prompts, Refused(f"it did not answer within {seconds:g} s"))

    def ask(name):
        try:
            said[name] = notes.notes_in(run.ask("model/call", **prompts[name])["text"])
        except Refused as refusal:
            said[name] = refusal

    threads = [threading.Thread(target=ask, args=[name], daemon=True) for name in prompts]
    deadline = time.monotonic() + seconds
    with run.blocking():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
    return dict(said)


@ext.on("run_observer", phases=["external_input", "rebase"])
def observe(run, event):
    # A reopening is external input too, but has a source.
    is_request = any(not message["source"] for message in event["messages"])
    for account in run.state["accounts"].values():
        if event["phase"] == "rebase":
            account["history"] = []  # The model has lost the notes, so they may be given again.
        elif is_request and account["finish"]:
            account.update(fresh())


@ext.on("native_state_contributor")
def keep(run, event):
    accounts = run.state["accounts"]
    if event["phase"] == "save":
        return {"saved": {"format": FORMAT, "accounts": accounts}}
    if saved := event.get("saved"):
        if saved["format"] != FORMAT:
            raise Refused("the saved reviews are in another format. Update plugsup")
        accounts.update({name: old for name, old in saved["accounts"].items() if name in accounts})
    return None


ext.serve()
