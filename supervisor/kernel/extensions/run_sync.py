"""Make sure that an extension's current process knows of a run, however processes come and go."""

import itertools
from collections.abc import Callable

import trio
from msgspec import Struct, field

from supervisor.extproto import methods
from supervisor.extproto.messages import Beginning, Interest
from supervisor.ipc import NoReply
from supervisor.kernel.extensions.extension_client import ExtensionClient
from supervisor.kernel.extensions.services import ExtensionServices
from supervisor.kernel.model.restart import RestartCause

_LATE = NoReply("it did not answer begin_run in time (hook_timeout)", reached=False, timed_out=True)
_STOPPED = NoReply("its part in the run has ended", reached=False)

_run_numbers = itertools.count(1)


class _BeginRequest(Struct):
    """One `begin_run`. It goes on when those who wait for it give up, so a late answer counts."""

    client: ExtensionClient
    ended: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    failure: NoReply | None = _STOPPED


class RunSync:
    """Sends `begin_run` for one run to each new process, and `end_run` to the last.

    `id` is the run's name in the protocol. `on_answer` gets each answer to `begin_run`.
    """

    def __init__(self, services: ExtensionServices, on_answer: Callable[[Interest], None]) -> None:
        self.id = f"r{next(_run_numbers)}"
        self._extension, self._run, self._services = services.extension, services.run, services
        self._on_answer = on_answer
        self._latest: _BeginRequest | None = None
        self._is_stopped = False

    async def find_client(self, deadline: float, max_downtime: float) -> ExtensionClient | NoReply:
        """Return the client of a process that knows the run, starting one if need be.

        A child that has already been down for `max_downtime` seconds is not waited for.
        """
        while not self._is_stopped:
            if not (child := self._extension.pool.child_for(self._run.caller)):
                return NoReply(f"it {self._extension.pool.explain_no_child()}", reached=False)
            child.note_use()
            if not (client := child.current_mcp_client()):
                child.apply(RestartCause.START)
                with trio.move_on_at(min(deadline, child.down_since + max_downtime)):
                    client = await child.wait_for_mcp_client()
            if not isinstance(client, ExtensionClient):
                return NoReply(f"it is {child.state}", reached=False)
            if not (failure := await self.ensure_begun(client, deadline)):
                return client
            if not failure.closed or trio.current_time() >= deadline:
                return failure
        return _STOPPED

    async def ensure_begun(self, client: ExtensionClient, deadline: float) -> NoReply | None:
        """Wait until this process has answered `begin_run`. Return why not, if it does not."""
        if not (request := self.send_begin(client)):
            return _STOPPED
        if not request.ended.is_set():
            with trio.move_on_at(deadline):
                await request.ended.wait()
            if not request.ended.is_set():
                client.expect_activity_by(deadline)
                return _LATE
        return request.failure

    def send_begin(self, client: ExtensionClient) -> _BeginRequest | None:
        """Send `begin_run` in the background, unless this process has had one that did not fail."""
        if self._is_stopped:
            return None
        latest = self._latest
        if not latest or latest.client is not client or (latest.ended.is_set() and latest.failure):
            self._latest = _BeginRequest(client)
            client.known_runs[self.id] = self._services
            self._run.host.start_soon(self._begin, self._latest)
        return self._latest

    def stop(self) -> None:
        """Tell no more processes of the run. The current one may finish what it has in hand."""
        self._is_stopped = True

    def end(self) -> None:
        """Stop, and tell the current process that the run is over."""
        self.stop()
        if (latest := self._latest) and latest.client.known_runs.pop(self.id, None):
            latest.scope.cancel()
            latest.client.peer.notify(methods.END_RUN.name, {"run": self.id})

    async def _begin(self, request: _BeginRequest) -> None:
        settings, powers = self._extension.settings, self._extension.powers
        message = Beginning(powers.redact_info(self._run.info), self._services.retained.state)
        deadline = trio.current_time() + max(settings.start_timeout, settings.hook_timeout)
        try:
            with request.scope:
                answer = await request.client.ask(methods.BEGIN_RUN, message, self.id, deadline)
                request.failure = answer if isinstance(answer, NoReply) else None
                if isinstance(answer, Interest):
                    self._on_answer(answer)
        finally:
            request.ended.set()
