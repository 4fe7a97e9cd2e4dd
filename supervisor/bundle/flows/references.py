"""What a flow may refer to outside itself."""

from collections.abc import Collection, Mapping

import attrs

from supervisor.bundle.flows.schemas import Schema


@attrs.frozen
class ToolSchemas:
    input: Schema = None
    output: Schema = None


@attrs.frozen
class KnownReferences:
    """A kind left as None is not checked; an empty one refuses every reference."""

    tools: Mapping[str, ToolSchemas] | None = None
    agents: Collection[str] | None = None
    flows: Collection[str] | None = None

    def schemas_of(self, tool: str) -> ToolSchemas:
        return (self.tools or {}).get(tool, ToolSchemas())
