"""Save the extensions' states in a run's log, restore them on a resume, and send them commands."""

from collections.abc import Mapping
from typing import Any

from msgspec.json import decode, encode

from supervisor.agent import records
from supervisor.agent.session import AgentSession
from supervisor.agent.values import RunError
from supervisor.extproto.messages import Command, Saving
from supervisor.extproto.methods import NATIVE_STATE_CONTRIBUTOR, RUN_COMMAND_HANDLER
from supervisor.kernel import Kernel
from supervisor.kernel.runs.participants import HostParticipant, Participant
from supervisor.kernel.runs.run import Run
from supervisor.text import printable


class Checkpoints:
    """Keeps the states of one run's extensions in its log.

    An extension that is down keeps the state that it saved before. One that missed its restore is
    not asked to save until it has been restored, or an empty state would replace the real one.
    """

    def __init__(self, session: AgentSession, run: Run) -> None:
        self._session, self._run = session, run
        self._unrestored = set(session.extension_states)

    async def restore(self) -> None:
        for extension in self._run.participants(NATIVE_STATE_CONTRIBUTOR):
            await self._restore(extension)

    async def save(self) -> None:
        """Log each state that has changed."""
        for extension in self._run.participants(NATIVE_STATE_CONTRIBUTOR):
            if extension.owner in self._unrestored and not await self._restore(extension):
                continue
            if not (answer := await extension.ask(NATIVE_STATE_CONTRIBUTOR, Saving("save"))):
                continue
            try:
                state = encode(answer.saved)
            except (TypeError, ValueError, RecursionError) as error:
                raise RunError(f"{extension.name} saved a non-JSON state: {error}") from None
            if state != encode(self._session.extension_states.get(extension.owner)):
                self._session.write(records.StateSaved(extension.owner, decode(state)))

    async def _restore(self, extension: Participant) -> bool:
        """Give the extension a copy of its saved state. Returns whether it now has that state."""
        copy = decode(encode(self._session.extension_states.get(extension.owner)))
        answer = await extension.ask(NATIVE_STATE_CONTRIBUTOR, Saving("restore", copy))
        if was_delivered(extension, answer):
            self._unrestored.discard(extension.owner)
        return extension.owner not in self._unrestored


async def send_commands(
    kernel: Kernel, run: Run, commands: Mapping[str, Any], replies: dict[str, Any]
) -> None:
    """Send each plugin its command, and add its reply to `replies`. Raises RunError.

    No command is sent unless every one has a handler.
    """
    handlers = {plugin.name: plugin for plugin in reversed(run.participants(RUN_COMMAND_HANDLER))}
    if missing := commands.keys() - handlers.keys():
        name, known = printable(min(missing), 100), ", ".join(sorted(handlers)) or "none"
        raise RunError(f"no plugin named {name!r} takes commands in this run. These do: {known}")
    for name in sorted(commands):
        answer = await handlers[name].ask(RUN_COMMAND_HANDLER, Command(commands[name]))
        if not was_delivered(handlers[name], answer):
            messages = [entry.message for entry in kernel.diagnostics().get(name, ())]
            causes = (f": {text}" for text in messages[::-1] if RUN_COMMAND_HANDLER.name in text)
            raise RunError(f"{name} did not take its command{next(causes, '')}")
        replies[name] = answer.reply if answer else None


def was_delivered(extension: Participant, answer: object) -> bool:
    """Whether an extension has handled the message to which it gave this answer.

    None from a child process means that it is down or has failed. The host's own code raises when
    it fails, so its None means that it had nothing to say.
    """
    return answer is not None or isinstance(extension, HostParticipant)
