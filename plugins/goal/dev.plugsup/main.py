"""Holds the model to a goal: a final answer must end by saying that it is done, or blocked.

In the run's state, "nudged" describes the last answer that was sent back, and "life" is the goal's
record (see lifecycle.py). "tokens" and "clock" are the readings at which that was last charged.
"""

import hashlib
import json
import time

import lifecycle
from plugsup import Extension, Refused

FORMAT = 1
MAX_IDLE_NUDGES = 3
GOAL = {"type": "string", "maxLength": 16_000}
BUDGET = {"type": "integer", "minimum": 0, "default": 0}
HOW_TO_END = (
    'End your final answer with the line "STATUS: DONE" once the goal is met, or with '
    '"STATUS: BLOCKED" if you can get no further, having said why.'
)

ext = Extension(
    options={
        "goal": {**GOAL, "default": ""},
        "revisable": {"type": "boolean", "default": False},
        "lifecycle": {"type": "boolean", "default": False},
        "token_budget": BUDGET,
        "time_budget_ms": BUDGET,
    }
)


@ext.setup
def setup(options):
    if options["revisable"]:
        ext.tool(
            "Replace the goal, when what you have learned shows that it is the wrong one.",
            {"goal": GOAL, "reason": {"type": "string"}},
        )(update_goal)
    if options["lifecycle"]:
        ext.tool(
            "Get the goal, its state, and its budgets with what is used of them.",
            bookkeeping=True,
            annotations={"readOnlyHint": True},
        )(get_goal)
        ext.on("run_controller")(stop_unless_active)
        ext.on("run_command_handler")(handle_command)
        ext.on("run_finalizer")(complete_if_done)
        ext.on("native_state_contributor")(save_or_restore)
    elif any(options[budget] for budget in lifecycle.BUDGETS):
        raise Refused("a budget needs options.lifecycle = true")


@ext.begin_run
def begin(run):
    goal = (run.info["goal"] or run.options["goal"]).strip()
    if not goal or run.info["front"] != "agent" or run.info["depth"]:
        run.decline()
    elif not run.state:
        record = lifecycle.new_record(run.options)
        run.state = {"goal": goal, "nudged": None, "life": record, "tokens": 0, "clock": now_ms()}


@ext.on("prompt_contributor")
def state_the_goal(run, event):
    run.state["goal"] = event["goal"].strip() or run.state["goal"]
    return {"text": f"Your goal:\n{run.state['goal']}\n\nWork until it is met. {HOW_TO_END}"}


@ext.on("stop_interceptor")
def check_answer(run, finish):
    """Send back an answer with no status line, or stop the run if nudging gets nowhere."""
    last_nudge, run.state["nudged"] = run.state["nudged"], None
    run.state["status"] = reported_status(finish["final"])
    if run.state["status"]:
        return None
    answer = hashlib.sha256(finish["final"].encode()).hexdigest()
    calls = [len(finish["tools"]), [trace["call_id"] for trace in finish["tools"][-1:]]]
    idle = last_nudge["idle"] + 1 if last_nudge and last_nudge["calls"] == calls else 0
    if last_nudge and last_nudge["answer"] == answer:
        return {"stop_reason": "goal_stalled", "note": "the model repeated its answer"}
    if idle >= MAX_IDLE_NUDGES:
        return {"stop_reason": "goal_stalled", "note": f"{idle} nudges led to no tool call"}
    run.state["nudged"] = {"answer": answer, "calls": calls, "idle": idle}
    nudge = f"Your answer has no status line. If work is left, go on with it. {HOW_TO_END}"
    if finish["attempt"]:
        nudge = (
            f"Again there is no status line. The goal is:\n{lifecycle.clip(run.state['goal'])}\n"
            "If it is not met, make the next tool call now, and don't just describe it. Otherwise "
            'give your full answer, and make its very last line exactly "STATUS: DONE" or '
            '"STATUS: BLOCKED".'
        )
    return {"inject": [nudge], "note": "the goal is not reported as done or blocked"}


def reported_status(final):
    """The "BLOCKED" or "DONE" in an answer's last line, or None. With both, it is blocked."""
    line = "".join(final.strip().splitlines()[-1:]).upper()
    return next((word for word in ("BLOCKED", "DONE") if f"STATUS: {word}" in line), None)


def update_goal(run, goal, reason):
    if not (goal := goal.strip()):
        raise Refused("The goal is blank.")
    if goal == run.state["goal"]:
        return "That is the goal already."
    run.ask("goal/revise", goal=goal, reason=lifecycle.clip(reason))
    run.state.update(goal=goal, nudged=None)
    return "The goal is revised."


def now_ms():
    """Read a clock that goes on in the next process, if this one is killed."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1_000_000


def current_record(run, usage=None):
    """Charge the goal with the tokens and time used since the last call, and return its record."""
    state, clock = run.state, now_ms()
    tokens = usage["input_tokens"] + usage["output_tokens"] if usage else state["tokens"]
    lifecycle.charge(state["life"], tokens - state["tokens"], clock - state["clock"])
    state.update(tokens=tokens, clock=clock)
    return state["life"]


def get_goal(run):
    return json.dumps({"goal": run.state["goal"], **current_record(run)}, ensure_ascii=False)


def stop_unless_active(run, step):
    record = current_record(run, step["usage"])
    if record["state"] == "active" and lifecycle.is_spent(record):
        record.update(state="budget_limited", reason="")
    return None if record["state"] == "active" else {"stop_reason": f"goal_{record['state']}"}


def handle_command(run, event):
    record = current_record(run)
    lifecycle.apply_command(record, event["command"], run.options)
    return {"reply": {"goal": run.state["goal"], **record}}


def complete_if_done(run, outcome):
    """Mark the goal complete. `check_answer` can't: a later extension may still reopen the run."""
    record = current_record(run, outcome["usage"])
    if outcome["stop_reason"] == "completed" and run.state.get("status") == "DONE":
        record.update(state="complete", reason="")


def save_or_restore(run, event):
    if event["phase"] == "save":
        return {"saved": {"format": FORMAT, "life": current_record(run)}}
    if saved := event.get("saved"):
        if saved["format"] != FORMAT:
            raise Refused("the saved goal is in another format. Update plugsup")
        run.state.update(life=saved["life"], clock=now_ms())
    return None


ext.serve()
