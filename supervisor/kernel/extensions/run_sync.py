"""Keep an extension's processes told of one run, however they come and go."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio
from msgspec import Struct, field

from supervisor.extproto import methods
from supervisor.extproto.messages import Beginning, Interest
from supervisor.ipc import NoReply
from supervisor.kernel.extensions.extension_client import ExtensionClient
from supervisor.kernel.model.restart import RestartCause

if TYPE_CHECKING:
    from supervisor.kernel.extensions.extension_run import ExtensionRun

LATE = NoReply("it did not answer begin_run in time (hook_timeout)", reached=False, timed_out=True)
_OVER = NoReply("its part in the run has ended", reached=False)

_ids = itertools.count(1)


class _BeginRequest(Struct):
    """One `begin_run`. It goes on when those who wait for it give up, so a late answer counts."""

    dialogue: ExtensionClient
    ended: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    fault: NoReply | None = _OVER


class RunSync:
    def __init__(self, guest: "ExtensionRun", on_interest: Callable[[Interest], None]) -> None:
        self.id = f"r{next(_ids)}"
        self._guest, self._family = guest, guest.family
        self._on_interest = on_interest
        self._telling: _BeginRequest | None = None
        self._is_over = False

    async def reach(self, deadline: float, patience: float) -> ExtensionClient | NoReply:
        """A process that knows the run. One that has been down for `patience` is not awaited."""
        while not self._is_over and (child := self._family.child_for(self._guest.run.caller)):
            child.note_use()
            if not (dialogue := child.current_client()):
                child.apply(RestartCause.START)
                with trio.move_on_at(min(deadline, child.down_since + patience)):
                    dialogue = await child.wait_for_client()
            if not isinstance(dialogue, ExtensionClient):
                return NoReply(f"it is {child.state}", reached=False)
            if not (lost := await self.meet(dialogue, deadline)):
                return dialogue
            if not lost.closed or trio.current_time() >= deadline:
                return lost
        return (
            _OVER
            if self._is_over
            else NoReply(f"it {self._family.explain_no_child()}", reached=False)
        )

    async def meet(self, dialogue: ExtensionClient, deadline: float) -> NoReply | None:
        """Return once this process knows the run, or with why it doesn't."""
        if not (telling := self.tell(dialogue)):
            return _OVER
        if not telling.ended.is_set():
            with trio.move_on_at(deadline):
                await telling.ended.wait()
            if not telling.ended.is_set():
                dialogue.expect_activity_by(deadline)
                return LATE
        return telling.fault

    def tell(self, dialogue: ExtensionClient) -> _BeginRequest | None:
        if self._is_over:
            return None
        last = self._telling
        if not last or last.dialogue is not dialogue or (last.ended.is_set() and last.fault):
            self._telling = telling = _BeginRequest(dialogue)
            dialogue.guests[self.id] = self._guest
            self._guest.run.host.start_soon(lambda: self._begin(telling))
        return self._telling

    def lapse(self) -> None:
        """Its process is on its way out, and may finish what it has in hand."""
        self._is_over = True

    def end(self) -> None:
        self.lapse()
        if (telling := self._telling) and telling.dialogue.guests.pop(self.id, None):
            telling.scope.cancel()
            telling.dialogue.peer.notify(methods.END_RUN.name, {"run": self.id})

    async def _begin(self, telling: _BeginRequest) -> None:
        guest, settings = self._guest, self._family.spec.settings
        message = Beginning(guest.powers.info(guest.run.info), guest.keep.state)
        deadline = trio.current_time() + max(settings.start_timeout, settings.hook_timeout)
        try:
            with telling.scope:
                answer = await telling.dialogue.put(methods.BEGIN_RUN, message, self.id, deadline)
                telling.fault = answer if isinstance(answer, NoReply) else None
                if isinstance(answer, Interest):
                    self._on_interest(answer)
        finally:
            telling.ended.set()
