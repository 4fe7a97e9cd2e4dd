"""Load plugins that were made for Claude Code, Codex, Cursor or Gemini CLI, as standard values.

`manifest` has the table of what differs between these vendors, and finds a vendor's manifest;
`skills`, `servers` and `options` load what it declares; `not_run` names the rest. They forgive what
those clients forgive, but keep the standard's containment and limits.
"""
