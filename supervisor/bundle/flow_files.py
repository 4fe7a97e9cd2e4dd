"""Load a plugin's `flows/*.flow.json`. A bad file is skipped with one diagnostic."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from supervisor.bugs import log_bug
from supervisor.bundle.containment import BadFile, Cause, PluginFolder
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic
from supervisor.bundle.documents import is_encodable, parse_json
from supervisor.bundle.limits import OverBudget, WorkBudget
from supervisor.text import printable

ORIGIN = SECTION = "flows"


@attrs.frozen
class Flow:
    """A validated flow. `definition` is its JSON as written, and `origin` is its file."""

    name: str
    description: str
    origin: str
    definition: Mapping[str, Any] = attrs.field(hash=False, repr=False)


def load_flows(
    folder: PluginFolder, tools: Collection[str] | None
) -> tuple[tuple[Flow, ...], list[Diagnostic]]:
    """Return the valid flows in the order of their files' names, and the diagnostics.

    Flows may call only `tools`, unless that is None. The specification has no section for flows, so
    all their diagnostics have SECTION, even that of a path which escapes the plugin.
    """
    flows, diagnostics, limits = [], [], folder.limits
    names = folder.names(ORIGIN, limits.folder_entries)
    if isinstance(names, BadFile):
        rule = LIMIT_RULE if names.cause is Cause.TOO_LARGE else "flow-unreadable"
        diagnostics = names.component_diagnostics(SECTION, rule, ORIGIN)
        names = []
    total_bytes, budget = 0, WorkBudget(limits.all_flow_steps)
    for count, name in enumerate(name for name in names if name.endswith(".flow.json")):
        origin = f"flows/{name}"
        data = folder.read(origin)
        total_bytes += 0 if isinstance(data, BadFile) else len(data)
        if count >= limits.flows or total_bytes > limits.all_flow_bytes or not budget.left:
            message = (
                f"Only the first {count:,} flows are read, as a plugin may have {limits.flows:,},"
                f" with {limits.all_flow_bytes:,} bytes and {limits.all_flow_steps:,} validation"
                " steps in all; split the plugin."
            )
            diagnostics.insert(0, Diagnostic(SECTION, LIMIT_RULE, ORIGIN, message))
            break
        if isinstance(document := parse_json(data, limits.nesting), BadFile):
            rule = "flow-invalid-json" if document.cause is Cause.MALFORMED else "flow-unreadable"
            diagnostics.append(document.diagnostic(SECTION, rule, origin))
            continue
        flow = _validate(origin, document, tools, WorkBudget(limits.flow_steps, shared=budget))
        if isinstance(flow, Flow):
            flows.append(flow)
        else:
            diagnostics.append(flow)
    return tuple(flows), [attrs.evolve(diagnostic, section=SECTION) for diagnostic in diagnostics]


def _validate(
    origin: str, document: Any, tools: Collection[str] | None, budget: WorkBudget
) -> Flow | Diagnostic:
    """Return the flow, or one diagnostic: of a missing reference, or else of the first issue.

    A bug in the validator costs the plugin only this flow. The validator is imported only here, so
    that a plugin without flows doesn't pay for that.
    """
    from supervisor.bundle.flows import KnownReferences, ToolSchemas, shape_issue, validate_flow

    known = KnownReferences(tools=None if tools is None else dict.fromkeys(tools, ToolSchemas()))
    try:
        if not is_encodable(json.dumps(document, ensure_ascii=False)):
            message = "An escape gives a lone surrogate; write the character itself."
            return Diagnostic(SECTION, "flow-invalid-json", origin, message)
        bad_shape = shape_issue(document)
        issues = [bad_shape] if bad_shape else validate_flow(document, known, budget)
    except OverBudget:
        message = "The flow takes too many steps to validate; split or simplify it."
        return Diagnostic(SECTION, "flow-invalid", origin, message)
    except Exception as error:
        log_bug(f"validating {origin}", error)
        message = f"Validation failed on a bug in plugsup ({type(error).__name__}); report it."
        return Diagnostic(SECTION, "flow-invalid", origin, message)
    if not issues:
        return Flow(document["name"], document["description"], printable(origin), document)
    issue = next((issue for issue in issues if issue.code == "missing-reference"), issues[0])
    # A predicate's path can be long enough to push the remedy out of the message.
    place = issue.path if len(issue.path) < 200 else f"{issue.path[:100]}...{issue.path[-100:]}"
    others = f" Other issues: {len(issues) - 1:,}." if len(issues) > 1 else ""
    message = f"At {place or 'the top level'}: {issue.message}.{others}"
    return Diagnostic(SECTION, issue.code, origin, message)
