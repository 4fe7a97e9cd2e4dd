"""Fuzz the loader with a plugin's folder, in any layout.

In an input, a line `@PATH` begins a file, and `@PATH>TO` is a symlink.
"""

import json
import posixpath
from urllib.parse import urlsplit

from supervisor.bundle import (
    Diagnostic,
    LoadLimits,
    MemoryFileSystem,
    RemoteServer,
    load_agent_plugin,
)
from supervisor.bundle.marketplace import ENTRY_FILE, Marketplace, read_marketplace

OUTSIDE = {"/out/SKILL.md": "---\nname: out\ndescription: CANARY\n---\nCANARY"}
SCHEMAS = "https://agent-plugins.org/schemas/1.0.0"
SKILL = (
    "---\nname: tidy\ndescription: >\n  Tidy up.\nlicense: 'MIT'\n"
    'allowed-tools: [Read, "B\\x41"]\n'
    "metadata:\n  a: &x {b: !!str 1.10}\n  c:\n  - *x\n---\n# Body\n"
)
PROGRAM = {"command": "./bin/x", "args": ["${PLUGIN_DATA}/d"], "env": {"A": "${B}"}, "cwd": "./w"}
REMOTE = {"url": "https://a.example:8443/mcp", "headers": {"X-A": "b"}}
LOOSE = {
    "a": {"command": "${CLAUDE_PLUGIN_ROOT}/x", "args": [1, "${V:-d}"], "env": {"K_TOKEN": "$T"}},
    "b": {"type": "http", "url": "https://${user_config.R}.example/", "headers": {"A": "${env:T}"}},
    "c": {"httpUrl": "http://[::1]:80/sse", "bearer_token_env_var": "T", "enabled": True},
    "d": {"command": "npx", "args": ["mcp-remote", "https://b.example"], "cwd": "${WORKSPACE}"},
    "e": {"url": "${U:-https://c.example}", "env_http_headers": {"A": "B"}, "http_headers": {}},
}
VENDOR = {"name": "My Café", "version": "1", "author": {"name": "A"}, "commands": ["./c.md"]}
OPTION = {"type": "string", "default": "us", "sensitive": False, "required": True}
ENTRIES = [
    {"name": "a", "source": "./skills", "strict": False, "skills": ["./tidy"], "description": "A"},
    {"name": "b", "source": {"source": "github", "repo": "o/r", "ref": "v1", "sha": "a" * 40}},
    {"name": "c", "source": {"source": "git-subdir", "url": "git@g.example:r", "path": "p/q"}},
    {"name": "d", "source": {"source": "local", "path": "."}, "mcpServers": {"s": PROGRAM}},
]


def pack(files):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in files.items()}
    texts |= {"skills/tidy/SKILL.md": SKILL, "skills/out>../../out": ""}
    return "".join(f"\n@{path}\n{text}" for path, text in texts.items()).encode()


