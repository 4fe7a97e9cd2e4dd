"""What differs between the vendors' layouts."""

from collections.abc import Mapping

import attrs


@attrs.frozen
class VendorLayout:
    name: str
    manifest: str
    # The first that exists counts.
    mcp_files: tuple[str, ...]
    # What plugsup doesn't run: each manifest field, with the place where it is found unasked.
    others: Mapping[str, str | None]
    # The manifest fields that replace the default place, where the others add to it.
    replacing: tuple[str, ...] = ()
    # How many folders deep a skill may lie.
    skill_depth: int = 1
    # Whether $NAME is a reference too.
    bare_references: bool = False
    # Whether a server gets every declared option as a variable, without naming it.
    exports_options: bool = False


_COMMON = {"commands": "commands", "agents": "agents", "hooks": "hooks/hooks.json"}

# In the order of preference.
LAYOUTS = (
    VendorLayout(
        "claude",
        ".claude-plugin/plugin.json",
        (".mcp.json",),
        {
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
        "codex",
        ".codex-plugin/plugin.json",
        (".mcp.json",),
        {**_COMMON, "apps": ".app.json"},
        replacing=("mcpServers",),
        skill_depth=6,
    ),
    VendorLayout(
        "cursor",
        ".cursor-plugin/plugin.json",
        ("mcp.json", ".mcp.json"),
        {**_COMMON, "rules": "rules"},
        replacing=("mcpServers", "skills"),
    ),
    VendorLayout(
        "gemini",
        "gemini-extension.json",
        (),
        {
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
