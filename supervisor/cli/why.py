"""`plugsup why`: run a plugin's servers, or one call, under watch, and list what was refused."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli import terminal
from supervisor.cli.config_access import find_plugin_root
from supervisor.cli.errors import expected_errors
from supervisor.cli.kernel_command import json_object, kernel_options, with_kernel
from supervisor.cli.options import VerboseCommand
from supervisor.cli.terminal import plural, say
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.kernel import Kernel, StartReport, ToolResult

SHOWN_LINES = 10
SHORT_RESULT = 1000
# A server may go on setting itself up, as by connecting to its database, after it has listed.
SETTLE_SECONDS = 0.3


@click.command(cls=VerboseCommand)
@click.argument("plugin")
@click.argument("tool", required=False)
@click.argument("arguments", metavar="[JSON]", default="{}", callback=json_object)
@kernel_options
@terminal.json_option
def why(
    plugin: str, tool: str | None, arguments: dict[str, Any], as_json: bool, **options: Any
) -> int:
    """Show what the sandbox refuses a plugin, and how to allow it.

    It starts the plugin's servers, with the sandbox still on, and lists the files, hosts and
    sockets that they are refused. With TOOL, a full name as `plugsup tools` lists it, it also makes
    that call, with JSON as the arguments. It grants nothing.
    """
    with expected_errors():
        from supervisor.kernel import Caller, ChildOptions
        from supervisor.settings import LONG_CALL
        from supervisor.store import load_config

        root = find_plugin_root(plugin, load_config(options["config"]))

    async def main(kernel: "Kernel") -> int:
        import trio

        name = next((n for n, each in kernel.plugins.items() if each.plugin.root == root), None)
        if name is None:
            return 1  # The log has said why it did not load.
        caller, result = Caller("why", workspace=kernel.workspace), None
        await kernel.start_servers(name, caller)
        if tool is None:
            await trio.sleep(SETTLE_SECONDS)
        reports = await kernel.report_on(name, caller)
        if tool and (known := kernel.known_tool(tool)) and known.plugin == name:
            ask = terminal.ask_approval if sys.stdin.isatty() else None
            result = await kernel.call_tool(tool, arguments, caller=caller, ask=ask)
            # Many servers give an error's text as an ordinary, short result.
            error = result.text if result.is_error or len(result.text) < SHORT_RESULT else ""
            strings = list(_strings(arguments))
            later = await kernel.report_on(name, caller, error, strings)
            reports = [
                start.with_refusals_of(end) for start, end in zip(reports, later, strict=True)
            ]
        elif tool and not any(report.error for report in reports):
            tools = f"plugsup tools {kernel.plugins[name].cli_name}"
            terminal.warn(f"{name} has no tool {tool}. `{tools}` lists the full names")
            return 1
        if as_json:
            terminal.say_json(_to_json(reports, result))
        else:
            _print(name, reports, result)
        return 0

    children = ChildOptions(call_timeout=LONG_CALL, watched=root)
    return with_kernel(main, reports_failures=True, folders=(root,), children=children, **options)


def _strings(value: object) -> Iterator[str]:
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str(text):
                yield text
            case dict(members):
                waiting += members.values()
            case list(items):
                waiting += items


def _to_json(reports: list["StartReport"], result: "ToolResult | None") -> dict[str, object]:
    refused = [(each, report.server) for report in reports for each in report.refused]
    refused.sort(key=lambda pair: -pair[0].evidence)
    keys = "server", "tools", "error", "watch_error"
    return {
        "refused": [{**each.to_json(), "server": server} for each, server in refused],
        "servers": [{key: getattr(report, key) for key in keys} for report in reports],
        "result": result.data if result else None,
    }


def _print(plugin: str, reports: list["StartReport"], result: "ToolResult | None") -> None:
    if not reports:
        say(f"{plugin} has no server to start.")
    titles = [f"{plugin}/{report.server}" if len(reports) > 1 else plugin for report in reports]
    for title, report in zip(titles, reports, strict=True):
        if report.error:
            _quote(f"{title} did not start:", report.error)
        else:
            say(f"{title} started, and has {plural(report.tools or 0, 'tool')}.")
    if result:
        heading = "The call failed:" if result.is_error else "The call returned:"
        _quote(heading, result.text or json.dumps(result.data))
    for title, report in zip(titles, reports, strict=True):
        _print_refusals(
            title, report, has_failed=bool(report.error or (result and result.is_error))
        )
    if any(each.grant for report in reports for each in report.refused):
        say("")
        say("Nothing was granted. A plugin can ask for anything, so grant only what it needs.")


def _quote(heading: str, text: str) -> None:
    """Print a server's text behind a bar, so that none of it can pass for our advice."""
    say(heading)
    lines = text.splitlines()
    for line in lines[:SHOWN_LINES]:
        say(f"  | {printable(line, 400)}")
    if len(lines) > SHOWN_LINES:
        say(f"  ({plural(len(lines) - SHOWN_LINES, 'more line')})")


def _print_refusals(title: str, report: "StartReport", has_failed: bool) -> None:
    if report.watch_error:
        say(f"Files and sockets can't be watched, so only hosts are listed: {report.watch_error}")
    if not report.refused:
        if report.is_watched or not report.error:
            say(f"{title} was refused {'no host' if report.watch_error else 'nothing'}.")
        return
    if not has_failed:
        say(f"{title} reported no failure, but was refused these:")
    elif report.refused[0].is_likely_cause or report.refused[-1].is_futile:
        say(f"{title} was refused these, the most likely cause first:")
    else:
        say(f"{title} was refused these, though its error points to none of them:")
    for refused in report.refused:
        say("")
        say(f"  {refused.kind} {refused.target}")
        if refused.note:
            say(f"    {'CAUTION' if refused.credential else 'Note'}: {refused.note}")
        if refused.grant:
            say(f"    {refused.grant}")
