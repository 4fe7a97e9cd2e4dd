"""The extensions' saved states, and the host's commands to them."""

from collections.abc import Mapping
from typing import Any

import msgspec

from supervisor.agent import records
from supervisor.agent.session import AgentSession
from supervisor.agent.values import RunError
from supervisor.extproto import methods
from supervisor.extproto.messages import Command, Saving
from supervisor.kernel.runs.participants import HostParticipant, Participant
from supervisor.kernel.runs.run import Run
from supervisor.text import printable


class Checkpoints:
    def __init__(self, session: AgentSession, run: Run) -> None:
        self._session, self._run = session, run
        # Until one of these has been given its state, what it would save is no successor to it.
        self._unrestored = set(session.states)

    async def restore(self) -> None:
        for part in self._run.participants(methods.NATIVE_STATE_CONTRIBUTOR):
            await self._restore(part)

    async def save(self) -> None:
        """One that is down keeps the state that it saved before."""
        for part in self._run.participants(methods.NATIVE_STATE_CONTRIBUTOR):
            if part.owner in self._unrestored and not await self._restore(part):
                continue
            if not (answer := await part.ask(methods.NATIVE_STATE_CONTRIBUTOR, Saving("save"))):
                continue
            try:
                state = msgspec.json.encode(answer.saved)
            except (TypeError, ValueError, RecursionError) as fault:
                raise RunError(f"{part.name} saved a state that is not JSON: {fault}") from None
            if state != msgspec.json.encode(self._session.states.get(part.owner)):
                self._session.write(records.Saved(part.owner, msgspec.json.decode(state)))

    async def _restore(self, part: Participant) -> bool:
        saved = msgspec.json.decode(msgspec.json.encode(self._session.states.get(part.owner)))
        if was_delivered(
            part, await part.ask(methods.NATIVE_STATE_CONTRIBUTOR, Saving("restore", saved))
        ):
            self._unrestored.discard(part.owner)
        return part.owner not in self._unrestored


async def send_commands(run: Run, commands: Mapping[str, Any], replies: dict[str, Any]) -> None:
    """None is sent unless all have a handler."""
    handlers = {part.name: part for part in reversed(run.participants(methods.RUN_COMMAND_HANDLER))}
    if missing := sorted(commands.keys() - handlers.keys()):
        known = ", ".join(sorted(handlers)) or "none"
        name = printable(missing[0], 100)
        raise RunError(f"no plugin named {name!r} takes commands in this run. These do: {known}")
    for name in sorted(commands):
        answer = await handlers[name].ask(methods.RUN_COMMAND_HANDLER, Command(commands[name]))
        if not was_delivered(handlers[name], answer):
            said = [each.message for each in run.host.events.diagnostics.get(name, ())]
            why = next(
                (each for each in reversed(said) if methods.RUN_COMMAND_HANDLER.name in each), ""
            )
            raise RunError(f"{name} did not take its command{f': {why}' if why else ''}")
        replies[name] = answer.reply if answer else None


def was_delivered(part: Participant, answer: object) -> bool:
    """The host's own code raises when it fails, so its silence is consent."""
    return answer is not None or isinstance(part, HostParticipant)
