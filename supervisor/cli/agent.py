"""`plugsup run`."""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.options import CommandFunction
from supervisor.cli.printing import json_option, require_linux, say, say_json, warn
from supervisor.cli.prompts import command_with_same_options, plugin_option, resolve_models
from supervisor.cli.serve import kernel_options, with_kernel

if TYPE_CHECKING:
    from supervisor.agent import Result
    from supervisor.kernel import Kernel

MAX_PROMPT_BYTES = 4 * 1024 * 1024
LATEST = "latest"
# The stop reasons that are no failure.
_FINE = "completed", "controlled", "terminated", "parked"
# What the command to resume a run does not repeat.
_ONCE = {"prompt", "resume", "commands", "control_only", "accept_unknown", "system", "goal"}
_LIMITS = {
    "max_turns": "Turns before the last, tool-free one (24).",
    "max_tool_calls": "Tool calls that may run (40).",
    "max_tool_result_len": "Bytes of one result (24576).",
    "max_context_tokens": "Compact at this size, or sooner (300000).",
}


def _count(name: str, help: str) -> Callable[[CommandFunction], CommandFunction]:
    return click.option(
        f"--{name.replace('_', '-')}", metavar="N", type=click.IntRange(1), help=help
    )


def _limit_options(command: CommandFunction) -> CommandFunction:
    for name in reversed(_LIMITS):
        command = _count(name, _LIMITS[name])(command)
    return command


