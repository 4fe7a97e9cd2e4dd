"""Start a server for the sake of seeing how that goes, as a trial and `plugsup why` do."""

import trio
from msgspec import Struct

from supervisor.kernel.model.calls import Caller
from supervisor.kernel.servers.pool import PoolState, ServerPool
from supervisor.launch.refusals import RefusedAccess


class StartReport(Struct, frozen=True):
    """How one server's start went: it has so many `tools`, or else an `error`.

    `refused` is what the sandbox refused it, the most likely cause of a failure first.
    """

    server: str
    tools: int | None = None
    error: str | None = None
    refused: list[RefusedAccess] = []

    def to_json(self) -> dict[str, object]:
        refused = [each.to_json() for each in self.refused]
        return {"server": self.server, "tools": self.tools, "error": self.error, "refused": refused}


async def wait_for_start(pool: ServerPool, caller: Caller) -> None:
    """Start the caller's child, and wait until it runs or has been given up."""
    while pool.state is PoolState.LOADING:
        await pool.context.state_changed.wait()
    if child := pool.child_for(caller):
        await child.wait_for_mcp_client()


async def report_start(pool: ServerPool, caller: Caller, waited: float) -> StartReport:
    """Say where the start of the caller's child stands, after a wait of at most `waited` s."""
    await trio.lowlevel.checkpoint()
    name, child = pool.spec.name, pool.child_for(caller)
    if child and child.state == "running" and pool.catalogue:
        return StartReport(name, tools=len(pool.catalogue.tools))
    error = child.last_error if child else None
    return StartReport(name, error=error or f"it was still starting after {waited:g} s.")
