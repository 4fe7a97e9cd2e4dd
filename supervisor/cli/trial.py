"""The trial that ends `add`, `install` and `import`: start each new server, and say how it went."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from supervisor.cli.options import option
from supervisor.cli.terminal import plural, say

if TYPE_CHECKING:
    from supervisor.kernel import StartReport

trial_option = option(
    "--no-trial",
    None,
    "Don't start the servers to see whether they work. Also set by PLUGSUP_NO_TRIAL=1.",
    is_flag=True,
    envvar="PLUGSUP_NO_TRIAL",
)


def try_plugins(
    names: Iterable[str], config_file: str | None, as_json: bool
) -> dict[str, list[dict[str, Any]]]:
    """Try the servers of these installed plugins, and print the outcomes. Never raises.

    Returns `{server, tools, error, refused}` for each server, by plugin. `tools` is a count, or
    None if it did not start. With `as_json`, the lines go to stderr. Ctrl-C ends only the trial.
    """
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    if not results:
        return results

    def on_tried(plugin: str, reports: list["StartReport"]) -> None:
        results[plugin] = [report.to_json() for report in reports]
        for report in reports:
            _print(f"{plugin}/{report.server}" if len(reports) > 1 else plugin, report, as_json)

    from supervisor.cli.trial_runner import run_trials

    if not run_trials(list(results), config_file, on_tried):
        say("The trial was interrupted.", err=True)
    return results


def _print(title: str, report: "StartReport", on_stderr: bool) -> None:
    if report.error is None:
        lines = [f"Tried {title}: it has {plural(report.tools or 0, 'tool')}."]
        hosts = [refused for refused in report.refused if refused.kind == "host"]
        lines += [f"  As it started, it found that {refused}" for refused in hosts[:3]]
    else:
        first, *rest = report.error.split("\n")
        lines = [f"Tried {title}, which did not start: {first}", *(f"  {line}" for line in rest)]
    for line in lines:
        say(line, err=on_stderr)
