"""`plugsup flow list` and `plugsup flow run`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.printing import json_option, say, say_json, warn
from supervisor.cli.prompts import (
    command_with_same_options,
    is_yes,
    plugin_option,
    read_line,
    resolve_models,
    shorten,
)
from supervisor.cli.serve import _json_object, kernel_options, with_kernel
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.agent.flows import Flows, FlowTurn
    from supervisor.agent.models.interface import Model
    from supervisor.kernel import Kernel

# The options of `run` that the command to resume it does not repeat.
_ONCE = {"name", "given", "messages", "resume", "approve"}


@click.group()
def flow() -> None:
    """List and run the plugins' flows."""


@flow.command("list")
@plugin_option
@kernel_options
@json_option
def list_flows(as_json: bool, **options: Any) -> int:
    """Check the flows against their tools, and list them and the unfinished runs."""

    async def main(kernel: "Kernel") -> int:
        from attrs import asdict

        from supervisor.agent.flows import Flows
        from supervisor.kernel.model.events import format_diagnostic

        flows = Flows(kernel)
        faults = [
            (name, each) for name, found in (await flows.register()).items() for each in found
        ]
        runs = await flows.unfinished()
        if as_json:
            refused = [{"plugin": plugin, **asdict(fault)} for plugin, fault in faults]
            listed = [*map(asdict, flows.registered)]
            say_json({"flows": listed, "refused": refused, "runs": [*map(asdict, runs)]})
        else:
            for plugin, fault in faults:
                warn(f"{plugin}: {format_diagnostic(fault)}")
            for each in flows.registered:
                say(f"{shorten(each.name)}  [{each.plugin}] {shorten(each.description)}".rstrip())
            if not (flows.registered or faults):
                warn("no flows. A plugin keeps them in flows/NAME.flow.json")
            for turn in runs:
                say(f"run {turn.id}  {turn.status}  [{turn.plugin}] {shorten(turn.flow)}")
        return int(bool(faults or kernel.rejected))

    return with_kernel(main, **options)


