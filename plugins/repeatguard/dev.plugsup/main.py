"""Counts identical calls in a row, and reminds the model at each threshold. Blocks nothing."""

import hashlib
import json

from plugsup import Extension, Refused

SHOWN_CHARACTERS = 500
PATTERNS = {
    "type": "array",
    "items": {"type": "string", "minLength": 1, "maxLength": 128},
    "maxItems": 64,
}

ext = Extension(
    options={
        "thresholds": {
            "type": "array",
            "items": {"type": "integer", "minimum": 2},
            "minItems": 1,
            "maxItems": 16,
            "default": [3, 5, 8],
        },
        "include": {**PATTERNS, "default": []},
        "exclude": {**PATTERNS, "default": []},
    }
)


@ext.setup
def setup(options):
    if len(set(options["thresholds"])) < len(options["thresholds"]):
        raise Refused("options.thresholds must all differ")
    only = {"tools": options["include"] or ["*"], "exclude": options["exclude"]}
    ext.on("batch_interceptor", **only)(count_repeats)


def count_repeats(run, batch):
    reminders = []
    for call in batch["calls"]:
        if call["bookkeeping"]:
            continue
        arguments = json.dumps(call["args"], ensure_ascii=False, sort_keys=True)
        # A digest, since arguments may be larger than the state can be.
        key = hashlib.sha256(f"{call['tool']}\0{arguments}".encode()).hexdigest()
        times = run.state["times"] + 1 if run.state.get("key") == key else 1
        run.state = {"key": key, "times": times}
        if times in run.options["thresholds"]:
            reminders.append(reminder(call["tool"], arguments, times))
    return {"additional_contexts": reminders}


def reminder(tool, arguments, times):
    if times == min(ext.options["thresholds"]):
        return "You are repeating the same call. Check its last result before you make it again."
    if len(arguments) > SHOWN_CHARACTERS:
        arguments = arguments[:SHOWN_CHARACTERS] + "..."
    return (
        f"You have called {tool} {times} times in a row with these arguments: {arguments}\n"
        "Once more is unlikely to help. Change the arguments, try another way, or say what is "
        "stopping you."
    )


@ext.on("run_observer", phases=["external_input"])
def reset(run, event):
    run.state = {}


ext.serve()
