"""What a tool's `annotations` claim of its effects. Pure."""

from msgspec import Struct

from supervisor.ipc import Error, parse
from supervisor.kernel.model.calls import Tool


class EffectHints(Struct, rename="camel", omit_defaults=True):
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


class _Annotated(Struct):
    annotations: EffectHints | None = None


def hints_of(tool: Tool) -> EffectHints | None:
    """None if it has none, or they are malformed."""
    found = parse(tool.raw, _Annotated)
    return None if isinstance(found, Error) else found.annotations
