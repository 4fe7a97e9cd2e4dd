"""What the commands that run a kernel share. Importing this does not load the kernel."""

import json
import os
import shlex
from collections.abc import Awaitable, Callable, Container
from typing import TYPE_CHECKING, Any, get_args

import click

from supervisor.cli.errors import as_failure, require_linux
from supervisor.cli.options import combine, config_option, option, repeatable
from supervisor.settings import Sandbox

if TYPE_CHECKING:
    from supervisor.agent.models.interface import Model
    from supervisor.kernel import Kernel

TIERS = click.Choice(get_args(Sandbox))

plugin_option = repeatable("--plugin", "DIR", "Load only this plugin folder or name.", "folders")
kernel_options = combine(
    config_option,
    option("--workspace", "DIR", "What ${WORKSPACE} means in grants. Default: this folder."),
    option("--data-dir", "DIR", "Where plugins that are run from a folder keep their data."),
    option("--sandbox", None, "The sandbox for all plugins; auto is the strongest.", type=TIERS),
    repeatable("--with", "NAME", "Turn on a bundled plugin, or a preset of them.", "bundled"),
    repeatable("--without", "NAME", "Leave out a bundled plugin."),
)


def with_kernel(main: Callable[["Kernel"], Awaitable[int]], **options: Any) -> int:
    """Load the kernel's modules, and pass everything to `kernel_runner.run_kernel`."""
    require_linux()
    from supervisor.cli.kernel_runner import run_kernel

    return run_kernel(main, **options)


def json_object(_context: click.Context, _parameter: click.Parameter, text: str) -> dict[str, Any]:
    """The callback of a parameter whose value is a JSON object."""
    import msgspec

    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it must be a JSON object: {error}.") from None


def resolve_models(names: list[str], window: int | None = None) -> list["Model"]:
    """Make a model for each PROVIDER:NAME, with its key from the environment or the store."""
    from supervisor.agent import ModelError, resolve_model
    from supervisor.store import SecretStore, state_path

    find_secret = SecretStore(state_path(), os.environ).find
    with as_failure(ModelError):
        return [resolve_model(name, window=window, find_secret=find_secret) for name in names]


def command_with_same_options(words: list[str], leaving_out: Container[str]) -> str:
    """A command line of these words, and the options that the present command was given."""
    context, words = click.get_current_context(), ["plugsup", *words]
    for parameter in context.command.params:
        if parameter.name not in leaving_out and (given := context.params[parameter.name or ""]):
            for value in given if isinstance(given, tuple) else [given]:
                words.append(parameter.opts[0])
                if value is not True:
                    words.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return shlex.join(words)
