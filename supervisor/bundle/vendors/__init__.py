"""Load plugins that were made for Claude Code, Codex, Cursor or Gemini CLI, as standard values.

`layouts` is the table of what differs between these vendors. `manifest` finds a vendor's manifest;
`skills`, `servers` and `options` load what it declares; `not_run` names the rest. They forgive what
those clients forgive, but keep the standard's containment and limits.
"""
