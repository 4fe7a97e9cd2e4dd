"""Short ways to declare an option, and the options that many commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import click

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def option(name: str, metavar: str | None, help: str, dest: str = "", **more: Any) -> Decorator:
    """An option with a value. `dest` names its parameter, and `more` goes to `click.option`."""
    names = [name, dest] if dest else [name]
    return click.option(*names, metavar=metavar, help=help, **more)


def repeatable(name: str, metavar: str, help: str, dest: str = "", **more: Any) -> Decorator:
    return option(name, metavar, f"{help} May be repeated.", dest, multiple=True, **more)


def flag(name: str, help: str, dest: str = "") -> Decorator:
    return option(name, None, help, dest, is_flag=True)


def combine(*decorators: Decorator) -> Decorator:
    """One decorator that has the effect of these, written one below the other."""
    return lambda function: reduce(lambda inner, apply: apply(inner), decorators[::-1], function)


config_option = option("--config", "FILE", "Use this config file in place of the default one.")
folders_argument = click.argument("folders", metavar="[DIR]...", nargs=-1)
target_argument = click.argument("target", metavar="PLUGIN[/SERVER]")


def _note_verbose(context: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given:
        context.meta["verbose"] = True  # A command shares `meta` with the groups above it.


def is_verbose() -> bool:
    """Whether --verbose was given, before the command's name or after it."""
    return "verbose" in click.get_current_context().meta


_VERBOSE_HELP = "Also log, on stderr, each plugin's own stderr and when it starts and stops."
_VERBOSE = click.Option(
    ["--verbose"], is_flag=True, expose_value=False, callback=_note_verbose, help=_VERBOSE_HELP
)


class VerboseCommand(click.Command):
    """A command that takes --verbose. Like --help, that is not passed to its function."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(_VERBOSE)


class VerboseGroup(VerboseCommand, click.Group):
    """A group that takes --verbose, as do the commands that are declared on it."""

    command_class = VerboseCommand