STANDARD = {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "p"}
ASKS = {"read": ["~/n"], "write": ["${WORKSPACE}"], "hosts": ["a.example"], "secrets": ["T"]}
OURS = {"dev.plugsup": {"extensions": {"e": PROGRAM}, "permissions": ASKS}}
SERVERS = {"a": {"type": "stdio", **PROGRAM}, "b": {"type": "streamable-http", **REMOTE}}
SEEDS = [
    pack(files)
    for files in [
        {"plugin.json": {**STANDARD, "keywords": ["k"], "author": {}, "extensions": OURS}},
        {
            "plugin.json": STANDARD,
            "mcp.json": {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": SERVERS},
        },
        {
            ".claude-plugin/plugin.json": {**VENDOR, "userConfig": {"R": OPTION}, "skills": "./*"},
            ".mcp.json": LOOSE,
        },
        {
            ".codex-plugin/plugin.json": {"mcpServers": ["./m.json"], "skills": ["./skills/*"]},
            "m.json": {"mcpServers": LOOSE},
        },
        {
            ".cursor-plugin/plugin.json": {"variables": {"properties": {"R": OPTION}}},
            "mcp.json": {"mcpServers": LOOSE},
            "SKILL.md": "---\ndescription: Use when: planning\n---\nText",
        },
        {"gemini-extension.json": {"mcpServers": LOOSE, "settings": [{"envVar": "T", **OPTION}]}},
        {".claude-plugin/marketplace.json": {"metadata": {"pluginRoot": "."}, "plugins": ENTRIES}},
    ]
]
WORDS = ["${PLUGIN_ROOT}", "${PLUGIN_DATA}", "${/}", "${HOME}", "${X:-", "../out", "/out", "**"]
WORDS += ["sk-", "http://", "localhost", "---", "&x ", "*x", "<<: ", "? ", "- ", ": ", "%YAML 1.1"]


def check(data):
    files, links = dict(OUTSIDE), {}
    for part in data.split(b"\n@")[1:]:
        head, _, content = part.partition(b"\n")
        path, is_link, to = head.decode(errors="surrogateescape").partition(">")
        if len(path) < 255 and "\0" not in path + to and ".." not in path and path.strip("./"):
            if is_link:
                links[f"/p/{path}"] = to or "."
            else:
                files[f"/p/{path}"] = content
    fs = MemoryFileSystem(files, links)
    listing = read_marketplace(fs, "/p")
    if isinstance(listing, Diagnostic):
        check_diagnostic(listing)
    for listed in listing.plugins[:6] if isinstance(listing, Marketplace) else ():
        assert (listed.name + listed.description + (listed.problem or "")).isprintable()
        assert not _leaves(listed.subfolder)
        assert not listed.url or listed.url.startswith(("https://", "ssh://", "git@"))
        if not listed.problem:
            _load(MemoryFileSystem({**files, f"/p/{ENTRY_FILE}": listed.entry}, links))
    return _load(fs) or isinstance(listing, Marketplace)


def check_diagnostic(diagnostic):
    assert (diagnostic.origin + diagnostic.message).isprintable()
    assert 0 < len(diagnostic.message) <= 10 * LoadLimits().message_length


def _load(fs):
    plugin = load_agent_plugin(fs, "/p")
    for diagnostic in plugin.diagnostics:
        check_diagnostic(diagnostic)
    if not plugin.ok:
        return False
    assert 0 < len(plugin.name) <= 64
    assert set(plugin.name) <= set("abcdefghijklmnopqrstuvwxyz0123456789-.")
    assert plugin.name[0].isalnum()
    asked = [*(entry for _, entry in plugin.permissions), *plugin.permissions.env, *plugin.optional]
    assert "".join(asked).isprintable()
    for server in (*plugin.servers, *plugin.extensions):
        assert server.name.isprintable()
        check_server = _check_remote if isinstance(server, RemoteServer) else _check_program
        check_server(server)
    for skill in plugin.skills.list():
        body = plugin.skills.load_body(skill.name)
        assert isinstance(body, str)
        assert b"CANARY" not in (skill.name + skill.description + body).encode()
        assert 0 < len(skill.description) <= 1024
    return True


def _check_program(server):
    """The command must be fit for execve, and stay in its folder."""
    words = [server.command, *server.args, *server.env, *server.env.values(), server.cwd or ""]
    assert b"\0" not in "".join(words).encode()
    assert all(name and "=" not in name for name in server.env)
    if not server.variables:
        assert not _leaves(server.command)
        anchor, _, below = (server.cwd or ".").partition("/")
        assert anchor in (".", "${PLUGIN_ROOT}", "${PLUGIN_DATA}")
        assert not _leaves(below.lstrip("/"))


def _check_remote(server):
    assert not set("".join([*server.headers, *server.headers.values()])) & set("\0\r\n")
    if not server.variables:
        parts = urlsplit(server.url)
        assert parts.scheme in ("http", "https")
        assert parts.hostname.isascii()
        assert parts.username is None
        assert parts.port != 0


def _leaves(path):
    return posixpath.normpath(path).split("/")[0] in ("", "..")
