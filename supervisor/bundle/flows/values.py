"""What the flow validator is given besides a flow, and the issues that it returns."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from supervisor.bundle.flows.schemas import Schema
from supervisor.text import printable


class ToolSchemas(Struct, frozen=True):
    """The JSON Schemas of a tool's arguments and of its result, as far as they are known."""

    input: Schema = None
    output: Schema = None


class KnownReferences(Struct, frozen=True):
    """The tools, agents and other flows that a flow may refer to.

    A kind that is None is not checked, while an empty one refuses every reference.
    """

    tools: Mapping[str, ToolSchemas] | None = None
    agents: Collection[str] | None = None
    flows: Collection[str] | None = None

    def schemas_of(self, tool: str) -> ToolSchemas:
        return (self.tools or {}).get(tool, ToolSchemas())


class FlowIssue(Struct, frozen=True):
    """One error in a flow. `path` is its place in the document, such as `nodes.2.routes.0.to`."""

    code: str
    path: str
    message: str


def child_path(path: str, key: str) -> str:
    """Extend a path by a key that the author chose, cut short, as many issues may repeat it."""
    return f"{path}.{printable(key, 60)}".removeprefix(".")
