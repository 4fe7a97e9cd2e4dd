"""What the shell offers for a command's arguments."""

import re
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

# By the name of the argument.
_PLUGINS = ("plugin", "plugins", "target")
_PATHS = {"folders": "dir", "data_dir": "dir", "workspace": "dir"}
_PATHS |= dict.fromkeys(("config", "source", "read", "write"), "file")
# A shell gets these as lines of comma-separated words, and may put them on its command line.
_PLAIN = re.compile(r"\w[\w.-]*")


class _CompletingString(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        if param.name in _PATHS:
            return [CompletionItem(incomplete, type=_PATHS[param.name])]
        names = [each for each in _names(ctx) if each.startswith(incomplete)]
        return [*map(CompletionItem, names)] or [CompletionItem(incomplete, type="dir")]


def add_completion(command: click.Command) -> None:
    for param in command.params:
        if param.name in (*_PLUGINS, *_PATHS) and param.type is click.STRING:
            param.type = _CompletingString()


def _names(context: click.Context) -> list[str]:
    with suppress(Exception):  # A traceback in the middle of a command line helps nobody.
        from supervisor.store import load_config

        config = load_config(context.params.get("config"))
        names = {each.name for each in config.installed.values()}
        if context.command.name not in ("update", "remove"):
            names |= config.plugins.keys() - config.implied_keys
        return sorted(filter(_PLAIN.fullmatch, names))
    return []
