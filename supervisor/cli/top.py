"""`plugsup top`: a live table of the daemon's children."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.control import ask_daemon, child_name, daemon_summary, format_memory
from supervisor.cli.options import json_option, socket_option
from supervisor.cli.printing import say, say_json, say_table
from supervisor.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

TITLES = ("CHILD", "STATE", "RESTARTS", "MEMORY", "CPU%", "CALLS/S", "P50 MS", "ERRORS", "REFUSED")
COLOURS = {"running": "green", "starting": "yellow", "backoff": "yellow", "ejected": "red"}


@click.command()
@socket_option
@json_option
def top(socket: str | None, as_json: bool) -> None:
    """Watch the plugins' CPU, memory and calls in the daemon.

    The table is updated every second until Ctrl-C. If stdout is not a terminal, it is printed once.
    """
    status = ask_daemon(socket, "status")
    if as_json:
        say_json(status)
    elif sys.stdout.isatty():
        _watch(socket, status)
    else:
        say(daemon_summary(status["daemon"]))
        say_table([TITLES, *map(_cells, status["children"])])


def _watch(socket: str | None, status: dict[str, Any]) -> None:
    from rich.live import Live
    from rich.text import Text

    live = Live(_screen(status), screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), live:
        while True:
            live.refresh()
            time.sleep(1)
            try:
                live.update(_screen(ask_daemon(socket, "status")))
            except click.ClickException as error:  # It may only be restarting.
                live.update(Text(error.message, "red"))


def _screen(status: dict[str, Any]) -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    figures = (Column(title, justify="right", min_width=len(title)) for title in TITLES[2:])
    columns = Column(TITLES[0], overflow="fold"), Column(TITLES[1], min_width=8), *figures
    table = Table(*columns, box=None, padding=(0, 1, 0, 0))
    # The busiest first, since a long table is cut at the foot of the screen.
    for row in sorted(status["children"], key=lambda row: (not row["pid"], -(row["cpu"] or 0))):
        # As Text, or rich would read markup in a name.
        name, state, *rest = (Text(printable(cell)) for cell in _cells(row))
        state.stylize(COLOURS.get(row["state"], "dim"))
        table.add_row(name, state, *rest)
    return Group(Text(printable(daemon_summary(status["daemon"]))), table)


def _cells(row: dict[str, Any]) -> list[str]:
    rates = (row[key] for key in ("cpu", "calls_per_second", "p50_ms"))
    return [
        child_name(row) + (f" ({row['scope']})" if row["scope"] else ""),
        row["state"],
        str(row["restarts"]),
        format_memory(row),
        *("-" if rate is None else f"{rate:.1f}" for rate in rates),
        str(row["errors"]),
        str(row["refusals"]),
    ]
