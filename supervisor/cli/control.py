"""The commands that operate a running daemon. None of them loads the kernel."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import click

from supervisor.cli.printing import json_option, say, say_json
from supervisor.connect.address import DaemonError, dial, find_socket, read_answer
from supervisor.daemon.log_format import format_log_line
from supervisor.text import printable

ANSWER_TIMEOUT = 60
TITLES = ("CHILD", "STATE", "PID", "RESTARTS", "SANDBOX", "MEMORY", "CAPS", "SCOPE", "LAST EXIT")

socket_option = click.option("--socket", metavar="PATH", help="The daemon's socket.")
target_argument = click.argument("target", metavar="PLUGIN[/SERVER]")


def stream_from_daemon(
    socket: str | None, command: str, **arguments: object
) -> Iterator[dict[str, Any]]:
    """The daemon's answer, and then whatever it goes on to send."""
    try:
        with dial(find_socket(socket), command, **arguments) as link, link.makefile("rb") as lines:
            link.settimeout(ANSWER_TIMEOUT)
            yield read_answer(lines.readline())
            link.settimeout(None)
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
    except DaemonError as fault:
        raise click.ClickException(str(fault)) from None
    except (TimeoutError, ConnectionResetError):
        raise click.ClickException("the daemon did not answer. See its log") from None


def ask_daemon(socket: str | None, command: str, **arguments: object) -> dict[str, Any]:
    return next(stream_from_daemon(socket, command, **arguments))


def child_name(row: dict[str, Any]) -> str:
    return f"{row['plugin']}/{row['name']}"


def format_memory(row: dict[str, Any]) -> str:
    return "-" if row["rss"] is None else f"{row['rss'] / 2**20:.1f}M"


def daemon_summary(daemon: dict[str, Any]) -> str:
    minutes, seconds = divmod(daemon["uptime"], 60)
    facts = [
        f"plugsup {daemon['version']}, pid {daemon['pid']}",
        f"up {minutes // 60}:{minutes % 60:02}:{seconds:02}",
        *(f"{count} {noun}{'s' * (count != 1)}" for noun, count in _counts(daemon)),
    ]
    return ", ".join(facts + [daemon["http"]] * bool(daemon["http"]))


def _counts(daemon: dict[str, Any]) -> list[tuple[str, int]]:
    return [("plugin", len(daemon["plugins"])), ("agent", daemon["agents"])]


def say_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def _caps(row: dict[str, Any]) -> str | None:
    limits = row["limits"]
    if len(set(limits.values())) > 1:
        return "hard: " + ",".join(key for key, strength in limits.items() if strength == "hard")
    return next(iter(limits.values()), None)


@click.command()
@socket_option
@json_option
def status(socket: str | None, as_json: bool) -> int:
    """Show the daemon's children."""
    found = ask_daemon(socket, "status")
    if as_json:
        say_json(found)
        return 0
    daemon, children = found["daemon"], found["children"]
    say(daemon_summary(daemon))
    rows = [
        [
            child_name(row),
            *(row[key] for key in ("state", "pid", "restarts", "sandbox")),
            format_memory(row),
            _caps(row),
            row["scope"] or "shared",
            row["last_exit"],
        ]
        for row in children
    ]
    say_table([TITLES, *rows] if rows else [])
    for folder in daemon["rejected"]:
        say(f"Not loaded: {folder}. `plugsup check` says why")
    if daemon["config_error"]:
        say(f"The last reload failed: {daemon['config_error']}")
    return 0


@click.command()
@click.argument("plugin", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing as lines come.")
@click.option("--last", type=click.IntRange(0, 10_000), default=100, help="How many lines; 100.")
@socket_option
@json_option
def logs(socket: str | None, as_json: bool, **wanted: Any) -> int:
    """Show the daemon's log, for all plugins or for the one named PLUGIN."""
    answers = stream_from_daemon(socket, "logs", **wanted)
    for entry in chain(next(answers)["entries"], answers):
        if as_json:
            say_json(entry)
        else:
            say(f"{entry.pop('time')} {format_log_line(**entry)}")
    return 0


def _act_on_children(name: str, help: str) -> click.Command:
    @click.command(name, help=help)
    @target_argument
    @socket_option
    @json_option
    def act(target: str, socket: str | None, as_json: bool) -> int:
        plugin, _, server = target.partition("/")
        found = ask_daemon(socket, name, plugin=plugin, name=server or None)
        if as_json:
            say_json(found)
        else:
            say_table([[child_name(row), row["state"], row["scope"]] for row in found["children"]])
        return 0

    return act


restart = _act_on_children("restart", "Restart a plugin's children, or one of them.")
eject = _act_on_children("eject", "Stop children and withdraw their tools, until `restore`.")
restore = _act_on_children("restore", "Give ejected children a trial now.")


@click.command()
@socket_option
@json_option
def reload(socket: str | None, as_json: bool) -> int:
    """Have the daemon read its config and plugins again, and restart what changed."""
    found = ask_daemon(socket, "reload")
    if as_json:
        say_json(found)
    else:
        say_table(list(found["changes"].items()) or [["Nothing changed."]])
    return 0


@click.command()
@socket_option
@json_option
def describe(socket: str | None, as_json: bool) -> int:
    """Show who provides what in the daemon: tools, hooks, seams and extensions."""
    found = ask_daemon(socket, "describe")
    if as_json:
        say_json(found)
        return 0
    for section, members in found.items():
        say(f"{section}:" if members else f"{section}: none")
        rows = members.items() if isinstance(members, dict) else zip(members)
        say_table([["", *row] for row in rows])
    return 0
