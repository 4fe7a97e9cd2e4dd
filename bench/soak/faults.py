"""Each kind of fault. One returns only when it was seen to take effect, and the child serves."""

import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from attrs import frozen

from bench.soak import leaks
from bench.soak.findings import BreachError, eventually
from bench.soak.member import CLOSED, Member
from bench.soak.policy import POLICY

EXITED = "exit status 3"


@frozen
class Kind:
    inject: Callable[[Member], Awaitable[object]]
    # Its cards in each deck of the schedule.
    weight: int = 2
    # Whether calls to that child may fail meanwhile.
    is_fatal: bool = True
    group: str = "victim"


async def kill(number: signal.Signals, member: Member) -> None:
    held = member.send("hold")
    await member.obey("nothing")
    member.signal(number)
    await member.recover(number.name)
    await member.reply_to(held)


async def suspend(member: Member) -> None:
    member.signal(signal.SIGSTOP)
    member.send()
    await member.recover("it hung")


async def die(order: str, cause: str, member: Member) -> None:
    request = member.send(order)
    await member.recover(cause)
    await member.reply_to(request)
    if request.fate != "failed, outcome unknown":
        raise BreachError("wrong-reply", f"it died of this call, which got {request.text!r}")


async def fail_handshakes(count: int, member: Member) -> None:
    dooms = [member.data / f"doom-{number}" for number in range(count)]
    try:
        for doom in dooms:
            doom.touch()
        member.send("exit")
        await member.recover(EXITED, dooms=count)
    finally:
        for doom in dooms:
            doom.unlink(missing_ok=True)


async def crash_in_a_loop(member: Member) -> None:
    """On a slow machine the crashes may not fit in the window, and no ejection is due."""
    for _ in range(POLICY.max_crashes + 1):
        member.provoked = time.monotonic()
        member.send("exit")
        if await member.recover(EXITED):
            return


async def close_stdin(member: Member) -> None:
    member.send("close-stdin")
    member.send()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_keep_writing, member)
        await member.recover(CLOSED)
        nursery.cancel_scope.cancel()


async def _keep_writing(member: Member) -> None:
    while True:
        await trio.sleep(0.2)
        await member.send().done.wait()


async def stop_reading(member: Member) -> None:
    member.send("stop-reading")
    for _ in range(3):  # More than the pipe and the daemon's backlog take.
        member.send(padding="x" * 200_000)
    await member.recover("it hung")


async def oversize(member: Member) -> None:
    text = await member.reply_to(request := member.send("oversized"))
    if request.fate != "refused as oversized":
        raise BreachError("no-effect", f"an oversized reply came as {text[:200]!r}")
    await member.obey("nothing")


async def misbehave(order: str, member: Member) -> None:
    await member.obey(order)
    await member.obey("nothing")


async def escape(member: Member) -> None:
    mark, found = f".{(await member.obey('escape')).serial}", []
    if not await eventually(lambda: found.extend(leaks.sleepers(mark)) or found):
        raise BreachError("no-effect", "no grandchild appeared")
    await die("exit", EXITED, member)
    await leaks.await_end(found)


async def swap_symlink(name: str, member: Member) -> None:
    stage = member.soak.stage
    async with member.soak.editing:
        stage.swap(member.role, name)
    try:
        member.provoked = time.monotonic()
        member.send("exit")
        await member.recover(EXITED, mend=partial(stage.mend, member.role))
    finally:
        stage.mend(member.role)


async def reload(member: Member) -> None:
    stage = member.soak.stage
    async with member.soak.editing:
        # A plugin whose symlink is swapped would be reloaded too.
        await eventually(lambda: not stage.swapped)
        stage.reconfigure(member.role)
        member.send()
        changes = (await member.soak.daemon.command("reload"))["changes"]
    if changes != {member.role.name: "changed"}:
        raise BreachError("no-effect", f"the reload reports {changes}")
    await member.start()


async def vanish(member: Member) -> None:
    """A client is killed with calls in flight. The child must hear that they are cancelled."""
    soak = member.soak
    agent = soak.new_agent(int)
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(agent.run)
            held = agent.call(member.role, order="hold", life=member.life)
            # Two round trips, by which time the first call has surely arrived.
            for _ in range(2):
                await member.reply_to(agent.call(member.role))
            for other in soak.members.values():
                agent.call(other.role)
            await trio.sleep(0.002)
            nursery.cancel_scope.cancel()
    finally:
        agent.abandon()
    if not await eventually((note := member.data / f"cancelled-{held.serial}").exists):
        raise BreachError("no-effect", "the call of a client that vanished was not cancelled")
    note.unlink()


KINDS = {
    "SIGKILL": Kind(partial(kill, signal.SIGKILL), 3),
    "SIGSEGV": Kind(partial(kill, signal.SIGSEGV), 3),
    "SIGSTOP": Kind(suspend, group="sleeper"),
    "exit in the handshake": Kind(partial(fail_handshakes, 1), 1),
    "exit mid-reply": Kind(partial(die, "exit-mid-reply", "exit status 4")),
    "closed stdout": Kind(partial(die, "close-stdout", CLOSED)),
    "closed stdin": Kind(close_stdin),
    "unread pipe": Kind(stop_reading, group="sleeper"),
    "garbage": Kind(partial(misbehave, "garbage"), 4, is_fatal=False),
    "oversized message": Kind(oversize, 4, is_fatal=False),
    "unsolicited messages": Kind(partial(misbehave, "unsolicited"), 4, is_fatal=False),
    "stderr flood": Kind(partial(misbehave, "flood"), 4, is_fatal=False),
    "memory hog": Kind(partial(die, "hog-memory", "out of memory"), 1),
    # Under a hard cap the fork fails, and it exits.
    "fork hog": Kind(partial(die, "hog-processes", "processes|exit status 11"), 1),
    "escaping grandchild": Kind(escape),
    "symlink for the command": Kind(partial(swap_symlink, "run"), 1),
    "symlink for the cwd": Kind(partial(swap_symlink, "work"), 1),
    "crash loop": Kind(crash_in_a_loop, 1),
    "crash loop at the start": Kind(partial(fail_handshakes, POLICY.max_failed_starts), 1),
    "reload": Kind(reload, is_fatal=False),
    "vanishing client": Kind(vanish, is_fatal=False),
}
DAEMON_KILL = "SIGKILL of the daemon"
