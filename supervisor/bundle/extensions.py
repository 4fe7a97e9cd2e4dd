"""Executable extensions, declared in our own namespace of the manifest."""

from supervisor.bundle.diagnostics import Diagnostic
from supervisor.bundle.entries import EntryParser
from supervisor.bundle.limits import LoadLimits
from supervisor.bundle.manifest import ORIGIN, Manifest
from supervisor.bundle.stdio import StdioServer, parse_stdio

NAMESPACE = "dev.plugsup"

_TABLE = EntryParser("extension", "8.1", "extension-entry-invalid", ORIGIN)


def parse_extensions(
    manifest: Manifest, limits: LoadLimits
) -> tuple[tuple[StdioServer, ...], list[Diagnostic]]:
    entries = manifest.extensions.get(NAMESPACE, {}).get("extensions", {})
    if not isinstance(entries, dict):
        message = f'No extension is loaded: make "extensions" in "{NAMESPACE}" an object, by name.'
        return (), [Diagnostic(_TABLE.section, _TABLE.rule, ORIGIN, message)]
    return _TABLE.parse(entries, parse_stdio, limits.extensions)
