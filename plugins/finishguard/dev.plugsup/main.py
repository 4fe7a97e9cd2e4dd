"""Checks a final answer against the user's rules. The host counts the nudges."""

import re
from fnmatch import fnmatchcase

from plugsup import Extension, Refused

PATTERN = {"type": "string", "minLength": 1}
CHECKS = ("must_match", "must_not_match", "must_call", "min_turns")
RULE = {
    "type": "object",
    "properties": {
        "nudge": {"type": "string", "minLength": 1, "maxLength": 1000},
        "must_match": PATTERN,
        "must_not_match": PATTERN,
        "must_call": PATTERN,
        "min_turns": {"type": "integer", "minimum": 1},
        "if_called": PATTERN,
    },
    "required": ["nudge"],
    "additionalProperties": False,
}

ext = Extension(
    options={
        "rules": {"type": "array", "items": RULE, "maxItems": 16, "default": []},
        "max_nudges": {"type": "integer", "minimum": 0, "default": 2},
    }
)


@ext.setup
def setup(options):
    for at, rule in enumerate(options["rules"]):
        if not any(check in rule for check in CHECKS):
            raise Refused(f"options.rules[{at}] needs one of {', '.join(CHECKS)}")
        for check in ("must_match", "must_not_match"):
            try:
                re.compile(rule.get(check, ""))
            except re.error as fault:
                where = f"options.rules[{at}].{check}"
                raise Refused(f"{where} is not a regular expression: {fault}") from None


@ext.begin_run
def begin(run):
    # A child's count starts afresh, since `attempt` is each run's own.
    if run.info["front"] != "agent" or not run.options["rules"]:
        run.decline()


@ext.on("stop_interceptor")
def judge(run, finish):
    if finish["attempt"] >= run.options["max_nudges"]:
        return None
    nudges = [rule["nudge"] for rule in run.options["rules"] if not holds(rule, finish)]
    return {"inject": ["\n".join(nudges)], "note": "the answer broke a rule"} if nudges else None


def holds(rule, finish):
    final = finish["final"]
    done = [trace["tool"] for trace in finish["tools"] if trace["allowed"] and not trace["error"]]
    if "if_called" in rule:
        causes = [at for at, tool in enumerate(done) if fnmatchcase(tool, rule["if_called"])]
        if not causes:
            return True
        # Tests that ran before the last edit say nothing about it.
        done = done[causes[-1] + 1 :]
    return (
        ("must_match" not in rule or re.search(rule["must_match"], final))
        and ("must_not_match" not in rule or not re.search(rule["must_not_match"], final))
        and ("must_call" not in rule or any(fnmatchcase(tool, rule["must_call"]) for tool in done))
        and finish["turns"] >= rule.get("min_turns", 0)
    )


ext.serve()
