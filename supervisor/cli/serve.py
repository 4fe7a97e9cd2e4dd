"""`plugsup serve` and `call`, and the options of every command that runs a kernel."""

import json
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.options import TIERS, CommandFunction, config_option
from supervisor.cli.printing import json_option, require_linux, say, say_json, say_text, warn
from supervisor.cli.prompts import is_yes, plugin_option, read_line

if TYPE_CHECKING:
    from supervisor.kernel import Kernel, Progress


folders_argument = click.argument("folders", metavar="[DIR]...", nargs=-1)


def kernel_options(command: CommandFunction) -> CommandFunction:
    for option in (
        click.option("--without", metavar="NAME", multiple=True, help="Leave a bundled one out."),
        click.option(
            "--with", "bundled", metavar="NAME", multiple=True, help="A bundled plugin or preset."
        ),
        click.option("--sandbox", type=TIERS, help="The tier. auto is the strongest that works."),
        click.option("--data-dir", metavar="DIR", help="Keep the plugins' data folders here."),
        click.option("--workspace", metavar="DIR", help="${WORKSPACE}; by default, this folder."),
        config_option,
    ):
        command = option(command)
    return command


def with_kernel(main: Callable[["Kernel"], Awaitable[int]], **options: Any) -> int:
    require_linux()
    from supervisor.cli.kernel_runner import run_kernel

    return run_kernel(main, **options)


@click.command()
@folders_argument
@kernel_options
def serve(**options: Any) -> int:
    """Be one MCP server, on stdio, for all the plugins."""

    async def main(kernel: "Kernel") -> int:
        from supervisor.gateway import serve_stdio

        await serve_stdio(kernel)
        return 0

    return with_kernel(main, serving=True, **options)


def _json_object(context: click.Context, _: click.Parameter, text: str) -> dict[str, Any]:
    import msgspec

    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as fault:
        raise click.BadParameter(f"it must be a JSON object: {fault}.") from None


async def _ask(question: str) -> bool:
    for line in question.split("\n"):
        say(line, err=True)
    return is_yes(await read_line("[y/N] "))


@click.command()
@click.argument("tool")
@click.argument("arguments", metavar="[JSON]", default="{}", callback=_json_object)
@plugin_option
@kernel_options
@json_option
def call(tool: str, arguments: dict[str, Any], as_json: bool, **options: Any) -> int:
    """Call one tool and print its result."""

    def on_progress(step: "Progress") -> None:
        total = f"/{step.total}" if step.total else ""
        warn(f"progress {step.progress}{total} {step.message or ''}".rstrip())

    async def main(kernel: "Kernel") -> int:
        from supervisor.kernel import Caller

        caller, ask = Caller("call", "", kernel.workspace), _ask if sys.stdin.isatty() else None
        result = await kernel.call_tool(
            tool, arguments, caller=caller, on_progress=on_progress, ask=ask
        )
        if as_json:
            say_json(result.data)
        elif result.error and not kernel.known_tool(tool):
            warn(f"{result.text}. `plugsup tools` lists the names")
        else:
            say_text(result.text or json.dumps(result.data))
        return int(result.is_error)

    return with_kernel(main, **options)
