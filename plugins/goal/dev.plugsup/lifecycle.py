"""A goal's record: a dict, changed in place, of its state, its budgets and their use.

A budget of zero is no limit.
"""

from plugsup import Refused

BUDGETS = {"token_budget": "tokens_used", "time_budget_ms": "time_used_ms"}
# Each command's new state, and the states that it may be given in.
TRANSITIONS = {
    "pause": ("paused", ("active", "paused", "budget_limited")),
    "resume": ("active", ("active", "paused", "budget_limited")),
    "drop": ("dropped", ("active", "paused", "budget_limited", "dropped")),
    "create": ("active", ("complete", "dropped")),
}


def new_record(options):
    budgets = {budget: options[budget] for budget in BUDGETS}
    return {"state": "active", "reason": "", **budgets, **dict.fromkeys(BUDGETS.values(), 0)}


def is_spent(record):
    """Whether any budget is used up."""
    return any(0 < record[budget] <= record[used] for budget, used in BUDGETS.items())


def charge(record, tokens, milliseconds):
    """Add to what the goal has used. Time only counts while the goal is active."""
    record["tokens_used"] += tokens
    if record["state"] == "active":
        record["time_used_ms"] += milliseconds


def apply_command(record, command, options):
    """Carry out a command such as `{"action": "pause"}`, or raise Refused and change nothing."""
    action = command.get("action") if isinstance(command, dict) else None
    if action not in ("get", *TRANSITIONS):
        raise Refused(f"a command needs an action: get, {', '.join(TRANSITIONS)}")
    for name, value in command.items():
        if name in BUDGETS and action in ("resume", "create"):
            if type(value) is not int or value < 0:
                raise Refused(f"{name} must be a whole number, or 0 for no limit")
        elif name not in ("action", "reason"):
            raise Refused(f"{action} takes no {name[:80]}")
        elif not isinstance(value, str):
            raise Refused("reason must be a string")
    if action == "get":
        return
    state, from_states = TRANSITIONS[action]
    if record["state"] not in from_states:
        needed = " or ".join(from_states)
        raise Refused(f"the goal is {record['state']}, and {action} needs {needed}")
    updated = {**(new_record(options) if action == "create" else record), "state": state}
    updated.update({name: command[name] for name in BUDGETS if name in command})
    if state == "active" and is_spent(updated):
        raise Refused("the goal's budget is spent. Resume it with a larger one")
    record.update(updated, reason=clip(command.get("reason", "")))


def clip(text):
    return text.encode()[:2000].decode(errors="ignore")
