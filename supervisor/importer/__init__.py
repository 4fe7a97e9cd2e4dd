"""Wrap bare MCP servers as generated plugins, for `plugsup import` and `plugsup add`.

A bare server is a command or a URL with no plugin around it. `scan` takes each server in the
clients' config files through these steps. One from `command_line` joins at `launchers`.

    locations       find the clients' files
    server_tables   read each entry as a `BareServer` (with documents, references, client_rules)
    launchers       strip what only starts the server, such as `sh -c` or mcp-remote
    wrapper         make its mcp.json entry (with credentials, commands, proposals)
    planner         name the plugin and its secrets, in a `PluginPlan`
    results         install and prepare the plugin
    rewrite         put plugsup in the client's file (with jsonc, codex_toml)

This package starts no server and never uses the terminal. None of its messages quotes a value from
a client's file, since any value may be a credential.
"""
