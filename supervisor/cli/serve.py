"""`plugsup serve` and `plugsup call`."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.kernel_command import json_object, kernel_options, plugin_option, with_kernel
from supervisor.cli.options import VerboseCommand, folders_argument, json_option
from supervisor.cli.printing import say_json, say_text, warn
from supervisor.cli.prompts import ask_approval

if TYPE_CHECKING:
    from supervisor.kernel import Kernel, Progress


@click.command(cls=VerboseCommand)
@folders_argument
@kernel_options
def serve(**options: Any) -> int:
    """Serve the plugins to an agent, as one MCP server on stdio.

    Put this command in your agent's MCP config. DIR is a plugin's folder, or an installed plugin's
    name. With none, all your plugins are served. The log goes to stderr.
    """

    async def main(kernel: "Kernel") -> int:
        from supervisor.gateway import serve_stdio

        await serve_stdio(kernel)
        return 0

    return with_kernel(main, serving=True, **options)


@click.command(cls=VerboseCommand)
@click.argument("tool")
@click.argument("arguments", metavar="[JSON]", default="{}", callback=json_object)
@plugin_option
@kernel_options
@json_option
def call(tool: str, arguments: dict[str, Any], as_json: bool, **options: Any) -> int:
    """Call one tool and print its result.

    TOOL is a full name, as `plugsup tools` lists it. JSON is an object of its arguments, such as
    '{"text": "hello"}'.
    """

    def on_progress(step: "Progress") -> None:
        total = f"/{step.total}" if step.total else ""
        warn(f"progress {step.progress}{total} {step.message or ''}".rstrip())

    async def main(kernel: "Kernel") -> int:
        from supervisor.kernel import Caller

        caller = Caller("call", workspace=kernel.workspace)
        ask = ask_approval if sys.stdin.isatty() else None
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
