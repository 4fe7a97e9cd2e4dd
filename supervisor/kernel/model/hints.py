"""Read what a tool's definition says of its behaviour, such as that it only reads."""

from msgspec import Struct

from supervisor.ipc import Error, members_of, parse
from supervisor.kernel.model.calls import Tool


class EffectHints(Struct, rename="camel", omit_defaults=True):
    """What a tool claims about its own effects. Nothing verifies these claims."""

    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


class _Annotated(Struct):
    """A tool definition, of which only the annotations are read."""

    annotations: EffectHints | None = None


def hints_of(tool: Tool) -> EffectHints | None:
    """The tool's hints, or None if it has none or they are malformed."""
    parsed = parse(tool.raw, _Annotated)
    return None if isinstance(parsed, Error) else parsed.annotations


def task_support_of(tool: Tool) -> str:
    """Whether it is "forbidden", "optional" or "required" to call the tool as a task."""
    if b'"taskSupport"' not in tool.raw:
        return "forbidden"
    execution = members_of(members_of(tool.raw).get("execution", b""))
    support = parse(execution.get("taskSupport", b""), str)
    return "forbidden" if isinstance(support, Error) else support
