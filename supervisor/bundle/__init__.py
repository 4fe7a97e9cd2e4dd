"""A plugin folder in; frozen values and diagnostics out.

This package owns the Agent Plugins 1.0.0 format and every read of a plugin's files. It starts
nothing, expands no placeholder, and knows nothing of processes, grants or the MCP wire.

`loader` puts the parts together: `manifest`, `skills`, `mcp_config`, `extensions` and
`flow_files`, or else those of `vendors`.
They all read through `containment`, which stands on a `filesystem`.
"""

from supervisor.bundle.diagnostics import Diagnostic, Rejection
from supervisor.bundle.disk import DiskFileSystem
from supervisor.bundle.filesystem import FileKind, FileSystem
from supervisor.bundle.flow_files import Flow
from supervisor.bundle.limits import LoadLimits
from supervisor.bundle.loader import Plugin, load_agent_plugin
from supervisor.bundle.manifest import Author, Manifest
from supervisor.bundle.memory import MemoryFileSystem
from supervisor.bundle.remote import RemoteServer, is_public_address
from supervisor.bundle.skill_file import Skill
from supervisor.bundle.skills import SkillStore
from supervisor.bundle.stdio import StdioServer

__all__ = [
    "Author",
    "Diagnostic",
    "DiskFileSystem",
    "FileKind",
    "FileSystem",
    "Flow",
    "LoadLimits",
    "Manifest",
    "MemoryFileSystem",
    "Plugin",
    "Rejection",
    "RemoteServer",
    "Skill",
    "SkillStore",
    "StdioServer",
    "is_public_address",
    "load_agent_plugin",
]