def _commands(context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    import msgspec

    found = {}
    for name, _sign, text in (each.partition("=") for each in given):
        if name in found:
            raise click.BadParameter(f"{name} can take one command a run.")
        try:
            found[name] = msgspec.json.decode(text)
        except (ValueError, RecursionError) as fault:
            raise click.BadParameter(f"write PLUGIN=JSON ({fault}).") from None
    return found


@click.command()
@click.argument("prompt", required=False)
@click.option("--model", metavar="PROVIDER:NAME", help="openai:NAME or anthropic:NAME.")
@click.option("--fallback", metavar="PROVIDER:NAME", multiple=True, help="If it fails; may repeat.")
@_count("window", "The model's context window, in tokens.")
@plugin_option
@click.option("--system", metavar="TEXT", help="The beginning of the system prompt.")
@click.option("--goal", metavar="TEXT", help="What must be so before it finishes.")
@_limit_options
@_count("token_budget", "Tokens that it may use, in and out.")
@click.option(
    "--resume",
    metavar="[ID]",
    is_flag=False,
    flag_value=LATEST,
    help="Go on with this run, or the latest here.",
)
@click.option("--accept-unknown", is_flag=True, help="Go on after a call of unknown outcome.")
@click.option(
    "--command",
    "commands",
    metavar="PLUGIN=JSON",
    multiple=True,
    callback=_commands,
    help="For an extension.",
)
@click.option("--control-only", is_flag=True, help="Apply the commands, and ask no model.")
@click.option("--stream", is_flag=True, help="Write text as it comes, also to a pipe.")
@click.option("--list", "lists", is_flag=True, help="List the stored runs.")
@kernel_options
@json_option
def run(
    prompt: str | None,
    model: str | None,
    fallback: tuple[str, ...],
    window: int | None,
    system: str | None,
    goal: str | None,
    token_budget: int | None,
    resume: str | None,
    accept_unknown: bool,
    commands: dict[str, Any],
    control_only: bool,
    stream: bool,
    lists: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Have a model work on PROMPT with the plugins' tools. "-" reads it from stdin."""
    require_linux()
    if lists:
        return _list(as_json)
    if not (model or resume):
        raise click.UsageError("Name a model with --model PROVIDER:NAME.")
    prompt = _prompt(prompt, is_needed=not (resume or control_only))
    if prompt and control_only:
        raise click.UsageError("--control-only asks no model, and so takes no prompt.")
    from supervisor.agent import Agent, Result, RunLimits
    from supervisor.cli.run_output import RunPrinter

    limits = RunLimits(**{name: n for name in _LIMITS if (n := options.pop(name))})
    if resume:
        resume, model = _stored(resume, model, options["workspace"])
    first, *fallbacks = resolve_models([model or "", *fallback], window)
    narrator, has_person = RunPrinter(as_json, stream or sys.stdout.isatty()), sys.stdin.isatty()
    result: Result | None = None

    async def main(kernel: "Kernel") -> int:
        nonlocal result
        agent = Agent(
            kernel,
            first,
            system=system,
            goal=goal,
            limits=limits,
            token_budget=token_budget,
            fallbacks=fallbacks,
            approve=narrator.approve if has_person else None,
            can_park=True,
            on_event=narrator.hear,
        )
        result = await agent.run(
            prompt,
            resume=resume,
            commands=commands,
            control_only=control_only,
            accept_unknown=accept_unknown,
        )
        while has_person and not as_json and result.stop_reason == "parked" and result.question:
            if not (answer := await narrator.answer(result.question)):
                break
            parked, result = result, None
            result = await agent.run(answer, resume=parked, accept_unknown=accept_unknown)
        return int(result.stop_reason not in _FINE)

    status = with_kernel(main, needs_plugins=False, **options)
    if result or status > 128:
        result = result or Result(narrator.id or resume or "", "interrupted")
        narrator.conclude(result, _how_to_go_on(result, bool(narrator.id), bool(prompt)))
    return status


def _prompt(given: str | None, is_needed: bool) -> str | None:
    if given == "-" or (given is None and is_needed and not sys.stdin.isatty()):
        data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        if len(data) > MAX_PROMPT_BYTES:
            raise click.ClickException(f"the prompt is over {MAX_PROMPT_BYTES} bytes. Shorten it")
        try:
            given = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise click.ClickException(
                "the prompt on stdin is not UTF-8. Save it as UTF-8"
            ) from None
        given = given.replace("\r\n", "\n").strip()
    if (is_needed or given is not None) and not (given or "").strip():
        raise click.UsageError("Give a prompt, as an argument or on stdin.")
    return given


def _stored(id: str, model: str | None, workspace: str | None) -> tuple[str, str]:
    """The run that is meant, and its model unless one is named."""
    from supervisor.agent.journal import DiskJournalStore
    from supervisor.agent.session import last_model_name
    from supervisor.agent.values import RunError
    from supervisor.store.locations import state_path

    store, hint = DiskJournalStore(state_path()), "`plugsup run --list` shows them"
    if id == LATEST and not (id := store.latest_id(here := os.path.abspath(workspace or "."))):
        raise click.ClickException(f"no run was made in {here}. Name one: {hint}")
    try:
        own = last_model_name(store, id)
    except RunError as fault:
        raise click.ClickException(str(fault)) from None
    if not own:
        raise click.ClickException(
            f"there is no run {id[:80]!r}: {hint}. A prompt goes before --resume"
        )
    return id, model or own


def _how_to_go_on(result: "Result", has_begun: bool, has_prompt: bool) -> str:
    command, reason = (
        command_with_same_options(["run", "--resume", result.id], _ONCE),
        result.stop_reason,
    )
    if reason == "parked":
        return f"to answer: {command} 'YOUR ANSWER'"
    if reason == "unknown_outcome":
        # A resume that was refused has not logged its prompt.
        prompt = " 'YOUR PROMPT'" * (has_prompt and not has_begun)
        return f"to go on without repeating it: {command} --accept-unknown{prompt}"
    return f"to go on: {command}" if has_begun and reason not in _FINE else ""


def _list(as_json: bool) -> int:
    from attrs import asdict

    from supervisor.agent.journal import DiskJournalStore
    from supervisor.store.locations import state_path

    runs = DiskJournalStore(state_path()).list()
    if as_json:
        say_json({"runs": [asdict(each) for each in runs]})
        return 0
    for each in runs:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.time))
        say(f"{each.id}  {when}  {each.stop_reason:<16}  {' '.join(each.task.split())[:60]}")
    if not runs:
        warn("no runs are stored")
    return 0