@flow.command()
@click.argument("name", required=False)
@plugin_option
@click.option(
    "--input",
    "given",
    metavar="JSON",
    default="{}",
    callback=_json_object,
    help="A new run's input.",
)
@click.option(
    "--context", metavar="JSON", default="{}", callback=_json_object, help="The requestContext."
)
@click.option("--message", "messages", metavar="TEXT", multiple=True, help="Say this; may repeat.")
@click.option("--model", metavar="PROVIDER:NAME", help="For the nodes that need one.")
@click.option("--resume", metavar="ID", help="Go on with this run.")
@click.option("--approve/--decline", default=None, help="Answer the question of the resumed run.")
@kernel_options
@json_option
def run(
    name: str | None,
    given: dict[str, Any],
    context: dict[str, Any],
    messages: tuple[str, ...],
    model: str | None,
    resume: str | None,
    approve: bool | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Run a flow. On a terminal it converses; elsewhere it pauses when it needs an answer."""
    if not (name or resume):
        raise click.UsageError("Name a flow, or a run with --resume.")
    if resume and given:
        raise click.UsageError("--input is for a new run; a resumed one keeps its own.")
    if approve is not None and not resume:
        raise click.UsageError("--approve and --decline answer a paused run: add --resume ID.")
    again, chosen, unsent = (
        command_with_same_options(["flow", "run"], _ONCE),
        _model(model),
        list(messages),
    )
    can_converse = sys.stdin.isatty() and not as_json

    async def begin(flows: "Flows") -> "FlowTurn":
        from supervisor.agent.flows import FlowError
        from supervisor.agent.flows.host import checked_message

        for each in unsent:
            checked_message(each)
        if not resume:
            opening = unsent.pop(0) if unsent else None
            return await flows.start(name or "", opening, input=given, context=context)
        if name and any(t.id == resume and t.flow != name for t in await flows.unfinished()):
            raise FlowError(f"run {resume} is of another flow. Leave out the name")
        return await flows.resume(resume, approve=approve, context=context)

    async def converse(flows: "Flows") -> int:
        from attrs import asdict, evolve

        turn = await begin(flows)
        said = turn.said
        while turn.status in ("waiting", "approval", "escalated"):
            if turn.status == "waiting" and unsent:
                turn = await flows.resume(turn.id, unsent.pop(0), context=context)
            elif not as_json and (line := await _prompt(turn, can_converse)) is not None:
                if turn.status == "waiting":
                    turn = await flows.resume(turn.id, line, context=context)
                else:
                    turn = await flows.resume(turn.id, approve=is_yes(line), context=context)
            else:
                break
            said += turn.said
        if unsent:
            warn(f"the run did not wait for {len(unsent)} of the messages, which were not sent")
        if as_json:
            say_json(asdict(evolve(turn, said=said)))
        else:
            _conclude(turn, f"{again} --resume {turn.id}")
        return int(turn.is_failure)

    async def main(kernel: "Kernel") -> int:
        from supervisor.agent.flows import FlowError, Flows

        flows = Flows(kernel, chosen, on_say=None if as_json else _say_from)
        try:
            await flows.register()
            return await converse(flows)
        except FlowError as fault:
            warn(str(fault))
            return 1

    status = with_kernel(main, **options)
    if status > 128:
        warn("stopped. `plugsup flow list` shows the runs that --resume can go on with")
    return status


def _model(name: str | None) -> "Model | None":
    if name is None:
        return None
    from supervisor.agent.models.retry import RetryingModel

    return RetryingModel(resolve_models([name]), on_notice=warn)


def _say_from(plugin: str, text: str) -> None:
    """Each line has its plugin's name, so that none can pass for plugsup's or another's."""
    for line in text.splitlines():
        say(f"[{plugin}] {line.expandtabs()}")


async def _prompt(turn: "FlowTurn", can_converse: bool) -> str | None:
    """Show what the run waits for, and return the person's line, if there is one."""
    if turn.status == "waiting" and not turn.said:
        _say_from(turn.plugin, turn.question)
    for choice in turn.choices:
        offer = choice.get("flow") and "{cta} (flow {flowId})".format_map(choice["flow"])
        parts = choice["label"], choice.get("description"), choice.get("url"), offer
        _say_from(turn.plugin, "- " + printable("; ".join(filter(None, parts))))
    if turn.status == "approval":
        warn(f"a flow of the plugin {turn.plugin} needs your approval")
        for each in turn.question.split("\n"):
            say(each, err=True)
    elif turn.status == "escalated":
        _say_from(turn.plugin, printable(turn.question))
        warn("the flow has escalated to a person. Take it over?")
    while can_converse:
        line = await read_line("> " if turn.status == "waiting" else "[y/N] ")
        if line != "" or turn.status != "waiting":
            return line
    return None


def _conclude(turn: "FlowTurn", again: str) -> None:
    for gate in (gate for gate in turn.gates if not gate["passed"]):
        verdict = "could not run" if gate["passed"] is None else "failed"
        reason = f": {gate['reason']}" * bool(gate["reason"])
        warn(f"{turn.plugin}: {gate['severity']} gate {shorten(gate['id'])} {verdict}{reason}")
    if turn.error:
        warn(f"{turn.plugin}: {turn.error}")
    if turn.is_finished:
        what = turn.status.replace("_", " ") + f" to {shorten(turn.agent)}" * bool(turn.agent)
        reason = f": {shorten(turn.reason)}" * bool(turn.reason)
        outcome = f" ({turn.outcome})" * (turn.outcome == "failed-verification")
        warn(f"{turn.plugin}: {what}{outcome}{reason}")
    else:
        answers = {"waiting": "--message TEXT", "interrupted": "--model PROVIDER:NAME"}
        answer = answers.get(turn.status, "--approve  # or --decline")
        say(f"plugsup: paused. To go on: {again} {answer}", err=True)
