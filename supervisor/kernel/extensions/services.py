"""What an extension may ask of the host. Each service takes a power."""

from typing import TYPE_CHECKING, Any

import trio

from supervisor.extproto import methods
from supervisor.extproto import requests as r
from supervisor.extproto.methods import Method
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, Error

if TYPE_CHECKING:
    from supervisor.kernel.extensions.extension_run import ExtensionRun


async def serve(guest: "ExtensionRun", service: Method[Any, Any], asked: Any) -> object:
    """The answer, or an `Error`."""
    run = guest.run
    for power in guest.powers.lacks(service):
        guest.family.point_out(power)
        return Error(INVALID_REQUEST, f"{service.name} needs the power {power!r}")
    if service.name not in run.info.services:
        return Error(INVALID_REQUEST, f"{service.name} is not available in this run")
    with trio.CancelScope() as scope, guest.depending(scope):
        try:
            return await _serve(guest, service, asked, scope)
        except OSError as fault:
            return Error(INTERNAL_ERROR, f"{service.name} failed: {fault.strerror or fault}")
    return Error(INTERNAL_ERROR, "the call or run that it served has ended")


async def _serve(
    guest: "ExtensionRun", service: Method[Any, Any], asked: Any, scope: trio.CancelScope
) -> object:
    run, keep, call = guest.run, guest.keep, None
    match asked:
        case r.Blob():
            return await keep.blobs.save(asked.text)
        case r.BlobRange():
            return await keep.blobs.read(asked) or Error(INVALID_PARAMS, "no such blob was found")
        case r.Invocation():
            return await _invoke(guest, asked, service is methods.START_TOOL)
        case r.Tickets() if service is methods.WAIT_FOR_TOOLS:
            return await keep.errands.wait(asked)
        case r.Tickets():
            return await keep.errands.cancel(asked)
        case r.Fork() | r.Parking():
            if not (served := guest.served.get(asked.call)):
                return Error(INVALID_PARAMS, "`call` names no call that this extension is serving")
            if isinstance(asked, r.Parking) and served.call.chain:
                return Error(INVALID_REQUEST, "a nested call cannot park")
            served.scopes.add(scope)
            call = served.call
    assert run.agent
    return await run.agent.serve(service, asked, guest.name, call)


async def _invoke(guest: "ExtensionRun", asked: r.Invocation, in_background: bool) -> object:
    run = guest.run
    # It does not say which call it invokes for, so it may be any that it is being asked about.
    above = tuple(dict.fromkeys(owner for chain in guest.chains for owner in chain))
    found = run.find(asked.tool)
    if guest.is_withdrawn:  # Its power may have been revoked, and its errands ended.
        return Error(INVALID_REQUEST, "no tool can be called by a process that has been replaced")
    if run.is_closed or not run.takes_part(guest):
        return Error(INVALID_REQUEST, "no tool can be called while the run begins or ends")
    if guest.owner in above or (found and found.registered.extension == guest.owner):
        return Error(INVALID_REQUEST, "a nested call cannot lead back to its own extension")
    call = run.nested(asked.tool, asked.arguments, (*above, guest.owner))
    errands = guest.keep.errands
    return errands.start(call) if in_background else await errands.run(call)
