"""Find a plugin's flows; a bad file is skipped with one diagnostic."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from supervisor.bundle.containment import PathFailure, PathFailureCause, PluginFolder
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic
from supervisor.bundle.documents import MalformedFile, is_encodable, parse_json
from supervisor.bundle.limits import LoadLimits, OverBudget, WorkBudget
from supervisor.text import printable

ORIGIN = SECTION = "flows"


@attrs.frozen
class Flow:
    """A validated flow. `definition` is its JSON as written, `origin` its file."""

    name: str
    description: str
    origin: str
    definition: Mapping[str, Any] = attrs.field(hash=False, repr=False)


def load_flows(
    folder: PluginFolder, tools: Collection[str] | None, limits: LoadLimits
) -> tuple[tuple[Flow, ...], list[Diagnostic]]:
    """Return the valid flows in the order of their files' names."""
    flows, found = _read_flows(folder, tools, limits)
    # The specification has no section for flows, so even an escape is filed under theirs.
    return tuple(flows), [attrs.evolve(diagnostic, section=SECTION) for diagnostic in found]


def _read_flows(
    folder: PluginFolder, tools: Collection[str] | None, limits: LoadLimits
) -> tuple[list[Flow], list[Diagnostic]]:
    names = folder.names(ORIGIN, limits.folder_entries)
    if isinstance(names, PathFailure):
        rule = LIMIT_RULE if names.cause is PathFailureCause.TOO_LARGE else "flow-unreadable"
        return [], names.at_location(SECTION, rule, ORIGIN)
    flows: list[Flow] = []
    found: list[Diagnostic] = []
    size, steps = 0, WorkBudget(limits.all_flow_steps)
    for count, name in enumerate(name for name in names if name.endswith(".flow.json")):
        origin = f"flows/{name}"
        data = folder.read(origin, limits.file_bytes)
        size += 0 if isinstance(data, PathFailure) else len(data)
        if count >= limits.flows or size > limits.all_flow_bytes or not steps.left:
            message = (
                f"Only the first {count:,} flows are read, as a plugin may have {limits.flows:,},"
                f" with {limits.all_flow_bytes:,} bytes and {limits.all_flow_steps:,} validation"
                " steps in all; split the plugin."
            )
            found.insert(0, Diagnostic(SECTION, LIMIT_RULE, ORIGIN, message))
            break
        if isinstance(data, PathFailure):
            found.append(data.diagnostic(SECTION, "flow-unreadable", origin))
        elif isinstance(flow := _parse_flow(origin, data, tools, limits, steps), Flow):
            flows.append(flow)
        else:
            found.append(flow)
    return flows, found


def _parse_flow(
    origin: str, data: bytes, tools: Collection[str] | None, limits: LoadLimits, steps: WorkBudget
) -> Flow | Diagnostic:
    document = parse_json(data, limits.nesting)
    if isinstance(document, MalformedFile):
        return Diagnostic(SECTION, "flow-invalid-json", origin, f"{origin} {document.reason}.")
    try:
        fault = _fault(document, tools, WorkBudget(limits.flow_steps, steps))
    except OverBudget:
        fault = "flow-invalid", "The flow takes too many steps to validate; split or simplify it."
    except Exception as error:
        # Whatever the validator trips over must cost the plugin this flow and nothing else.
        fault = "flow-invalid", f"Validation failed ({type(error).__name__}); simplify the flow."
    if fault:
        return Diagnostic(SECTION, fault[0], origin, fault[1])
    return Flow(document["name"], document["description"], printable(origin), document)


def _fault(
    document: Any, tools: Collection[str] | None, budget: WorkBudget
) -> tuple[str, str] | None:
    """The rule and message that a flow is skipped with."""
    # Imported here so that a plugin without flows doesn't pay for importing the validator.
    from supervisor.bundle.flows import KnownReferences, ToolSchemas, shape_issue, validate_flow

    if not is_encodable(json.dumps(document, ensure_ascii=False)):
        return "flow-invalid-json", "An escape gives a lone surrogate; write the character itself."
    catalogue = KnownReferences(None if tools is None else dict.fromkeys(tools, ToolSchemas()))
    misfit = shape_issue(document)
    issues = [misfit] if misfit else validate_flow(document, catalogue, budget)
    if not issues:
        return None
    issue = next((issue for issue in issues if issue.code == "missing-reference"), issues[0])
    # A predicate's path can be long enough to push the remedy out of the message.
    place = issue.path if len(issue.path) < 200 else f"{issue.path[:100]}...{issue.path[-100:]}"
    others = f" Other issues: {len(issues) - 1:,}." if issues[1:] else ""
    return issue.code, f"At {place or 'the top level'}: {issue.message}.{others}"
