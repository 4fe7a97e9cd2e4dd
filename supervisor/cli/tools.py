"""`plugsup tools`."""

import math
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.printing import complain, json_option, say, say_json
from supervisor.cli.serving import folders_argument, kernel_options, with_kernel

if TYPE_CHECKING:
    from supervisor.kernel import Kernel


@click.command()
@folders_argument
@kernel_options
@json_option
def tools(as_json: bool, **options: Any) -> int:
    """Start the plugins and list their tools."""

    async def main(kernel: "Kernel") -> int:
        await kernel.list_tools()
        for child in kernel.status():
            if child.state == "starting" and not child.restarts:
                complain(f"{child.plugin}/{child.name}: waiting for it to start")
        listed = await kernel.list_tools(wait=math.inf)
        if as_json:
            say_json({"tools": [tool.definition for tool in listed]})
        else:
            width = max((len(tool.name) for tool in listed), default=0)
            for tool in listed:
                summary = " ".join(tool.description.split())
                say(f"{tool.name:{width}}  {summary[:100]}{'...' * (len(summary) > 100)}".rstrip())
        return int(bool(kernel.rejected) or any(c.state != "running" for c in kernel.status()))

    return with_kernel(main, **options)
