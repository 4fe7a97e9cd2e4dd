"""Fixtures that build a plugin, on disk or in memory, and load it."""

import json
import os

import pytest

from supervisor.bundle import DiskFileSystem, LoadLimits, MemoryFileSystem, load_agent_plugin

SCHEMAS = "https://agent-plugins.org/schemas/1.0.0"


class PluginBuilder:
    """Builds one plugin per call, on disk or in memory. Paths are relative to its root."""

    def __init__(self, medium, folder):
        self.medium = medium
        self.folder = folder
        self.built = 0

    def manifest(self, **fields):
        return {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "demo", **fields}

    def mcp(self, **servers):
        return {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": servers}

    def skill(self, name, more="", body="Body.\n"):
        return f"---\nname: {name}\ndescription: About {name}.\n{more}---\n{body}"

    def flow(self, name="hello", **node):
        node = node or {"kind": "reply", "generate": True}
        return {"name": name, "description": "", "start": "a", "nodes": [{"id": "a", **node}]}

    def build(self, files=None, links=None):
        """A file set to None is left out; `{root}` in a link's target is the plugin's root."""
        self.built += 1
        root = self.folder / str(self.built) / "my plugïn"
        links = links or {}
        files = {"plugin.json": self.manifest(), "README.md": "", **(files or {})}
        contents = {
            os.path.normpath(root / path): as_bytes(content)
            for path, content in files.items()
            if content is not None and path not in links
        }
        targets = {os.path.normpath(root / p): to.format(root=root) for p, to in links.items()}
        if self.medium == "memory":
            return MemoryFileSystem(contents, targets), root
        for path in (*contents, *targets):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        for path, content in contents.items():
            with open(path, "wb") as file:
                file.write(content)
        for path, target in targets.items():
            os.symlink(target, path)
        return DiskFileSystem(), root

    def load(self, files=None, links=None, host_tools=None, **limits):
        return load_agent_plugin(*self.build(files, links), host_tools, limits=LoadLimits(**limits))

    def problems(self, result):
        return [(d.section, d.rule, d.origin) for d in result.diagnostics]


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


@pytest.fixture(params=["disk", "memory"])
def builder(request, tmp_path):
    return PluginBuilder(request.param, tmp_path.resolve())


@pytest.fixture
def disk(tmp_path):
    return PluginBuilder("disk", tmp_path.resolve())


@pytest.fixture(scope="session")
def memory(tmp_path_factory):
    """A builder in memory, for rules about a file's content, where the disk plays no part."""
    return PluginBuilder("memory", tmp_path_factory.getbasetemp())
