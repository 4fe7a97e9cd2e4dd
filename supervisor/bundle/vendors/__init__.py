"""Plugins in the layouts of Claude Code, Codex, Cursor and Gemini CLI, as standard values.

`layouts` is the table of what differs. The rest forgives what those clients forgive, and keeps
the standard's containment and limits.
"""
