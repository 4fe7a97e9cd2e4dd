"""Load a plugin's `flows/*.flow.json`. A bad file is skipped with one diagnostic."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from supervisor.bugs import log_bug
from supervisor.bundle.containment import PathCause, PathFailure, PluginFolder
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic
from supervisor.bundle.documents import MalformedFile, is_encodable, parse_json
from supervisor.bundle.limits import LoadLimits, OverBudget, WorkBudget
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
    folder: PluginFolder, tools: Collection[str] | None, limits: LoadLimits
) -> tuple[tuple[Flow, ...], list[Diagnostic]]:
    """Return the valid flows in the order of their files' names, and the diagnostics.

    Flows may call only `tools`, unless that is None. The specification has no section for flows, so
    all their diagnostics have SECTION, even that of a path which escapes the plugin.
    """
    flows: list[Flow] = []
    diagnostics: list[Diagnostic] = []
    names = folder.names(ORIGIN, limits.folder_entries)
    if isinstance(names, PathFailure):
        rule = LIMIT_RULE if names.cause is PathCause.TOO_LARGE else "flow-unreadable"
        diagnostics = names.component_diagnostics(SECTION, rule, ORIGIN)
        names = []
    total_bytes, budget = 0, WorkBudget(limits.all_flow_steps)
    for count, name in enumerate(name for name in names if name.endswith(".flow.json")):
        origin = f"flows/{name}"
        data = folder.read(origin, limits.file_bytes)
        total_bytes += 0 if isinstance(data, PathFailure) else len(data)
        if count >= limits.flows or total_bytes > limits.all_flow_bytes or not budget.left:
            message = (
                f"Only the first {count:,} flows are read, as a plugin may have {limits.flows:,},"
                f" with {limits.all_flow_bytes:,} bytes and {limits.all_flow_steps:,} validation"
                " steps in all; split the plugin."
            )
            diagnostics.insert(0, Diagnostic(SECTION, LIMIT_RULE, ORIGIN, message))
            break
        if isinstance(data, PathFailure):
            diagnostics.append(data.diagnostic(SECTION, "flow-unreadable", origin))
        elif isinstance(parsed := _parse_flow(origin, data, tools, limits, budget), Flow):
            flows.append(parsed)
        else:
            diagnostics.append(parsed)
    return tuple(flows), [attrs.evolve(diagnostic, section=SECTION) for diagnostic in diagnostics]


def _parse_flow(
    origin: str, data: bytes, tools: Collection[str] | None, limits: LoadLimits, budget: WorkBudget
) -> Flow | Diagnostic:
    """Parse and validate one file. A bug in the validator costs the plugin only this flow."""
    document = parse_json(data, limits.nesting)
    if isinstance(document, MalformedFile):
        return Diagnostic(SECTION, "flow-invalid-json", origin, f"{origin} {document.reason}.")
    try:
        return _validate(origin, document, tools, WorkBudget(limits.flow_steps, shared=budget))
    except OverBudget:
        message = "The flow takes too many steps to validate; split or simplify it."
    except Exception as error:
        log_bug(f"validating {origin}", error)
        message = f"Validation failed on a bug in plugsup ({type(error).__name__}); report it."
    return Diagnostic(SECTION, "flow-invalid", origin, message)


def _validate(
    origin: str, document: Any, tools: Collection[str] | None, budget: WorkBudget
) -> Flow | Diagnostic:
    """Return the flow, or one diagnostic: of a missing reference, or else of the first issue.

    The validator is imported only here, so that a plugin without flows doesn't pay for that.
    """
    from supervisor.bundle.flows import KnownReferences, ToolSchemas, shape_issue, validate_flow

    if not is_encodable(json.dumps(document, ensure_ascii=False)):
        message = "An escape gives a lone surrogate; write the character itself."
        return Diagnostic(SECTION, "flow-invalid-json", origin, message)
    known = KnownReferences(tools=None if tools is None else dict.fromkeys(tools, ToolSchemas()))
    bad_shape = shape_issue(document)
    issues = [bad_shape] if bad_shape else validate_flow(document, known, budget)
    if not issues:
        return Flow(document["name"], document["description"], printable(origin), document)
    issue = next((issue for issue in issues if issue.code == "missing-reference"), issues[0])
    # A predicate's path can be long enough to push the remedy out of the message.
    place = issue.path if len(issue.path) < 200 else f"{issue.path[:100]}...{issue.path[-100:]}"
    others = f" Other issues: {len(issues) - 1:,}." if len(issues) > 1 else ""
    message = f"At {place or 'the top level'}: {issue.message}.{others}"
    return Diagnostic(SECTION, issue.code, origin, message)
