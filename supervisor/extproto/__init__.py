"""The extension protocol as values: its messages, its table of methods, and their JSON.

It knows no process and no run. The same values reach a plugin of the host's own.
"""
