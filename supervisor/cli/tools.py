"""`plugsup tools`."""

import math
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.printing import json_option, say, say_json, warn
from supervisor.cli.serve import folders_argument, kernel_options, with_kernel

if TYPE_CHECKING:
    from supervisor.kernel import Kernel, Tool


@click.command()
@folders_argument
@kernel_options
@json_option
def tools(as_json: bool, **options: Any) -> int:
    """Start the plugins and list their tools, with what they cost a model's context."""

    async def main(kernel: "Kernel") -> int:
        await kernel.list_tools()
        for child in kernel.status():
            if child.state == "starting" and not child.restarts:
                warn(f"{child.plugin}/{child.name}: waiting for it to start")
        listed = await kernel.list_tools(wait=math.inf)
        costs = _costs(kernel, listed)
        if as_json:
            say_json({"tools": [tool.definition for tool in listed], **costs})
        else:
            width = max((len(tool.name) for tool in listed), default=0)
            for tool in listed:
                summary = " ".join(tool.description.split())
                say(f"{tool.name:{width}}  {summary[:100]}{'...' * (len(summary) > 100)}".rstrip())
            _say_costs(costs)
        return int(bool(kernel.rejected) or any(c.state != "running" for c in kernel.status()))

    return with_kernel(main, **options)


def _costs(kernel: "Kernel", listed: list["Tool"]) -> dict[str, Any]:
    from supervisor.gateway.tool_view import BYTES_PER_TOKEN, ToolView, tokens_of

    menu, plugins = ToolView(kernel), dict[str, Any]()
    for (plugin, server), cost in menu.costs(listed).items():
        entry = plugins.setdefault(plugin, {"plugin": plugin, "tokens": 0, "servers": []})
        entry["tokens"] += cost.tokens
        facts = {"tokens": cost.tokens, "budget": cost.budget, "deferred": cost.is_deferred}
        entry["servers"].append({"name": server, **facts})
    return {
        "plugins": list(plugins.values()),
        "listed_tokens": sum(map(tokens_of, menu.present(listed))),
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
