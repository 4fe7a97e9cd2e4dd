"""`plugsup tools`: list the plugins' tools, and what they cost a model's context."""

import math
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.kernel_command import kernel_options, with_kernel
from supervisor.cli.options import VerboseCommand, folders_argument, json_option
from supervisor.cli.printing import say, say_json, warn

if TYPE_CHECKING:
    from supervisor.kernel import Kernel, Tool


@click.command(cls=VerboseCommand)
@folders_argument
@kernel_options
@json_option
def tools(as_json: bool, **options: Any) -> int:
    """Start the plugins and list their tools.

    It also estimates how many tokens of a model's context the tools take. DIR is a plugin's folder,
    or an installed plugin's name. With none, all your plugins are used.
    """

    async def main(kernel: "Kernel") -> int:
        await kernel.list_tools()
        for child in kernel.status():
            if child.state == "starting" and not child.restarts:
                warn(f"{child.plugin}/{child.name}: waiting for it to start")
        listed = await kernel.list_tools(wait=math.inf)
        costs = _token_costs(kernel, listed)
        if as_json:
            say_json({"tools": [tool.definition for tool in listed], **costs})
        else:
            width = max((len(tool.name) for tool in listed), default=0)
            for tool in listed:
                summary = " ".join(tool.description.split())
                cut = f"{summary[:100]}..." if len(summary) > 100 else summary
                say(f"{tool.name:{width}}  {cut}".rstrip())
            _say_costs(costs)
        return 1 if kernel.rejected or any(c.state != "running" for c in kernel.status()) else 0

    return with_kernel(main, **options)


def _token_costs(kernel: "Kernel", listed: list["Tool"]) -> dict[str, Any]:
    from supervisor.gateway.tool_view import BYTES_PER_TOKEN, ToolView, tokens_of

    view, plugins = ToolView(kernel), dict[str, Any]()
    for (plugin, server), cost in view.costs(listed).items():
        entry = plugins.setdefault(plugin, {"plugin": plugin, "tokens": 0, "servers": []})
        entry["tokens"] += cost.tokens
        fields = {"tokens": cost.tokens, "budget": cost.budget, "deferred": cost.is_deferred}
        entry["servers"].append({"name": server, **fields})
    return {
        "plugins": list(plugins.values()),
        "listed_tokens": sum(map(tokens_of, view.present(listed))),
        "token_estimate": f"bytes of compact JSON / {BYTES_PER_TOKEN}",
    }


def _say_costs(costs: dict[str, Any]) -> None:
    if not costs["plugins"]:
        return
    say("")
    for entry in costs["plugins"]:
        notes = (
            f"; {server['name'] or 'it'} is deferred, being over {server['budget']:,}"
            for server in entry["servers"]
            if server["deferred"]
        )
        say(f"{entry['plugin'] or '(skills)'}: {entry['tokens']:,} tokens{''.join(notes)}")
    say(f"A client is sent {costs['listed_tokens']:,} (estimated: {costs['token_estimate']}).")
