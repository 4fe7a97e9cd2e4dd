"""The table of what differs between the vendors' plugin layouts."""

from collections.abc import Mapping

from msgspec import Struct


class VendorLayout(Struct, frozen=True):
    """Where one vendor's client looks for the parts of a plugin, and how it reads them.

    mcp_files        The default files of servers. The first that exists counts.
    not_run          The manifest fields of what plugsup doesn't run, each with its default path.
    replacing        The manifest fields that replace their default path. Others add to it.
    skill_depth      How many folders deep a skill may lie.
    bare_references  Whether `$NAME` is a reference, like `${NAME}`.
    exports_options  Whether a server gets every declared option as a variable, without naming it.
    """

    name: str
    manifest: str
    mcp_files: tuple[str, ...]
    not_run: Mapping[str, str | None]
    replacing: tuple[str, ...] = ()
    skill_depth: int = 1
    bare_references: bool = False
    exports_options: bool = False


_COMMON = {"commands": "commands", "agents": "agents", "hooks": "hooks/hooks.json"}

# In the order of preference.
LAYOUTS = (
    VendorLayout(
        name="claude",
        manifest=".claude-plugin/plugin.json",
        mcp_files=(".mcp.json",),
        not_run={
            **_COMMON,
            "lspServers": ".lsp.json",
            "outputStyles": "output-styles",
            "workflows": "workflows",
            "themes": "themes",
            "monitors": "monitors/monitors.json",
            "settings": "settings.json",
            "bin": "bin",
            "channels": None,
            "dependencies": None,
        },
    ),
    VendorLayout(
        name="codex",
        manifest=".codex-plugin/plugin.json",
        mcp_files=(".mcp.json",),
        not_run={**_COMMON, "apps": ".app.json"},
        replacing=("mcpServers",),
        skill_depth=6,
    ),
    VendorLayout(
        name="cursor",
        manifest=".cursor-plugin/plugin.json",
        mcp_files=("mcp.json", ".mcp.json"),
        not_run={**_COMMON, "rules": "rules"},
        replacing=("mcpServers", "skills"),
    ),
    VendorLayout(
        name="gemini",
        manifest="gemini-extension.json",
        mcp_files=(),
        not_run={
            **_COMMON,
            "contextFileName": "GEMINI.md",
            "policies": "policies",
            "themes": None,
            "excludeTools": None,
        },
        bare_references=True,
        exports_options=True,
    ),
)
