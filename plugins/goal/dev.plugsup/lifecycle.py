"""A goal's state and budgets, as a dict that is changed in place. Zero is no limit."""

from plugsup import Refused

BUDGETS = {"token_budget": "tokens_used", "time_budget_ms": "time_used_ms"}
# Each command's new state, and the states that it may be given in.
MOVES = {
    "pause": ("paused", ("active", "paused", "budget_limited")),
    "resume": ("active", ("active", "paused", "budget_limited")),
    "drop": ("dropped", ("active", "paused", "budget_limited", "dropped")),
    "create": ("active", ("complete", "dropped")),
}


def fresh(options):
    budgets = {budget: options[budget] for budget in BUDGETS}
    return {"state": "active", "reason": "", **budgets, **dict.fromkeys(BUDGETS.values(), 0)}


def is_spent(life):
    return any(0 < life[budget] <= life[used] for budget, used in BUDGETS.items())


def charge(life, tokens, milliseconds):
    life["tokens_used"] += tokens
    if life["state"] == "active":
        life["time_used_ms"] += milliseconds


def obey(life, command, options):
    action = command.get("action") if isinstance(command, dict) else None
    if action not in ("get", *MOVES):
        raise Refused(f"a command needs an action: get, {', '.join(MOVES)}")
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
    state, origins = MOVES[action]
    if life["state"] not in origins:
        raise Refused(f"the goal is {life['state']}, and {action} needs {' or '.join(origins)}")
    new = {**(fresh(options) if action == "create" else life), "state": state}
    new.update({name: command[name] for name in BUDGETS if name in command})
    if state == "active" and is_spent(new):
        raise Refused("the goal's budget is spent. Resume it with a larger one")
    life.update(new, reason=clip(command.get("reason", "")))


def clip(text):
    return text.encode()[:2000].decode(errors="ignore")
