"""The commands that inspect and control a running daemon. None of them loads the kernel."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import click

from supervisor.cli.options import combine, json_option, option, socket_option, target_argument
from supervisor.cli.printing import plural, say, say_json, say_table
from supervisor.connect.address import DaemonError, dial, find_socket, read_answer
from supervisor.daemon.log_format import format_log_line

ANSWER_TIMEOUT = 60
TITLES = ("CHILD", "STATE", "PID", "RESTARTS", "SANDBOX", "MEMORY", "CAPS", "SCOPE", "LAST EXIT")

daemon_options = combine(socket_option, json_option)


def stream_from_daemon(
    socket: str | None, command: str, **arguments: object
) -> Iterator[dict[str, Any]]:
    """Send a command, and yield the daemon's answer and then whatever it goes on to send."""
    try:
        with dial(find_socket(socket), command, **arguments) as link, link.makefile("rb") as lines:
            link.settimeout(ANSWER_TIMEOUT)
            yield read_answer(lines.readline())
            link.settimeout(None)
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
    except DaemonError as error:
        raise click.ClickException(str(error)) from None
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
    parts = [
        f"plugsup {daemon['version']}, pid {daemon['pid']}",
        f"up {minutes // 60}:{minutes % 60:02}:{seconds:02}",
        plural(len(daemon["plugins"]), "plugin"),
        plural(daemon["agents"], "agent"),
        daemon["http"],
    ]
    return ", ".join(filter(None, parts))


def _format_limits(row: dict[str, Any]) -> str | None:
    """ "hard" or "soft" if all of a child's limits are, or else the names of the hard ones."""
    limits = row["limits"]
    if len(set(limits.values())) > 1:
        return "hard: " + ",".join(key for key, strength in limits.items() if strength == "hard")
    return next(iter(limits.values()), None)


@click.command()
@daemon_options
def status(socket: str | None, as_json: bool) -> None:
    """Show the state of each plugin process in the daemon."""
    answer = ask_daemon(socket, "status")
    if as_json:
        say_json(answer)
        return
    daemon, children = answer["daemon"], answer["children"]
    say(daemon_summary(daemon))
    rows = [
        [
            child_name(row),
            *(row[key] for key in ("state", "pid", "restarts", "sandbox")),
            format_memory(row),
            _format_limits(row),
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


@click.command()
@click.argument("plugin", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines until Ctrl-C.")
@option("--last", "N", "Show N lines. Default: 100.", type=click.IntRange(0, 10_000), default=100)
@daemon_options
def logs(socket: str | None, as_json: bool, **query: Any) -> None:
    """Show the daemon's log, with the plugins' stderr.

    With PLUGIN, only the lines of the plugin of that name are shown.
    """
    answers = stream_from_daemon(socket, "logs", **query)
    for entry in chain(next(answers)["entries"], answers):
        if as_json:
            say_json(entry)
        else:
            say(f"{entry.pop('time')} {format_log_line(**entry)}")


def _child_command(name: str, help: str) -> click.Command:
    """Make a command that acts on a plugin's children, or on one of its servers."""

    @click.command(name, help=help)
    @target_argument
    @daemon_options
    def act(target: str, socket: str | None, as_json: bool) -> None:
        plugin, _, server = target.partition("/")
        answer = ask_daemon(socket, name, plugin=plugin, name=server or None)
        if as_json:
            say_json(answer)
        else:
            say_table([[child_name(row), row["state"], row["scope"]] for row in answer["children"]])

    return act


restart = _child_command("restart", "Restart a plugin, or one of its servers, in the daemon.")
eject = _child_command("eject", "Stop a plugin or server, and hide its tools until `restore`.")
restore = _child_command("restore", "Start an ejected plugin or server again now.")


@click.command()
@daemon_options
def reload(socket: str | None, as_json: bool) -> None:
    """Make the daemon read its config and plugins again.

    Only the plugins that have changed are restarted.
    """
    answer = ask_daemon(socket, "reload")
    if as_json:
        say_json(answer)
    else:
        say_table(list(answer["changes"].items()) or [["Nothing changed."]])


@click.command()
@daemon_options
def describe(socket: str | None, as_json: bool) -> None:
    """Show which plugin provides each tool and hook in the daemon.

    Extensions, gates and seams (the parts of the agent loop that a plugin can replace) are listed
    too.
    """
    answer = ask_daemon(socket, "describe")
    if as_json:
        say_json(answer)
        return
    for section, members in answer.items():
        say(f"{section}:" if members else f"{section}: none")
        rows = members.items() if isinstance(members, dict) else zip(members)
        say_table([["", *row] for row in rows])
