"""Checks a final answer against the user's rules, and sends the model back if it breaks one.

The host counts these nudges, as `attempt`. It does so for each run, so a child agent starts afresh.
"""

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
    for index, rule in enumerate(options["rules"]):
        if not any(check in rule for check in CHECKS):
            raise Refused(f"options.rules[{index}] needs one of {', '.join(CHECKS)}")
        for check in ("must_match", "must_not_match"):
            try:
                re.compile(rule.get(check, ""))
            except re.error as error:
                where = f"options.rules[{index}].{check}"
                raise Refused(f"{where} is not a regular expression: {error}") from None


@ext.begin_run
def begin(run):
    if run.info["front"] != "agent" or not run.options["rules"]:
        run.decline()


@ext.on("stop_interceptor")
def check_answer(run, finish):
    if finish["attempt"] >= run.options["max_nudges"]:
        return None
    nudges = [rule["nudge"] for rule in run.options["rules"] if not is_satisfied(rule, finish)]
    return {"inject": ["\n".join(nudges)], "note": "the answer broke a rule"} if nudges else None


def is_satisfied(rule, finish):
    final = finish["final"]
    called = [trace["tool"] for trace in finish["tools"] if trace["allowed"] and not trace["error"]]
    if "if_called" in rule:
        triggers = [i for i, tool in enumerate(called) if fnmatchcase(tool, rule["if_called"])]
        if not triggers:
            return True
        # Only later calls count: tests that ran before the last edit say nothing about it.
        called = called[triggers[-1] + 1 :]
    if "must_match" in rule and not re.search(rule["must_match"], final):
        return False
    if "must_not_match" in rule and re.search(rule["must_not_match"], final):
        return False
    if "must_call" in rule and not any(fnmatchcase(tool, rule["must_call"]) for tool in called):
        return False
    return finish["turns"] >= rule.get("min_turns", 0)


ext.serve()
