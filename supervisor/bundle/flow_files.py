"""Find a plugin's flows; a bad file is skipped with one diagnostic."""

from collections.abc import Collection, Mapping
from typing import Any

import attrs

from supervisor.bundle.containment import PluginFolder
from supervisor.bundle.diagnostics import Diagnostic
from supervisor.bundle.limits import LoadLimits

ORIGIN = "flows"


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
    return (), []
